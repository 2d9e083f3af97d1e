"""The ranks that share each sequence, by ring attention. `engines` has the rules for the sharding that it needs.

Fewer ranks then have samples of their own, so the accumulation rises by as much.
"""

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.knobs.base import Effect, Knob, Rule
from autofit.knobs.domains import Numbers

MOST = 8  # it stays within a node, whose links are fast
SHORTEST_PART = 128  # tokens

REWEIGHTING = (
    "Axolotl's ring makes the loss a mean over each micro-batch, so the tokens of short samples count for more"
)

_OWN = ("sequence_split",)


def group_sizes(problem: Problem) -> list[int]:
    """Of ranks that can share a sequence."""
    per_node = problem.topology.ranks_per_node
    is_even = problem.on_cuda and problem.topology.ranks % per_node == 0
    return [1, *(size for size in (2, 4, MOST) if is_even and per_node % size == 0)]


def _size(candidate: Candidate) -> int:
    return candidate.number("sequence_split", 1)


def _is_not_text(candidate: Candidate, problem: Problem) -> bool:
    data = problem.facts.data
    return _size(candidate) > 1 and not (data and data.is_text and data.sequences == 1)


def _needs_mask(candidate: Candidate, problem: Problem) -> bool:
    data = problem.facts.data
    # A flattened batch needs one too, but its padding can be brought back.
    return _size(candidate) > 1 and data is not None and data.needs_mask and problem.given["padding"] != "none"


def _widths_do_not_divide(candidate: Candidate, problem: Problem) -> bool:
    """torch gives each rank two parts, an early and a late one."""
    data = problem.facts.data
    if _size(candidate) == 1 or data is None or problem.constraints.pads_on_request:
        return False
    return data.width_multiple % (2 * _size(candidate)) != 0


def _has_other_attention(candidate: Candidate, problem: Problem) -> bool:
    return _size(candidate) > 1 and candidate.attention != ("flash" if problem.constraints.has_own_ring else "sdpa")


KNOB = Knob(
    name="sequence_split",
    domain=Numbers(to_try=group_sizes, memory=-1),
    default=1,
    effect=Effect.NUMERICS,
    rules=(
        Rule(_OWN, lambda c, p: p.topology.ranks % _size(c), "it must divide the number of GPUs"),
        Rule(_OWN, _is_not_text, "only batches with one sequence of text for each sample are split"),
        Rule(
            _OWN,
            lambda c, p: _size(c) > 1 and not p.model.attends_fully,
            "the model has a sliding window or other layers without full causal attention, which a ring cannot compute",
        ),
        Rule(_OWN, _needs_mask, "a ring drops the attention mask, which packed or left-padded samples need"),
        Rule(
            _OWN,
            lambda c, p: _size(c) > 1 and p.facts.compute_bits > 16,
            "ring attention needs 16-bit compute; set bf16 or fp16 in the job to bring it in",
            has_cure=True,
        ),
        Rule(
            _OWN,
            _widths_do_not_divide,
            f"each batch's width must be a multiple of twice the split; pad to a multiple of {2 * MOST} to bring it in",
            has_cure=True,
        ),
        Rule(
            _OWN,
            lambda c, p: p.ring_reweights(c) and not p.options.permits("sequence_split"),
            f"{REWEIGHTING}; --allow sequence_split brings it in",
            has_cure=True,
        ),
        Rule(
            _OWN,
            lambda c, p: _size(c) > 1 and p.longest_tokens < SHORTEST_PART * _size(c),
            "the samples are too short to gain from it",
            advisory=True,
        ),
        Rule(
            ("sequence_split", "attention"),
            _has_other_attention,
            "accelerate's ring needs SDPA, and Axolotl's needs flash attention",
        ),
        Rule(
            ("sequence_split", "padding"),
            lambda c, p: _size(c) > 1 and c["padding"] != "usual",
            "a ring needs batches with the usual padding",
        ),
    ),
    companions={"sharding": "fsdp_full", "offload": "none", "offload_percent": 100, "padding": "usual"},
    changes_batches=True,
    may_change_on_resume=False,
)
