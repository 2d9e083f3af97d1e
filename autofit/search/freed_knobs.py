"""What freeing a knob that is fixed in code is expected to bring. Every figure here is predicted."""

from collections.abc import Sequence
from dataclasses import replace

from autofit.core.candidate import Candidate
from autofit.core.problem import Gain, Problem
from autofit.core.trial import Trial
from autofit.knobs import KNOBS, SPLIT
from autofit.predict.prior import Prior
from autofit.search.estimator import Estimator
from autofit.search.evidence import Evidence
from autofit.search.space import Space

NOTICEABLE = 1.03


def expected(
    knob: str, winner: Candidate | None, problem: Problem, trials: Sequence[Trial], split_held: bool
) -> Gain | None:
    """`winner` is the config that fits with the training as it is, if one does."""
    if knob == "eval_batch" or KNOBS[knob].changes_training:
        return None if winner else Gain()
    together = SPLIT if knob in SPLIT else (knob,)
    fixed = {name: why for name, why in problem.constraints.fixed.items() if name not in together}
    freed = replace(problem, constraints=replace(problem.constraints, fixed=fixed))
    space = Space(freed)
    estimator = Estimator(freed, Prior(freed), Evidence(freed, trials).outcomes)
    candidates = list(filter(estimator.conceivable, space.candidates(space.tiers[0])))
    if split_held and knob not in SPLIT:
        candidates = [candidate for candidate in candidates if candidate.micro_batch == problem.given.micro_batch]
    new = [candidate for candidate in candidates if candidate[knob] != problem.given[knob]]
    old = [candidate for candidate in candidates if candidate[knob] == problem.given[knob]]
    partner = next((other for other in together if other != knob and other in problem.constraints.fixed), None)
    if winner:
        ratio = max(map(estimator.speed, filter(estimator.likely, new)), default=0) / estimator.speed(winner)
        return Gain(speedup=ratio, partner=partner) if ratio > NOTICEABLE else None
    least = [min(map(estimator.device_bytes, group), default=0) for group in (old, new)]
    if not new or least[0] < NOTICEABLE * least[1]:
        return None
    return Gain(saved_bytes=least[0] - least[1], is_enough=any(map(estimator.likely, new)), partner=partner)
