"""The words for a training that ran out of memory, and for what came of it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.core.recovery import Crash, Recovery
from autofit.core.result import Result
from autofit.core.trial import Verdict
from autofit.core.units import duration, size
from autofit.guards.resumption import Finding, Lapse
from autofit.report import phrases
from autofit.report.phrases import Row

NOTHING_LEANER = "no leaner config keeps the training; `autofit explain` on its log says what else would help"
NOTHING_LOADS = "no leaner config keeps the training and can load its checkpoint"
FOREIGN_OUTPUT = "it has no checkpoint of its own yet, and a new start would write over output that was there before"
RECORD_LOST = "it is not restarted: its script or config has another name now, or another launch has taken its record"
_LONG_SECONDS = 15 * 60


def shown(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def first_words(message: str) -> str:
    return re.sub(r"(Tried to allocate [^ ]+ \w+)\..*", r"\1", message.strip().partition("\n")[0])[:300]


def _what(crash: Crash | Recovery) -> str:
    memory = "GPU" if crash.verdict is Verdict.DEVICE_OOM else "host"
    rank = "" if crash.rank is None else f"rank {crash.rank}"
    who = phrases.joined(rank, crash.node and f"on {crash.node}", by=" ")
    what = phrases.joined(f"ran out of {memory} memory", phrases.PHASES.get(crash.phase, ""), by=" ")
    return f"{what} ({who})" if who else what


def crashed(crash: Crash) -> str:
    return f"the training {_what(crash)}"


def neighbour(held_bytes: int) -> str:
    return f"other processes had taken {size(held_bytes)} of the GPU, so the stored config stays for later jobs"


def edited(changes: str) -> str:
    return f"it is not restarted, since it would not be the same training. Changed since it began: {changes}"


def would_overwrite(checkpoint: Path, changes: str) -> tuple[str, str]:
    """The message and the hint."""
    return (
        f"{shown(checkpoint)} is from a training that ran out of memory, and the job has changed since: {changes}",
        "to go on from it all the same, name it in the job's own setting for resuming; to start anew, move it away.",
    )


def interrupted(error: BaseException) -> str:
    cause = f": {error}" if isinstance(error, Exception) else ""
    return f"the recovery was interrupted{cause}; the same command tries again"


def cannot_go_on(reason: str) -> str:
    return (
        f"its recovered training cannot go on: {reason}\nhint: without --recover, the job starts as it does by itself"
    )


def no_optimizer(checkpoint: Path) -> str:
    return f"{shown(checkpoint)} has no optimizer state to go on with; let the job save that (save_only_model: false)"


def too_late(seconds: float) -> str:
    return f"it has no complete checkpoint, and a new start would repeat {duration(seconds)} of training"


def used_up(most: int) -> str:
    return f"--recover allows {phrases.counted(most, 'restart')}"


def does_not_resume(checkpoint: Path, finding: Finding, has_setting: bool) -> str:
    cure = ""
    if finding.lapse is Lapse.IGNORED:
        cure = (
            "the script must pass its resume setting on" if has_setting else "name its setting with --map resume=PLACE"
        )
    elif "Weights only load failed" in finding.reason:  # as for the random state that transformers 4.46 saves
        cure = "if you trust all files that the job loads, export TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
    elif finding.lapse is Lapse.DATA:
        cure = "to accept that, launch it again with --allow data_order"
    return phrases.joined(f"told to resume from {shown(checkpoint)}, {finding.reason}", cure, by="; ")


def starting(restarts: int, most: int) -> str:
    if restarts:
        return f"starting the training again (restart {restarts} of {most})"
    return f"starting the training, with up to {phrases.counted(most, 'restart')} if it runs out of memory"


def nothing_to_resume(result: Result, has_setting: bool) -> str | None:
    """For a job that is long, or whose length is not known."""
    facts = result.facts
    seconds = result.projected_training_seconds
    if facts is None or (seconds is not None and seconds <= _LONG_SECONDS):
        return None
    if trainer := facts.trainer:
        updates = seconds and seconds * (result.samples_per_second or 0) / (result.global_batch or 1)
        lacks = {
            'its save_strategy is "no"': trainer.save_strategy == "no",
            "save_only_model leaves the optimizer out": trainer.save_only_model,
            "its save_steps are as many as its updates": trainer.save_strategy == "steps"
            and bool(updates and trainer.save_steps >= round(updates)),
            "it saves only after its one epoch": trainer.save_strategy == "epoch"
            and trainer.max_steps <= 0
            and trainer.num_train_epochs <= 1,
        }
    else:
        lacks = {
            "no trial saw it save a checkpoint": not facts.saved_files,
            "its setting for resuming is not known; name it with --map resume=PLACE": not has_setting,
        }
    lack = next((text for text, holds in lacks.items() if holds), None)
    return lack and f"after {duration(_LONG_SECONDS)} this job cannot be recovered, since {lack}"


def _changes(before: Candidate, after: Candidate | None) -> str:
    changed = after.changes_from(before) if after else {}
    return ", ".join(f"{knob} {before[knob]} → {value}" for knob, value in changed.items())


def _rows(recovery: Recovery) -> Iterator[Row]:
    cause = f"; other processes had taken {size(recovery.neighbour_bytes)}" if recovery.neighbour_bytes else ""
    yield "failure", f"{recovery.time}: the training {_what(recovery)}: {recovery.error}{cause}"
    changes = _changes(recovery.before, recovery.after)
    start = "the first update"
    if recovery.checkpoint:
        start = recovery.checkpoint + (f", after update {recovery.update}" if recovery.update else "")
    if recovery.restarted:
        trials = f"{phrases.counted(recovery.launches, 'trial')} and {duration(recovery.seconds)} later"
        yield "recovered", f"from {start}, {trials}; {changes or 'with the same config, since none is leaner'}"
    else:
        yield "stopped", recovery.reason
        if changes:
            yield "leaner", f"{changes}, from {start}"
    updates = "" if recovery.lost_updates is None else f", {phrases.counted(recovery.lost_updates, 'update')}"
    yield "work lost", f"{duration(recovery.lost_seconds)}{updates}"
    yield from (("not checked", what) for what in recovery.unchecked)


def rows(result: Result) -> Iterator[Row]:
    for recovery in result.recoveries:
        yield from _rows(recovery)


def outcome(recovery: Recovery, folder: str, is_guarded: bool) -> str:
    lines = ["recovered" if recovery.restarted else "the training cannot be recovered here"]
    lines += [f"  {label:<13}{text}" for label, text in _rows(recovery)]
    script = os.path.join(folder, "run.sh")
    if not recovery.restarted and recovery.checkpoint:
        lines.append(f"hint: the same command, or {script}, goes on from {recovery.checkpoint}")
    elif not recovery.restarted and recovery.after and not recovery.neighbour_bytes:
        condition = ", once the checkpoints have been moved away" if is_guarded else ""
        lines.append(f"hint: the same command, or {script}, starts anew with the leaner config{condition}")
    return "\n".join(lines)
