"""python -m benchmarks.levers [CASE...]      in the CUDA environment, with the stacks of TRL and Axolotl made

Each figure is stored in build/levers as it is measured, and a stored one is not measured again.
"""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.levers import runs
from benchmarks.levers.cases import LENGTH, SPEED, Case
from benchmarks.peers.runs import RELEASED

VERSIONS = (RELEASED, "today")
LENGTH_GIB = 80
LENGTH_STEP = 4096


def _kept(case: Case, name: str, make: Callable[[], Any]) -> Any:
    path = case.folder / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(make(), indent=1))
    return json.loads(path.read_text())


def _compare_speed(case: Case) -> None:
    gib = _kept(case, "card", partial(runs.card_gib, case))
    figures = []
    for version in VERSIONS:
        tuned = _kept(case, f"tuned-{version}", partial(runs.tune, case, version, gib, case.length))
        print(f"  {version:8} {tuned['launches']} launches, {tuned['seconds']:.0f} s: {tuned['changed']}", flush=True)
        figures.append(_kept(case, f"speed-{version}", partial(runs.speeds, case, version, gib)))
    old, new = figures
    noise = statistics.stdev(after / before for before, after in zip(old["parts"], new["parts"], strict=True))
    by_card = f"; {new['card'] / old['card']:.2f} by the card's clock" if case.gpus else ""
    rates = f"{old['wall']:,.0f} to {new['wall']:,.0f} tokens/s"
    print(f"{case.name} ({gib} GiB): {rates}, {new['wall'] / old['wall']:.2f} ± {noise:.2f} times{by_card}", flush=True)


def _longest(case: Case, version: str, first: int) -> tuple[int, int]:
    """A length that is vetted and one that is not, within a tenth of each other."""
    fits, fails = 0, 0
    length = first
    # Once a ring fits, other shardings would be tried for their speed alone, which takes minutes at these lengths.
    pins = [] if version == RELEASED else ["sharding=fsdp_full"]
    while not (fits and fails) or fails > 1.1 * fits + LENGTH_STEP:
        measure = partial(runs.tune, case, version, LENGTH_GIB, length, f"cutoff={length}", *pins)
        tuned = _kept(case, f"tuned-{version}-{length}", measure)
        print(f"  {version:8} {length:,} tokens, {tuned}", flush=True)
        if tuned["vetted"]:
            fits = length
        else:
            fails = length
        wanted = (fits * fails) ** 0.5 or 1.08 * fits or fails / 1.08
        length = max(round(wanted / LENGTH_STEP), 1) * LENGTH_STEP
        if length in (fits, fails):
            length += LENGTH_STEP if length == fits else -LENGTH_STEP
    return fits, fails


def _compare_length(case: Case) -> None:
    old, new = (_longest(case, version, first) for version, first in zip(VERSIONS, case.first_lengths, strict=True))
    lengths = f"{old[0]:,} fit and {old[1]:,} do not; today {new[0]:,} and {new[1]:,}"
    print(f"{case.name}: {lengths}: {new[0] / old[0]:.2f} times")


def main() -> None:
    for case in (*SPEED, *LENGTH):
        if case.name in sys.argv or len(sys.argv) == 1:
            case.folder.mkdir(parents=True, exist_ok=True)
            case.prepare()
            (_compare_speed if case in SPEED else _compare_length)(case)


if __name__ == "__main__":
    main()
