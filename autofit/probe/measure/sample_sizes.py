"""How large each sample is, so that the worst and the typical batches can be picked from the real data."""

from __future__ import annotations

import array
import contextlib
import functools
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..loops.base import Batch
from ..patching import lookup

SCAN_SECONDS = 45.0
UNSCANNED = -1

Collate = Callable[[list[Any]], Batch]


def tensors(batch: Batch) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping):
        for value in batch.values():
            yield from tensors(value)
    elif isinstance(batch, (list, tuple)):
        for value in batch:
            yield from tensors(value)


def elements(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in tensors(batch))


def is_token_key(key: object) -> bool:
    return isinstance(key, str) and key.endswith(("input_ids", "prompt_ids", "chosen_ids", "rejected_ids"))


def token_tensors(batch: Batch) -> list[torch.Tensor]:
    if isinstance(batch, Mapping):
        return [value for key, value in batch.items() if is_token_key(key) and isinstance(value, torch.Tensor)]
    # A plain loop's (inputs, targets), or its bare inputs.
    first = next(tensors(batch), None)
    return [first] if first is not None and first.dim() == 2 and first.dtype == torch.int64 else []


def width(batch: Batch) -> int:
    """Its longest sequence of tokens with the padding, or 0 if it has no text."""
    return max((int(tensor.shape[-1]) for tensor in token_tensors(batch)), default=0)


def real_tokens(batch: Batch) -> int:
    """Tokens without padding."""
    if isinstance(batch, Mapping):
        masks = [value for key, value in batch.items() if str(key).endswith("attention_mask") and "pixel" not in key]
        masks = [mask for mask in masks if isinstance(mask, torch.Tensor) and mask.dim() == 2]
        if masks:
            return sum(int(mask.count_nonzero()) for mask in masks)
    return sum(tensor.numel() for tensor in token_tensors(batch))


def _pair_length(lengths: Mapping[str, Any], larger: Callable[[Any, Any], Any]) -> Any:
    """A pair is padded to its longer answer, which follows the prompt."""
    prompt = sum(length for key, length in lengths.items() if key.startswith("prompt"))
    rest = [length for key, length in lengths.items() if not key.startswith("prompt")] or [0]
    return prompt + functools.reduce(larger, rest)


def is_media_key(key: object) -> bool:
    return any(word in str(key) for word in ("pixel", "image", "audio", "video", "input_features"))


def _size_of(sample: object, collate: Collate) -> int:
    """A sample's tokens, or its elements if it has no text."""
    if isinstance(sample, Mapping) and not any(map(is_media_key, sample)):
        lengths = {key: len(value) for key, value in sample.items() if is_token_key(key)}
        if lengths:
            return int(_pair_length(lengths, max))
    batch = collate([sample])
    return width(batch) or elements(batch)


def _target_size_of(sample: object, collate: Collate) -> int:
    if isinstance(sample, Mapping) and sample.get("labels") is not None:
        return len(sample["labels"])
    return int(collate([sample])["labels"].shape[-1])


def token_labels(batch: Batch) -> torch.Tensor | None:
    """The labels, if each sample has a sequence of them."""
    labels: torch.Tensor = batch.get("labels") if isinstance(batch, Mapping) else None
    is_tokens = isinstance(labels, torch.Tensor) and labels.dim() == 2 and not labels.is_floating_point()
    return labels if is_tokens else None


def has_own_targets(batch: Batch) -> bool:
    """Whether the labels are a sequence of their own, as an encoder-decoder's are."""
    labels = token_labels(batch)
    return labels is not None and all(tensor.shape != labels.shape for tensor in token_tensors(batch))


def _from_arrow(dataset: Any, targets: bool) -> array.array[int] | None:
    """Lengths of a `datasets` table come from its offsets, without reading a token."""
    table = lookup(dataset, "_data")
    names = lookup(dataset, "column_names")
    if table is None or not isinstance(names, list) or lookup(dataset, "_format_type") == "custom":
        return None
    if targets:
        names = [name for name in names if name == "labels"]
    else:
        names = [name for name in names if is_token_key(name) or is_media_key(name)]
    if not names or any(map(is_media_key, names)):
        return None
    import numpy
    import pyarrow.compute

    try:
        lengths = {
            name: pyarrow.compute.list_value_length(table.column(name)).fill_null(0).to_numpy() for name in names
        }
    except NotImplementedError:  # not a list column
        return None
    sizes = _pair_length(lengths, numpy.maximum)
    if dataset._indices is not None:  # shuffled, filtered or split
        sizes = sizes[dataset._indices.column(0).to_numpy()]
    return array.array("q", sizes.astype("int64").tobytes())


def _spread(count: int) -> Iterator[int]:
    """Every index once, in an order whose every beginning covers the whole range."""
    stride = max(1, int(count * 0.618))
    while math.gcd(stride, count) != 1:
        stride += 1
    return (step * stride % count for step in range(count))


def scan(
    dataset: Any, collate: Collate, tick: Callable[[], None], targets: bool, seconds: float | None = None
) -> array.array[int]:
    """Each sample's size. Those that the time did not reach are UNSCANNED."""
    if (sizes := _from_arrow(dataset, targets)) is not None:
        return sizes
    sizes = array.array("q", [UNSCANNED]) * len(dataset)
    deadline = time.monotonic() + (seconds or SCAN_SECONDS)
    measure = _target_size_of if targets else _size_of
    for index in _spread(len(sizes)):
        sizes[index] = measure(dataset[index], collate)
        tick()
        if time.monotonic() > deadline:
            break
    return sizes


def load(path: str, count: int) -> array.array[int] | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        sizes = array.array("q", file.read())
        if len(sizes) == count:
            return sizes
    return None


def store(path: str, sizes: array.array[int]) -> None:
    with open(f"{path}.{uuid.uuid4().hex}", "wb") as file:
        sizes.tofile(file)
    os.replace(file.name, path)
