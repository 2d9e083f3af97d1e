"""Whether the loss is computed in pieces. Liger also replaces norms; only its forward for a whole model fuses."""

from ..loops.base import TrainingLoop
from ..patching import lookup


def read(loop: TrainingLoop) -> str:
    forwards = [module.forward for module in loop.model.modules()]
    forwards.append(lookup(loop.model, "_original_forward"))  # mixed precision has wrapped it
    homes = (str(lookup(forward, "__module__")) for forward in forwards)
    if any(home.startswith("liger_kernel.transformers.model.") for home in homes):
        return "on"
    by_trl = any(lookup(forward, "__name__") == "_chunked_ce_forward" for forward in forwards)
    by_axolotl = lookup(loop.model, "loss_function.__module__") == "axolotl.monkeypatch.loss.chunked"
    return "chunked" if by_trl or by_axolotl else "off"
