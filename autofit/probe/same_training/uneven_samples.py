"""Short samples of unequal length, with unequal numbers of targets.

They show what equal ones hide: padding that takes part, and a loss that weighs ranks or micro-batches alike whatever
their tokens.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ..loops.base import Batch
from ..measure.feed import Feed
from ..patching import lookup
from . import fixed_randomness
from .samples import IGNORED, copied, of_this_rank, short_tokens, shortened

COUNT = 31  # a prime, as in `samples`
# In short lengths, for even and for odd ranks. A norm shows other weights only if the ranks' tokens differ severalfold.
_LENGTHS = ((1, 3, 1, 2), (6, 4, 5))
_LONGEST = 6
_LEAK = 1e-3  # of the gradient for a sample's own tokens. A mixture's balancing loss gives its neighbour less


class UnevenSamples:
    """It is false where the job's samples cannot be cut. They are made and used within `fixed_randomness.alike()`."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        sizes = feed.sizes_of_first(COUNT)
        # A collator for samples of one length need not know how to pad. Those get unequal targets only.
        self._is_cut_evenly = len(set(sizes.values())) == 1
        unit = short_tokens(feed.session)
        drawn = [pair for pattern in _LENGTHS for pair in zip(sizes, itertools.cycle(pattern))]
        self._tokens = [unit * units for _, units in drawn]
        self._samples: list[Any] = []
        for (index, _), tokens in zip(drawn, self._tokens, strict=True):
            with fixed_randomness.seeded():
                self._samples.append(shortened(feed.rows[index], unit * _LONGEST if self._is_cut_evenly else tokens))

    def __bool__(self) -> bool:
        return all(isinstance(sample, dict) and "input_ids" in sample for sample in self._samples)

    def _collate(self, positions: list[int]) -> Batch:
        with fixed_randomness.seeded():
            batch = self._feed.collate([copied(self._samples[position]) for position in positions])
        if self._is_cut_evenly and not self._feed.flattens:
            batch["labels"] = batch["labels"].clone()  # they may be the inputs themselves
            for row, position in zip(batch["labels"], positions, strict=True):
                row[: -self._tokens[position]] = IGNORED
        return batch

    def batches(self, size: int) -> Iterator[Batch]:
        half = len(self._samples) // 2
        order = of_this_rank(self._feed.session, range(half), range(half, 2 * half))
        while True:
            yield self._collate(list(itertools.islice(order, size)))

    def digest(self) -> str:
        """Of the samples and not of the batches, which other padding changes."""
        tokens = [torch.as_tensor(sample["input_ids"]).tolist() for sample in self._samples]
        return hashlib.sha256(repr([tokens, self._is_cut_evenly and self._feed.flattens]).encode()).hexdigest()[:16]

    def pairs(self) -> Iterator[Batch]:
        """Flattened batches of two samples, of which the first takes no loss."""
        while True:
            batch = self._collate([0, -1])
            batch["labels"] = batch["labels"].clone()
            batch["labels"][:, : len(self._samples[0]["input_ids"])] = IGNORED
            yield batch

    @contextlib.contextmanager
    def watching_pairs(self, model: torch.nn.Module) -> Iterator[list[bool]]:
        """Gives, for each pair, whether the loss had a gradient for the tokens of its first sample."""
        first = len(self._samples[0]["input_ids"])
        leaks: list[bool] = []

        def compare(gradient: torch.Tensor) -> None:
            leaks.append(bool(gradient[:, :first].abs().max() > _LEAK * gradient[:, first:].abs().max()))

        def embedded(module: object, inputs: object, output: torch.Tensor) -> None:
            if torch.is_grad_enabled():
                output.requires_grad_().register_hook(compare)

        find = lookup(model, "get_input_embeddings")
        with find().register_forward_hook(embedded) if find else contextlib.nullcontext():
            yield leaks
