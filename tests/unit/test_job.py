"""Reading a job and writing a candidate back in the same form."""

import os

import pytest

from autofit.core.errors import OutOfScopeError, UsageError
from autofit.core.facts import Facts, Flag
from autofit.search.rules import objection

SPLIT = {"micro_batch": 2, "accumulation": 4}
HF_FLAGS = (
    Flag(names=("--per_device_train_batch_size", "--per-device-train-batch-size"), dest="batch", value=8),
    Flag(names=("--gradient_accumulation_steps",), dest="steps", value=1),
    Flag(names=("--gradient_checkpointing",), dest="ckpt", const=True),
)


def arguments(written):
    return " ".join(written.command[written.command.index("t.py") + 1 :])


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("--per_device_train_batch_size 8 --lr -1", "--per_device_train_batch_size 2 --lr -1"),
        ("--per-device-train-batch-size=8", "--per-device-train-batch-size=2"),
        ("", "--per_device_train_batch_size 2"),
    ],
)
def test_flags_keep_their_spelling_and_defaults_are_added(desk, typed, expected):
    written = desk.write(desk.job(f"python t.py {typed}"), flags=HF_FLAGS, **SPLIT)
    assert arguments(written) == f"{expected} --gradient_accumulation_steps 4"


@pytest.mark.parametrize(
    ("typed", "flags", "expected"),
    [
        ("--gradient_checkpointing", HF_FLAGS, "--gradient_checkpointing false"),
        ("--gradient_checkpointing True", HF_FLAGS, "--gradient_checkpointing False"),
        ("--grad-ckpt x", (Flag(names=("--grad-ckpt",), dest="c", takes_value=False),), "x"),
        ("", (Flag(names=("--grad-ckpt", "--no-grad-ckpt"), dest="c", takes_value=False),), "--no-grad-ckpt"),
        ("--grad_ckpt True", (Flag(names=("--grad_ckpt",), dest="c", text_is_true=True),), "--grad_ckpt "),
    ],
)
def test_each_kind_of_switch_is_turned_off(desk, typed, flags, expected):
    written = desk.write(
        desk.job(f"python t.py {typed}"), own={"checkpointing": "on"}, flags=flags, checkpointing="off"
    )
    assert arguments(written) == expected


@pytest.mark.parametrize("form", ["--config {}", "--config={}", "{}"])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "x.YML",
            "per_device_train_batch_size: 8\n",
            "per_device_train_batch_size: 2\ngradient_accumulation_steps: 4\n",
        ),
        (
            "x.json",
            '{"learning_rate": 1e-4}',
            '{"learning_rate": 1e-4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}',
        ),
        (
            "x.yaml",
            "eval:\n  batch_size: 8\ntrain:\n  batch_size: 8\n  grad_accum: 1\n",
            "eval:\n  batch_size: 8\ntrain:\n  batch_size: 2\n  grad_accum: 4\n",
        ),
    ],
)
def test_config_files(desk, form, name, text, expected):
    desk.file(name, text)
    written = desk.write(desk.job(f"accelerate launch t.py {form.format(name)}"), **SPLIT)
    assert arguments(written) == form.format(f"out/{name}")
    assert (desk.path / "out" / name).read_text() == expected
    assert (desk.path / name).read_text() == text


def test_a_flag_beats_the_file_and_a_loose_name_must_hold_the_number_in_force(desk):
    desk.file("x.yaml", "batch_size: 1000\ngradient_accumulation_steps: 9\n")
    written = desk.write(desk.job("python t.py --config x.yaml --gradient_accumulation_steps 1"), **SPLIT)
    assert arguments(written) == "--config out/x.yaml --gradient_accumulation_steps 4"
    assert (
        written.files["x.yaml"] == "batch_size: 1000\ngradient_accumulation_steps: 9\nper_device_train_batch_size: 2\n"
    )


@pytest.mark.parametrize(
    ("place", "expected"),
    [("--n", "x.yaml a.n=8 --n 2"), ("a.n=", "x.yaml a.n=2 --n 8"), ("x.yaml:a.n", "x.yaml a.n=8 --n 8")],
)
def test_mapped_places(desk, place, expected):
    desk.file("x.yaml", "a:\n  n: 8\n")
    written = desk.write(desk.job("python t.py x.yaml a.n=8 --n 8", micro_batch=place), micro_batch=2)
    assert arguments(written) == f"out/{expected}"
    assert written.files["x.yaml"] == ("a:\n  n: 2\n" if ":" in place else "a:\n  n: 8\n")


def test_a_knob_with_no_place_is_fixed_and_says_how_to_map_it(desk):
    desk.write(desk.job("python t.py"), trainer=False)
    assert "--map micro_batch=" in desk.problem.constraints.fixed["micro_batch"].next_step


def test_paths_taken_from_the_configs_folder_still_resolve(desk):
    desk.file("data/train.txt", "rows")
    desk.file("configs/base.yaml", "base")
    desk.file("configs/x.yaml", "base: base.yaml\ndata: ../data/train.txt\noutput_dir: runs\n")
    job = desk.job("python t.py --config configs/x.yaml")
    copy = desk.path / desk.write(job, **SPLIT).command[-1]
    assert ((copy.parent / "../data/train.txt").read_text(), (copy.parent / "base.yaml").read_text()) == (
        "rows",
        "base",
    )
    assert "output_dir: runs\n" in copy.read_text()
    desk.write(job, more={"output_follows_config": True}, **SPLIT)
    assert f"output_dir: {desk.path / 'configs/runs'}\n" in copy.read_text()


def test_a_whole_number_may_be_written_with_a_point(desk):
    desk.file("x.json", '{"gradient_accumulation_steps": 2.0}')
    assert desk.job("python t.py x.json").given(Facts()).accumulation == 2


def test_a_bare_json_of_data_is_not_a_config(desk):
    desk.file("rows.json", '{"text": "a"}\n{"text": "b"}\n')
    assert desk.job("python t.py rows.json").config_paths == []


def test_knobs_that_trainer_lacks(desk):
    typed = "--max_seq_length 4096 --attn_implementation sdpa --load_in_8bit true --load_in_4bit false"
    typed += " --optim paged_adamw_32bit"
    job = desk.job(f"python t.py {typed}")
    changes = {"cutoff": 2048, "attention": "flash", "quantization": "4bit", "optimizer": "8bit"}
    assert arguments(desk.write(job, **changes)) == (
        "--max_seq_length 2048 --attn_implementation flash_attention_2 --load_in_8bit false --load_in_4bit true "
        "--optim paged_adamw_8bit"
    )
    given = job.given(Facts())
    assert (given.quantization, given.cutoff, given.optimizer) == ("8bit", 4096, "own")


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_allocator_variable_is_added_to(desk, name):
    desk.env[name] = "max_split_size_mb:256"
    written = desk.write(desk.job("python t.py"), allocator="expandable")
    assert written.environment == {**desk.env, name: "max_split_size_mb:256,expandable_segments:True"}


@pytest.mark.parametrize(
    ("line", "error", "told"),
    [
        ("python missing.py", UsageError, "no script missing.py"),
        ("torchrun --standalone", UsageError, "names no script"),
        ("python t.py --config missing.yaml", UsageError, "no file missing.yaml"),
        ("accelerate launch --num_processes 0 t.py", UsageError, "num_processes is '0'"),
        ("accelerate launch --num_machines 2 t.py", UsageError, "no main_process_ip"),
        ("torchrun --nnodes=1:4 t.py", OutOfScopeError, "several nodes"),
        ("python -I t.py", OutOfScopeError, "probe"),
        ("srun python t.py", OutOfScopeError, "srun"),
    ],
)
def test_refusals(desk, line, error, told):
    with pytest.raises(error, match=told):
        desk.job(line)


def test_accelerates_default_yaml_applies_and_is_written_out(desk):
    desk.file("home/accelerate/default_config.yaml", "distributed_type: MULTI_GPU\nnum_processes: 4\n")
    desk.env["HF_HOME"] = os.fspath(desk.path / "home")
    job = desk.job("accelerate launch t.py")
    assert job.world_size(8) == 4
    assert desk.write(job).command[2:4] == ["--config_file", "out/default_config.yaml"]


def test_a_negated_switch_is_turned_on(desk):
    flags = (Flag(names=("--grad-ckpt", "--no-grad-ckpt"), dest="c", takes_value=False),)
    assert (
        arguments(desk.write(desk.job("python t.py --no-grad-ckpt"), flags=flags, checkpointing="on")) == "--grad-ckpt"
    )


def test_a_config_that_includes_another_by_its_stem_finds_it_beside_the_copy(desk):
    desk.file("base.yaml", "a: 1")
    desk.file("x.yaml", "defaults: [base]\n")
    desk.write(desk.job("python t.py x.yaml"))
    assert (desk.path / "out/base.yaml").read_text() == "a: 1"


@pytest.mark.parametrize("line", ["accelerate launch t.py", "torchrun --nproc_per_node gpu t.py"])
def test_a_rank_count_that_was_left_to_the_machine_is_written_down(desk, line):
    assert desk.write(desk.job(line), ranks=3).command[-2:] == ["3", "t.py"]


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("trainer.save_model()\ntokenizer.save_pretrained(out)\nmodel.config.save_pretrained(out)", None),
        ("model.save_pretrained(out, state_dict=accelerator.get_state_dict(model))", None),
        ("train()\ntrainer.model.save_pretrained(out)", "t.py:2"),
        ("torch.save(model.state_dict(), out)", "t.py:1"),
        ("if accelerator.is_main_process:\n    accelerator.save_state(out)", "t.py:2"),
    ],
)
def test_saving_code_that_needs_whole_weights_bars_sharding_them(desk, code, line):
    desk.file("t.py", code)
    desk.write(desk.job("torchrun t.py"))
    reason = objection(desk.problem.given.replace(sharding="fsdp_full"), desk.problem)
    assert (reason and reason.split()[0]) == line
