"""The stages of the self-test: the commands that each one runs, and the checks that it gives."""

import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from autofit.core.options import Options
from autofit.core.plan import Plan
from autofit.core.result import Result, Status
from autofit.core.serial import build
from autofit.core.trial import Verdict
from autofit.core.units import GiB, MiB, duration, size
from autofit.report import phrases, summary
from autofit.selftest import checks
from autofit.selftest.checks import Check, Run, State, judged
from autofit.selftest.gpus import Gauge, Gpu
from autofit.selftest.leftovers import looking_for_leftovers
from autofit.selftest.project import Project, StageError
from autofit.selftest.report import Report

LIMIT_BYTES = 16 * GiB  # the same on every GPU, so that reports can be compared
CUTOFF = 1024
UPDATE = 16  # samples. As one batch they take about 28 GiB
TOO_MANY = 1024  # samples, which take over 1 TiB
TRAINING_SECONDS = 12
GRID_SECONDS = 3  # for each config
TUNING_BUDGET = "4m"
_MOST_SHARE = 0.6  # of the weights, on one of two ranks
_FLAGS = (
    f"--model_name_or_path model --dtype bfloat16 --bf16 true --max_length {CUTOFF} --optim adamw_torch_fused "
    "--max_steps 1000 --output_dir output --save_strategy no --report_to none --disable_tqdm true"
)
_TORCHRUN = "-m torch.distributed.run --nproc_per_node=2 --master_addr=127.0.0.1"
_ON_TWO_GPUS = f"{_TORCHRUN} train.py --gradient_accumulation_steps 2"
# What the grid does not run is not searched either, and what changes the training is not proposed.
_PLAIN = {"sharding": "none", "offload": "none", "attention": "sdpa", "fused_loss": "off", "checkpointing": "off"}
_SAME_TRAINING = {"quantization": "none", "optimizer": "own", "cutoff": CUTOFF}


def _job(program: str, micro_batch: int) -> list[str]:
    return [sys.executable, *program.split(), *_FLAGS.split(), "--per_device_train_batch_size", str(micro_batch)]


class Stages:
    """The stages, and what the later ones need of the earlier."""

    def __init__(self, project: Project, report: Report, gpus: Sequence[Gpu]) -> None:
        self._project = project
        self._report = report
        self._gpus = gpus
        self._results = report.folder / "results"
        self._limit_bytes = min(LIMIT_BYTES, gpus[0].free_bytes)
        self._left: dict[str, list[str]] = {}  # by tuning
        self._vetted: Result | None = None
        self._training: Run | None = None
        self._seen_bytes = 0  # NVML's peak in that training

    def run_all(self, why_no_zero: str | None) -> None:
        self._run("a job too large for the GPU", ["out_of_memory"], self._run_out_of_memory)
        self._run("tuning", ["tuning"], self._tune_within_limit)
        self._run("training with run.sh", ["trial_peak", "trial_speed"], self._train)
        self._run("planning", ["plan_peak"], self._plan)
        self._run("the grid", ["winner"], self._run_grid)
        why_no_pair = self._why_no_pair()
        self._run("FSDP on two GPUs", ["fsdp"], lambda: self._shard("fsdp_full"), why_no_pair)
        self._run("ZeRO-3 on two GPUs", ["zero"], lambda: self._shard("zero3"), why_no_pair or why_no_zero)
        self._run("a rank that fails", ["rank_failure"], self._fail_one_rank, why_no_pair)
        left = [f"{what} after {name}" for name, found in self._left.items() for what in found]
        self._report.add("nothing_left", judged(not left, "; ".join(left) or f"after {len(self._left)} tunings"))

    def _run(self, title: str, names: list[str], stage: Callable[[], list[Check]], why_not: str | None = None) -> None:
        """A stage that breaks down fails its own checks, and the others still run."""
        if why_not:
            found = [Check(State.SKIPPED, why_not)]
        else:
            self._report.begin(title)
            try:
                found = stage()
            except StageError as error:
                found = [Check(State.FAILED, str(error))] * len(names)
        for name, check in zip(names, found, strict=True):
            self._report.add(name, check)

    def _why_no_pair(self) -> str | None:
        if len(self._gpus) < 2:
            return "it needs two GPUs"
        if any(gpu.uuid.startswith("MIG-") for gpu in self._gpus):
            return "NCCL does not join MIG slices"
        return self._gpus[1].why_unfit()

    def _run_out_of_memory(self) -> list[Check]:
        """Without a limit, so that it is the driver that refuses."""
        result = self._tune("too-large", _job("train.py", TOO_MANY), micro_batch=TOO_MANY)
        if not result.as_given:
            raise StageError(summary.headline(result))
        if result.as_given.verdict is not Verdict.DEVICE_OOM:
            raise StageError(phrases.verdict(result.as_given))
        told = self._project.autofit("explain", "explain", "--json", self._results / "too-large/trials/1/log.txt")
        return [judged(told["kind"] == "device_oom", f"{result.as_given.reason}; explain calls it {told['kind']}")]

    def _tune_within_limit(self) -> list[Check]:
        options = [f"--memory-limit={self._limit_bytes}B", f"--time-budget={TUNING_BUDGET}"]
        result = self._tune("tuning", _job("train.py", UPDATE), *options, checkpointing="off,on")
        if result.status is not Status.VETTED or not (result.as_given and result.knobs):
            raise StageError(summary.headline(result))
        self._vetted = result
        detail = (
            f"within {size(self._limit_bytes)}, as given: {result.as_given.verdict.value}; vetted: micro-batch "
            f"{result.knobs['micro_batch']}, checkpointing {result.knobs['checkpointing']}; {result.launches} launches "
            f"in {duration(result.tuning_seconds)}; checked: {', '.join(result.checked)}"
        )
        return [judged(result.as_given.verdict.lacks_device_memory, detail)]

    def _train(self) -> list[Check]:
        result = self._vetted
        if result is None:
            raise StageError("no config was vetted")
        gauge = Gauge(self._gpus[0])
        (self._training,) = self._time("training", ["sh", self._results / "tuning/run.sh"], TRAINING_SECONDS, gauge)
        self._seen_bytes = gauge.peak_bytes
        peak = checks.peak(result.peak_device_bytes or 0, "in the trial", self._seen_bytes, checks.TRIAL_PEAK_ERROR)
        return [peak, checks.speed(result.samples_per_second or 0, result.speed_uncertainty or 0, self._training)]

    def _plan(self) -> list[Check]:
        if self._vetted is None or self._training is None:
            raise StageError("no vetted config was trained")
        gpus = f"--gpus=1x{self._limit_bytes // MiB}MiB"
        plan = build(Plan, self._project.autofit("plan", "plan", "--json", gpus, "--", *self._vetted.command or ()))
        return [checks.peak(plan.as_given.peak_device_bytes, "predicted", self._seen_bytes, checks.PLAN_PEAK_ERROR)]

    def _run_grid(self) -> list[Check]:
        if self._training is None:
            raise StageError("no vetted config was trained")
        context_bytes = max(self._seen_bytes - self._training.reserved_bytes, 0)
        room_bytes = int(self._limit_bytes * (1 - Options.headroom)) - context_bytes
        grid = self._time("grid", _job(f"grid.py {room_bytes}", UPDATE), GRID_SECONDS)
        self._report.findings.grid = grid
        return [checks.winner(self._training, grid, room_bytes)]

    def _shard(self, sharding: str) -> list[Check]:
        """The job itself tells how much of the model its first rank holds."""
        result = self._tune(sharding, _job(_ON_TWO_GPUS, 1), gpus=2, out="two-gpus", sharding=sharding, micro_batch=1)
        if result.status is not Status.VETTED or not result.confirmed_in_trial:
            raise StageError(summary.headline(result))
        log = self._results / f"two-gpus/trials/{result.confirmed_in_trial}/log.txt"
        told = re.search(r"share of the weights on rank 0: ([\d.]+)", log.read_text(errors="replace"))
        if told is None:
            raise StageError("the job did not say how much of the model it holds")
        detail = (
            f"{sharding}: rank 0 holds {float(told[1]):.0%} of the weights, and the peak is "
            f"{size(result.peak_device_bytes or 0)}; checked: {', '.join(result.checked)}"
        )
        return [judged(float(told[1]) <= _MOST_SHARE, detail)]

    def _fail_one_rank(self) -> list[Check]:
        """The other is left waiting in a collective."""
        result = self._tune("failing-rank", _job(f"{_ON_TWO_GPUS} --failing_rank=1", 1), gpus=2, micro_batch=1)
        is_named = result.status is Status.JOB_FAILED and result.reason.endswith("on purpose (rank 1)")
        return [judged(is_named, summary.headline(result))]

    def _tune(self, name: str, job: list[str], *options: str, gpus: int = 1, out: str = "", **pins: object) -> Result:
        """Tunings with the same `out` share their first trial."""
        pinned = [f"--pin={knob}={value}" for knob, value in {**_PLAIN, **_SAME_TRAINING, **pins}.items()]
        words = ["tune", "--json", f"--out={self._results / (out or name)}", *pinned, *options, "--", *job]
        with looking_for_leftovers(self._project, self._gpus) as left:
            self._left[name] = left
            return build(Result, self._project.autofit(name, *words, gpus=gpus))

    def _time(self, name: str, job: Sequence[str | Path], seconds: float, gauge: Gauge | None = None) -> list[Run]:
        figures = self._project.logs / f"{name}.json"
        if status := self._project.run(name, [*job, f"--figures={figures}", f"--stop_after={seconds}"], gauge=gauge):
            raise self._project.failure(name, status)
        return build(list[Run], json.loads(figures.read_text()))
