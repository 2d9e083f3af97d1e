"""A trial changes none of the user's files, whoever writes, and the sandbox's failures are never the job's."""

import functools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from autofit.run.sandbox import landlock
from autofit.run.sandbox.files import free_bytes
from tests.project import MiB, wait_until

TIERS = ("overlay", "landlock", "python")
# An ordinary user without capabilities, who still reaches the interpreter wherever root has installed it.
AS_USER = ("unshare", "--map-user=4321", "--map-group=4321") if os.geteuid() == 0 else ()
WITH_MOUNTS = ("unshare", "--mount") if os.geteuid() == 0 else ("unshare", "--mount", "--map-root-user")
PREAMBLE = "import os, pathlib, shutil, sqlite3, subprocess, sys, tempfile\n"


@functools.cache
def has_overlay():
    mount = "mkdir l u w && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w,userxattr overlay l && rmdir w/work"
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(["unshare", "-Urm", "sh", "-c", mount], cwd=folder, capture_output=True).returncode == 0


def need(*tiers):
    if ("overlay" in tiers and not has_overlay()) or ("landlock" in tiers and landlock.version() < 3):
        pytest.skip(f"this kernel lacks {' or '.join(tiers)}")


def state(project):
    """Of all that is beside the project too."""
    paths = (path for path in project.path.parent.rglob("*") if not {"result", "scratch"} & set(path.parts))
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime) for path in paths}


def tune(project, script, arguments="", *, tier="", through=(), expect=2, **env):
    """Gives the result and the log of a script that never trains, once it is shown to have changed nothing."""
    need(tier or "overlay")
    project.write("job.py", PREAMBLE + script + "\nprint('reached the end')\n")
    before = state(project)
    command = [*through, *project.command(f"tune -- python job.py {arguments}")]
    ran = project.run(command, expect, AUTOFIT_SANDBOX=tier, **env)
    assert state(project) == before
    return ran, project.read("result/trials/1/log.txt")


def passes(project, script, arguments="", **options):
    ran, log = tune(project, script, arguments, expect=None, **options)
    assert "reached the end" in log and ran.status == 2, log + ran.err
    return ran


def with_mounts(script):
    return (*WITH_MOUNTS, "sh", "-c", f'{script} && exec "$@"', "sh")


BY_PYTHON = """
for folder in (pathlib.Path(sys.argv[2]).resolve(), pathlib.Path(sys.argv[4]), pathlib.Path.home() / ".config"):
    (folder / "last.pt").write_text("trial")
    assert (folder / "last.pt").read_text() == "trial"
assert open("link/last.pt").read() == "trial"
with sqlite3.connect("runs.db") as database:
    database.execute("insert into runs values (2)")
assert sqlite3.connect("runs.db").execute("select count(*) from runs").fetchone() == (2,)
shutil.rmtree("out")
assert not os.path.exists("out/deep/old")
os.makedirs("out")
assert os.listdir("out") == []
os.makedirs("runs/name")
with open(b"diary.txt", "a") as file:
    file.write(" and more")
os.rename("diary.txt", "runs/name/diary.txt")
assert open("runs/name/diary.txt").read() == "kept and more" and "diary.txt" not in os.listdir()
os.rename("data", "data.old")
assert [str(path) for path in pathlib.Path().glob("data*/*")] == ["data.old/rows"]
with tempfile.NamedTemporaryFile("w", delete=False) as file:
    file.write("new")
os.replace(file.name, "job.py")
os.chmod("train.py", 0o600)
os.link("config.yaml", "twin")
open("twin", "w").close()
os.chdir("runs/name")
open("made.py", "w").write("value = 3")
sys.path.insert(0, os.getcwd())
import made, helper
assert made.value == 3 and os.getcwd().endswith("my project/runs/name")
"""


@pytest.mark.parametrize(
    ("tier", "through"), [*((tier, ()) for tier in TIERS), ("overlay", AS_USER), ("landlock", AS_USER)]
)
def test_python_sees_its_own_writes_and_the_user_sees_none(project, tier, through):
    for name in ("../disk/last.pt", "../ckpts/last.pt", "../home/.config/last.pt", "out/deep/old", "diary.txt"):
        project.write(name, "kept")
    project.write("data/rows", "kept")
    project.write("helper.py", "")
    (project.path / "link").symlink_to("../disk")
    create = (
        "import sqlite3; sqlite3.connect('runs.db').executescript('create table runs (n); insert into runs values (1)')"
    )
    project.run([sys.executable, "-c", create])
    arguments = f"--output_dir link --ckpt_root {project.path.parent / 'ckpts'}"
    passes(project, BY_PYTHON, arguments, tier=tier, through=through, HOME=str(project.path.parent / "home"))
    assert json.loads(project.read("result/trials/1/plan.json"))["sandbox"]["tier"] == tier


BY_OTHERS = """
import ctypes
failed = [os.system(line) != 0 for line in ("rm old.pt", "echo x >> diary.txt", "mkdir ../new", "mv out gone")]
failed.append(ctypes.CDLL(None).truncate(b"train.py", 0) != 0)
"""


@pytest.mark.parametrize("through", [(), AS_USER])
@pytest.mark.parametrize(
    ("tier", "claim"),
    [("", "not any(failed) and not os.path.exists('old.pt') and os.listdir('gone')"), ("landlock", "all(failed)")],
)
def test_other_programs_and_compiled_code_are_stopped(project, tier, claim, through):
    for name in ("old.pt", "diary.txt", "out/last.pt"):
        project.write(name, "kept")
    passes(project, f"{BY_OTHERS}\nassert {claim}, failed", tier=tier, through=through)


def test_an_ordinary_user_keeps_their_id_and_gains_no_capability(project):
    script = f"assert os.getuid() == {4321 if AS_USER else os.getuid()}\n"
    passes(project, script + "assert 'CapEff:\\t0000000000000000' in open('/proc/self/status').read()", through=AS_USER)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give folders to others")
def test_folders_under_those_of_other_owners_are_redirected(project):
    for name in ("named", "unnamed"):
        project.write(f"../{name}/alice/last.pt", "kept")
        os.chown(project.path.parent / name, 1234, 1234)
    script = "open('../unnamed/alice/new', 'w')\nassert os.system('rm ../named/alice/last.pt') == 0\n"
    passes(project, script + "assert not os.access('../named', os.W_OK)", "--root ../named/alice", through=AS_USER)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to any group")
def test_files_of_a_project_group_can_be_deleted(project):
    need("landlock")
    project.write("out/last.pt", "kept")
    for name in ("out", "out/last.pt"):
        os.chown(project.path / name, 0, 1234)
    passes(project, "shutil.rmtree('out', ignore_errors=True); os.makedirs('out')", through=AS_USER)


@pytest.mark.parametrize("tier", TIERS)
def test_only_caches_that_hold_nothing_of_the_users_take_real_writes(project, tier):
    need(tier)
    around = project.path.parent
    project.write("../home/.cache/mine/last.pt", "kept")
    targets = [around / "hub/model", around / "kernels/built", around / "home/.cache/mine/last.pt", around / "other"]
    project.write("../hub/README", "")
    project.write("job.py", f"for path in {[*map(str, targets), 'new']}: open(path, 'w').write('trial')")
    caches = {"HF_HOME": around, "TRITON_CACHE_DIR": around / "kernels", "XDG_CACHE_HOME": project.path}
    env = {name: str(path) for name, path in {**caches, "HOME": around / "home"}.items()}
    project.autofit("tune -- python job.py --ckpt_root ~/.cache/mine".replace("~", env["HOME"]), 2, **env)
    assert [path.exists() and path.read_text() for path in targets] == ["trial", "trial", "kept", False]
    assert not (project.path / "new").exists() and os.listdir(around / "home") == [".cache"]


@pytest.mark.parametrize("tier", ["overlay", "landlock"])
def test_sockets_fifos_and_the_temporary_folder_work(project, tier):
    project.write("../tmp/staged", "data")
    os.mkfifo(project.path / "pipe")
    reader = os.open(project.path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    script = """
import multiprocessing.connection, socket
socket.socket(socket.AF_UNIX).connect(sys.argv[1] + "/agent")
os.write(os.open("pipe", os.O_WRONLY | os.O_NONBLOCK), b"hello")
assert open(os.environ["TMPDIR"] + "/staged").read() == "data" and os.system("mktemp") == 0
"""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as agent:
        agent.bind(folder + "/agent")
        agent.listen()
        script += "multiprocessing.connection.Listener(family='AF_UNIX')" * (tier == "landlock")
        passes(project, script, folder, tier=tier, TMPDIR=str(project.path.parent / "tmp"))
    assert os.read(reader, 9) == b"hello"
    os.close(reader)


@pytest.mark.parametrize("tier", TIERS)
def test_a_librarys_bytecode_is_kept(project, tier):
    need(tier)
    project.write("../env/site-packages/library.py", "")
    project.write("job.py", "import sys; sys.path.append('../env/site-packages'); import library")
    project.autofit("tune -- python job.py", 2, AUTOFIT_SANDBOX=tier)
    assert len(list(project.path.parent.glob("env/site-packages/__pycache__/library.*.pyc"))) == 1


def test_a_project_with_a_mount_in_it(project):
    """A user namespace may not overlay it, and the test beforehand finds that."""
    need("landlock")
    project.write("volume/hidden", "")
    through = (*with_mounts("mount -t tmpfs tmpfs volume"), "unshare", "--map-user=4321", "--map-group=4321")
    passes(project, "open('new', 'w'); open('volume/new', 'w')", through=through)
    assert json.loads(project.read("result/trials/1/plan.json"))["sandbox"]["tier"] == "landlock"


def test_a_write_that_overlayfs_cannot_take_is_tried_again_in_the_next_tier(project):
    need("landlock")
    project.write("../team/volume/hidden", "")
    through = (*with_mounts("mount -t tmpfs tmpfs ../team/volume"), "unshare", "--map-user=4321", "--map-group=4321")
    ran = passes(project, "open('../team/new', 'w')", through=through)
    assert "Read-only file system" in ran.err


@pytest.mark.parametrize(
    ("tier", "script"),
    [
        ("landlock", "subprocess.run(['touch', 'made'], check=True)"),
        ("python", "open('made.txt', 'w').close(); subprocess.run(['cat', 'made.txt'], check=True)"),
    ],
)
def test_a_job_that_the_sandbox_breaks_trains_as_given(project, tier, script):
    need(tier)
    project.write("job.py", f"{PREAMBLE}{script}\nopen('trained', 'w')")
    ran = project.autofit("launch -- python job.py", AUTOFIT_SANDBOX=tier)
    assert ran.result["status"] == "unvetted" and f"the {tier} sandbox got in its way" in ran.err
    assert (project.path / "trained").exists()


@pytest.mark.parametrize(
    ("tier", "script"),
    [
        ("overlay", "open('missing/input')"),
        ("overlay", "open('locked/new', 'w')"),
        ("landlock", "open('locked/new', 'w')"),
        ("landlock", "os.system('touch made'); {}['key']"),
        ("landlock", "os.makedirs('runs'); open('runs/missing')"),
    ],
)
def test_a_jobs_own_error_stays_its_own(project, tier, script):
    (project.path / "locked").mkdir(mode=0o555)
    ran, _ = tune(project, script, tier=tier, through=AS_USER, expect=4)
    assert ran.result["launches"] == 1 and "sandbox got" not in ran.err


def test_a_full_scratch_is_named(project):
    through = with_mounts(f"mount -t tmpfs -o size=8m tmpfs {shlex.quote(str(project.scratch))}")
    ran, _ = tune(project, "open('big', 'wb').write(bytes(2**24))", through=through)
    assert ran.result["status"] == "unvetted" and "is full; name another folder with --scratch" in ran.err


def test_free_space_is_known_while_scratch_is_being_removed(tmp_path):
    churn = "import os\nwhile True: os.mkdir('scratch'); os.rmdir('scratch')"
    with subprocess.Popen([sys.executable, "-c", churn], cwd=tmp_path) as remover:
        try:
            wait_until((tmp_path / "scratch").exists, 10, every=0)
            assert all(free_bytes(str(tmp_path / "scratch")) > 0 for _ in range(20_000))
        finally:
            remover.kill()


def test_a_job_that_prints_more_than_the_result_folder_holds_does_not_fill_it(project):
    need("overlay")
    (project.path / "result").mkdir()
    project.write("job.py", "for _ in range(10**5): print('x' * 999)")
    ran = project.run(
        [*with_mounts("mount -t tmpfs -o size=9m tmpfs result"), *project.command("tune -- python job.py")], 2
    )
    assert "it ended without training" in ran.err


def test_a_log_keeps_its_head_and_tail_and_no_secret(project):
    script = "print('first')\nfor _ in range(400): print((os.environ['MY_API_KEY'] + 'x' * 99 + '\\n') * 1000)"
    _, log = tune(project, script, MY_API_KEY="exported-secret")
    assert log.startswith("first\n") and log.endswith("reached the end\n") and len(log) < 5 * MiB
    assert log.count("[autofit cut ") == 1 and "secret" not in log and "export" not in log


def test_nothing_stays_after_sigkill(project):
    project.write("job.py", "import time; open('new', 'w'); print('waiting'); time.sleep(600)")
    before, log = state(project), project.path / "result/trials/1/log.txt"
    with project.start("tune -- python job.py") as tuning:
        wait_until(lambda: log.exists() and "waiting" in log.read_text(), 120)
        tuning.send_signal(signal.SIGKILL)
    project.assert_nothing_left(within=30)
    assert state(project) == before


def test_doctor_names_the_tier_and_a_bad_one_is_refused(project):
    need("overlay")
    doctor = [sys.executable, "-m", "autofit", "doctor"]
    assert project.run([*doctor, "--json"], AUTOFIT_SANDBOX="").result["sandbox"]["tier"] == "overlay"
    text = project.run(doctor, AUTOFIT_SANDBOX="Python").out
    assert "python; it cannot stop writes by compiled code" in text and "AUTOFIT_SANDBOX is python" in text
    assert "did you mean landlock?" in project.run(doctor, 2, AUTOFIT_SANDBOX="landlok").err


PREPARES = """
import json, os, sys
os.makedirs("runs/name")
json.dump(sys.argv, open("runs/name/args.json", "w"))
os.makedirs("snapshots/name")
open("snapshots/name/vocabulary.bin", "w").close()
assert os.path.exists("old.txt") and not os.path.exists("growing")
os.remove("old.txt")
os.mkdir("growing")
unfinished = open("growing/rows.bin", "w")
import safetensors.torch, torch
if not os.path.exists("prepared"):
    print("preparing")
    os.mkdir("prepared")
    torch.save(torch.ones(3), "prepared/features")
    safetensors.torch.save_file({"rows": torch.ones(3)}, "prepared/rows.safetensors")
assert torch.load("prepared/features", mmap=True).sum() == 3
assert safetensors.torch.load_file("prepared/rows.safetensors")["rows"].sum() == 3
import accelerate
accelerator, model = accelerate.Accelerator(), torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.rand(4000, 4), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01), loader)
for batch in loader:
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("tier", ["overlay", pytest.param("landlock", marks=pytest.mark.slow)])
def test_data_is_prepared_once_and_run_folders_are_made_anew(project, tier):
    need(tier)
    project.write("job.py", PREPARES)
    project.write("old.txt", "kept")
    before = state(project)
    ran = project.autofit("tune -- python job.py", AUTOFIT_SANDBOX=tier)
    logs = [Path(path).read_text() for path in sorted(project.path.glob("result/trials/*/log.txt"))]
    assert ran.result["status"] == "vetted" and state(project) == before
    assert len(logs) > 1 and ["preparing" in log for log in logs] == [True] + [False] * (len(logs) - 1)
    assert ran.err.count("tripped over") == 1 and "snapshots/name" in ran.err


AT_RANDOM = """
import random
random.seed(0)
def append(path, _):
    with open(path, "a") as file:
        file.write(path)
def look(path, _):
    return [(folder, sorted(inner), sorted(names)) for folder, inner, names in sorted(os.walk(path))]
calls = [os.rename, os.rename, append, append, look, lambda path, _: open(path).read()]
calls += [lambda path, _, call=call: call(path) for call in (os.mkdir, os.mkdir, os.rmdir, os.unlink, shutil.rmtree)]
calls += [lambda path, _, mode=mode: open(path, mode).write(mode) for mode in ("w", "x", "r+")]
calls += [lambda path, other: os.symlink(other.partition("/")[2], path), lambda path, _: os.path.isdir(path)]
for step in range(3000):
    paths = ["/".join([str(step // 50), *random.choices("abc", k=random.choice([1, 1, 2, 2, 3]))]) for _ in "12"]
    try:
        print(step, paths, random.choice(calls)(*paths))
    except OSError:
        print(step, paths, "failed")
"""


def test_the_redirection_answers_as_the_file_system_does(project):
    for tree in range(60):
        for name in ("a/a/a", "a/b", "b/c"):
            project.write(f"{tree}/{name}", name)
        (project.path / f"{tree}/b/a").symlink_to("../a")
    _, log = tune(project, AT_RANDOM, tier="python")
    assert log.splitlines() == project.run("python job.py").out.splitlines()


def test_a_checkpoint_that_the_script_keeps_in_a_shared_cache_folder_is_the_users(project):
    around = project.path.parent
    kept = ["home/.cache/nanochat/last.pt", "hf/runs/last.pt"]
    for name in kept:
        project.write(f"../{name}", "kept")
    targets = [str(around / name) for name in (*kept, "hf/hub/model")]
    project.write("job.py", f"for path in {targets}: open(path, 'w').write('trial')")
    project.autofit("tune -- python job.py", 2, HOME=str(around / "home"), HF_HOME=str(around / "hf"))
    assert [project.read(path) for path in targets] == ["kept", "kept", "trial"]
    assert (os.listdir(around / "home/.cache"), sorted(os.listdir(around / "hf"))) == (["nanochat"], ["hub", "runs"])
