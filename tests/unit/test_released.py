"""What earlier commits promised and stored still holds. stored/record.sh and stored/surface.py made the data."""

import html
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import autofit
from autofit.cli.main import main
from autofit.core.options import Options
from autofit.job.job import Job
from autofit.store import fingerprint
from autofit.store.files import as_json
from autofit.store.folder import ResultFolder
from autofit.tuning import write_out
from autofit.tuning.context import Context
from tests.project import ROOT, Project, cpu_environment

STORED = ROOT / "tests/unit/stored"
COMMITS = ["70fef93", "56d8a25", "2ce1d73"]
FOLDERS = [*(f"{commit}/{case}" for commit in COMMITS for case in ("vetted", "proposal")), "56d8a25/sharded"]
VETTED_JOB = "python habits.py --max_steps 12"


def read(path):
    return json.loads(path.read_text())


def lost(stored, opened, path=""):
    """Where `opened` lacks a key of `stored`, or has another value for it. It may have more keys."""
    if isinstance(stored, dict) and isinstance(opened, dict):
        found = [f"{path}.{key}" for key in stored.keys() - opened.keys()]
        for key in stored.keys() & opened.keys():
            found += lost(stored[key], opened[key], f"{path}.{key}")
        return found
    if isinstance(stored, list) and isinstance(opened, list) and len(stored) == len(opened):
        return [place for pair in zip(stored, opened, strict=True) for place in lost(*pair, f"{path}[]")]
    if stored == opened:
        return []
    return [f"{path}: {stored!r} became {opened!r}"]


def project_with(folder, tmp_path):
    """The project in which that folder was written."""
    project = Project(tmp_path / "project", cpu_environment())
    shutil.copytree(STORED / "project", project.path, dirs_exist_ok=True)
    shutil.copytree(STORED / folder, project.path / "result")
    return project


def context_of(line, **options):
    return Context(Job([sys.executable, *shlex.split(line)[1:]], {}, {}), Options(out=Path("result"), **options))


def test_every_released_command_flag_key_and_name_is_still_there():
    today = subprocess.check_output([sys.executable, STORED / "surface.py"], env=cpu_environment(), text=True)
    released = (STORED / "56d8a25/surface.txt").read_text()
    assert set(released.splitlines()) - set(today.splitlines()) == set()


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_stored_result_opens_whole(folder, capsys):
    stored = read(STORED / folder / "result.json")
    jsonschema.validate(stored, read(ROOT / "autofit/result.schema.json"))
    result = autofit.read_result(STORED / folder)
    assert (result.status, result.knobs) == (autofit.Status(stored["status"]), stored["knobs"])
    assert lost(stored, json.loads(as_json(result))) == []

    assert main(["show", str(STORED / folder), "--json"]) == 0
    shown = capsys.readouterr()
    assert lost(stored, json.loads(shown.out)) == []
    assert shown.err == ""  # a seal that no longer matched would be told here


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_stored_result_is_shown_with_its_changes_and_figures(folder, capsys):
    stored = read(STORED / folder / "result.json")
    assert main(["show", str(STORED / folder)]) == 0
    shown = capsys.readouterr().out
    config, given = (stored["proposals"] or [stored])[0], stored["as_given"]["candidate"]
    changes = [f"{knob} {given[knob]} → {value}" for knob, value in config["knobs"].items() if value != given[knob]]
    assert changes
    figures = [f"{config['tokens_per_second']:,.0f} tokens/s", ", ".join(config["checked"]), *config["costs"]]
    assert [text for text in (*changes, *figures, *config.get("accept", ())) if text not in shown] == []


def test_stored_folders_are_listed_and_stay_whole_when_cleaned(tmp_path, capsys):
    runs = shutil.copytree(STORED / "56d8a25", tmp_path / "runs")
    assert main(["clean", str(runs)]) == 0
    assert list(runs.glob("*/trials")) == []
    capsys.readouterr()
    assert main(["show", str(runs), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["status"] for row in rows] == ["nothing_fits", "vetted", "vetted"]
    assert rows[2]["hardware"] == "CPU, held to 7.00 MiB"
    for name in ("result.json", "run.sh"):
        assert (runs / "vetted" / name).read_bytes() == (STORED / "56d8a25/vetted" / name).read_bytes()


@pytest.mark.parametrize("folder", FOLDERS)
def test_stored_trials_and_state_open_whole(folder):
    stored = [read(path) for path in sorted((STORED / folder).glob("trials/*/trial.json"))]
    assert len(stored) == read(STORED / folder / "result.json")["launches"]
    for trial in stored:  # the sandbox leaves no such writes, and a result has those of its trials in its notes
        trial.pop("stray_writes", None)
    opened = ResultFolder(STORED / folder)
    assert lost(stored, [json.loads(as_json(trial)) for trial in opened.read_trials(1)]) == []
    assert lost(read(STORED / folder / "state.json"), json.loads(as_json(opened.read_state()))) == []


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if not folder.startswith("2ce1d73")])
def test_the_records_of_stored_trials_make_a_report(folder, tmp_path, monkeypatch):
    project = project_with(folder, tmp_path)
    monkeypatch.chdir(project.path)
    write_out.report(context_of(VETTED_JOB), autofit.read_result("result"), None)
    page = html.unescape(project.read("result/report.html"))
    configs = {json.dumps(outcome["candidate"]) for outcome in project.outcomes()}
    assert page.count("<circle") == len(configs)
    assert "Memory over time" in page and "Where the memory goes" in page
    assert all(f"<title>{phase}</title>" in page for phase in ("load", "step", "save"))


def test_a_job_has_the_digests_that_were_stored_for_it(tmp_path, monkeypatch):
    """Or every stored result would cost a launch. The first two commits had no record of reads, and need one anyway."""
    project = project_with("2ce1d73/vetted", tmp_path)
    monkeypatch.chdir(project.path)
    stored, trial = autofit.read_result("result"), project.trials()[0]
    context = context_of(VETTED_JOB, memory_limit_bytes=7 * 2**20, pins={"micro_batch": (2,)})
    today = context.fingerprint(("habits.py",))
    of_the_job = ("launcher", "script name", "--memory-limit", "contents of habits.py")
    assert [today[part] for part in of_the_job] == [stored.fingerprint[part] for part in of_the_job]
    assert fingerprint.digest(stored.fingerprint) == trial["fingerprint"]
    assert fingerprint.schedule(context.job, stored.facts) == stored.schedule
    assert fingerprint.length(context.job) == trial["length"]
    assert context.options.steering() == stored.steering


@pytest.mark.parametrize("commit", [pytest.param("70fef93", marks=pytest.mark.slow), "56d8a25"])
def test_a_tuning_confirms_the_stored_winner_and_keeps_the_stored_trials(commit, tmp_path):
    project = project_with(f"{commit}/vetted", tmp_path)
    stored, trials = read(project.path / "result/result.json"), project.trials()
    line = f"--memory-limit 7MiB --pin micro_batch=2 -- {VETTED_JOB}"
    result = project.autofit(f"tune {line}").result
    assert (result["status"], result["knobs"]) == ("vetted", stored["knobs"])
    assert lost(stored["as_given"], result["as_given"]) == []
    assert project.trials()[: len(trials)] == trials
    assert [trial["request"]["purpose"] for trial in project.trials()[len(trials) :]] == ["confirm", "split_check"]
    assert "--batch_size 2 --grad_accum 16" in project.read("result/run.sh")
    assert [] in [lost(stored, read(kept)) for kept in project.path.glob("result/earlier/*.json")]
    assert "reusing" in project.autofit(f"tune {line}").err
