"""A stand-in for flash-attn 2 on emulated GPUs, with the functions that transformers and ring-flash-attn call."""

from .flash_attn_interface import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
__version__ = "2.8.3"


def flash_attn_with_kvcache(*_, **__):
    raise NotImplementedError("the stand-in for flash-attn does not generate")
