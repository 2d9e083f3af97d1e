"""What is wrong with a job's settings, such as keys and values that the installed versions do not take."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from autofit.config.refs import SettingRef, where
from autofit.core.errors import UsageError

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
MOST_LISTED = 20  # of a job's faults
_MOST_COMPARED = 200  # unknown keys, each with every known one
_OTHER_NAME = dict(_RENAMED) | {new: old for old, new in _RENAMED}


@dataclass(frozen=True)
class Diagnostic:
    """A fault in a job or a warning about it, and its cure."""

    message: str
    hint: str
    is_fault: bool = True  # False: a warning


def refuse_faults(diagnostics: Sequence[Diagnostic]) -> None:
    faults = [diagnostic for diagnostic in dict.fromkeys(diagnostics) if diagnostic.is_fault]
    if len(faults) == 1:
        raise UsageError(faults[0].message, faults[0].hint)
    if faults:
        listed = "".join(f"\n{fault.message}\n  cure: {fault.hint}" for fault in faults[:MOST_LISTED])
        if len(faults) > MOST_LISTED:
            listed += f"\nand {len(faults) - MOST_LISTED:,} more"
        raise UsageError(f"the job has {len(faults):,} faults{listed}", "mend them all and run the same command again.")


def installed_name(name: str, known: Collection[str]) -> str | None:
    other = _OTHER_NAME.get(name)
    return other if other in known else None


def unknown_keys(
    refs: Mapping[str, SettingRef], known: Collection[str], library: str, consequence: str | None = None
) -> Iterator[Diagnostic]:
    """`consequence` is what becomes of such a key where it is no error. Then only likely mistakes are told."""
    unknown = [name for name in refs if name not in known]
    if len(unknown) > _MOST_COMPARED:
        message = f"{where(refs[unknown[0]])}: the installed {library} does not take {unknown[0][:80]}"
        cure = f"check that this is a config for {library}."
        yield Diagnostic(f"{message}, nor {len(unknown) - 1:,} other keys", cure, is_fault=consequence is None)
        return
    for name in unknown:
        hint = None
        if renamed := installed_name(name, known):
            hint = f"it is called {renamed} here."
        elif close := difflib.get_close_matches(name.strip().lower().replace("-", "_"), known, n=1, cutoff=0.85):
            hint = f"did you mean {close[0]}?"
        message = f"{where(refs[name])}: the installed {library} does not take {name}"
        if consequence is None:
            yield Diagnostic(message, hint or "remove it.")
        elif hint:
            yield Diagnostic(f"{message}, and {consequence}", hint, is_fault=False)


def unknown_value(
    name: str, ref: SettingRef, choices: Collection[str], may_be_empty: bool = True
) -> Iterator[Diagnostic]:
    value = ref.get()
    if str(value).removesuffix(".0") not in choices and not (value is None and may_be_empty):
        by_capitals = {choice.upper(): choice for choice in choices}
        close = difflib.get_close_matches(str(value).strip().upper(), by_capitals, n=1)
        hint = f"did you mean {by_capitals[close[0]]}?" if close else f"the choices are {', '.join(choices)}."
        yield Diagnostic(f"{where(ref)}: {name} cannot be {value!r}", hint)
