"""Whether Liger fuses the loss. It also replaces norms and activations; only its forward for a whole model fuses."""

from ..loops.base import TrainingLoop
from ..patching import lookup


def read(loop: TrainingLoop) -> str:
    forwards = [module.forward for module in loop.model.modules()]
    forwards.append(lookup(loop.model, "_original_forward"))  # mixed precision has wrapped it
    homes = (str(lookup(forward, "__module__")) for forward in forwards)
    return "on" if any(home.startswith("liger_kernel.transformers.model.") for home in homes) else "off"
