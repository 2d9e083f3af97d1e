"""Keys and values that the installed versions do not take, and what they are called there."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping

from autofit.config.diagnostics import Diagnostic
from autofit.config.refs import SettingRef, where

# Old and new. A job written for either version may meet the other.
_RENAMED = (
    ("evaluation_strategy", "eval_strategy"),
    ("per_gpu_train_batch_size", "per_device_train_batch_size"),
    ("per_gpu_eval_batch_size", "per_device_eval_batch_size"),
    ("no_cuda", "use_cpu"),
    ("warmup_ratio", "warmup_steps"),
    ("push_to_hub_model_id", "hub_model_id"),
    ("push_to_hub_token", "hub_token"),
    ("gradient_checkpointing", "activation_checkpointing"),
    ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"),
    ("torch_dtype", "dtype"),
    ("max_seq_length", "max_length"),
    ("use_liger", "use_liger_kernel"),
    ("dpo_beta", "pref_beta"),
    ("dpo_loss", "pref_loss"),
    ("dpo_ftx", "pref_ftx"),
)


def name_here(name: str, known: Collection[str]) -> str | None:
    others = (pair[1 - pair.index(name)] for pair in _RENAMED if name in pair)
    return next((other for other in others if other in known), None)


def unknown_keys(
    places: Mapping[str, SettingRef], known: Collection[str], taker: str, fate: str | None = None
) -> Iterator[Diagnostic]:
    """`fate` is what becomes of such a key where it is no error. Then only likely mistakes are told."""
    for name, place in places.items():
        if name in known:
            continue
        renamed = name_here(name, known)
        close = difflib.get_close_matches(name.strip().lower().replace("-", "_"), known, n=1, cutoff=0.85)
        if renamed or close or fate is None:
            hint = (
                f"it is called {renamed} here." if renamed else f"did you mean {close[0]}?" if close else "remove it."
            )
            message = f"{where(place)}: the installed {taker} does not take {name}" + (f", and {fate}" if fate else "")
            yield Diagnostic(message, hint, is_fault=fate is None)


def unknown_value(
    name: str, place: SettingRef | None, choices: Collection[str], empty_is_fine: bool = True
) -> Iterator[Diagnostic]:
    value = place.get() if place else None
    if place and str(value).removesuffix(".0") not in choices and not (value is None and empty_is_fine):
        close = difflib.get_close_matches(str(value).strip().upper(), [c.upper() for c in choices], n=1)
        meant = next((choice for choice in choices if [choice.upper()] == close), None)
        hint = f"did you mean {meant}?" if meant else f"the choices are {', '.join(choices)}."
        yield Diagnostic(f"{where(place)}: {name} cannot be {value!r}", hint)
