"""Why the search has left a setting out, in the user's words. A rule brings its own reason."""

from collections.abc import Mapping, Sequence

from autofit.core.answer import Objection
from autofit.core.candidate import Candidate
from autofit.core.options import Options
from autofit.core.result import LeftOut
from autofit.core.trial import Outcome
from autofit.knobs import KNOBS

_KNOB_TO_NAME = {"engine": "sharding", "accumulation": "micro_batch"}
_SPLIT = LeftOut("micro_batch")
_OTHER_NUMERICS = LeftOut("other engines and kernels")
_MORE_MEMORY = "give the job more memory for one tuning"


def _not_compared(cause: str, cure: str) -> Objection:
    return Objection(f"the gradient could not be compared between splits, since {cause}", cure, is_shown=False)


# Why nothing shows that another split trains as the job does.
LOOP_NOT_SEEN = _not_compared("the loop's first updates were not seen", "see the trial's log")
OTHER_SAMPLES = _not_compared("each launch got other samples", "seed the data's order")
OTHER_WEIGHTS = _not_compared("each launch began from other weights", "seed the model")
ZERO_GRADIENT = _not_compared("it was zero on the samples that were tried", "start from weights that still have a loss")
NO_FINITE_GRADIENT = _not_compared("it was not finite", "see whether the job diverges")
NO_OTHER_SPLIT_FITS = _not_compared("no other micro-batch fits", _MORE_MEMORY)
OWN_SPLIT_FAILS = Objection(
    "the loop could not be watched under the job's own split, which fails even on short samples",
    _MORE_MEMORY,
    is_shown=False,
)


def split(candidate: Candidate) -> str:
    return f"{candidate.micro_batch} × {candidate.accumulation}"


def gradient_differs(winner: Candidate, other: Candidate, how: str, *, is_summed: bool, is_random: bool) -> Objection:
    cause = f"the gradient depends on the split ({split(winner)} against {split(other)}): {how}"
    if is_summed:
        return Objection(f"{cause}, as it adds up over the micro-batches", "divide the loss by the accumulation")
    if is_random:
        cause += ", though random draws may be why"
    return Objection(cause, "use a loss that is a mean over samples which do not see each other")


def under_sharding(difference: str, reference: Candidate) -> str:
    sharding = "no sharding" if reference.sharding == "none" else reference.sharding
    return f"{difference} under {sharding}"


def by_trials(outcomes: Sequence[Outcome], split_held_by: Objection | None, numerics_held: bool) -> dict[LeftOut, str]:
    """The reason for each knob, or value of one, that a trial has shown to be unusable."""
    reasons = {}
    for outcome in outcomes:
        if outcome.blame:
            knob = _KNOB_TO_NAME.get(outcome.blame[0], outcome.blame[0])
            value = "" if KNOBS[knob].is_blamed_whole else str(outcome.candidate[knob])
            reasons[LeftOut(knob, value)] = outcome.reason
    if split_held_by:
        cure = f"to free it, {split_held_by.cure}; " if split_held_by.cure else ""
        reasons[_SPLIT] = f"{split_held_by.cause}; {cure}--allow micro_batch lets it change all the same"
    if numerics_held:
        reasons[_OTHER_NUMERICS] = "one was faster, but its gradients could not be compared; --pin it"
    return reasons


def notable(by_rules: Mapping[LeftOut, str], found: Mapping[LeftOut, str], options: Options) -> tuple[LeftOut, ...]:
    """What a user would have expected to be searched: all that trials have found, what was pinned, and the split."""
    names = [*found, *(name for name in by_rules if name.knob in options.pins)]
    if _SPLIT in by_rules:
        names.append(_SPLIT)
    return tuple(dict.fromkeys(names))
