"""flash-attn's functions, with their own names for the arguments. Dropout, soft caps and ALiBi are left out."""

import ctypes

import torch

from . import kernels


def _read(bounds):
    """An emulated GPU's memory is the host's, so this need not wait for its queue, as the real kernel does not."""
    bounds = bounds.to(torch.int32).contiguous()
    return list((ctypes.c_int32 * len(bounds)).from_address(bounds.data_ptr()))


def _even(tensor):
    return [row * tensor.shape[1] for row in range(len(tensor) + 1)]


def _flat(*tensors):
    return [tensor.flatten(0, 1) for tensor in tensors]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context, q, k, v, *settings):
        out, logsumexp = kernels.forward(q, k, v, *settings)
        context.save_for_backward(q, k, v, out, logsumexp)
        context.settings = settings
        return out

    @staticmethod
    def backward(context, dout):
        saved = context.saved_tensors
        gradients = [torch.empty_like(tensor) for tensor in saved[:3]]
        kernels.backward(dout, *saved, *gradients, *context.settings)
        return *gradients, *[None] * len(context.settings)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), **_):
    settings = (softmax_scale or q.shape[-1] ** -0.5, causal, window_size[0])
    return _Attention.apply(*_flat(q, k, v), _even(q), _even(k), *settings).view(q.shape)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), **_,
):  # fmt: skip
    settings = (softmax_scale or q.shape[-1] ** -0.5, causal, window_size[0])
    return _Attention.apply(q, k, v, _read(cu_seqlens_q), _read(cu_seqlens_k), *settings)


# ring-flash-attn calls these four, by keyword.


def _flash_attn_forward(q, k, v, softmax_scale, causal, window_size=(-1, -1), **_):
    out, logsumexp = kernels.forward(*_flat(q, k, v), _even(q), _even(k), softmax_scale, causal, window_size[0])
    return out.view(q.shape), logsumexp.unflatten(1, q.shape[:2]).transpose(0, 1), None, None


def _flash_attn_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, softmax_scale, causal, window_size=(-1, -1), **_):
    tensors = (*_flat(dout, q, k, v, out), softmax_lse.transpose(0, 1).flatten(1), *_flat(dq, dk, dv))
    kernels.backward(*tensors, _even(q), _even(k), softmax_scale, causal, window_size[0])


def _flash_attn_varlen_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size=(-1, -1), **_):
    bounds = (_read(cu_seqlens_q), _read(cu_seqlens_k))
    return *kernels.forward(q, k, v, *bounds, softmax_scale, causal, window_size[0]), None, None


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal,
    window_size=(-1, -1), **_,
):  # fmt: skip
    bounds = (_read(cu_seqlens_q), _read(cu_seqlens_k))
    kernels.backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, *bounds, softmax_scale, causal, window_size[0])
