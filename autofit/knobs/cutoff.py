"""The most tokens that a sample may have."""

from autofit.core.candidate import Value
from autofit.core.facts import Facts
from autofit.core.problem import Problem
from autofit.knobs.base import Cost, Effect, Harm, Knob
from autofit.knobs.domains import Numbers
from autofit.knobs.spelling import NOT_A_SIZE, NOT_TRAINING, Spelling

SHORTEST_SHARE = 1 / 8  # of the longest sample; below it, what is left is another job
_NAMES = (
    *("cutoff_len", "max_seq_length", "max_seq_len", "max_length", "max_len", "model_max_length"),
    *("block_size", "sequence_len", "sequence_length", "seq_length", "seq_len", "truncate", "cutoff"),
)


def lengths_below(longest: int) -> list[int]:
    """Round lengths, each an eighth to a fifth shorter than the last."""
    lengths = {eighths * 2**power // 8 for power in range(3, 24) for eighths in (4, 5, 6, 7)}
    return sorted((length for length in lengths if max(longest * SHORTEST_SHARE, 8) <= length < longest), reverse=True)


def _lower_cutoffs(problem: Problem) -> list[int]:
    data = problem.facts.data
    if "cutoff" in problem.constraints.fixed or (data and not data.longest):
        return []
    known_lengths = [data.longest if data else 0, problem.given.cutoff]
    return lengths_below(min(filter(None, known_lengths), default=0))


def _describe_loss(value: Value, own: Facts, lowered: Facts) -> str:
    """From the lengths under the job's own cutoff. The number of rows that are left tells how the job cuts."""
    cutoff = int(value or 0)
    data = own.data
    if data is None or not data.lengths:
        return f"cutoff {cutoff:,} shortens samples by an amount that is unknown: the job never reached its data"
    rows_left = lowered.data.rows if lowered.data else None
    more_rows = rows_left - data.rows if rows_left and data.rows else 0
    if more_rows > 0:
        share = cutoff / max(data.longest, 1)
        packed = f"{rows_left:,} rows, not {data.rows:,}"
        return f"cutoff {cutoff:,} packs the data into {packed}; an update has {share:.0%} of its tokens"
    verb, kept_tokens = ("drops", 0) if more_rows < 0 else ("truncates", cutoff)
    longer = [(length, rows) for length, rows in data.lengths if length > cutoff]
    share_of_samples = sum(rows for _, rows in longer) / sum(rows for _, rows in data.lengths)
    lost_tokens = sum((length - kept_tokens) * rows for length, rows in longer)
    share_of_tokens = lost_tokens / sum(length * rows for length, rows in data.lengths)
    basis = "" if data.whole else f" (from {data.scanned:,} rows)"
    return f"cutoff {cutoff:,} {verb} {share_of_samples:.1%} of samples, {share_of_tokens:.1%} of tokens{basis}"


KNOB = Knob(
    name="cutoff",
    domain=Numbers(to_try=_lower_cutoffs, memory=1),
    effect=Effect.TRAINING,
    harm=Harm(rank=30, describe=_describe_loss),
    cost=Cost(speed_doubt=0.1),
    spellings=(Spelling(_NAMES, advised="max_length"),),
    likely_names=NOT_TRAINING
    + NOT_A_SIZE
    + r".*((seq|ctx|context|max|window).*len|^max_tokens|(context|ctx)_size|n_ctx)",
    variable="CUTOFF",
)
