"""The names and values by which people's own scripts usually take each knob. Trainer's names come first."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from autofit.core.knobs import KNOBS, SPLIT, Value


@dataclass(frozen=True)
class Spelling:
    names: tuple[str, ...]
    values: dict[str, Any] | None = None  # None for a number
    otherwise: Any = None  # what it is set to while another spelling says the value

    def says(self, value: Value) -> bool:
        return self.values is None or value in self.values


SWITCH = {"off": False, "on": True}
ATTENTION = {"eager": "eager", "sdpa": "sdpa", "flash": "flash_attention_2"}
# The job's optimizer, as Trainer names it, in 8 bits.
EIGHT_BIT = {"paged_adamw_32bit": "paged_adamw_8bit"}
EIGHT_BIT_DEFAULT = "adamw_bnb_8bit"
FULL_WIDTH = "adamw_torch"

SPELLINGS: dict[str, tuple[Spelling, ...]] = {
    "micro_batch": (
        Spelling(
            (
                *("per_device_train_batch_size", "per_device_batch_size", "per_gpu_train_batch_size"),
                *("micro_batch_size", "micro_batch", "train_batch_size", "batch_size", "bs"),
            )
        ),
    ),
    "accumulation": (
        Spelling(
            (
                *("gradient_accumulation_steps", "gradient_accumulation", "gradient_accumulate_every", "grad_accum"),
                *("grad_accum_steps", "grad_accumulation_steps", "accumulation_steps", "accum_steps", "accumulation"),
            )
        ),
    ),
    "checkpointing": (
        Spelling(
            (
                *("activation_checkpointing", "gradient_checkpointing", "use_gradient_checkpointing"),
                *("grad_checkpointing", "grad_ckpt"),
            ),
            SWITCH,
        ),
        Spelling(("disable_gradient_checkpointing", "no_gradient_checkpointing"), {"off": True, "on": False}),
    ),
    "attention": (
        Spelling(("attn_implementation", "attn_impl", "attention_implementation"), ATTENTION),
        Spelling(("use_flash_attn", "use_flash_attention", "use_flash_attention_2"), {"flash": True}, False),
    ),
    "fused_loss": (Spelling(("use_liger_kernel", "use_liger", "enable_liger_kernel"), SWITCH),),
    "eval_batch": (Spelling(("per_device_eval_batch_size", "eval_batch_size", "val_batch_size")),),
    "quantization": (
        Spelling(("load_in_4bit", "use_4bit", "use_4bit_quantization"), {"4bit": True, "none": False}, False),
        Spelling(("load_in_8bit", "use_8bit", "use_8bit_quantization"), {"8bit": True, "none": False}, False),
        Spelling(("quantization_bit", "quantization_bits"), {"none": None, "8bit": 8, "4bit": 4}),
    ),
    "cutoff": (
        Spelling(
            (
                *("cutoff_len", "max_seq_length", "max_seq_len", "max_length", "max_len", "model_max_length"),
                *("block_size", "sequence_len", "sequence_length", "seq_length", "seq_len", "truncate", "cutoff"),
            )
        ),
    ),
    "optimizer": (
        Spelling(("optim",), {"8bit": EIGHT_BIT_DEFAULT}),
        Spelling(("use_8bit_adam", "use_8bit_optimizer"), {"8bit": True}),
    ),
}

# Names that may be a knob's, for a script that has none of the above. A trial has the last word.
_NOT_TRAINING = r"(?!.*(eval|val|dev_|test|gen|infer|target|label|answer|new|out|min|tokeniz|map|proc))"
_NOT_A_SIZE = r"(?!.*(global|total|effective|num_|batches|accum|every|per_batch|dir|path))"
LIKELY = {
    knob: re.compile(pattern)
    for knob, pattern in {
        "micro_batch": _NOT_TRAINING + _NOT_A_SIZE + r".*(batch|(^|_)m?bsz?(_|$))",
        "accumulation": _NOT_TRAINING + r".*(accum|(^|_)(gas|ga|acc_steps|grad_acc)$)",
        "checkpointing": r"(?!no_|disable).*((grad|activ).*(ckpt|checkpoint(ing)?)|recompute|remat|(^|_)gc)$",
        "eval_batch": _NOT_A_SIZE + r"(?!.*gen).*((eval|val|valid|dev)_.*(batch|bsz?$)|(batch.*|bsz?)_(eval|val)$)",
        "cutoff": _NOT_TRAINING
        + _NOT_A_SIZE
        + r".*((seq|ctx|context|max|window).*len|^max_tokens|(context|ctx)_size|n_ctx)",
    }.items()
}
# The samples of an update, from which a script may work out its accumulation.
UPDATE = re.compile(_NOT_TRAINING + r".*batch(_size)?$")


def names_split(name: str) -> bool:
    usual = any(name in spelling.names for knob in SPLIT for spelling in SPELLINGS[knob])
    return usual or any(pattern.match(name) for pattern in (UPDATE, *(LIKELY[knob] for knob in SPLIT)))


def for_mapped(knob: str, name: str) -> Spelling:
    """The values to write to a place that --map has named."""
    known = next((spelling for spelling in SPELLINGS[knob] if name in spelling.names), None)
    if known is None and knob == "quantization":
        bits = next((value for value in ("4bit", "8bit") if value[0] in name), None)
        own_words = {value: value for value in KNOBS[knob].values}
        return Spelling((name,), {bits: True, "none": False} if bits else own_words)
    return known or SPELLINGS[knob][0]
