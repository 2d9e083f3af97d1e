"""What holds for every framework, on the framework itself."""

import subprocess

import pytest

from tests.cuda.jobs import pins
from tests.frameworks.jobs import COMMANDS, saved_weights, write_job
from tests.project import ROOT, GiB

FRAMEWORKS = list(COMMANDS)
SHORT = "mistral --longest 512 --small"


@pytest.mark.parametrize("stack", [*FRAMEWORKS, "oldest", "oldest-cuda"])
def test_installing_autofit_moved_no_package(stack):
    home = ROOT / f".venv-{stack}"
    now = subprocess.run([home / "bin/python", "-m", "pip", "freeze"], capture_output=True, text=True, check=True)
    before = set((home / "before-autofit.txt").read_text().splitlines())
    assert before < set(now.stdout.splitlines())
    assert any(line.startswith("transformers==") for line in before)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_from_out_of_memory_to_trained_by_the_frameworks_own_command(project_in, framework):
    project = project_in(framework, inputs="mistral --longest 4096 --small")
    write_job(project, framework)
    before = project.files()
    gib = 1.6 if framework == "trl" else 1.5  # TRL chunks its loss, but its command holds a context of its own
    options = f"--memory-limit {gib}GiB {pins(checkpointing='on', allocator=None, micro_batch=1, eval_batch=1)}"
    result = project.autofit(f"tune {options} -- {COMMANDS[framework]}").result
    assert result["as_given"]["verdict"] in ("device_oom", "over_limit")
    assert (result["global_batch"], result["changes_training"]) == (8, [])
    assert {"worst_batch", "eval", "save"} <= set(result["checked"])
    after = {path: text for path, text in project.files().items() if "prepared" not in path.parts}
    assert after == before

    assert COMMANDS[framework].replace("job.yaml", "result/config/job.yaml") in " ".join(result["command"])
    with project.cards.watch() as peaks:
        project.run(["result/run.sh"])
    assert min(peaks.cards) > 0.5 * GiB
    assert max(peaks.cards) <= gib * GiB
    assert any("lora_A" in name for name in saved_weights(project))


# Between them, every value that differs from the job's own. Flash attention needs a real card.
LAYOUTS = [
    {
        "micro_batch": 1,
        "checkpointing": "off",
        "sharding": "zero2",
        "attention": "eager",
        "cutoff": 256,
        "optimizer": "8bit",
    },
    {
        "checkpointing": "offload",
        "sharding": "fsdp_full",
        "fused_loss": "on",
        "allocator": "expandable",
        "eval_batch": 1,
    },
    {"sharding": "zero3", "offload": "full"},
    {"sharding": "fsdp_grad"},
    {"sharding": "fsdp_full", "quantization": "4bit", "offload": "full"},
    {"sharding": "zero1", "quantization": "8bit"},
]


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_knob_comes_into_force(project_in, framework):
    project = project_in(framework, inputs=SHORT)
    write_job(project, framework)
    failures = []
    for layout in LAYOUTS:
        knobs = {"micro_batch": 4, "checkpointing": "on", "quantization": "none", "optimizer": "own", **layout}
        if framework == "trl":  # it chunks its loss whatever it is told
            knobs["fused_loss"] = "off"
        ran = project.autofit(f"tune {pins(**knobs)} -- {COMMANDS[framework]}", expect=None)
        if ran.status:
            failures.append((layout, ran.err[-1500:]))
            continue
        seen = project.trials()[ran.result["confirmed_in_trial"] - 1]["facts"]
        assert seen["data"]["longest"] <= knobs.pop("cutoff", 4096)
        assert knobs.items() <= seen["knobs"].items()
        assert "save" in ran.result["checked"]
    assert not failures


PICTURES = [{"path": "data/pictures.jsonl", "ds_type": "json", "type": "chat_template"}]
PAIRS = [{"path": "data/pairs/train.jsonl", "ds_type": "json", "split": "train", "type": "passthrough.default"}]
PACKING = {"sample_packing": True, "sequence_len": 512, "eval_sample_packing": False}
VISION = "mllama --longest 512 --small"
# Framework, inputs, settings, and sequences for each sample.
KINDS = {
    "llamafactory dpo": (SHORT, {"stage": "dpo", "dataset": "pairs", "val_size": None}, 2),
    "llamafactory vision": (VISION, {"dataset": "pictures", "template": "mllama", "eval_strategy": "epoch"}, 1),
    "axolotl dpo": (SHORT, {"rl": "dpo", "datasets": PAIRS, "val_set_size": None}, 2),
    # With packing, Axolotl drops an evaluation batch that does not fill both ranks.
    "axolotl packing": (SHORT, {**PACKING, "eval_strategy": "epoch", "val_set_size": 8}, 1),
    "axolotl vision": (
        VISION,
        {
            **{"datasets": PICTURES, "processor_type": "AutoProcessor", "skip_prepare_dataset": True},
            **{"remove_unused_columns": False, "val_set_size": None, "chat_template": "tokenizer_default"},
        },
        1,
    ),
    "trl dpo": (SHORT, {"dataset_name": "data/pairs"}, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_job_get_a_new_split_and_the_peak_that_they_then_have(project_in, kind):
    framework, (inputs, settings, sequences) = kind.split()[0], KINDS[kind]
    project = project_in(framework, inputs=inputs)
    write_job(
        project,
        framework,
        **settings,
        max_steps=None,
        **{"num_epochs" if framework == "axolotl" else "num_train_epochs": 1},
    )
    command = COMMANDS[framework].replace("sft", "dpo") if kind == "trl dpo" else COMMANDS[framework]
    options = pins(checkpointing="on", allocator="expandable", micro_batch=2)
    result = project.autofit(f"tune {options} -- {command}").result
    assert (result["knobs"]["accumulation"], result["facts"]["data"]["sequences"]) == (2, sequences)
    assert "worst_batch" in result["checked"]
    with project.cards.watch() as peaks:
        project.run(["result/run.sh"])
    assert result["peak_device_bytes"] == pytest.approx(max(peaks.cards), rel=0.08)
    assert saved_weights(project)


GRPO = """
import datasets, trl
class Mine(trl.GRPOTrainer):
    pass
arguments = trl.GRPOConfig("output", max_steps=1, num_generations=2, max_completion_length=2, report_to="none")
rows = datasets.Dataset.from_dict({"prompt": ["a"] * 16})
Mine("model", lambda completions, **_: [0.0] * len(completions), arguments, rows).train()
"""


@pytest.mark.slow
def test_grpo_in_a_users_own_script_is_never_vetted(project_in):
    project = project_in("trl", inputs=SHORT)
    project.write("grpo.py", GRPO)
    result = project.autofit("tune -- python grpo.py", expect=2, CUDA_VISIBLE_DEVICES="0").result
    assert (result["status"], result["launches"]) == ("unvetted", 1)
    assert "generates while it trains" in result["reason"]
