"""How a micro-batch holds samples of unequal length.

`usual` pads them to the longest. `rebalanced` first sorts an update's samples into micro-batches of like lengths.
`none` joins them into one row, in which positions tell where each begins.
"""

import re

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.knobs.base import Effect, Knob, Rule
from autofit.knobs.domains import Choices
from autofit.knobs.spelling import Spelling

REBALANCER_SEED = 42  # Trainer does not hand its own seed on
_EVEN_SHARE = 0.95  # of the longest sample: with such a mean length there is no padding to save

_OWN = ("padding",)


def rebalances(candidate: Candidate, given: Candidate) -> bool:
    """Whether it puts the rebalancer's order of samples in place of the job's."""
    return candidate["padding"] == "rebalanced" != given["padding"]


def _are_even(problem: Problem) -> bool:
    lengths = problem.facts.data.lengths if problem.facts.data else ()
    if not lengths:
        return True
    mean = sum(tokens * rows for tokens, rows in lengths) / sum(rows for _, rows in lengths)
    return mean >= _EVEN_SHARE * lengths[-1][0]


def _is_not_text(candidate: Candidate, problem: Problem) -> bool:
    data = problem.facts.data
    return candidate["padding"] != "usual" and not (data and data.is_text and data.sequences == 1)


def _draws_other_updates(candidate: Candidate, problem: Problem) -> bool:
    if candidate["padding"] != "rebalanced":
        return False
    trainer = problem.trainer
    seed = trainer.seed if trainer.data_seed is None else trainer.data_seed
    is_shuffled = trainer.train_sampling_strategy in (None, "random") and not trainer.dataloader_drop_last
    data = problem.facts.data
    # `plan` has seen no order.
    return not (is_shuffled and seed == REBALANCER_SEED and data and (data.orders or not data.scanned))


def _repeats_first_epoch(candidate: Candidate, problem: Problem) -> bool:
    """accelerate's set_epoch does not reach the sampler within its shard. For later versions a trial tells."""
    version = tuple(map(int, re.findall(r"\d+", problem.packages.get("accelerate", ""))[:2]))
    is_affected = problem.topology.ranks > 1 and () < version <= (1, 16)
    return candidate["padding"] == "rebalanced" and is_affected and not problem.has_one_epoch


def _weighs_otherwise(candidate: Candidate, problem: Problem) -> bool:
    trainer = problem.trainer
    over_all_ranks = problem.topology.ranks == 1 or trainer.average_tokens_across_devices is not False
    return candidate["padding"] == "rebalanced" and not (trainer.sums_tokens and over_all_ranks)


KNOB = Knob(
    name="padding",
    domain=Choices("usual", "rebalanced", "none", leaner=()),
    default="usual",
    effect=Effect.NUMERICS,
    rules=(
        Rule(_OWN, _is_not_text, "it needs batches with one sequence of text for each sample"),
        Rule(
            _OWN,
            _draws_other_updates,
            f"it would make other updates, unless Trainer shuffles with seed {REBALANCER_SEED} and drops no batch",
        ),
        Rule(
            _OWN,
            _repeats_first_epoch,
            "on several GPUs it would repeat the first epoch's order in every epoch",
            advisory=True,
        ),
        Rule(_OWN, _weighs_otherwise, "it needs a loss that is a mean over the tokens of the whole update"),
        Rule(
            _OWN,
            lambda c, p: c["padding"] != "usual" and _are_even(p),
            "the samples are about equally long",
            advisory=True,
        ),
        Rule(
            ("padding", "sequence_split"),
            lambda c, p: p.given["padding"] not in ("usual", c["padding"]) and c.number("sequence_split", 1) == 1,
            "the job has its own way to save padding",
            advisory=True,
        ),
    ),
    changes_batches=True,
    may_change_on_resume=False,
    spellings=(
        Spelling(("padding_free", "batch_flattening"), {"none": True, "usual": False}, False),
        Spelling(
            ("train_sampling_strategy",),
            {"rebalanced": "batch_rebalance", "usual": "random"},
            "random",
            has_other_values=True,
        ),
    ),
)
