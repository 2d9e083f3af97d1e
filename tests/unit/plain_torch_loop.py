"""A loop of plain torch on one device, which test_loops.py copies into a probe's `loops` to prove the interface."""

import functools
import sys

from ..patching import after_import, around
from .base import Loader, LoopState, TrainingLoop


class PlainTorchLoop(TrainingLoop):
    def __init__(self, session):
        super().__init__(session)
        self._outermost_module = None
        self._optimizers = []
        self._loaders = []

    def install(self):
        after_import("torch", self._hook_torch)

    def state(self):
        return LoopState(models=[self.model], optimizers=self._optimizers)

    def evaluate(self):
        from ..measure.eval_and_save import evaluate_model

        return evaluate_model(self, [loader for loader in self._loaders if loader is not self.loader]), 0

    def save(self):
        from ..measure.eval_and_save import check_gathered

        return check_gathered(self.session, self.model.state_dict())

    def _hook_torch(self, torch):
        session = self.session
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(lambda *_: session.update_begins())

        @around(torch.nn, "Module.train")
        def train(original, module, *args, **kwargs):
            result = original(module, *args, **kwargs)
            self._outermost_module = module  # its children have returned before it
            return result

        @around(optimizers, "Optimizer.__init__")
        def make_optimizer(original, optimizer, *args, **kwargs):
            original(optimizer, *args, **kwargs)
            self._optimizers.append(optimizer)

        @around(torch.utils.data, "DataLoader.__init__")
        def make_loader(original, loader, *args, **kwargs):
            original(loader, *args, **kwargs)
            if not session.is_feeding:  # later ones are the probe's
                self._loaders.append(loader)

        @around(torch.utils.data, "DataLoader.__iter__")
        def iterate(original, loader):
            if session.loop is None:
                session.loop = self
                session.start_rank(next(self._outermost_module.parameters()).device, rank=0, world_size=1)
                self.before_wrapping(self._outermost_module, *self._optimizers)
            return self.batches(Loader(loader), functools.partial(original, loader))

        @around(torch, "Tensor.backward")
        def backward(original, loss, **kwargs):
            with session.backward(loss, kwargs):
                original(loss, **kwargs)
