"""What would be faster and is never searched, since it changes the training. Every figure here is predicted."""

from autofit.core.answer import Foregone
from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.predict.prior import Prior

WORTH_SAYING = 1.1  # times the speed


def gains(winner: Candidate, problem: Problem, prior: Prior) -> dict[Foregone, float]:
    """Each as a factor on the winner's speed."""
    if not problem.on_cuda:
        return {}
    found = {}
    tokens = prior.lengths.typical(winner)
    own = prior.speed_at(winner, tokens)
    data = problem.facts.data
    if data and data.is_text and data.sequences == 1 and len(data.lengths) > 1:
        longest = prior.lengths.longest(winner)
        mean = prior.lengths.expected_longest(1, longest)
        # The winner has room for as many full rows as its worst batch would fill.
        rows = max(winner.micro_batch * prior.lengths.worst(winner) // longest, 1)
        if winner.attention == "flash":
            packed = prior.speed_at(winner.replace(micro_batch=rows * longest // mean, padding="none"), mean)
        else:  # attention covers each whole row, with a mask
            packed = prior.speed_at(winner.replace(micro_batch=rows, padding="usual"), longest) * longest / mean
        found[Foregone.PACKING] = packed / own
        if winner["padding"] == "usual" and problem.trainer.train_sampling_strategy != "group_by_length":
            found[Foregone.GROUPING] = prior.speed_at(winner, mean) / own
    device = problem.facts.device
    if problem.facts.compute_bits == 32 and device and device.capability >= 8:
        found[Foregone.TF32] = prior.speed_at(winner, tokens, has_tf32=True) / own
    return {lever: gain for lever, gain in found.items() if gain >= WORTH_SAYING}
