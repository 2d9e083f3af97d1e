import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autofit.cli import arguments, options
from autofit.cli.main import main
from autofit.core.errors import UsageError
from autofit.core.options import Options
from autofit.core.units import parse_duration, parse_size


def test_options_end_at_the_script_and_accelerates_pass_through():
    words = "--multi_gpu --memory_limit=2G --num_processes 2 --map micro_batch=--bs -m pkg --out theirs --json"
    parsed = arguments.parse("launch", words.split())
    assert parsed.own == {"memory_limit": ["2G"], "map": ["micro_batch=--bs"]}
    assert " ".join(parsed.command) == "accelerate launch --multi_gpu --num_processes 2 -m pkg --out theirs --json"


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("tune missing.py", "no script missing.py"),
        ("tune t.py --config broken.yaml", "broken.yaml, line 2"),
        ("tune --pin microbatch=1 t.py", "did you mean micro_batch?"),
        ("tune --pin sharding=zero4 t.py", "zero3"),
        ("tune --pin micro_batch=0 t.py", "above 0"),
        ("tune --allow everything t.py", "no knob named"),
        ("tune --map sharding=--x t.py", "cannot be mapped"),
        ("tune --memory-limt 2GiB t.py", "did you mean --memory-limit?"),
        ("tune --memory-limit 20 t.py", "unit"),
        ("tune --headroom 100 t.py", "percentage"),
        ("tune --global-batch 9 --multi_gpu --num_processes 2 t.py", "use --global-batch 8 or 10"),
        ("tune --pin micro_batch=3 -- python t.py --batch_size 8 --grad_accum 1", "must be 8"),
        ("tune --out t.py/result t.py", "cannot write to t.py/result"),
        ("tune --out taken t.py", "not one of autofit's result folders"),
        ("tune t.py --output_dir t.py/model", "t.py is a file"),
        ("tune --scratch /proc/none t.py", "--scratch"),
        ("tune -- no-such-launcher t.py", "no command no-such-launcher"),
        ("tune --json", "no training script"),
        ("show", "no result"),
        ("show damaged", "damaged"),
    ],
)
def test_bad_input_exits_2_before_any_trial_with_the_cause_and_a_hint(desk, capsys, line, told):
    desk.file("broken.yaml", "a: 1\n b: 2\n")
    desk.file("taken/config/mine.yaml", "a: 1")
    desk.file("damaged/result.json", '{"format": 1')
    assert main(line.split()) == 2
    error = capsys.readouterr().err
    assert told in error
    assert "\nhint: " in error
    assert not list(desk.path.glob("**/trials"))


def test_autofit_yaml_holds_the_same_options_and_the_command_line_wins(desk):
    text = "\ufeffMemory-Limit: 20GiB\r\ntime_budget: 1:30:00\r\nout:\r\nallow: [cutoff]\r\nheadroom: 10\r\n"
    desk.file("autofit.yaml", text + "pin:\r\n  checkpointing: off\r\n  micro_batch: [1, 2]\r\n")
    assert options.read({"pin": ["micro_batch=4"], "headroom": ["2%"]}) == Options(
        memory_limit_bytes=20 * 2**30,
        time_budget_seconds=5400,
        allowed=("cutoff",),
        headroom=0.02,
        pins={"checkpointing": ("off",), "micro_batch": (4,)},
    )
    desk.file("autofit.yaml", "memory: 1GiB\n")
    with pytest.raises(UsageError, match=r"autofit\.yaml has an unknown key 'memory'"):
        options.read({})


def test_units():
    assert [parse_size(text) for text in ("20GiB", "1.5 g", "20GB", "512mib")] == [
        20 * 2**30,
        3 * 2**29,
        2 * 10**10,
        2**29,
    ]
    assert [parse_duration(text) for text in ("90s", "1h30m", "1-00:00:01", "2 min")] == [90, 5400, 86401, 120]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.text("0159.:- gGibBmhsdne²", max_size=10), st.sampled_from([parse_size, parse_duration]))
def test_any_text_is_a_positive_amount_or_refused(text, parse):
    try:
        assert 0 < parse(text) < float("inf")
    except UsageError as error:
        assert repr(text) in str(error)


def test_help_and_reuse_import_nothing_heavy():
    modules = "import sys, autofit.cli.main, autofit.cli.task, autofit.tuning.tune; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", modules], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "optuna", "rich", "numpy", "accelerate"} & set(loaded)
