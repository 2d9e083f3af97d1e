"""The checks, and how each is judged from its figures."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from autofit.core.units import size

TITLES = {
    "out_of_memory": "A real out-of-memory error is recognised",
    "tuning": "A job that does not fit is tuned",
    "trial_peak": "The trial's peak is within 3% of NVML's",
    "trial_speed": "The trial's speed is within 5% of the training's",
    "plan_peak": "plan's peak is within 10% of NVML's",
    "winner": "The winner is within 5% of the grid's best",
    "fsdp": "FSDP comes into force",
    "zero": "ZeRO comes into force",
    "rank_failure": "One rank's failure is named",
    "nothing_left": "No process, GPU memory or file is left",
}
TRIAL_PEAK_ERROR = 0.03
PLAN_PEAK_ERROR = 0.10
SPEED_ERROR = 0.05
MOST_NOISE = 0.10  # with more, a wrong speed would pass too


class State(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"  # it cannot run on this machine
    NOT_RUN = "not_run"


@dataclass(frozen=True)
class Check:
    state: State
    detail: str = ""


def judged(holds: object, detail: str) -> Check:
    return Check(State.PASSED if holds else State.FAILED, detail)


@dataclass(frozen=True, kw_only=True)
class Run:
    """A config that the job has timed by itself."""

    micro_batch: int
    checkpointing: bool
    samples: int  # in an update
    seconds: list[float]  # of each
    reserved_bytes: int

    @property
    def samples_per_second(self) -> float:
        return self.samples / statistics.fmean(self.seconds)

    @property
    def uncertainty(self) -> float:
        """The standard error, as a share."""
        return statistics.stdev(self.seconds) / statistics.fmean(self.seconds) / math.sqrt(len(self.seconds))

    def __str__(self) -> str:
        suffix = " with checkpointing" if self.checkpointing else ""
        return f"micro-batch {self.micro_batch}{suffix}"


def peak(claimed_bytes: int, kind: str, seen_bytes: int, most_error: float) -> Check:
    if not seen_bytes:
        return Check(State.FAILED, f"{size(claimed_bytes)} {kind}; NVML tells nothing of this GPU's memory")
    error = claimed_bytes / seen_bytes - 1
    detail = f"{size(claimed_bytes)} {kind}, {size(seen_bytes)} in the training: {error:+.1%}"
    return judged(abs(error) <= most_error, detail)


def _within_noise(error: float, uncertainties: Sequence[float], figures: str) -> Check:
    noise = 2 * math.hypot(*uncertainties)
    detail = f"{figures}: {error:+.1%} ± {noise:.1%}"
    if noise > MOST_NOISE:
        return Check(State.FAILED, f"{detail}, which is too unsteady to tell; is something else running?")
    return judged(abs(error) <= SPEED_ERROR + noise, detail)


def speed(samples_per_second: float, uncertainty: float, training: Run) -> Check:
    figures = f"{samples_per_second:.1f} samples/s in the trial, {training.samples_per_second:.1f} in the training"
    error = samples_per_second / training.samples_per_second - 1
    return _within_noise(error, (uncertainty, training.uncertainty), figures)


def winner(chosen: Run, grid: Sequence[Run], room_bytes: int) -> Check:
    """Both speeds are the grid's. A config that the trial may have found too large by its own error is no rival."""
    own = next((run for run in grid if str(run) == str(chosen)), None)
    if own is None:
        return Check(State.FAILED, f"{chosen} won, and the grid found no room for it")
    rivals = [run for run in grid if run.reserved_bytes <= room_bytes * (1 - TRIAL_PEAK_ERROR)]
    best = max([own, *rivals], key=lambda run: run.samples_per_second)
    if best is own:
        return Check(State.PASSED, f"{own} is the fastest of {len({*map(str, rivals), str(own)})} that fit")
    figures = f"{own} makes {own.samples_per_second:.1f} samples/s, and {best} {best.samples_per_second:.1f}"
    error = own.samples_per_second / best.samples_per_second - 1
    return _within_noise(error, (own.uncertainty, best.uncertainty), figures)
