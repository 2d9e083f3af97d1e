"""Stands in for Apptainer, or for an srun that has Pyxis: `stand_in.py apptainer|srun ARGUMENTS`.

An image is a file that holds a PATH. The container is a mount namespace without SLURM's commands, in which the folder
$STAND_IN_HIDES is empty but for what was bound. So a job that needs a folder that was not bound fails.
"""

import argparse
import ctypes
import os
import shutil
import sys
from pathlib import Path

CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
LIBC = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=MS_BIND | MS_REC):
    assert not LIBC.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, None), (source, target)


def enter(image, binds, folder, command):
    path = Path(image).read_text()
    pairs = [bind.split(":") for bind in binds.split(",")]
    assert all(len(pair) == 2 and all(map(os.path.isabs, pair)) for pair in pairs), binds
    assert not LIBC.unshare(CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    sources = [os.open(source, os.O_PATH) for source, _ in pairs]  # like the real ones, it fails on a missing source
    mount("tmpfs", os.environ["STAND_IN_HIDES"], "tmpfs", 0)
    for source, (_, target) in zip(sources, pairs, strict=True):
        os.makedirs(target, exist_ok=True)
        mount(f"/proc/self/fd/{source}", target)
    for name in ("squeue", "scontrol", "srun", "sacct", "sbatch"):
        mount("/dev/null", shutil.which(name, path=os.defpath))
    os.chdir(folder)
    os.execvpe(command[0], command, {**os.environ, "PATH": path})


def apptainer(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--nv", action="store_true", required=True)
    parser.add_argument("--bind", required=True)
    parser.add_argument("--pwd", default=os.getcwd())
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    assert words[0] == "exec"
    given = parser.parse_args(words[1:])
    os.environ.update(APPTAINER_CONTAINER=os.path.abspath(given.image), APPTAINER_BIND=given.bind)
    enter(given.image, given.bind, given.pwd, given.command)


def srun(words):
    """Its options must each be one word."""
    end = next(index for index, word in enumerate(words) if not word.startswith("-"))
    own = dict(word.removeprefix("--container-").split("=", 1) for word in words[:end] if "--container-" in word)
    others = [word for word in words[:end] if "--container-" not in word]
    inside = []
    if own:
        assert own["image"].startswith(("/", "./", "../")), "Pyxis would ask a registry for it"
        inside = [sys.executable, __file__, "task", own.pop("image"), own.pop("mounts"), own.pop("workdir", "/")]
        assert not own
    os.execv(shutil.which("srun", path=os.defpath), ["srun", *others, *inside, *words[end:]])


if __name__ == "__main__":
    {"apptainer": apptainer, "srun": srun, "task": lambda words: enter(*words[:3], words[3:])}[sys.argv[1]](
        sys.argv[2:]
    )
