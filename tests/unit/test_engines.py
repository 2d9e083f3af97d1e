"""Moving a job between engines, starting from the user's own files."""

import json

import yaml

from autofit.core.facts import Facts, TrainingFacts
from autofit.core.problem import Problem
from autofit.guards.same_training import trains_differently

ZERO2 = """{
    "train_micro_batch_size_per_gpu": 8,
    "train_batch_size": 16,
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": 5e8
    }
}
"""
FSDP = """\
distributed_type: FSDP  # sharded
mixed_precision: bf16
num_processes: 2
fsdp_config:
  fsdp_sharding_strategy: FULL_SHARD
  fsdp_activation_checkpointing: true
  fsdp_backward_prefetch: BACKWARD_POST
"""
BATCH = "--per_device_train_batch_size 8 --gradient_accumulation_steps 1"
OWN_FSDP = {"own": {"sharding": "fsdp_full", "checkpointing": "on"}, "more": {"fsdp_version": 1}}


def test_the_users_deepspeed_json_keeps_what_is_not_tuned(desk):
    desk.file("ds.json", ZERO2)
    job = desk.job(f"deepspeed t.py --deepspeed ds.json {BATCH}")
    written = desk.write(job, own={"sharding": "zero2"}, micro_batch=2, accumulation=4)
    assert written.files == {"ds.json": ZERO2.replace('gpu": 8', 'gpu": 2')}

    text = desk.write(job, own={"sharding": "zero2"}, sharding="zero3", offload="full").files["ds.json"]
    assert '"reduce_bucket_size": 5e8' in text
    zero = json.loads(text)["zero_optimization"]
    assert (zero["stage"], zero["offload_param"]["device"], zero["offload_optimizer"]["device"]) == (3, "cpu", "cpu")
    assert zero["stage3_gather_16bit_weights_on_model_save"] is True


def test_a_generated_json_has_the_jobs_clipping_and_buckets_of_its_size(desk):
    config = json.loads(desk.write(desk.job("torchrun t.py"), sharding="zero2").files["deepspeed.json"])
    assert (config["gradient_clipping"], config["zero_optimization"]["reduce_bucket_size"]) == (0.3, 1024**2)
    assert not {"optimizer", "scheduler"} & set(config)


def test_from_deepspeed_to_ddp_and_to_fsdp(desk):
    desk.file("ds.json", ZERO2)
    job = desk.job("torchrun t.py --deepspeed ds.json")
    plain = desk.write(job, own={"sharding": "zero2"}, sharding="none")
    assert (plain.command, plain.files) == (["torchrun", "t.py"], {})
    sharded = desk.write(job, own={"sharding": "zero2"}, sharding="fsdp_grad").environment
    wanted = {"FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "false", "FSDP_TRANSFORMER_CLS_TO_WRAP": "Block"}
    assert wanted.items() <= sharded.items()
    assert sharded["FSDP_STATE_DICT_TYPE"] == "FULL_STATE_DICT"


def test_an_fsdp_yaml_is_edited_in_place(desk):
    desk.file("a.yaml", FSDP)
    written = desk.write(
        desk.job("accelerate launch --config_file a.yaml t.py"), **OWN_FSDP, sharding="fsdp_grad", offload="full"
    )
    assert written.files["a.yaml"] == FSDP.replace("FULL_SHARD", "SHARD_GRAD_OP") + "  fsdp_offload_params: true\n"


def test_from_fsdp_to_deepspeed_takes_checkpointing_and_precision_along(desk):
    desk.file("a.yaml", FSDP)
    desk.file("x.yaml", "learning_rate: 1\n")
    written = desk.write(desk.job("accelerate launch --config_file a.yaml t.py x.yaml"), **OWN_FSDP, sharding="zero2")
    assert yaml.safe_load(written.files["a.yaml"]) == {
        "distributed_type": "DEEPSPEED",
        "num_processes": 2,
        "deepspeed_config": {"deepspeed_config_file": "out/deepspeed.json"},
    }
    assert "--mixed_precision bf16" in " ".join(written.command)
    assert written.files["x.yaml"] == "learning_rate: 1\ngradient_checkpointing: true\n"


def test_accelerates_shorthand_for_deepspeed(desk):
    text = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2\n  gradient_accumulation_steps: 1\n"
    desk.file("a.yaml", text)
    job = desk.job(f"accelerate launch --config_file a.yaml t.py {BATCH}")
    written = desk.write(job, own={"sharding": "zero2"}, offload="optimizer", micro_batch=2, accumulation=4)
    assert written.files["a.yaml"] == text.replace("steps: 1", "steps: 4") + "  offload_optimizer_device: cpu\n"


def test_fsdp_in_trainers_own_keys(desk):
    desk.file("x.yaml", "fsdp: full_shard auto_wrap\n")
    job, own = desk.job("torchrun t.py x.yaml"), {"own": {"sharding": "fsdp_full"}, "more": {"fsdp_version": 2}}
    assert desk.write(job, **own, sharding="fsdp_grad", offload="full").files == {
        "x.yaml": "fsdp: shard_grad_op offload auto_wrap\n"
    }
    hybrid = yaml.safe_load(desk.write(job, **own, sharding="fsdp_hybrid").files["x.yaml"])
    assert hybrid == {"fsdp": "hybrid_shard auto_wrap", "fsdp_config": {"version": 1}}


def test_a_loops_accumulation_and_clipping_may_live_in_its_deepspeed_json(desk):
    desk.file("ds.json", '{"gradient_accumulation_steps": 8, "zero_optimization": {"stage": 2}}')
    job = desk.job("accelerate launch --use_deepspeed --deepspeed_config_file ds.json t.py --batch_size 8")
    facts = Facts(knobs={"sharding": "zero2"}, engine_clipping=0.5)
    assert job.given(facts).accumulation == 8
    problem = Problem(given=job.given(facts), facts=facts)
    unclipped = Facts(training=TrainingFacts(master_bits=32))
    fault = trains_differently(problem.given.replace(sharding="fsdp_full"), unclipped, problem, same_variant=True)
    assert fault.reason == "gradients are clipped at 0, not 0.5"
