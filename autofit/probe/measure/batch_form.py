"""What the job's collator makes of samples of unequal length, which decides how their sequences may be split."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ..loops.base import Batch
from . import sample_sizes


def is_text(batch: Batch) -> bool:
    tokens = sample_sizes.token_tensors(batch)
    labels = sample_sizes.token_labels(batch)
    has_one_sequence = labels is not None and len(tokens) == 1 and tokens[0].shape == labels.shape
    return has_one_sequence and not any(map(sample_sizes.is_media_key, batch))


def is_flattened(batch: Batch) -> bool:
    """For a batch of several samples: whether they follow each other in one row."""
    return is_text(batch) and len(sample_sizes.token_tensors(batch)[0]) == 1


def has_positions(batch: Batch) -> bool:
    return isinstance(batch, Mapping) and isinstance(batch.get("position_ids"), torch.Tensor)


def needs_mask(batch: Batch) -> bool:
    """Whether a token that takes a loss follows padding, or a sample other than its own."""
    if not is_text(batch):
        return True
    mask = batch.get("attention_mask")
    # Some collators number the samples of a pack in the mask.
    if isinstance(mask, torch.Tensor) and (mask.dim() != 2 or bool((mask.long().diff() > 0).any())):
        return True
    if not has_positions(batch):
        return False
    has_begun_anew = (batch["position_ids"].diff() != 1).cumsum(-1) > 0
    return bool((has_begun_anew & (batch["labels"][:, 1:] >= 0)).any())


def sample_lengths(batch: Batch) -> list[int] | None:
    """The tokens of each sample, without padding, also where a row packs several. None if it is not plain text."""
    tokens = sample_sizes.token_tensors(batch)
    named = batch if isinstance(batch, Mapping) else {}
    if len(tokens) != 1 or tokens[0].dim() != 2 or any(map(sample_sizes.is_media_key, named)):
        return None
    rows, width = tokens[0].shape
    mask: torch.Tensor = named.get("attention_mask")
    positions: torch.Tensor = named.get("position_ids")
    has_mask = isinstance(mask, torch.Tensor) and mask.shape == (rows, width)
    has_own_positions = isinstance(positions, torch.Tensor) and positions.shape == (rows, width)
    if not (has_mask or has_own_positions):
        return [width] * rows if mask is None else None
    numbers = mask.long().cpu() if has_mask else torch.ones(rows, width, dtype=torch.long)
    begins = torch.ones(rows, width, dtype=torch.bool)
    begins[:, 1:] = numbers.diff() != 0  # some collators number the samples of a pack in the mask
    if has_own_positions:
        begins[:, 1:] |= positions.cpu().diff() <= 0
    samples = begins.flatten().cumsum(0)[numbers.flatten() != 0]
    return [int(length) for length in samples.unique_consecutive(return_counts=True)[1].tolist()]


def pad_last_token(batch: Batch) -> None:
    mask = batch.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.dim() == 2 and bool(mask.all()):
        batch["attention_mask"] = torch.cat([mask[:, :-1], torch.zeros_like(mask[:, -1:])], dim=1)
