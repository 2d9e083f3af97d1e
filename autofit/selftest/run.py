"""One whole self-test."""

from __future__ import annotations

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from autofit.core.checkup import Checkup
from autofit.core.errors import UsageError
from autofit.core.serial import build
from autofit.core.units import GiB, size
from autofit.doctor.examine import examine
from autofit.report.progress import say
from autofit.run.sandbox.home import Home
from autofit.selftest import two_gpus
from autofit.selftest.checks import Check, State, judged
from autofit.selftest.one_gpu import OneGpu
from autofit.selftest.project import Project, StageError
from autofit.selftest.report import JSON_NAME, Findings, Report
from autofit.selftest.tunings import Tunings

LIMIT_BYTES = 16 * GiB  # the same on every GPU, so that reports can be compared
LEAST_GPU_BYTES = 15 * GiB
LEAST_DISK_BYTES = 12 * GiB  # the model, the trained model, and a trial's 32-bit copy
_OWN_FOLDERS = ("logs", "results")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """As torch sees it."""

    name: str
    uuid: str
    total_bytes: int
    free_bytes: int
    capability: int


def self_test(folder: Path, environment: Mapping[str, str]) -> Findings:
    checkup = examine(environment)
    _refuse_unfit(folder, checkup)
    report = Report(folder)
    report.findings.versions = checkup.versions
    report.findings.sandbox = checkup.sandbox.tier if checkup.sandbox else None
    with contextlib.closing(Home(tempfile.mkdtemp(prefix="autofit-test-"))) as home:
        project = Project(Path(home.path), environment)
        try:
            gpus = _prepare(project)
            # Only now, so that a machine that is refused does not lose an earlier report.
            for name in _OWN_FOLDERS:
                shutil.rmtree(folder / name, ignore_errors=True)
                (folder / name).mkdir(parents=True)
            project.logs = folder / "logs"
            report.findings.gpus = [f"{gpu.name} ({size(gpu.total_bytes)})" for gpu in gpus]
            _run_stages(project, report, gpus, checkup)
        finally:
            project.kill_processes()
    report.end()
    return report.findings


def _refuse_unfit(folder: Path, checkup: Checkup) -> None:
    if folder.exists() and not (folder / JSON_NAME).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} holds something other than a self-test's report", "name another with --out.")
    if "transformers" not in checkup.versions:
        raise UsageError("the self-test's job needs transformers", "run it where your training works.")
    if (free := shutil.disk_usage(tempfile.gettempdir()).free) < LEAST_DISK_BYTES:
        lack = f"the self-test needs {size(LEAST_DISK_BYTES)} in {tempfile.gettempdir()}, which has {size(free)}"
        raise UsageError(lack, "set TMPDIR to a folder with more room.")


def _prepare(project: Project) -> list[Gpu]:
    """Gives the first two GPUs, or the only one."""
    say("self-test: building the model")
    try:
        ran = project.run("prepare", [sys.executable, "prepare.py", "model", str(LEAST_GPU_BYTES)], gpus=2)
        gpus = [build(Gpu, gpu) for gpu in ran.json()]
        if gpus and ran.status and not _lack_of(gpus[0]):
            raise ran.failure()
    except StageError as error:
        raise UsageError(f"the model could not be built: {error}", "mend what `autofit doctor` warns of.") from None
    if not gpus:
        raise UsageError("the self-test needs a GPU, and torch finds none", "run it on a GPU node, in an allocation.")
    if lack := _lack_of(gpus[0]):
        raise UsageError(lack, "choose another GPU with CUDA_VISIBLE_DEVICES.")
    return gpus


def _lack_of(gpu: Gpu) -> str | None:
    if gpu.capability < 8:
        return f"the self-test trains in bf16, which the {gpu.name} lacks"
    if gpu.free_bytes < LEAST_GPU_BYTES:
        return f"the self-test needs {size(LEAST_GPU_BYTES)} free, and the {gpu.name} has {size(gpu.free_bytes)}"
    return None


def _run_stages(project: Project, report: Report, gpus: list[Gpu], checkup: Checkup) -> None:
    # NVML knows a MIG slice only by the name in CUDA_VISIBLE_DEVICES.
    uuids = [name if name.startswith("MIG-") else gpu.uuid for name, gpu in zip(project.gpu_names, gpus, strict=False)]
    tunings = Tunings(project, report.folder / "results", uuids)
    one = OneGpu(tunings, report, min(LIMIT_BYTES, gpus[0].free_bytes))
    for title, stage, names in (
        ("a job too large for the GPU", one.run_out_of_memory, ["out_of_memory"]),
        ("tuning", one.tune, ["tuning"]),
        ("training with run.sh", one.train, ["trial_peak", "trial_speed"]),
        ("planning", one.plan, ["plan_peak"]),
        ("the grid", one.run_grid, ["winner"]),
    ):
        with _stage(report, title, *names):
            stage()
    no_pair = _why_no_pair(gpus, uuids)
    zero = next(knob for knob in checkup.knobs if knob.value == "zero3")
    no_zero = f"it needs DeepSpeed: {zero.install}" if zero.install else None
    for name, title, why_not, check in (
        ("fsdp", "FSDP on two GPUs", no_pair, partial(two_gpus.shard, sharding="fsdp_full")),
        ("zero", "ZeRO-3 on two GPUs", no_pair or no_zero, partial(two_gpus.shard, sharding="zero3")),
        ("rank_failure", "a rank that fails", no_pair, two_gpus.fail_one_rank),
    ):
        if why_not:
            report.add(name, Check(State.SKIPPED, why_not))
            continue
        with _stage(report, title, name):
            report.add(name, check(tunings))
    report.add("nothing_left", judged(not tunings.left, "; ".join(tunings.left) or f"after {tunings.count} tunings"))


def _why_no_pair(gpus: list[Gpu], uuids: list[str]) -> str | None:
    if len(gpus) < 2:
        return "it needs two GPUs"
    if any(uuid.startswith("MIG-") for uuid in uuids):
        return "NCCL does not join MIG slices"
    return _lack_of(gpus[1])


@contextlib.contextmanager
def _stage(report: Report, title: str, *names: str) -> Iterator[None]:
    """One that breaks down fails its own checks, and the others still run."""
    report.begin(title)
    try:
        yield
    except StageError as error:
        for name in names:
            report.add(name, Check(State.FAILED, str(error)))
