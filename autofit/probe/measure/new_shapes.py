"""Which shapes of batch the model has met.

The first batch of a shape can take many times as long as the next. cuDNN builds a plan for each shape of attention or
convolution, torch.compile makes kernels, and Triton tunes them. A step that meets one says nothing of the job's speed.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Hashable, Sequence

import torch

from ..loops.base import Batch
from . import sample_sizes

_LEAST_SECONDS = 0.1  # of a new shape's cost; less is the allocator's growth, or noise
_LEAST_SLOWDOWN = 1.5  # of a step with new shapes
_CUDNN_ATTENTION = 3  # in torch's SDPBackend


def shape_of(batch: Batch) -> Hashable:
    """Padding counts too, since attention without a mask takes another kernel."""
    is_padded = sample_sizes.real_tokens(batch) < sum(tensor.numel() for tensor in sample_sizes.token_tensors(batch))
    return is_padded, *(tensor.shape for tensor in sample_sizes.tensors(batch))


def cost_seconds(cold: Sequence[tuple[float, int]], steady: Sequence[float]) -> float | None:
    """What one new shape adds. `cold` has each step's seconds and its new shapes. None if that is not noticeable."""
    if not cold:
        return None
    usual = statistics.median(steady)
    slowdown = statistics.median_low(seconds / max(usual, 1e-9) for seconds, _ in cold)
    cost = statistics.median_low((seconds - usual) / shapes for seconds, shapes in cold)
    return cost if cost >= _LEAST_SECONDS and slowdown >= _LEAST_SLOWDOWN else None


def likely_cause() -> str:
    """Empty if none of the known ones is switched on."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    if dynamo and dynamo.counters["stats"]["unique_graphs"] > 2:
        return "compile"
    if torch.backends.cudnn.benchmark:
        return "cudnn_benchmark"
    # From torch 2.11, on Hopper and Blackwell. torch settles the order in the first call of attention.
    order: list[int] = getattr(torch._C, "_get_sdp_priority_order", list)()
    if order[:1] == [_CUDNN_ATTENTION] and torch.backends.cuda.cudnn_sdp_enabled():
        return "cudnn_attention"
    return ""
