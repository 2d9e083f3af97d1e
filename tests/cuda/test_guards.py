"""The guards that only another engine can set off. tests/promises/test_guards.py has the others."""

import re

from tests.cuda.jobs import TINY, pins

TWO = "torchrun --nproc_per_node 2"


def refusal(project, job, **knobs):
    """The outcome of the launch that was refused. The job as given is measured only the first time."""
    options = pins(micro_batch=8, **knobs)
    result = project.autofit(f"tune {options} {job}", expect=3).result
    assert (result["as_given"]["verdict"], result["knobs"], result["proposals"]) == ("fits", None, [])
    assert not (project.path / "result/run.sh").exists()
    return project.outcomes()[-1]


def test_an_engine_that_saves_or_clips_otherwise_or_ignores_offload_is_refused(project_on):
    project = project_on(2, 8)
    job = f"--pin cutoff=64 --pin optimizer=own -- {TWO} {TINY} --eval_rows 16"
    job += " --quirk saves_flat_under_fsdp,clips_under_deepspeed,deaf_to_offload"

    saved = refusal(project, job, sharding="fsdp_full")
    assert (saved["verdict"], saved["phase"], saved["blame"]) == ("bad_save", "save", ["sharding"])
    shapes = re.fullmatch(r"\S+\.weight was saved with shape \[(\d+)\], not \[(\d+), (\d+)\]", saved["reason"])
    size, rows, columns = map(int, shapes.groups())
    assert size == rows * columns

    # A knob that the probe did not read would pass for applied.
    assert project.trials()[0]["facts"]["knobs"] == {
        "micro_batch": 8,
        "accumulation": 1,
        "checkpointing": "off",
        "sharding": "none",
        "offload": "none",
        "attention": "sdpa",
        "fused_loss": "off",
        "allocator": "default",
        "eval_batch": 8,
        "quantization": "none",
        "optimizer": "own",
        "fused_optimizer": "on",
        "offload_percent": 100,
        "padding": "usual",
        "sequence_split": 1,
        "ulysses_split": 1,
        "workers": 0,
    }

    offloaded = refusal(project, job, sharding="zero2", offload="optimizer")
    assert offloaded["verdict"] == "not_applied"
    assert offloaded["reason"] == "offload was set to optimizer, but none was in force"

    clipped = refusal(project, job, sharding="zero1")
    assert (clipped["verdict"], clipped["reason"]) == ("trains_differently", "gradients are clipped at 0.25, not 1")


def test_a_loop_that_accumulates_by_hand_is_not_moved_to_deepspeed(project_on):
    job = f"--map micro_batch=--per-gpu -- {TWO} loop.py --by-hand"
    outcome = refusal(project_on(2, 8), job, sharding="zero2")
    assert outcome["verdict"] == "trains_differently"
    assert "accumulates by hand" in outcome["reason"]
