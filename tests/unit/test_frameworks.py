"""What each framework does in its own way, on files alone."""

import json
import random
import re

import pytest
import yaml

from autofit import frameworks
from autofit.config.argv import Argv
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.frameworks.trl import Trl
from autofit.job import unlaunched
from autofit.search.rules import objection
from tests.unit.frameworks import COMMANDS, CONFIGS, install, settings, write


@pytest.fixture
def desk(desk):
    return install(desk)


@pytest.mark.parametrize("line", [line for line in COMMANDS if "--num_processes 2 --config" not in line])
def test_deepspeed_is_named_in_the_frameworks_own_config(desk, line):
    written = write(desk, line, sharding="zero3")
    assert settings(written)["deepspeed"] == "out/deepspeed.json"
    assert json.loads(written.files["deepspeed.json"])["zero_optimization"]["stage"] == 3


@pytest.mark.parametrize(
    ("line", "environment", "gpus", "ranks"),
    [
        ("llamafactory-cli train x.yaml", {}, 4, 4),
        ("lmf train x.yaml", {"NPROC_PER_NODE": "2"}, 4, 2),
        ("lmf train x.yaml", {"NPROC_PER_NODE": "2"}, 1, 1),
        ("axolotl train x.yaml --num-processes 3", {}, 4, 3),
        ("axolotl train x.yaml --launcher python", {}, 4, 1),
        ("trl sft --config x.yaml", {}, 4, 4),
        ("trl sft --nproc_per_node 2 --config x.yaml", {}, 4, 2),
        ("trl sft --config x.yaml --accelerate_config zero2", {}, 4, 8),
    ],
)
def test_ranks(desk, line, environment, gpus, ranks):
    desk.file("x.yaml", "learning_rate: 1")
    desk.env.update(environment)
    assert desk.job(line).world_size(gpus) == ranks


def test_llamafactorys_own_allocator_setting_is_taken_over_only_when_it_must_change(desk):
    line, own = "llamafactory-cli train x.yaml", {"allocator": "expandable"}
    assert "OPTIM_TORCH" not in write(desk, line, own=own, cutoff=8).environment
    environment = write(desk, line, own=own, allocator="default").environment
    assert (environment["OPTIM_TORCH"], environment["PYTORCH_CUDA_ALLOC_CONF"]) == ("0", "expandable_segments:False")


def test_llamafactory_has_checkpointing_off_only_when_both_of_its_switches_are(desk):
    text = CONFIGS["llamafactory"] + "gradient_checkpointing: true\n"
    written = settings(
        write(desk, "llamafactory-cli train x.yaml", text, own={"checkpointing": "on"}, checkpointing="off")
    )
    assert (written["disable_gradient_checkpointing"], written["gradient_checkpointing"]) == (True, False)


@pytest.mark.parametrize(
    ("line", "more", "changes", "told"),
    [
        ("llamafactory-cli train x.yaml", "pure_bf16: true", {"sharding": "zero3"}, "refuses it with pure_bf16"),
        ("llamafactory-cli train x.yaml", "tokenized_path: t", {"cutoff": 8}, "tokenized_path"),
        ("llamafactory-cli train x.yaml", "finetuning_type: full", {"quantization": "4bit"}, "only under adapters"),
        ("axolotl train x.yaml", "rl: dpo", {"fused_loss": "on"}, "with rl"),
    ],
)
def test_what_a_framework_refuses_gets_no_trial(desk, line, more, changes, told):
    write(desk, line, CONFIGS[COMMANDS[line]] + more)
    assert told in objection(desk.problem.given.replace(**changes), desk.problem)


def test_axolotls_keys_that_go_together(desk):
    text = "micro_batch_size: 8\nbatch_size: 16\nadapter: lora\nplugins:\n  - mine.Plugin\nflash_attention: true\n"
    changes = {"micro_batch": 2, "accumulation": 8, "quantization": "4bit", "fused_loss": "on", "attention": "sdpa"}
    assert settings(write(desk, "axolotl train x.yaml", text, own={"accumulation": 2}, **changes)) == {
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 8,
        "eval_batch_size": 8,
        "adapter": "qlora",
        "load_in_4bit": True,
        "plugins": ["mine.Plugin", "axolotl.integrations.liger.LigerPlugin"],
        "liger_fused_linear_cross_entropy": True,
        "flash_attention": False,
        "attn_implementation": "sdpa",
    }


def test_axolotl_moves_from_deepspeed_to_its_own_fsdp_keys(desk):
    desk.file("ds.json", '{"zero_optimization": {"stage": 2}}')
    text = "deepspeed: ds.json\nfsdp_config:\n"
    written = write(desk, "axolotl train x.yaml", text, own={"sharding": "zero2"}, sharding="fsdp_full")
    config = settings(written)
    assert (set(config), config["fsdp_version"], list(written.files)) == (
        {"fsdp_config", "fsdp_version"},
        2,
        ["x.yaml"],
    )
    assert config["fsdp_config"]["transformer_layer_cls_to_wrap"] == "Block"


def test_an_axolotl_without_the_newer_attention_key_gets_the_older(desk):
    schema = desk.path / "site/axolotl/utils/schemas/config.py"
    schema.write_text(schema.read_text().replace("attn_implementation", "sdp_attention"))
    config = settings(write(desk, "axolotl train x.yaml", attention="flash"))
    assert (config["flash_attention"], "attn_implementation" in config) == (True, False)


def test_a_config_that_trl_ships_is_copied_and_edited(desk):
    text = CONFIGS["trl"] + "accelerate_config: zero2\nnum_processes: 2\n"
    written = write(desk, "trl sft --config x.yaml", text, own={"sharding": "zero2"}, sharding="zero3")
    assert " ".join(written.command[4:]) == "--num_processes 2 --config_file out/zero2.yaml"
    assert yaml.safe_load(written.files["zero2.yaml"])["deepspeed_config"]["zero_stage"] == 3
    assert written.files["x.yaml"] == CONFIGS["trl"]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("trl grpo --config x.yaml", ""),
        ("python grpo.py", ""),
        ("llamafactory-cli train x.yaml", "stage: ppo"),
        ("llamafactory-cli chat x.yaml", ""),
        ("accelerate launch --use_megatron_lm t.py", ""),
        ("python -m axolotl.cli.train https://example.invalid/x.yml", ""),
        ("axolotl train x.yaml", "rl: grpo"),
        ("axolotl train x.yaml --tensor-parallel-size 2", "rl:"),
        ("axolotl train x.yaml --sweep x.yaml", "rl:"),
    ],
)
def test_jobs_outside_the_scope_are_known_before_any_trial(desk, line, text):
    desk.file("x.yaml", text)
    desk.file("grpo.py", "from trl import TrlParser\nGRPOTrainer(model).train()")
    with pytest.raises(OutOfScopeError):
        desk.job(line)


def faults(desk, line):
    with pytest.raises(UsageError) as refusal:
        desk.job(line)
    return re.findall(r"^(\S+, line \d+|the command): .*?cure: ([^\n]*)", str(refusal.value), re.M | re.S)


def test_all_faults_of_an_axolotl_job_are_told_in_one_go(desk):
    desk.file("x.yaml", "rl: true\ndeepspeed:\tds.json\nsave_strategy: no\n")
    desk.file("ds.json", '\ufeff{\n"a": “auto”,\n"b": “auto”,\n"b": 2,\n}')
    desk.file("a.yaml", "distributed_type: MULTI_GPU\r\nnum_processes: 0\r\n")
    assert sorted(faults(desk, "accelerate launch --config_file a.yaml -m axolotl.cli.train x.yaml")) == [
        ("a.yaml, line 2", "set it to the number of GPUs to train on."),
        ("ds.json, line 1", "save it as UTF-8 without a BOM."),
        ("ds.json, line 2", "replace the curly quote with a straight one."),
        ("ds.json, line 3", "replace the curly quote with a straight one."),
        ("ds.json, line 5", "JSON takes no comma after the last entry."),
        ("x.yaml, line 1", "write rl: dpo."),
        ("x.yaml, line 2", "YAML takes no tabs there; use spaces."),
        ("x.yaml, line 3", 'write save_strategy: "no".'),
    ]


def test_keys_that_llamafactory_would_refuse(desk):
    desk.file("x.yaml", "evaluation_strategy: steps\ncutoff_len: 1\nCutoff_Len: 2\ncutoff_len: 3\n")
    assert sorted(faults(desk, "llamafactory-cli train x.yaml wings=2")) == [
        ("the command", "remove it."),
        ("x.yaml, line 1", "it is called eval_strategy here."),
        ("x.yaml, line 3", "did you mean cutoff_len?"),
        ("x.yaml, line 4", "remove one of them."),
    ]
    desk.file("x.yaml", "cutoff_len: 1")
    with pytest.raises(UsageError, match="takes no flag") as refusal:
        desk.job("llamafactory-cli train x.yaml --cutoff_len 2")
    assert refusal.value.hint == "write cutoff_len=2."


def test_a_renamed_flag_is_a_fault_only_where_no_code_of_the_users_could_take_it(desk):
    desk.file("vlm.py", "from trl import TrlParser, SFTConfig\nTrlParser((SFTConfig,)).parse_args_and_config()")
    with pytest.raises(UsageError, match="does not take torch_dtype") as refusal:
        desk.job("python vlm.py --torch_dtype bfloat16")
    assert refusal.value.hint == "it is called dtype here."
    desk.file("vlm.py", "from trl import TrlParser\nfrom mine import Options\nTrlParser((Options,))")
    assert [warning.hint for warning in desk.job("python vlm.py --torch_dtype x").warnings] == [refusal.value.hint]


@pytest.mark.parametrize(
    ("line", "environment", "told"),
    [
        ("axolotl train typo.yaml", {}, "does not take sequence_length, and drops it without a word"),
        ("axolotl train twice.yaml", {}, "twice.yaml, line 2: rl is already set on line 1"),
        ("accelerate launch t.py --num_processes 2", {}, "the script gets it and the launcher does not"),
        ("torchrun t.py --nproc-per-node=2", {}, "the script gets it and the launcher does not"),
        ("deepspeed --num_gpus 2 t.py", {"CUDA_VISIBLE_DEVICES": "2,3"}, "discards CUDA_VISIBLE_DEVICES=2,3"),
    ],
)
def test_slips_are_warned_of(desk, line, environment, told):
    desk.file("typo.yaml", "sequence_length: 8")
    desk.file("twice.yaml", "rl: dpo\nrl: dpo")
    desk.env.update(environment)
    (warning,) = desk.job(line).warnings
    assert told in warning.message


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "has no distributed_type"),
        ("distributed_type: fsdp.", "a.yaml, line 1: distributed_type cannot be 'fsdp.'"),
        ("distributed_type: FSDP\nnum_proceses: 2", "line 2: the installed accelerate does not take num_proceses"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 4", "line 3: the ZeRO stage cannot be 4"),
        ("distributed_type:\xa0FSDP\n\nnum_processes: 2", "line 3"),
    ],
)
def test_faults_in_accelerates_config(desk, text, told):
    desk.file("a.yaml", text)
    with pytest.raises(UsageError) as refusal:
        desk.job("python -m accelerate.commands.launch --config_file a.yaml t.py")
    assert told in str(refusal.value)
    assert ("non-breaking" in refusal.value.hint) == ("\xa0" in text)


VALUES = ["1e-4", "5e8", "yes", "'no'", "", "~", "&a 1", '"é ü"  # note', "[1,\t2]", "0o17", "1_000", "|\n  text"]


@pytest.mark.parametrize("seed", range(60))
def test_a_file_as_people_have_it_is_written_back_byte_for_byte(desk, seed):
    draw = random.Random(seed)
    line = draw.choice(list(COMMANDS))
    extra = [f"wandb_{number}: {value}\n" for number, value in enumerate(draw.sample(VALUES, 5))]
    lines = CONFIGS[COMMANDS[line]].splitlines(keepends=True) + extra + ["\n", "# ü\n"]
    draw.shuffle(lines)
    text = draw.choice(["", "\ufeff", "---\n"]) + "".join(lines).replace("\n", draw.choice(["\n", "\r\n"]))
    desk.env["ALLOW_EXTRA_ARGS"] = "1"
    if "\t" in text:
        with pytest.raises(UsageError, match=r"x\.yaml, line \d+"):
            write(desk, line, text)
        return
    assert write(desk, line, text).files["x.yaml"] == text
    lowered = write(desk, line, text, eval_batch=1).files["x.yaml"].splitlines()
    assert [row for row in lowered if "eval_batch_size: 1" not in row] == text.splitlines()


@pytest.mark.parametrize(
    "line", ["llamafactory-cli train x.yaml deepspeed=b.json", "trl sft --config x.yaml --deepspeed b.json"]
)
def test_leaving_deepspeed_also_clears_the_config_that_an_override_hid(desk, line):
    for name in ("a.json", "b.json"):
        desk.file(name, '{"zero_optimization": {"stage": 2}}')
    written = write(desk, line, "learning_rate: 1\ndeepspeed: a.json\n", own={"sharding": "zero2"}, sharding="none")
    assert (written.files, "b.json" in " ".join(written.command)) == ({"x.yaml": "learning_rate: 1\n"}, False)


def test_llamafactorys_interpolations(desk):
    desk.file("a.json", '{"zero_optimization": {"stage": 2}}')
    desk.env["DS"] = "a.json"
    text = CONFIGS["llamafactory"] + "output_dir: b${per_device_train_batch_size}\ndeepspeed: ${oc.env:DS}\n"
    config = settings(write(desk, "llamafactory-cli train x.yaml", text, micro_batch=4, accumulation=2))
    assert (config["output_dir"], config["deepspeed"]) == ("b8", "out/a.json")
    assert desk.path / "b8" in desk.job("llamafactory-cli train x.yaml deepspeed=null").outputs()


def test_axolotls_other_switches_give_way(desk):
    text = "xformers_attention: true\nplugins: true\nfsdp_config:\n  offload_params: false\n"
    own = {"sharding": "fsdp_full", "offload": "full", "attention": "xformers"}
    written = write(
        desk, "axolotl train x.yaml --fsdp-config.offload-params", text, own=own, offload="none", attention="sdpa"
    )
    assert (settings(written)["xformers_attention"], written.command[3:]) == (False, ["--", "--num_processes", "2"])


def test_an_allocator_setting_in_trls_config_moves_to_the_variable_when_it_must_change(desk):
    text = "env:\n  PYTORCH_CUDA_ALLOC_CONF: max_split_size_mb:64\n  A: b\n"
    written = write(desk, "trl sft --config x.yaml", text, allocator="expandable")
    assert settings(written) == {"env": {"A": "b"}}
    assert written.environment["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64,expandable_segments:True"


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        ("import argparse\nfrom llamafactory.train.tuner import run_exp\nrun_exp(mine)", "--data d --config x.yaml"),
        ("from trl import TrlParser\nclass Own:\n  max_seq_length: int\nTrlParser((Own,))", "--max_seq_length 4"),
    ],
)
def test_a_users_own_parser_is_not_held_to_a_frameworks_keys(desk, code, arguments):
    desk.file("x.yaml", "mine: 1")
    desk.file("t.py", code)
    assert desk.job(f"python t.py {arguments}").warnings == []


def test_a_deepspeed_config_in_the_command_that_is_not_json(desk):
    with pytest.raises(UsageError, match="is not JSON"):
        desk.job("""python t.py --deepspeed "{'zero_optimization': {}}" """)


def test_an_8_bit_optimizer_that_offload_had_replaced_does_not_come_back(desk):
    desk.file("ds.json", '{"zero_optimization": {"stage": 2, "overlap_comm": true, "reduce_bucket_size": 5e8}}')
    text, own = "deepspeed: ds.json\noptimizer: paged_adamw_8bit\n", {"sharding": "zero2", "offload": "optimizer"}
    own["optimizer"] = "own"
    assert write(desk, "axolotl train x.yaml", text, own=own, sharding="zero3").files["x.yaml"].endswith("8bit\n")
    assert settings(write(desk, "axolotl train x.yaml", text, own=own, offload="none"))["optimizer"] == "adamw_torch"
    assert desk.problem.constraints.bucket_elements == 10**9


def test_a_deepspeed_config_on_axolotls_command_line_keeps_its_keys(desk):
    own = {"zero_optimization": {"stage": 2}, "gradient_clipping": 0.5, "bf16": {"enabled": True}}
    desk.file("x.yaml", CONFIGS["axolotl"])
    job = desk.job(f"axolotl train x.yaml --deepspeed '{json.dumps(own)}'")
    written = desk.write(job, own={"sharding": "zero2"}, sharding="zero1", micro_batch=2, accumulation=4)
    config = settings(written)["deepspeed"]
    config = json.loads(config) if isinstance(config, str) else config
    assert (config["zero_optimization"]["stage"], config["gradient_clipping"], config["bf16"]) == (1, 0.5, own["bf16"])


def test_a_plugin_that_builds_on_a_framework_leaves_it_its_command(desk, monkeypatch):
    class Mine(Trl):
        package = "mine"

    monkeypatch.setattr(frameworks, "load_plugins", lambda: frameworks.Plugins([Mine], []))
    desk.file("x.yaml", CONFIGS["trl"])
    assert desk.job("trl sft --config x.yaml").target == "trl-sft"


def test_taking_flags_out_leaves_the_word_behind_them():
    argv = Argv(["--standalone", "--nproc_per_node", "2", "x.yaml"])
    assert argv.take_out({"standalone", "nproc_per_node"}) == ["--standalone", "--nproc_per_node", "2"]
    assert argv.words == ["x.yaml"]
    argv = Argv(["--standalone", "--max_restarts", "1", "x.yaml"])
    argv.remove("standalone", "max_restarts")
    assert argv.words == ["x.yaml"]


@pytest.mark.parametrize(("flag", "precision"), [("", "no"), ("--mixed_precision bf16", "bf16")])
def test_a_setting_that_is_off_does_not_name_a_precision_or_an_optimizer(desk, flag, precision):
    desk.file("x.yaml", "mixed_precision: no\noptimizer: false\n")
    workload = unlaunched.read(desk.job(f"accelerate launch {flag} t.py --config x.yaml")).workload
    assert (workload.mixed_precision, workload.optimizer) == (precision, "adamw_torch")
