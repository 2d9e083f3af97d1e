"""The stages that need one GPU."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from autofit.core.options import Options
from autofit.core.plan import Plan
from autofit.core.result import Result, Status
from autofit.core.serial import build
from autofit.core.trial import Verdict
from autofit.core.units import MiB, duration, size
from autofit.report import phrases, summary
from autofit.selftest import checks
from autofit.selftest.checks import Run, judged
from autofit.selftest.nvml import Gauge
from autofit.selftest.project import StageError
from autofit.selftest.report import Report
from autofit.selftest.tunings import Tunings, job

UPDATE = 16  # samples. As one batch they take about 28 GiB
TOO_MANY = 1024  # samples, which take over 1 TiB
TRAINING_SECONDS = 12
GRID_SECONDS = 3  # for each config
TUNING_BUDGET = "4m"


class OneGpu:
    """Each stage after `tune` needs the one before it."""

    def __init__(self, tunings: Tunings, report: Report, limit_bytes: int) -> None:
        self._tunings = tunings
        self._project = tunings.project
        self._report = report
        self._limit_bytes = limit_bytes
        self._result: Result | None = None
        self._training: Run | None = None
        self._seen_bytes: int | None = None

    def run_out_of_memory(self) -> None:
        """Without a limit, so that it is the driver that refuses."""
        result = self._tunings.tune("too-large", job(TOO_MANY), {"micro_batch": TOO_MANY})
        if not (result.as_given and result.as_given.verdict is Verdict.DEVICE_OOM):
            raise StageError(phrases.verdict(result.as_given) if result.as_given else summary.headline(result))
        told = self._project.autofit("explain", "explain", "--json", self._tunings.log_of("too-large", 1)).json()
        detail = f"{result.as_given.reason}; explain calls it {told['kind']}"
        self._report.add("out_of_memory", judged(told["kind"] == "device_oom", detail))

    def tune(self) -> None:
        options = f"--memory-limit={self._limit_bytes}B", f"--time-budget={TUNING_BUDGET}"
        result = self._tunings.tune("tuning", job(UPDATE), {"checkpointing": "off,on"}, *options)
        if result.status is not Status.VETTED or not (result.as_given and result.knobs):
            raise StageError(summary.headline(result))
        self._result = result
        knobs = result.knobs
        detail = (
            f"within {size(self._limit_bytes)}, as given: {result.as_given.verdict.value}; vetted: micro-batch "
            f"{knobs['micro_batch']}, checkpointing {knobs['checkpointing']}; {result.launches} launches in "
            f"{duration(result.tuning_seconds)}; checked: {', '.join(result.checked)}"
        )
        self._report.add("tuning", judged(result.as_given.verdict.lacks_device_memory, detail))

    def train(self) -> None:
        result = self._vetted()
        with Gauge(self._tunings.uuids[0]).watching() as seen:
            (run,) = self._timed("training", ["sh", self._tunings.folder / "tuning" / "run.sh"], TRAINING_SECONDS)
        self._training, self._seen_bytes = run, seen.bytes
        peak = checks.peak(result.peak_device_bytes or 0, "in the trial", seen.bytes, checks.TRIAL_PEAK_ERROR)
        self._report.add("trial_peak", peak)
        speed = checks.speed(result.samples_per_second or 0, result.speed_uncertainty or 0, run)
        self._report.add("trial_speed", speed)

    def plan(self) -> None:
        result = self._vetted()
        self._trained()
        gpus = f"--gpus=1x{self._limit_bytes // MiB}MiB"
        ran = self._project.autofit("plan", "plan", "--json", gpus, "--", *result.command or ())
        predicted = build(Plan, ran.json()).as_given.peak_device_bytes
        self._report.add("plan_peak", checks.peak(predicted, "predicted", self._seen_bytes, checks.PLAN_PEAK_ERROR))

    def run_grid(self) -> None:
        training = self._trained()
        context_bytes = max((self._seen_bytes or 0) - training.reserved_bytes, 0)
        room_bytes = int(self._limit_bytes * (1 - Options.headroom)) - context_bytes
        grid = self._timed("grid", job(UPDATE, start=["grid.py", str(room_bytes)]), GRID_SECONDS)
        self._report.findings.grid = grid
        self._report.add("winner", checks.winner(training, grid, room_bytes))

    def _timed(self, name: str, command: Sequence[str | Path], seconds: float) -> list[Run]:
        figures = self._project.logs / f"{name}.json"
        ran = self._project.run(name, [*command, f"--figures={figures}", f"--stop_after={seconds}"])
        if ran.status:
            raise ran.failure()
        return [build(Run, run) for run in json.loads(figures.read_text())]

    def _vetted(self) -> Result:
        if self._result is None:
            raise StageError("no config was vetted")
        return self._result

    def _trained(self) -> Run:
        if self._training is None:
            raise StageError("no vetted config was trained")
        return self._training
