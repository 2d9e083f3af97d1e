"""`show --diff`, and that a job which has taken on the tuned values needs no trial."""

import os
import re
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autofit.cli.main import main
from autofit.core.edits import Edits, FileEdit, KeyEdit
from autofit.core.errors import NotTunedError
from autofit.core.trial import Verdict
from autofit.store import patch
from autofit.store.contents import digest
from tests.unit.frameworks import COMMANDS, CONFIGS, install
from tests.unit.results import CONFIG, JOB, SPLIT, git, reused, store

TUNED = CONFIG.replace("size: 8", "size: 2").replace("steps: 1", "steps: 4")


def shown(capfd, *words, expect=0):
    capfd.readouterr()
    assert main(["show", "--diff", *map(str, words)]) == expect
    return capfd.readouterr()


def apply(capfd, *words):
    printed = shown(capfd, *words)
    git("apply --allow-empty", input=printed.out.encode())
    return printed.err


def as_told(desk, line, remarks):
    """Sets the variables that the patch's remarks name, and gives the command as they want it."""
    desk.env |= re.findall(r"export (\w+)=(.*)", remarks)
    for old, new in re.findall("replace `(.*)` by `(.*)`", remarks):
        line = line.replace(old, new)
    for old in re.findall("drop `(.*)`", remarks):
        line = line.replace(old, "")
    for new, following in re.findall("put `(.*?)` (?:before `(.*)`|at the end)", remarks):
        line = line.replace(following, f"{new} {following}") if following else f"{line} {new}"
    return line


@pytest.mark.parametrize("sharding", ["none", "zero3", "fsdp_full"])
@pytest.mark.parametrize("line", COMMANDS)
def test_the_patched_job_is_the_tuned_one_and_needs_no_trial(desk, capfd, line, sharding):
    install(desk).file("x.yaml", CONFIGS[COMMANDS[line]])
    knobs = {**SPLIT, "sharding": sharding, "cutoff": 1024}
    folder = store(desk, line, knobs, {"allowed": ("cutoff",)}, changes_training=["cutoff"], costs=["shorter"])
    remarks = apply(capfd)
    assert "# This changes the training: shorter" in remarks
    shutil.move(folder.path, "autofit-runs/moved")  # the patched job names none of autofit's files
    line = as_told(desk, line, remarks)
    patched, tuned = (yaml.safe_load(Path(path).read_text()) for path in ("x.yaml", "autofit-runs/moved/config/x.yaml"))
    assert patched.keys() == tuned.keys()
    for key, value in patched.items():
        if value != tuned[key]:  # it names a file
            assert Path(value).read_text() == Path("autofit-runs/moved/config", Path(tuned[key]).name).read_text()
    desk.file("x.yaml", Path("x.yaml").read_text().replace("1e-4", "5e-5"))
    result = reused(desk, line)
    assert knobs.items() <= result.as_given.candidate.items()
    assert (result.as_given.verdict, result.changes_training) == (Verdict.FITS, [])


def test_what_is_in_no_file_is_named_and_autofit_still_sets_it(desk, capfd):
    desk.file("x.yaml", CONFIG)
    line = f"{JOB} --gradient_checkpointing false"
    store(desk, line, {**SPLIT, "allocator": "expandable", "checkpointing": "on"}, memory_fraction=0.5)
    remarks = apply(capfd).splitlines()
    assert (
        remarks[1] == "#   in the command, replace `--gradient_checkpointing false` by `--gradient_checkpointing true`"
    )
    name, _, value = remarks[2].removeprefix("#   export ").partition("=")
    assert "expandable_segments:True" in value
    assert Path("x.yaml").read_text() == TUNED
    result = reused(desk, line)
    assert (result.env[name], result.command[-1]) == (value, "true")
    assert (result.as_given.candidate.micro_batch, result.as_given.candidate.checkpointing) == (2, "off")
    assert "No file needs a change" in apply(capfd)
    desk.env[name] = value
    assert reused(desk, line.replace("false", "true")).as_given.verdict is Verdict.FITS


@pytest.mark.parametrize("way", ["copied", "named"])
def test_the_tuned_file_itself_needs_no_trial_and_its_files_stay(desk, way):
    desk.file("x.yaml", CONFIG)
    config = store(desk, knobs={**SPLIT, "sharding": "zero2"}).path / "config"
    before = {path: path.read_text() for path in config.iterdir()}
    if way == "copied":
        shutil.copy(config / "x.yaml", "x.yaml")
    result = reused(desk, JOB if way == "copied" else f"python t.py --config {config}/x.yaml")
    assert result.as_given.candidate == result.candidate
    if way == "copied":
        desk.file("x.yaml", Path("x.yaml").read_text().replace("1e-4", "5e-5"))
        assert "5e-5" in Path(reused(desk).command[-1]).read_text()
    assert {path: path.read_text() for path in config.iterdir()} == before


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (TUNED.replace("64", "128"), {}),
        (TUNED.replace("steps: 4", "steps: 8"), {}),
        (TUNED, {"allowed": ("quantization",)}),
        (TUNED, {"pins": {"micro_batch": (1,)}}),
        (TUNED, {"global_batch": 64}),
    ],
)
def test_tuned_values_do_not_hide_another_change(desk, text, options):
    desk.file("x.yaml", CONFIG)
    store(desk)
    desk.file("x.yaml", text)
    with pytest.raises(NotTunedError):
        reused(desk, **options)


def test_an_adopted_result_comes_back_as_it_was_after_other_hardware(desk):
    for turn in range(8):  # the kept files' names are random
        desk.file("x.yaml", CONFIG + f"turn: {turn}\n")
        store(desk)
        desk.file("x.yaml", TUNED + f"turn: {turn}\n")
        adopted = reused(desk)
        store(desk, options={"memory_limit_bytes": 2**30})
        assert reused(desk) == adopted


def test_the_patch_is_for_the_file_as_it_is_today(desk, capfd):
    desk.file("x.yaml", CONFIG)
    store(desk)
    desk.file("x.yaml", "# new\n" + CONFIG.replace("1e-4", "5e-5"))
    assert "x.yaml has changed since" in apply(capfd)
    assert Path("x.yaml").read_text() == "# new\n" + TUNED.replace("1e-4", "5e-5")
    desk.file("x.yaml", CONFIG.replace("size: 8", "size: 16"))
    assert "x.yaml has had another per_device_train_batch_size" in shown(capfd, expect=2).err


def test_a_config_above_the_working_folder_is_patched_and_one_outside_the_project_is_copied(desk, capfd, monkeypatch):
    desk.file("repo/configs/x.yaml", CONFIG)
    desk.file("repo/src/t.py", "")
    desk.file("outside/x.yaml", CONFIG)
    git("init -q repo")
    monkeypatch.chdir("repo/src")
    inside, outside = (
        store(desk, f"python t.py --config {path}") for path in ("../configs/x.yaml", "../../outside/x.yaml")
    )
    assert f"# Apply this in {desk.path}/repo\n" in shown(capfd, inside).out
    assert "by `--config t-x.yaml`" in apply(capfd, outside)
    assert "holds 2 results" in shown(capfd, expect=2).err
    monkeypatch.chdir("..")
    apply(capfd, inside.path)
    assert [Path(path).read_text() for path in ("configs/x.yaml", "src/t-x.yaml", "../outside/x.yaml")] == [
        TUNED,
        TUNED,
        CONFIG,
    ]


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    name=st.text("a b\"'\\é\t$-", min_size=1, max_size=5),
    start=st.sampled_from(["", "\ufeff", "# --- a/x\n"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    ends_line=st.booleans(),
)
def test_git_takes_the_patch_for_a_file_as_people_save_it(desk, name, start, newline, ends_line):
    def saved(size):
        return (f"{start}seed: 1\nsize: {size}" + "\n" * ends_line).replace("\n", newline).encode()

    path = Path(f"{name}.yaml")
    path.write_bytes(saved(8))
    keys = [KeyEdit(keys=("size",), value=2, before=digest(8))]
    files = [FileEdit(path=str(path), keys=keys), FileEdit(path=f"{name}-new.yaml", new_text="a: 1\n")]
    git("apply --whitespace=nowarn", input=patch.make(Edits(working_folder=".", files=files), desk.path).diff.encode())
    assert (path.read_bytes(), yaml.safe_load(Path(f"{name}-new.yaml").read_text())) == (saved(2), {"a": 1})
    os.remove(f"{name}-new.yaml")
