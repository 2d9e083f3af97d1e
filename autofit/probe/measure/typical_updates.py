"""Which few updates stand for a whole epoch, when they are timed."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ..events import StepTiming
from ..facts import Record

FEW_SHAPES = 3  # for each rank: each must be met once before it is timed, which may take a second
NEAR = 0.02  # of the mean load
Loads = tuple[float, float]  # of a lighter and a heavier update that take turns


class Update(Record):
    """The rows of one update, as the job's sampler would draw them."""

    batches: list[list[int]]  # of all ranks, in turn
    shapes: frozenset[Hashable]
    load: float  # the slowest rank's padded size, over the epoch's mean
    tokens: float  # without padding, over the epoch's mean


def _distance(update: Update) -> float:
    return 2 * abs(update.load - 1) + abs(update.tokens - 1)


def nearest(updates: Sequence[Update], count: int, ranks: int) -> list[Update]:
    """Those that bring a new shape come first, so that a warm-up meets them."""
    shapes: set[Hashable] = set()
    first = []
    later = []
    for update in sorted(updates, key=_distance)[: max(1, min(count, len(updates) // 2))]:
        if update.shapes <= shapes:
            later.append(update)
        elif len(shapes) < FEW_SHAPES * ranks:
            first.append(update)
            shapes |= update.shapes
    return first + later


def either_side(updates: Sequence[Update]) -> tuple[Update, Update] | None:
    """The nearest below and above the mean, if none is near it, as when the collator pads to a multiple."""
    below = [update for update in updates if update.load < 1]
    above = [update for update in updates if update.load > 1]
    if not (below and above) or any(abs(update.load - 1) <= NEAR for update in updates):
        return None
    return min(below, key=_distance), min(above, key=_distance)


def at_mean_load(timings: dict[int, StepTiming], loads: Loads) -> list[StepTiming]:
    """Scales the timings of the two updates to the line between them. They are keyed by their position in the cycle."""
    sides = [[timing for position, timing in timings.items() if position % 2 == side] for side in (0, 1)]
    if not all(sides):
        return list(timings.values())

    def scaled(position: int, figure: Callable[[StepTiming], float]) -> float:
        low, high = (statistics.median(map(figure, side)) for side in sides)
        mean = low + (high - low) * (1 - loads[0]) / (loads[1] - loads[0])
        own = high if position % 2 else low
        factor = mean / own if own else 1
        return figure(timings[position]) * factor

    return [
        replace(
            timing,
            seconds=scaled(position, lambda step: step.seconds),
            batch_seconds=scaled(position, lambda step: step.batch_seconds),
            tokens=scaled(position, lambda step: step.tokens),
            flops=scaled(position, lambda step: step.flops),
            starved_seconds=timing.starved_seconds and scaled(position, lambda step: step.starved_seconds or 0),
        )
        for position, timing in timings.items()
    ]
