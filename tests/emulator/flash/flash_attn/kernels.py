"""What flash-attn's two kernels allocate, how long they take, and for small tensors what they compute.

Tensors are (tokens, heads, width), and `bounds` say where each sequence begins. They are registered as torch ops, as
flash-attn's are, since selective checkpointing finds them by that name.
"""

import ctypes
import itertools
import os

import torch
from torch import Tensor

_REAL_BYTES = float(os.environ.get("NOGPU_REAL_MIB", "1")) * 2**20


def _sequences(query_bounds, key_bounds):
    spans = (itertools.starmap(slice, itertools.pairwise(bounds)) for bounds in (query_bounds, key_bounds))
    return list(zip(*spans, strict=True))


def _spend(q, sequences, causal, window, passes):
    pairs = 0
    for rows, columns in sequences:
        queries, keys = rows.stop - rows.start, columns.stop - columns.start
        seen = keys - queries / 2 if causal else keys
        pairs += queries * (min(seen, window + 1) if window >= 0 else seen)
    ctypes.CDLL(None).nogpu_flash_attention(ctypes.c_double(4 * pairs * q[0].numel() * passes))


def _on_host(heads, *tensors):
    """As (heads, tokens, width), with each key's head repeated for the queries that share it."""
    return [one.float().cpu().repeat_interleave(heads // one.shape[1], 1).transpose(0, 1) for one in tensors]


def _scores(q, k, scale, causal, window):
    behind = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1] - torch.arange(k.shape[1])
    hidden = (causal & (behind < 0)) | ((window >= 0) & (behind > window))
    return (q @ k.mT * scale).masked_fill(hidden, -torch.inf)


@torch.library.custom_op("flash_attn::_flash_attn_varlen_forward", mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_bounds: list[int],
    key_bounds: list[int],
    scale: float,
    causal: bool,
    window: int,
) -> tuple[Tensor, Tensor]:
    """Gives the output and the logsumexp."""
    sequences = _sequences(query_bounds, key_bounds)
    _spend(q, sequences, causal, window, 1)
    out = q.new_zeros(q.shape)
    logsumexp = q.new_zeros(q.shape[1], len(q), dtype=torch.float32)
    for rows, columns in sequences if 2 * q.nbytes <= _REAL_BYTES else ():
        with torch.autocast("cpu", enabled=False):
            queries, keys, values = _on_host(q.shape[1], q[rows], k[columns], v[columns])
            scores = _scores(queries, keys, scale, causal, window)
            out[rows] = (scores.softmax(-1) @ values).transpose(0, 1)
            logsumexp[:, rows] = scores.logsumexp(-1)
    return out, logsumexp


def backward(dout, q, k, v, out, logsumexp, dq, dk, dv, query_bounds, key_bounds, scale, causal, window):
    """Fills in the three gradients. It takes the logsumexp as given, which a ring has from the whole sequence."""
    sequences = _sequences(query_bounds, key_bounds)
    _spend(q, sequences, causal, window, 2.5)
    heads = q.shape[1]
    workspace = [torch.empty_like(q, dtype=torch.float32)]
    if k.shape[1] != heads:  # grouped heads get their gradients one by one first
        workspace += [torch.empty_like(q), torch.empty_like(q)]
    for gradient in (dq, dk, dv):
        gradient.zero_()
    for rows, columns in sequences if 2 * q.nbytes <= _REAL_BYTES else ():
        change, queries, output, keys, values = _on_host(heads, dout[rows], q[rows], out[rows], k[columns], v[columns])
        weights = (_scores(queries, keys, scale, causal, window) - logsumexp[:, rows, None].cpu()).exp()
        of_scores = weights * (change @ values.mT - (change * output).sum(-1, keepdim=True)) * scale
        dq[rows] = (of_scores @ keys).transpose(0, 1)
        dk[columns] = (of_scores.mT @ queries).unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
        dv[columns] = (weights.mT @ change).unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
