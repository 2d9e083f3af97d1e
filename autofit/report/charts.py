"""The geometry of the page's charts. The template draws them as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from autofit.core.units import GiB, MiB

WIDTH, HEIGHT = 860, 280
LEFT, RIGHT, TOP, BOTTOM = 64, WIDTH - 16, 22, HEIGHT - 42


@dataclass(frozen=True)
class Axis:
    """From zero to a round number."""

    title: str
    most: float
    start: float
    end: float
    unit: float = 1.0

    @property
    def _step(self) -> float:
        rough = (self.most / self.unit or 1) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)

    @property
    def _count(self) -> int:
        return math.floor(self.most / self.unit / self._step * 1.02) + 1

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / self.unit / (self._step * self._count), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (index * self._step for index in range(self._count + 1))
        return [(self.at(value * self.unit), f"{value:,.10g}") for value in values]


def _memory_axis(title: str, most: float, start: float, end: float) -> Axis:
    unit, name = (GiB, "GiB") if most >= GiB else (MiB, "MiB")
    return Axis(f"{title}, {name}", most, start, end, unit)


@dataclass(frozen=True)
class Mark:
    """A point, a bar or a line, in the chart's pixels. `kind` is its class in the style sheet."""

    x: float
    y: float
    kind: str
    label: str = ""
    x2: float = 0.0
    y2: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Chart:
    x: Axis
    y: Axis
    points: list[Mark] = field(default_factory=list)
    bars: list[Mark] = field(default_factory=list)
    rules: list[Mark] = field(default_factory=list)
    curve: str = ""


@dataclass(frozen=True)
class Point:
    memory_bytes: float
    speed: float  # 0 for a config that was not timed
    kind: str  # chosen, given, fits or fails
    label: str


def _upright(x: float, label: str, kind: str = "limit") -> Mark:
    return Mark(x, TOP, kind, label, x, BOTTOM)


def speed_against_memory(points: Sequence[Point], limit: float | None, headroom: float) -> Chart:
    x = _memory_axis("peak memory", max([limit or 0, *(point.memory_bytes for point in points)]), LEFT, RIGHT)
    y = Axis("samples a second", max(point.speed for point in points), BOTTOM, TOP)
    on_top = sorted(points, key=lambda point: point.kind in ("given", "chosen"))
    rules = [_upright(x.at(limit * (1 - headroom)), "", "soft"), _upright(x.at(limit), "limit")] if limit else []
    return Chart(
        x=x, y=y, rules=rules, points=[Mark(x.at(p.memory_bytes), y.at(p.speed), p.kind, p.label) for p in on_top]
    )


@dataclass(frozen=True)
class Span:
    phase: str
    start: float
    end: float
    peak_bytes: float


def memory_over_time(spans: Sequence[Span], curve: Sequence[tuple[float, float]], limit: float | None) -> Chart:
    x = Axis("seconds", spans[-1].end, LEFT, RIGHT)
    y = _memory_axis("memory", max([limit or 0, *(span.peak_bytes for span in spans)]), BOTTOM, TOP)
    bars = [Mark(x.at(s.start), y.at(s.peak_bytes), f"phase {s.phase}", s.phase, x.at(s.end), BOTTOM) for s in spans]
    rules = [Mark(LEFT, y.at(limit), "limit", "limit", RIGHT, y.at(limit))] if limit else []
    line = " ".join(f"{x.at(second)},{y.at(size)}" for second, size in curve if 0 <= second <= spans[-1].end)
    return Chart(x=x, y=y, bars=bars, rules=rules, curve=line)


def lengths(rows_by_length: Sequence[Sequence[int]], cutoff: int | None) -> Chart:
    longest = max(tokens for tokens, _ in rows_by_length)
    width, counts = math.ceil(max(longest, 1) / 48), dict[int, int]()
    for tokens, rows in rows_by_length:
        counts[(tokens - 1) // width] = counts.get((tokens - 1) // width, 0) + rows
    shown = cutoff if cutoff and cutoff <= 4 * longest else None
    x, y = Axis("tokens", max(longest, shown or 0), LEFT, RIGHT), Axis("samples", max(counts.values()), BOTTOM, TOP)
    bars = [
        Mark(
            x.at(max(at, 0) * width),
            min(y.at(rows), BOTTOM - 1.5),  # one long sample is what matters
            "cut" if cutoff and at * width >= cutoff else "kept",
            f"{rows:,} of up to {(at + 1) * width:,} tokens",
            x.at((at + 1) * width),
            BOTTOM,
        )
        for at, rows in counts.items()
    ]
    return Chart(x=x, y=y, bars=bars, rules=[_upright(x.at(shown), f"cutoff {shown:,}")] if shown else [])
