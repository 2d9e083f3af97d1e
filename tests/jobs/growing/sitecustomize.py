"""Makes any Trainer job take the bytes in ballast.txt for the last 40% of its steps, as a leak would."""

import builtins
import sys

real_import = builtins.__import__


def grow(callback, args, state, control, **_):
    if state.global_step >= 0.6 * state.max_steps and not hasattr(callback, "kept"):
        with open("ballast.txt") as file:
            torch = sys.modules["torch"]
            callback.kept = torch.empty(int(file.read()), dtype=torch.uint8, device=args.device)


def patching_import(*args, **kwargs):
    module = real_import(*args, **kwargs)
    if flow := getattr(sys.modules.get("transformers.trainer_callback"), "DefaultFlowCallback", None):
        flow.on_step_begin = grow
    return module


builtins.__import__ = patching_import
