"""Optuna's TPE as a user would set it up: one launch for each config, and a speed of 0 for one that fails."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import optuna


def search(space: list[dict[str, Any]], measure: Callable[[int], float], launches: int, seed: int = 0) -> int | None:
    """The index of the best config that ran. A repeat, or a combination that cannot exist, costs no launch."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    values = {
        knob: list(dict.fromkeys(config[knob] for config in space)) for knob in space[0] if knob != "accumulation"
    }
    places = {tuple(config[knob] for knob in values): index for index, config in enumerate(space)}
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=3))
    speeds: dict[int, float] = {}
    for _ in range(10 * launches):
        trial = study.ask()
        index = places.get(tuple(trial.suggest_categorical(knob, own) for knob, own in values.items()))
        if index is not None and index not in speeds:
            speeds[index] = float(measure(index))
        study.tell(trial, speeds.get(-1 if index is None else index, 0.0))
        if len(speeds) == launches:
            break
    return max(filter(speeds.get, speeds), key=speeds.__getitem__, default=None)
