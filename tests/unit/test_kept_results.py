"""Which stored result answers which job, and that none is lost."""

import json
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from autofit.cli.main import main
from autofit.core.errors import NotTunedError, UsageError
from autofit.core.options import Options
from autofit.core.result import Status
from autofit.store import contents, places, relatives
from autofit.store.reads import Reads, sizes_in, stamp_of
from autofit.tuning import reuse
from autofit.tuning.context import Context
from tests.unit.results import CONFIG, JOB, SPLIT, git, reused, store

GiB = 2**30


@pytest.fixture(autouse=True)
def config(desk):
    desk.file("x.yaml", CONFIG)


def files(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}


def why_not(desk, line=JOB, **options):
    with pytest.raises(NotTunedError) as refusal:
        reused(desk, line, **options)
    return str(refusal.value)


def test_every_kind_of_hardware_keeps_its_result_and_report(desk):
    for size in range(1, 13):
        folder = store(desk, options={"memory_limit_bytes": size * GiB}, samples_per_second=100 + size)
    for size in (1, 12, 5):
        assert reused(desk, memory_limit_bytes=size * GiB).samples_per_second == 100 + size
        assert folder.read_result().samples_per_second == 100 + size
        assert f"{100 + size} samples/s" in folder.report.read_text()
    assert len(list(folder.path.glob("earlier/*.json"))) == 12
    assert len(list(folder.path.glob("reads/*.json"))) == 12


def test_of_two_results_for_one_job_the_newer_is_used(desk):
    for day in (1, 2):
        store(desk, samples_per_second=day, tuned_at=f"2026-01-0{day}T00:00:00+00:00")
    store(desk, options={"memory_limit_bytes": GiB})
    assert reused(desk).samples_per_second == 2


@pytest.mark.parametrize("status", [Status.JOB_FAILED, Status.NOTHING_FITS])
def test_a_tuning_that_vets_nothing_leaves_the_vetted_files_as_they_are(desk, status):
    folder = store(desk)
    before = files(folder)
    small = {"memory_limit_bytes": GiB}
    store(desk, knobs={"cutoff": 8}, options=small, status=status, changes_training=["cutoff"])
    assert before.items() <= files(folder).items()
    assert folder.unvetted.read_result().status is status
    assert reused(desk).knobs["micro_batch"] == 2
    if status is Status.NOTHING_FITS:
        assert "max_length: 8" in (folder.unvetted.path / "config/x.yaml").read_text()
        assert reused(desk, allowed=("cutoff",), **small).knobs["cutoff"] == 8
        assert not folder.unvetted.path.exists()
        assert reused(desk).knobs["cutoff"] == 64


def test_a_result_is_not_used_once_nothing_was_found_to_fit_the_same_job(desk):
    folder = store(desk, tuned_at="2026-01-01T00:00:00+00:00")
    for name in ("y", "z"):
        desk.file(f"{name}.yaml", CONFIG)
    reused(desk, "python t.py --config y.yaml")
    store(desk, status=Status.NOTHING_FITS)
    for name in ("x", "y", "z"):
        assert "is not vetted (nothing allowed fits)" in why_not(desk, f"python t.py --config {name}.yaml")
    assert not folder.run_script.exists()
    assert len(list(folder.path.glob("earlier/*.json"))) == 1


def test_a_copy_follows_a_newer_result_for_the_same_job(desk):
    store(desk, tuned_at="2026-01-01T00:00:00+00:00")
    desk.file("y.yaml", CONFIG)
    assert reused(desk, "python t.py --config y.yaml").knobs["micro_batch"] == 2
    store(desk, knobs={"micro_batch": 1, "accumulation": 8})
    assert reused(desk, "python t.py --config y.yaml").knobs["micro_batch"] == 1


def test_a_reuse_changes_no_tracked_file_whatever_the_hash_seed_and_the_python_path(desk):
    desk.file("x.yaml", CONFIG + "".join(f"data_{name}: {name}.txt\n" for name in "abc"))
    for name in "abc":
        desk.file(f"{name}.txt", name)
    store(desk)
    for line in ("init -q", "add .", "commit -qm result"):
        git(line)
    for seed in "12":
        env = {**desk.env, "PYTHONHASHSEED": seed, "PYTHONPATH": f"/library/{seed}"}
        command = [sys.executable, "-m", "autofit", "tune", "--no-tune", "--", sys.executable, *JOB.split()[1:]]
        subprocess.run(command, env=env, check=True)
        assert git("status -s") == ""


def test_a_git_merge_keeps_the_results_of_both_sides(desk):
    for line in ("init -q -b first", "add .", "commit -qm job", "branch second"):
        git(line)
    for size, branch in enumerate(("first", "second"), 1):
        git(f"checkout -q {branch}")
        git("clean -qfdx")
        folder = store(desk, options={"memory_limit_bytes": size * GiB}, samples_per_second=size)
        git("add .")
        git("commit -qm result")
    with pytest.raises(subprocess.CalledProcessError):
        git("merge first")
    with pytest.raises(UsageError, match="has a merge conflict") as refusal:
        reused(desk)
    git(refusal.value.hint.split("`")[1].removeprefix("git "))
    assert [reused(desk, memory_limit_bytes=size * GiB).samples_per_second for size in (1, 2)] == [1, 2]
    assert not list(folder.path.glob("config-*"))


def test_an_edited_copy_is_told_by_run_sh_and_never_overwritten(desk):
    folder = store(desk).path
    desk.file(folder / "config/x.yaml", "learning_rate: 7\n")
    assert "config/x.yaml is not as autofit wrote it" in run_sh(folder).stderr
    reused(desk)
    assert (folder / "config-edited-1/x.yaml").read_text() == "learning_rate: 7\n"
    assert run_sh(folder).stderr == ""


def test_digests_with_the_configs_name_in_them_still_hold(desk):
    desk.file("x.yaml", CONFIG + "max_steps: 5\n")
    folder = store(desk, tuned_at="")
    stored = json.loads(folder.result_file.read_text())
    folder.result_file.write_text(json.dumps(stored | {"schedule": contents.digest([("x.yaml: max_steps", 5)])}))
    desk.file("x.yaml", CONFIG + "max_steps: 6\n")
    assert why_not(desk).endswith("the loop's length or warm-up")
    desk.file("x.yaml", CONFIG + "max_steps: 5\n")
    assert reused(desk).knobs["micro_batch"] == 2


def test_an_allowance_for_part_of_a_proposal_is_told(desk):
    knobs = {"cutoff": 8, "optimizer": "8bit"}
    folder = store(desk, knobs=knobs, status=Status.NOTHING_FITS, changes_training=knobs)
    told = []
    assert (
        reuse.best_match(Context(desk.job(JOB), Options(allowed=("cutoff",))), folder.read_result(), told.append)
        is None
    )
    assert "changes optimizer as well as cutoff" in told[0]
    assert told[0].endswith("add --allow optimizer")
    assert reused(desk, allowed=("cutoff", "optimizer")).changes_training == ["cutoff", "optimizer"]


@pytest.mark.parametrize("out", [None, "one", "runs/{}"])
def test_a_sweep_of_copies_needs_no_trial(desk, out):
    store(desk, options={"out": out and Path(out.format("first"))})
    for number in range(3):
        desk.file(f"sweep/{number}.yml", CONFIG.replace("1e-4", f"{number}e-5") + f"output_dir: out{number}\nseed: 3\n")
        result = reused(desk, f"python t.py --config sweep/{number}.yml", out=out and Path(out.format(number)))
        written = Path(result.command[-1]).read_text()
        assert f"learning_rate: {number}e-5" in written
        assert "per_device_train_batch_size: 2" in written


def test_jobs_of_a_sweep_that_start_together_take_turns(desk):
    order = []
    waits = threading.Event()

    def second():
        with relatives.turn(Path("runs/b"), "job", waits.set):
            order.append("second")

    desk.file("runs/a/x", "")
    with relatives.turn(Path("runs/a"), "job", pytest.fail), relatives.turn(Path("runs/c"), "other", pytest.fail):
        (thread := threading.Thread(target=second)).start()
        assert waits.wait(30)
        order.append("first")
    thread.join()
    assert (order, os.listdir("runs")) == (["first", "second"], ["a"])


@pytest.mark.parametrize(
    ("text", "options", "told"),
    [
        (CONFIG.replace("64", "65"), {}, "y.yaml: max_length (64 → 65)"),
        (CONFIG + "lora_rank: 4\n", {}, "y.yaml: lora_rank (not set → 4)"),
        (CONFIG, {"memory_limit_bytes": 5}, "--memory-limit (not set → 5 bytes)"),
        (CONFIG, {"pins": {"micro_batch": (1, 2)}}, "--pin (not set → micro_batch=1,2)"),
        (CONFIG, {"headroom": 0.1}, "--headroom (5 → 10)"),
        # The tuned micro-batch alone is a quarter of the global batch.
        (CONFIG.replace("size: 8", "size: 2"), {}, "y.yaml: per_device_train_batch_size (8 → 2)"),
    ],
)
def test_no_tune_names_what_differs_and_writes_nothing(desk, text, options, told):
    folder = store(desk)
    desk.file("y.yaml", text)
    assert why_not(desk, "python t.py --config y.yaml", **options).endswith(f"from that in {folder} in {told}")
    assert os.listdir("autofit-runs") == [folder.path.name]


def test_no_tune_has_a_status_of_its_own_and_starts_no_job(desk, capsys):
    desk.file("t.py", "open('started', 'w')")
    for job in (f"{sys.executable} t.py", f"{sys.executable} -I t.py"):
        assert main(shlex.split(f"launch --no-tune -- {job}")) == 6
    assert "there is none in autofit-runs/" in capsys.readouterr().err
    assert main(["tune", "--no-tune", "--retune", "t.py"]) == 2
    assert sorted(os.listdir()) == ["t.py", "x.yaml"]


def test_two_configs_with_one_name_both_count(desk):
    line = "python t.py a/x.yaml b/x.yaml"
    desk.file("a/x.yaml", "size: 1\n")
    desk.file("b/x.yaml", CONFIG + "size: 1\n")
    store(desk, line)
    desk.file("a/x.yaml", "size: 2\n")
    assert why_not(desk, line).endswith("x.yaml: size (1 → 2)")


def changes(desk, reads, line=JOB):
    return [change.what for change in reads.changes(desk.job(line), ())]


def reads_of(desk, *paths, **fields):
    stamps = {str(path): stamp_of(str(path), hashed=True) for path in paths}
    own = {"python": os.path.dirname(sys.executable), "own_folders": places.own_folders(desk.env), **fields}
    return Reads(files=stamps, **own)


def test_a_copy_beside_other_data_is_another_job(desk):
    for name, rows in {"a": "short", "b": "short", "c": "longer"}.items():
        desk.file(f"{name}/x.yaml", CONFIG)
        desk.file(f"{name}/data/rows.txt", rows)
    reads = reads_of(desk, "a/data/rows.txt", configs=["a/x.yaml"])
    found = [changes(desk, reads, f"python t.py --config {name}/x.yaml") for name in "abc"]
    assert found == [[], [], ["the contents of a/data/rows.txt"]]


def test_another_users_hub_cache_counts_once_it_has_the_model(desk):
    ref = "hub/models--org--model/refs/main"
    desk.file(f"no-home/{ref}", "revision 1")
    reads = reads_of(desk, desk.path / "no-home" / ref)
    desk.env["HF_HOME"] = str(desk.path / "other")
    assert changes(desk, reads) == []
    desk.file(f"other/{ref}", "revision 1")
    assert changes(desk, reads) == []
    desk.file(f"other/{ref}", "revision 2")
    assert len(changes(desk, reads)) == 1


def test_a_file_in_the_tuners_home_must_be_in_the_readers(desk):
    desk.env["HOME"] = str(desk.path / "tuner")
    desk.file("tuner/.data/length", "16")
    reads = reads_of(desk, desk.path / "tuner/.data/length")
    desk.env["HOME"] = str(desk.path / "reader")
    assert len(changes(desk, reads)) == 1
    desk.file("reader/.data/length", "16")
    assert changes(desk, reads) == []


def test_a_large_file_counts_by_its_date_only_where_it_was(desk, monkeypatch):
    for name in ("first", "clone"):
        desk.file(f"{name}/t.py", "")
        desk.file(f"{name}/weights", "start")
        os.truncate(f"{name}/weights", contents.WHOLE_BYTES + 1)
    monkeypatch.chdir("first")
    reads = reads_of(desk, "weights")
    os.utime("weights", (1, 1))
    assert changes(desk, reads, "python t.py") == ["the contents of weights"]
    monkeypatch.chdir("../clone")
    assert changes(desk, reads, "python t.py") == []
    with open("weights", "r+") as file:
        file.write("other")
    assert changes(desk, reads, "python t.py") == ["the contents of weights"]


def test_another_environment_is_the_same_if_its_packages_are(desk):
    for name in ("theirs", "mine"):
        desk.file(f"{name}/library/__init__.py", "version = 1")
    package = str(desk.path / "theirs/library")
    sizes = {package: sizes_in(package, ["/__init__.py"])}
    reads = reads_of(desk, python="/theirs/bin", installed={package: ["/__init__.py"]}, installed_sizes=sizes)
    assert changes(desk, reads) == ["the installed library"]
    desk.env["PYTHONPATH"] = "mine"
    assert changes(desk, reads) == []
    desk.file("mine/library/__init__.py", "version = 10")
    assert changes(desk, reads) == ["the installed library"]


def test_a_users_own_variables_count_only_if_the_script_reads_them(desk):
    names = ("HF_HOME", "LD_LIBRARY_PATH", "HF_HUB_OFFLINE", "DATA_DIR", "NCCL_ALGO")
    reads = reads_of(desk, variables=dict.fromkeys(names, "another value"))
    assert changes(desk, reads) == ["the variable DATA_DIR", "the variable NCCL_ALGO"]
    reads.script_variables = ["HF_HOME"]
    assert changes(desk, reads)[0] == "the variable HF_HOME"


def program(desk, folder):
    desk.file(f"{folder}/torchrun", f'#!/bin/sh\necho "{folder} $CUDA_VISIBLE_DEVICES $*"\n')
    os.chmod(f"{folder}/torchrun", 0o755)
    return str(desk.path / folder)


def run_sh(folder, *first_on_path):
    env = {"PATH": os.pathsep.join([*first_on_path, os.defpath])}
    return subprocess.run([folder / "run.sh"], env=env, capture_output=True, text=True)


def test_run_sh_takes_the_readers_environment_and_the_tuners_only_for_want_of_one(desk):
    tuners, passed_over, readers = (program(desk, name) for name in ("tuners", "system", "readers"))
    desk.env |= {"PATH": f"{tuners}:{passed_over}", "CUDA_VISIBLE_DEVICES": "2,3"}
    folder = store(desk, f"{tuners}/torchrun --nproc_per_node 2 {desk.path}/t.py --config x.yaml").path
    assert str(desk.path) not in (folder / "run.sh").read_text()
    ran = run_sh(folder, readers, passed_over)
    assert ran.stdout.startswith(f"readers 2,3 --nproc_per_node 2 {desk.path}/t.py")
    assert ran.stderr == f"run.sh: note: this is {readers}/torchrun, and the job was vetted with {tuners}/torchrun\n"
    assert [run_sh(folder, *path).stdout.split()[0] for path in ((), (passed_over,), (tuners,))] == ["tuners"] * 3
    subprocess.run(["shellcheck", folder / "run.sh"], check=True)


@pytest.mark.parametrize("name", ["x.yaml", "it's $(a) *.yaml"])
def test_run_sh_warns_when_its_config_has_changed(desk, name, capfd):
    desk.file(name, CONFIG)
    folder = store(desk, f"python t.py --config {shlex.quote(name)}").path
    assert run_sh(folder).stderr == ""
    main(["show", "--diff"])
    git("apply", input=capfd.readouterr().out.encode())
    assert run_sh(folder).stderr == ""
    desk.file(name, CONFIG.replace("1e-4", "5e-5"))
    ran = run_sh(folder)
    assert (ran.returncode, ran.stderr.startswith(f"run.sh: warning: {name} has changed")) == (0, True)


def test_a_config_with_a_secret_is_not_committed_and_run_sh_says_how_to_get_it(desk):
    secret = "hf_" + "aB3dE6gH9" * 4
    folder = store(desk)
    git("init -q")
    for text in (CONFIG, CONFIG + f"hub_token: {secret}\n"):  # git tracks the copy's path before it has the secret
        desk.file("x.yaml", text)
        reused(desk)
        git("add autofit-runs")
        git("commit -qm result")
    assert secret in (folder.path / "config/x.yaml").read_text()
    assert secret not in git("log -p")
    stale = folder.local_script.read_text()
    store(desk, knobs={"micro_batch": 1, "accumulation": 8})
    git("add autofit-runs")
    git("commit -qm another")
    folder.local_script.write_text(stale)  # as a colleague has it after `git pull`
    assert run_sh(folder.path).returncode == 2
    git("clean -qfdx autofit-runs")
    ran = run_sh(folder.path)
    assert (ran.returncode, "holds a secret" in ran.stderr) == (2, True)
    reused(desk)
    assert (run_sh(folder.path, os.path.dirname(sys.executable)).returncode, git("status -s autofit-runs")) == (0, "")


def test_a_users_gitignore_in_the_folder_stays(desk):
    desk.file("mine/.gitignore", "*.bin\n")
    store(desk, options={"out": Path("mine")})
    assert Path("mine/.gitignore").read_text() == "*.bin\n"


def test_the_list_has_each_job_and_hardware(desk, capsys):
    folder = store(desk, tuned_at="2020-01-01T00:00:00+00:00", device="cpu")
    store(desk, options={"memory_limit_bytes": GiB}, samples_per_second=3, device="cpu")
    failed = store(desk, "python t.py", status=Status.JOB_FAILED, device="cpu")
    desk.file("autofit-runs/z/result.json", "{")
    capsys.readouterr()
    assert main(["show", "autofit-runs", "--json"]) == 0
    rows = [(row["folder"], row["hardware"], row["status"]) for row in json.loads(capsys.readouterr().out)]
    assert rows == [
        (str(failed), "CPU", "job_failed"),
        (str(folder), "CPU, held to 1.00 GiB", "vetted"),
        (str(folder), "CPU", "vetted"),
        ("autofit-runs/z", "", "damaged"),
    ]
    main(["show", "autofit-runs"])
    kept = capsys.readouterr().out.splitlines()[3].split()
    assert (kept[2:5], int(kept[5]) > 2000, kept[6]) == (["vetted,", "kept", "12.5"], True, "days")


def test_show_prints_the_result_that_was_used_last(desk, capsys):
    folder = store(desk)
    for path in (folder.result_file, folder.path / ".lock"):
        os.utime(path, (1, 1))
    other = store(desk, "python t.py", samples_per_second=77)
    for path in (other.result_file, other.path / ".lock"):
        os.utime(path, (2, 2))
    for speed in ("77", "12.5"):
        main(["show"])
        assert f"{speed} samples/s" in capsys.readouterr().out
        reused(desk)


def test_clean_keeps_results_and_what_is_in_use(desk, capsys):
    folder = store(desk)
    store(desk, options={"memory_limit_bytes": GiB}, knobs=SPLIT | {"checkpointing": "on"})
    kept = {path: text for path, text in files(folder).items() if "cache" not in path.parts}
    for number in (1, 2, 3):
        desk.file(f"{folder}/trials/{number}/trial.json", "{}")
    desk.file("autofit-runs/mine/trials/1/trial.json", "{}")
    folder.lock(on_wait=pytest.fail)
    assert (main(["clean"]), "is being tuned" in capsys.readouterr().err) == (0, True)
    folder.unlock()
    main(["clean", "--dry-run"])
    assert "would remove 3 trials" in capsys.readouterr().out
    desk.file(f"{folder}/trainings/a/record.json", '{"trials": [2]}')
    main(["clean"])
    assert os.listdir(folder.path / "trials") == ["2"]
    os.remove(folder.path / "trainings/a/record.json")
    main(["clean", str(folder)])
    assert files(folder) == kept
    assert os.path.exists("autofit-runs/mine/trials/1/trial.json")
    assert reused(desk).knobs["checkpointing"] == "off"
    assert main(["clean", "autofit-runs/mine"]) == 2
