"""A checkup in words."""

import itertools
from collections.abc import Iterator

from autofit.core.checkup import Checkup
from autofit.core.units import duration, size
from autofit.report.phrases import Row, counted, joined


def _machine(found: Checkup) -> Iterator[Row]:
    if not found.gpus:
        why = "NVML does not answer" if found.gpus is None else "none is visible"
        yield "GPUs", f"{why}. On the CPU, only the batch split, checkpointing and attention are searched"
    for index, gpu in enumerate(found.gpus or ()):
        yield f"GPU {index}", f"{gpu.name}, {size(gpu.free_bytes)} of {size(gpu.total_bytes)} free"
        for holder in gpu.holders:
            who = f"process {holder.pid} ({holder.name})" if holder.name else f"process {holder.pid}"
            amount = size(holder.used_bytes) if holder.used_bytes else "some of it"
            yield "", f"{who} holds {amount}"
    yield "host memory", f"{size(found.host_free_bytes)} free, of a limit of {size(found.host_limit_bytes)}"
    if found.slurm_job:
        left = f", {duration(found.seconds_left)} left" if found.seconds_left is not None else ""
        yield "SLURM", f"job {found.slurm_job} on {counted(found.nodes, 'node')}{left}"
    else:
        yield "SLURM", "installed; this is not within a job" if found.has_slurm else "not installed"
    yield "python", found.python
    yield "libraries", ", ".join(f"{name} {version}" for name, version in found.versions.items())
    if found.sandbox:
        yield "sandbox", f"{found.sandbox.tier}; it cannot stop {found.sandbox.cannot_stop}"
        if found.sandbox.why_not_stronger:
            yield "", f"no stronger one, since {found.sandbox.why_not_stronger}"
    for trouble in found.troubles:
        yield "warning", f"{trouble.cause}; {trouble.cure}"


def _knobs(found: Checkup) -> Iterator[Row]:
    for knob, group in itertools.groupby(found.knobs, key=lambda own: own.knob):
        by_need: dict[str, list[str]] = {}
        for own in group:
            by_need.setdefault(joined(own.reason or "", own.install or "", by="; "), []).append(own.value)
        yield knob, ", ".join(by_need.pop("", []))
        yield from (("", f"not {', '.join(values)}: {need}") for need, values in by_need.items())


def render(found: Checkup) -> str:
    rows = [*_machine(found), ("", ""), *_knobs(found)]
    return "".join(f"{label:<15}{text}".rstrip() + "\n" for label, text in rows)
