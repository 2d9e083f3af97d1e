"""The Optuna study that the search runs on: a parameter for each knob, and the speed to maximise."""

from collections.abc import Collection, Mapping, Sequence

import optuna

from autofit.core.candidate import Candidate, Value

MOST_DRAWS = 100  # a sampler that knows nothing of the rules draws many combinations that do not exist


def values_by_knob(candidates: Sequence[Candidate]) -> dict[str, list[Value]]:
    """The study's search space. The accumulation follows from the micro-batch."""
    knobs = [knob for knob in candidates[0] if knob != "accumulation"]
    return {knob: list(dict.fromkeys(candidate[knob] for candidate in candidates)) for knob in knobs}


def suggest(
    sampler: optuna.samplers.BaseSampler, untried: Collection[Candidate], speeds: Mapping[Candidate, float]
) -> Candidate | None:
    """The sampler's choice, given the speeds so far, with 0 for a failure. It declines by raising TrialPruned.

    The study is made anew each time, because autofit's stored trials are the only state of a search.
    """
    if not untried:
        return None
    candidates = [*untried, *speeds]
    values = values_by_knob(candidates)
    distributions = {knob: optuna.distributions.CategoricalDistribution(values[knob]) for knob in values}
    by_values = {tuple(candidate[knob] for knob in values): candidate for candidate in reversed(candidates)}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)  # Optuna announces each new study
    study = optuna.create_study(direction="maximize", sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    for candidate, speed in speeds.items():
        params = {knob: candidate[knob] for knob in values}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=speed))
    for _ in range(MOST_DRAWS):
        try:
            trial = study.ask(distributions)
        except optuna.TrialPruned:
            break
        drawn = by_values.get(tuple(trial.params[knob] for knob in values))
        if drawn in untried:
            return drawn
        study.tell(trial, speeds[drawn] if drawn else 0.0)
    return None
