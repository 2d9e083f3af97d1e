"""Finding the knobs of a script that has names of its own, or has them in its code."""

import pytest

from autofit.core.facts import DataFacts, Flag
from autofit.hardware.slurm import node_rank_slip
from autofit.store.run_script import variables

SPLIT = {"micro_batch": 2, "accumulation": 4}


def flags(**values):
    return tuple(Flag(names=(f"--{name}",), dest=name, value=value) for name, value in values.items())


def test_flags_that_read_like_a_knob_and_hold_its_number(desk):
    parser = flags(
        num_batches=8,
        target_acc=1,
        max_train_tokens=10**6,
        grad_ckpt_dir=None,
        eval_bsz=8,
        global_batch=8,
        gen_max_len=4096,
        train_bsz=8,
        n_accum=1,
        ctx_len=4096,
        epochs=1,
    )
    parser += (Flag(names=("--recompute",), dest="r", takes_value=False), Flag(names=("--checkpoint",), dest="c"))
    data = {"data": DataFacts(rows=9, scanned=9, whole=True, longest=4000)}
    changes = {**SPLIT, "checkpointing": "on", "cutoff": 512}
    written = desk.write(desk.job("python t.py"), flags=parser, trainer=False, more=data, **changes)
    assert " ".join(written.command[2:]) == "--train_bsz 2 --n_accum 4 --recompute --ctx_len 512"


def test_nested_keys_of_its_own(desk):
    desk.file("x.yaml", "eval: {batch: 8}\nloader: {batch: 8}\noptim: {accumulate: 1}\n")
    written = desk.write(desk.job("python t.py --cfg x.yaml"), trainer=False, **SPLIT)
    assert written.files["x.yaml"] == "eval: {batch: 8}\nloader: {batch: 2}\noptim: {accumulate: 4}\n"


def test_keys_that_hydra_composes_are_set_by_overrides(desk):
    keys = {"overrides": {"eval.batch_size": 8, "train.batch_size": 8, "train.grad_accum": 1}}
    written = desk.write(desk.job("python t.py eval.batch_size=8 --config-name big"), trainer=False, more=keys, **SPLIT)
    assert " ".join(written.command[2:]) == "eval.batch_size=8 train.batch_size=2 train.grad_accum=4 --config-name big"


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ("--n 8", "--map micro_batch=--n"),
        ("a.n=8", "--map micro_batch=a.n="),
        ("'my x.yaml'", "--map 'micro_batch=my x.yaml:a.n'"),
    ],
)
def test_a_setting_that_only_holds_the_number_is_suggested(desk, arguments, line):
    desk.file("my x.yaml", "a:\n  n: 8\n  m: 3\n")
    desk.write(desk.job(f"python t.py {arguments}"), trainer=False)
    assert desk.problem.constraints.fixed["micro_batch"].next_step.endswith(line)


@pytest.mark.parametrize(
    ("code", "knob", "line", "change"),
    [
        (
            "import os\nDataLoader(rows, batch_size=8)",
            "micro_batch",
            2,
            'set batch_size there to int(os.environ.get("MICRO_BATCH", 8))',
        ),
        (
            "B = 8\nrows.map(batch_size=8)\nval = f(batch_size=8)\nf(batch_size=B, x=" + "1+" * 600 + "1)",
            "micro_batch",
            1,
            'set B there to int(os.environ.get("MICRO_BATCH", 8)) (import os)',
        ),
        (
            "import os\nTrainingArguments('o')",
            "accumulation",
            2,
            'add gradient_accumulation_steps=int(os.environ.get("ACCUMULATION", 1))',
        ),
        (
            "import os\nmodel = AutoModel.from_pretrained(\n    name)",
            *("checkpointing", 3),
            'after it, add: if os.environ.get("GRADIENT_CHECKPOINTING", "false") == "true": '
            "model.gradient_checkpointing_enable()",
        ),
    ],
)
def test_a_knob_in_the_code_comes_with_the_line_that_frees_it(desk, code, knob, line, change):
    desk.file("t.py", code)
    desk.write(desk.job("python t.py"), trainer=False)
    (fixed,) = [fixed for fixed in desk.problem.constraints.in_code if fixed.knob == knob]
    assert (fixed.where, fixed.change) == (f"t.py:{line}", change)


def test_once_it_reads_a_variable_the_knob_is_free_and_run_sh_carries_it(desk):
    desk.file("t.py", "f(batch_size=int(os.environ.get('MICRO_BATCH', 8)), n=int(os.getenv('ACCUMULATION', '1')))")
    desk.env["ACCUMULATION"] = "1"
    written = desk.write(desk.job("python t.py"), trainer=False, micro_batch=2)
    assert variables(written, desk.env) == {"MICRO_BATCH": "2", "ACCUMULATION": "1"}
    assert desk.write(desk.job("python t.py", micro_batch="env:N"), micro_batch=2).environment["N"] == "2"


@pytest.mark.parametrize(
    ("environment", "warns"),
    [
        ({"NODE_RANK": "0", "SLURM_JOB_NUM_NODES": "2"}, True),
        ({"NODE_RANK": "0", "SLURM_JOB_NUM_NODES": "2", "SLURM_STEP_ID": "0", "SLURM_NODEID": "1"}, True),
        ({"NODE_RANK": "0", "SLURM_JOB_NUM_NODES": "2", "SLURM_STEP_ID": "0", "SLURM_NODEID": "0"}, False),
        ({"NODE_RANK": "0", "SLURM_JOB_NUM_NODES": "1"}, False),
    ],
)
def test_a_node_rank_that_was_exported_in_the_batch_script(environment, warns):
    assert bool(node_rank_slip(environment)) == warns


def test_of_several_keys_of_one_name_the_one_in_force_for_training(desk):
    desk.file("x.yaml", "batch_size: 64\ndev: {batch_size: 8}\ntrain: {batch_size: 8}\n")
    written = desk.write(desk.job("python t.py x.yaml"), trainer=False, micro_batch=2)
    assert "dev: {batch_size: 8}\ntrain: {batch_size: 2}" in written.files["x.yaml"]


@pytest.mark.parametrize(("accumulation", "total"), [(32, "128"), (3, "12")], ids=["the whole update", "a sweep's"])
def test_accumulation_that_the_script_derives_from_a_total(desk, accumulation, total):
    job = desk.job("python t.py --batch_size 128 --micro_batch_size 8")
    written = desk.write(job, trainer=False, own={"accumulation": 8}, micro_batch=2, accumulation=accumulation)
    assert "accumulation" not in desk.problem.constraints.fixed
    assert written.command[2:] == ["--batch_size", total, "--micro_batch_size", "2"]
