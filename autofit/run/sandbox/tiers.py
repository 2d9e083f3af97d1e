"""The tiers, what each cannot stop, and the test of whether one works on a job's own mounts."""

import dataclasses
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence

from autofit.core.errors import UsageError, choices_hint
from autofit.core.sandbox import SandboxFacts
from autofit.probe.config import Confinement
from autofit.run.processes import command_for
from autofit.run.sandbox import entry, landlock, writable
from autofit.run.sandbox.files import SHM, SYSTEM, nearest_folder, remove, within

VARIABLE = "AUTOFIT_SANDBOX"
TIERS = ("overlay", "landlock", "python")  # strongest first
BARRED_FOR_TASKS = {"overlay": "its layers cannot be shared between tasks"}
_TEST_SECONDS = 60


def describe(tier: str, why_not_stronger: str, protected: Sequence[str] = ()) -> SandboxFacts:
    if tier == "overlay":
        cannot_stop = "writes through a server or daemon"
    elif tier == "python":
        cannot_stop = "writes by compiled code and by other programs"
    else:
        cannot_stop = "chmod, chown and utime by compiled code and by other programs"
        if landlock.version() < 3:
            cannot_stop = f"truncate, {cannot_stop}"
        if any(within(path, SHM) for path in protected):  # a rule cannot leave out a part of a folder
            cannot_stop += f", or their writes in {SHM}"
    return SandboxFacts(tier=tier, cannot_stop=cannot_stop, why_not_stronger=why_not_stronger)


def choose(
    environment: Mapping[str, str], scratch: str, protected: Sequence[str], barred: Mapping[str, str] | None = None
) -> SandboxFacts:
    """The strongest tier that works here. `barred` gives the reason for each that is not to be tried."""
    value = environment.get(VARIABLE, "")
    strongest = value.strip().lower() or TIERS[0]
    if strongest not in TIERS:
        raise UsageError(f"{VARIABLE}={value} names no sandbox", choices_hint(strongest, TIERS))
    reasons = [] if strongest == TIERS[0] else [f"{VARIABLE} is {strongest}"]
    for tier in TIERS[TIERS.index(strongest) : -1]:
        reason = (barred or {}).get(tier) or _test(tier, environment, scratch, protected)
        if not reason:
            return describe(tier, "; ".join(reasons), protected)
        reasons.append(f"{tier}: {reason}")
    return describe(TIERS[-1], "; ".join(reasons))


def _test(tier: str, environment: Mapping[str, str], scratch: str, protected: Sequence[str]) -> str:
    """Why the tier does not work, or nothing. A child makes a file in each folder, and none may really appear."""
    if sys.platform != "linux":
        return "it needs Linux"
    name = f".autofit-{uuid.uuid4().hex[:12]}"
    own = os.path.join(writable.real(scratch), name)
    folders = {nearest_folder(path) for path in protected}
    folders = {folder for folder in folders if writable.can_be_protected(folder) and os.access(folder, os.W_OK)}
    if tier == "landlock":
        folders = {folder for folder in folders if not within(folder, SHM)}
    # Few jobs write straight into these, so it is enough if they are read-only.
    optional = {writable.home_folder(environment), writable.temporary_folder(environment), "/"} - {os.getcwd()}
    sandbox = Confinement(
        tier=tier, home=f"{own}/home", protected=list(protected), writable=[*SYSTEM, f"{own}/scratch"]
    )
    must_work = {os.path.join(folder, name + ".test"): folder not in optional for folder in sorted(folders)}
    try:
        done = subprocess.run(
            command_for(__name__),
            input=json.dumps([dataclasses.asdict(sandbox), must_work]),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TEST_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        remove(own)
        return "its test did not end"
    if done.returncode and not done.stdout.strip():
        return f"its test ended with status {done.returncode}"
    return done.stdout.strip()


def main() -> int:
    """The test's own process. It stays outside, to look for the files and to clear up even if autofit is killed."""
    fields, files = json.load(sys.stdin)
    sandbox = Confinement(**fields)
    own = os.path.dirname(sandbox.home)
    try:
        os.mkdir(own, 0o700)
        os.makedirs(sandbox.layers)
        os.mkdir(f"{own}/scratch")
        child = os.fork()
        if child == 0:
            os.write(1, os.fsencode(_try_writes(sandbox, f"{own}/scratch", files)))
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        if leaked := next(filter(os.path.lexists, files), None):
            print(f"it does not protect {os.path.dirname(leaked)}")
    except OSError as error:
        print(f"cannot write to {os.path.dirname(own)}: {error.strerror}")
        return 1
    finally:
        for path in (*files, own):
            remove(path)
    return 1 if status else 0


def _try_writes(sandbox: Confinement, scratch: str, files: dict[str, bool]) -> str:
    try:
        entry.confine(sandbox, scratch, scratch)
        os.mkdir(os.path.join(scratch, "test"))
    except OSError as error:
        return error.strerror or str(error)
    for path, must_work in files.items():
        try:
            with open(path, "x") as file:
                file.write("test")
        except OSError as error:
            if must_work and sandbox.tier == "overlay":
                return f"it cannot redirect writes in {os.path.dirname(path)} ({error.strerror})"
    return ""
