"""Splitting sequences, saving padding, and checkpointing and offloading in part, on samples of unequal length."""

import json
import shutil

import pytest

from tests.cuda.jobs import pins
from tests.project import JOBS, QUIET

# At ten times this rate, rounding alone moves the third gradient by a sixth between two splits of the job itself.
JOB = f"uneven.py {QUIET} --logging_steps 1 --max_steps 3 --learning_rate 1e-3 --bf16 --multiple 4 --max_length 256"
TWO = f"torchrun --nproc_per_node 2 {JOB} --per_device_train_batch_size 2 --gradient_accumulation_steps 2"
RING = {"sequence_split": 2, "sharding": "fsdp_full"}


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Eight layers, and still small enough to hold true values."""
    import transformers

    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 8, "num_attention_heads": 4}
    transformers.set_seed(0)
    folder = tmp_path_factory.mktemp("deep")
    config = transformers.LlamaConfig(vocab_size=128, num_key_value_heads=2, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def project(project_on, deep_model):
    project = project_on(2, 8)
    shutil.copy(JOBS / "uneven.py", project.path)
    project.env["NOGPU_REAL_MIB"] = "16"  # for attention's mask
    shutil.copytree(deep_model, project.path / "model")
    return project


def tune(project, job, expect=0, **knobs):
    return project.autofit(
        f"tune {pins(**{'micro_batch': 2, **knobs})} -- {job} --model_name_or_path model", expect
    ).result


def updates(ran):
    """Each update's samples, and its loss and gradient norm."""
    lines = [json.loads(line.partition(": ")[2]) for line in ran.out.splitlines() if line.startswith("update: ")]
    by_update = [[line for line in lines if line["update"] == update] for update in (1, 2, 3)]
    samples = [{sample for line in ranks for sample in line["samples"]} for ranks in by_update]
    return samples, [ranks[0][figure] for ranks in by_update for figure in ("loss", "norm")]


def assert_trains_as_given(project, job):
    own_samples, own_figures = updates(project.run(f"{job} --model_name_or_path model"))
    samples, figures = updates(project.run(["result/run.sh"]))
    assert [len(update) for update in samples] == [8, 8, 8]
    assert (samples, figures) == (own_samples, pytest.approx(own_figures, rel=0.01))


def test_a_ring_keeps_the_global_batch_and_the_gradient(project):
    result = tune(project, TWO, **RING, checkpointing="every_2")
    assert (result["knobs"]["accumulation"], result["global_batch"]) == (4, 8)
    assert "gradients" in result["checked"]


def test_a_flattened_batch_whose_samples_see_each_other_is_refused(project):
    """With a cache, transformers does not look for the samples' boundaries."""
    project.env["CUDA_VISIBLE_DEVICES"] = "0"
    result = tune(project, f"python {JOB} --per_device_train_batch_size 2 --use_cache true", 3, padding="none")
    assert result["left_out"]["padding=none"] == "each sample attends to the one before it in its batch"


def test_rebalancing_is_reused_for_another_warm_up_and_not_for_another_seed(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "0"
    job = f"python {JOB} --per_device_train_batch_size 2 --gradient_accumulation_steps 2"
    launches = tune(project, job, padding="rebalanced")["launches"]
    assert tune(project, f"{job} --warmup_steps 1", padding="rebalanced")["status"] == "vetted"
    assert len(project.trials()) == launches
    assert "seed 42" in tune(project, f"{job} --seed 7", 3, padding="rebalanced")["left_out"]["padding=rebalanced"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "knobs",
    [
        RING,
        {"sequence_split": 2, "sharding": "fsdp_grad", "micro_batch": 1, "checkpointing": "on"},
        {"padding": "none", "micro_batch": 4, "checkpointing": "every_3"},
        {"padding": "rebalanced", "checkpointing": "every_4"},
        {"sharding": "zero3", "offload": "optimizer", "offload_percent": 50},
        {"fused_optimizer": "on", "workers": 2},
    ],
    ids=lambda knobs: "-".join(map(str, knobs.values())),
)
def test_what_is_written_makes_the_jobs_own_updates(project, knobs):
    job = f"{TWO} --optim adamw_torch"
    result = tune(project, job, **knobs)
    assert knobs.items() <= project.trials()[result["confirmed_in_trial"] - 1]["facts"]["knobs"].items()
    assert result["changes_training"] == []
    assert_trains_as_given(project, job)


@pytest.mark.slow
@pytest.mark.parametrize("own", ["MULTI_GPU", "FSDP"])
def test_accelerates_yaml_gets_the_ring_and_a_job_that_has_one_is_vetted(project, own):
    older = {"fsdp_sharding_strategy": "FULL_SHARD", "fsdp_forward_prefetch": True, "fsdp_use_orig_params": True}
    config = {"distributed_type": own, "num_processes": 2, "mixed_precision": "bf16"}
    if own == "FSDP":
        config["fsdp_config"] = {"fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP", **older}
    project.write("a.yaml", json.dumps(config))
    job = TWO.replace("torchrun --nproc_per_node 2", "accelerate launch --config_file a.yaml")
    tune(project, job, **RING)
    assert_trains_as_given(project, job)

    project.write("a.yaml", project.read("result/config/a.yaml"))
    assert "parallelism_config_cp_size" in project.read("a.yaml")
    ring = job.replace("accumulation_steps 2", "accumulation_steps 4")
    again = tune(project, ring, **RING)
    assert (again["as_given"]["candidate"]["sequence_split"], again["global_batch"]) == (2, 8)
    assert tune(project, ring)["knobs"]["accumulation"] == 2  # and the ring can be taken out
    assert_trains_as_given(project, ring)


@pytest.mark.slow
def test_ulysses_comes_into_force_with_its_cost(project):
    result = tune(project, f"{TWO} --quirk gives_positions", ulysses_split=2, sharding="zero2")
    assert (result["changes_training"], result["global_batch"]) == (["ulysses_split"], 8)
    assert '"update": 3' in project.run(["result/run.sh"]).out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "knobs", "reason"),
    [
        ("--quirk pads_left", RING, "packed or left-padded"),
        ("--multiple 1", RING, "a multiple of twice the split"),
        ("--average_tokens_across_devices false", RING, "on the same samples"),
        ("--max_steps 30", {"padding": "rebalanced"}, "after the first epoch"),
    ],
)
def test_what_would_train_otherwise_is_left_out(project, flags, knobs, reason):
    result = tune(project, f"{TWO} {flags}", 3, **knobs)
    assert reason in " ".join(result["left_out"].values())


@pytest.mark.slow
def test_a_sequence_is_split_before_a_cutoff_is_proposed(project_on, full_size_model):
    project = project_on(2, 28)
    shutil.copy(JOBS / "uneven.py", project.path)
    model = f"--model_name_or_path {full_size_model('llama-3.2-1b')} --dtype bfloat16 --max_length 16384"
    job = f"torchrun --nproc_per_node 2 {JOB} {model} --per_device_train_batch_size 1"
    result = project.autofit(f"tune --pin fused_loss=off --pin offload=none -- {job}").result
    assert result["as_given"]["verdict"] == "device_oom"
    assert (result["knobs"]["sequence_split"], result["knobs"]["cutoff"], result["global_batch"]) == (2, 16384, 2)
    project.run(["result/run.sh"])


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["none", "zero1", "zero2", "zero3"])
def test_a_sweep_takes_the_memory_of_fresh_launches(project_on, full_size_model, sharding):
    project = project_on(2, 80)
    shutil.copy(JOBS / "uneven.py", project.path)
    model = f"--model_name_or_path {full_size_model('llama-3.2-1b')} --dtype bfloat16 --usual_length 9999"
    job = f"torchrun --nproc_per_node 2 {JOB} {model} --max_length 1024 --per_device_train_batch_size 4"
    project.autofit(f"tune {pins(sharding=sharding)} --pin micro_batch=2,4 --time-budget 1h -- {job} --max_steps 9999")
    (sweep,) = (trial for trial in project.trials() if trial["request"]["purpose"] == "sweep")
    assert sweep["request"]["window"] > 1
    for swept in sweep["outcomes"]:
        size = swept["candidate"]["micro_batch"]
        result = project.autofit(f"tune {pins(sharding=sharding, micro_batch=size)} -- {job} --max_steps 9999").result
        (fresh,) = project.trials()[result["confirmed_in_trial"] - 1]["outcomes"]
        assert swept["memory"]["step_bytes"] == pytest.approx(fresh["memory"]["step_bytes"], rel=0.04)
