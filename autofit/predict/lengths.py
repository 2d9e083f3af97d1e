"""How long the samples of a micro-batch are, from the lengths of the data."""

import functools
import itertools
import math

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem

_TOKENS_WITHOUT_TEXT = 256  # about the patches of a picture


class Lengths:
    """Each figure is the tokens that a sample takes in its batch on average, with its padding."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._rows = problem.facts.data.lengths if problem.facts.data else ()  # (tokens, rows), ascending
        self.expected_longest = functools.cache(self._expected_longest)
        self._mean_of_longest = functools.cache(self._find_mean_of_longest)

    def longest(self, candidate: Candidate) -> int:
        longest = self._problem.longest_tokens
        return min(longest, candidate.cutoff or longest) or _TOKENS_WITHOUT_TEXT

    def worst(self, candidate: Candidate) -> int:
        data = self._problem.facts.data
        if candidate["padding"] == "none" and data and data.whole:
            return self._mean_of_longest(candidate.micro_batch, self.longest(candidate))
        return self.longest(candidate)

    def typical(self, candidate: Candidate) -> int:
        most = self.longest(candidate)
        mean = self.expected_longest(1, most)
        padded = self.expected_longest(candidate.micro_batch, most)
        if candidate["padding"] == "none":
            return mean
        if candidate["padding"] == "rebalanced":
            # Each of an update's batches spans one part of its sorted lengths, and is padded by half of that part.
            batches = candidate.accumulation * self._problem.topology.ranks
            longest_in_update = self.expected_longest(candidate.micro_batch * batches, most)
            return min(padded, math.ceil(mean + (longest_in_update - mean) / batches))
        return padded

    def _expected_longest(self, samples: int, most: int) -> int:
        """Of so many samples, drawn at random."""
        rows_up_to = [0, *itertools.accumulate(rows for _, rows in self._rows)]
        chances = [(rows / max(rows_up_to[-1], 1)) ** samples for rows in rows_up_to]
        steps = zip(self._rows, itertools.pairwise(chances), strict=True)
        return int(sum(min(tokens, most) * (up_to - below) for (tokens, _), (below, up_to) in steps)) or most

    def _find_mean_of_longest(self, samples: int, most: int) -> int:
        each = (min(tokens, most) for tokens, rows in reversed(self._rows) for _ in range(rows))
        longest = list(itertools.islice(each, samples)) or [most]
        return math.ceil(sum(longest) / len(longest))
