"""One whole self-test."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from autofit.core.checkup import Checkup
from autofit.core.errors import UsageError
from autofit.core.serial import build
from autofit.core.units import GiB, size
from autofit.doctor.examine import examine
from autofit.report.progress import say
from autofit.run.sandbox.home import Home
from autofit.selftest.gpus import LEAST_FREE_BYTES, Gpu
from autofit.selftest.project import Project, StageError
from autofit.selftest.report import JSON_NAME, Findings, Report
from autofit.selftest.stages import Stages

LEAST_DISK_BYTES = 12 * GiB  # the model, the trained model, and a trial's 32-bit copy


def self_test(folder: Path, environment: Mapping[str, str]) -> Findings:
    checkup = examine(environment)
    _refuse_unfit(folder, checkup)
    report = Report(folder)
    report.findings.versions = checkup.versions
    report.findings.sandbox = checkup.sandbox.tier if checkup.sandbox else None
    zero = next(knob for knob in checkup.knobs if knob.value == "zero3")
    with contextlib.closing(Home(tempfile.mkdtemp(prefix="autofit-test-"))) as home:
        project = Project(Path(home.path), environment)
        try:
            gpus = _prepare(project)
            # Only now, so that a machine that is refused does not lose an earlier report.
            for name in ("logs", "results"):
                shutil.rmtree(folder / name, ignore_errors=True)
                (folder / name).mkdir(parents=True)
            project.logs = folder / "logs"
            report.findings.gpus = [f"{gpu.name} ({size(gpu.total_bytes)})" for gpu in gpus]
            Stages(project, report, gpus).run_all(why_no_zero=zero.install and f"it needs DeepSpeed: {zero.install}")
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
        status = project.run("prepare", [sys.executable, "prepare.py", "model", str(LEAST_FREE_BYTES)], gpus=2)
        gpus = build(list[Gpu], project.printed_json("prepare", status))
        if gpus and status and not gpus[0].why_unfit():
            raise project.failure("prepare", status)
    except StageError as error:
        raise UsageError(f"the model could not be built: {error}", "mend what `autofit doctor` warns of.") from None
    if not gpus:
        raise UsageError("the self-test needs a GPU, and torch finds none", "run it on a GPU node, in an allocation.")
    if lack := gpus[0].why_unfit():
        raise UsageError(lack, "choose another GPU with CUDA_VISIBLE_DEVICES.")
    for name, gpu in zip(project.gpu_names, gpus, strict=False):
        if name.startswith("MIG-"):  # NVML knows a slice only by its name in CUDA_VISIBLE_DEVICES
            gpu.uuid = name
    return gpus
