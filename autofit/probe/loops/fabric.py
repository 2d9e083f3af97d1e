"""A script's own loop on Lightning Fabric, which starts the ranks and wraps the model."""

from __future__ import annotations

from typing import Any

from ..patching import Original, around
from .lightning import start_with_strategy
from .plain import TorchLoop


class FabricLoop(TorchLoop):
    kind = "fabric"

    def install(self) -> None:
        def setup(original: Original, fabric: Any, module: Any, *args: Any, **kwargs: Any) -> object:
            if self.session.loop in (None, self):
                start_with_strategy(self, fabric.strategy)
                self.before_wrapping(module, *args)
            return original(fabric, module, *args, **kwargs)

        for package in ("lightning.fabric", "lightning_fabric"):
            for name in ("setup", "setup_module"):
                around(f"{package}.fabric", f"Fabric.{name}")(setup)
