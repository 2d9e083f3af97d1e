"""The ranks that share each sequence under DeepSpeed's Ulysses, which takes any attention mask that a model makes."""

from autofit.core.problem import Problem
from autofit.knobs.base import Effect, Harm, Knob, Rule
from autofit.knobs.domains import Numbers
from autofit.knobs.sequence_split import SHORTEST_PART, group_sizes

# Trainer's deepspeed_sp_compute_loss ignores num_items_in_batch.
_COST = "ulysses_split {} makes the loss a mean over each micro-batch, so the tokens of short samples count for more"


def _can_split(problem: Problem, size: int) -> bool:
    data = problem.facts.data
    constraints = problem.constraints
    if not (data and data.is_text and data.sequences == 1) or data.needs_mask:
        return False
    has_widths = constraints.pads_on_request or data.width_multiple % size == 0
    has_heads = problem.model.heads > 0 and problem.model.heads % size == problem.model.key_heads % size == 0
    return has_widths and has_heads and (data.has_positions or constraints.adds_positions)


def _sizes(problem: Problem) -> list[int]:
    if "ulysses_split" in problem.constraints.fixed or "deepspeed" not in problem.packages:
        return []
    worth_it = (size for size in group_sizes(problem)[1:] if problem.longest_tokens >= SHORTEST_PART * size)
    return [size for size in worth_it if _can_split(problem, size)]


KNOB = Knob(
    name="ulysses_split",
    domain=Numbers(to_try=_sizes, memory=-1),
    default=1,
    effect=Effect.TRAINING,
    harm=Harm(rank=5, describe=lambda size, *_: _COST.format(size)),
    rules=(
        Rule(
            ("ulysses_split",),
            lambda c, p: p.topology.ranks % c.number("ulysses_split", 1),
            "it must divide the number of GPUs",
        ),
        Rule(
            ("ulysses_split",),
            lambda c, p: (size := c.number("ulysses_split", 1)) > 1 and not _can_split(p, size),
            "Ulysses needs batches of text with position_ids and no left padding, and widths and heads that it divides",
        ),
        Rule(
            ("ulysses_split", "sequence_split", "padding", "attention"),
            lambda c, p: (
                c.number("ulysses_split", 1) > 1
                and (c.number("sequence_split", 1) > 1 or c["padding"] != "usual" or c.attention == "eager")
            ),
            "Ulysses works only without a ring, with the usual padding, and with SDPA or flash attention",
        ),
    ),
)
