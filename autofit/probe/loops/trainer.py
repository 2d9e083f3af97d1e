"""transformers' Trainer: its arguments, its evaluation and saving, and the ways in which it would end a trial."""

from __future__ import annotations

import dataclasses
import inspect
import math
import os
from typing import TYPE_CHECKING, Any

from .. import events, facts
from ..patching import Original, around, lookup
from ..sandbox import trackers
from .accelerate import LOADER_CLASSES, AccelerateLoop
from .base import Course, Loader, LoopState
from .packing import Packs

if TYPE_CHECKING:
    from accelerate.data_loader import DataLoaderAdapter
    from transformers import Trainer, TrainingArguments

ENDLESS_STEPS = 10**6
ENDLESS_BATCHES = 10**9
_GENERATING = ("GRPOTrainer", "PPOTrainer", "RLOOTrainer", "OnlineDPOTrainer", "GKDTrainer")
# The event's other fields are copied from the TrainingArguments.
_NOT_COPIED = ("fields", "trainer_classes", "sums_tokens", "output_dir")


class TrainerLoop(AccelerateLoop):
    kind = "trainer"
    runs_to_end = False  # Trainer has methods that evaluate and save
    saves_to_disk = True
    _trainer: Trainer  # once this is the session's loop
    _train_loader: DataLoaderAdapter | None = None
    _asked = events.TrainerArguments()

    def state(self) -> LoopState:
        names = ("learning_rate", "warmup_steps", "warmup_ratio")  # recent transformers has no ratio
        course = Course(
            max_updates=self._asked.max_steps,
            epochs=self._asked.num_train_epochs,
            accumulation=self._asked.gradient_accumulation_steps,
            settings={name: float(lookup(self._trainer.args, name) or 0) for name in names},
        )
        contexts = ("maybe_activation_offload_context", "activation_offload_context")  # TRL's, and Axolotl's
        offloads = any("Offload" in type(lookup(self._trainer, name)).__name__ for name in contexts)
        return dataclasses.replace(super().state(), course=course, offloads_activations=offloads)

    def evaluate(self) -> tuple[events.Evaluated, int]:
        from ..measure.eval_and_save import EVAL_BATCHES, ShortEvaluation

        trainer = self._trainer
        if trainer.eval_dataset is None:
            return events.Evaluated(absent=True), 0
        with ShortEvaluation(self) as evaluation:
            # The script's own metric may not bear a set of two batches. What counts is how much is kept for it.
            if trainer.compute_metrics is not None and not trainer.args.batch_eval_metrics:
                trainer.compute_metrics = evaluation.weigh_predictions
            callbacks = trainer.callback_handler.callbacks
            trainer.callback_handler.callbacks = []  # they act on the metrics: stopping early, uploading, notifying
            trainer.evaluate()
            trainer.callback_handler.callbacks = callbacks
        # Trainer joins each batch's outputs to all before them, so for a moment it holds them twice.
        copies = 2 if trainer.args.eval_do_concat_batches else 1
        on_device = evaluation.batches
        if trainer.args.eval_accumulation_steps and self.session.meter.device.type != "cpu":
            on_device = min(on_device, trainer.args.eval_accumulation_steps)
        projected_bytes = copies * evaluation.kept_bytes * max(on_device - EVAL_BATCHES, 0)
        self.session.emit(events.HostProjection(bytes=evaluation.kept_bytes * evaluation.batches))
        partial = None if evaluation.is_whole else "only part of the evaluation data was scanned"
        return events.Evaluated(micro_batch=evaluation.micro_batch, partial=partial), projected_bytes

    def save(self) -> events.Saved:
        from ..measure.eval_and_save import SaveFolder

        trainer = self._trainer
        folder = SaveFolder(self.session)
        weights = sum(map(math.prod, self.session.shapes_to_save.values()))
        checkpoints = self._asked.save_strategy != "no"
        # Four bytes for each weight and for each of two optimizer moments, and FSDP's second copy of the weights.
        weight_bytes = 16 if checkpoints and not self._asked.save_only_model else 4
        lack = folder.lack_of_room(weights * weight_bytes)
        if lack and folder.lack_of_room(weights * 4):
            return events.Saved(unchecked=lack)
        if checkpoints and not lack:
            trainer.args.output_dir = folder.path
            trainer._save_checkpoint(trainer.model_wrapped, None)
            folder.clear()
        trainer.save_model(folder.path)
        fault = folder.fault()
        folder.clear()
        partial = f"the model was saved, but no checkpoint: {lack}" if lack else None
        return events.Saved(partial=partial, fault=fault)

    def prolong(self) -> None:
        """`_take_over` has done that, before Trainer counted its steps."""

    def trains_on(self, loader: Loader) -> bool:
        return loader.given is self._train_loader and not self.session.is_feeding

    def packs(self, loader: Loader) -> Packs | None:
        cutoff = lookup(self._trainer, "args.max_seq_length")
        if not (cutoff and hasattr(loader.sampler, "batch_max_len") and hasattr(loader.sampler, "generate_batches")):
            return None
        return Packs(loader, cutoff, is_joined=not getattr(self._trainer.args, "multipack_real_batches", True))

    def _report(self, args: TrainingArguments, **more: Any) -> None:
        for name in inspect.get_annotations(facts.TrainerFacts).keys() - _NOT_COPIED:
            value = lookup(args, name)
            more[name] = getattr(value, "value", value)  # of an enum
        self._asked = dataclasses.replace(self._asked, **more)
        self.session.emit_once(self._asked)

    def _redirect(self, args: TrainingArguments) -> None:
        output = os.fspath(args.output_dir or "trainer_output")
        args.output_dir = self.session.output_folders.add(output)
        if args.output_dir != output:
            self._asked = dataclasses.replace(self._asked, output_dir=os.path.abspath(os.path.expanduser(output)))
        if lookup(args, "logging_dir"):  # recent transformers has none
            args.logging_dir = self.session.output_folders.add(args.logging_dir)
        args.report_to = []
        args.push_to_hub = False
        args.resume_from_checkpoint = None

    def install(self) -> None:
        session = self.session

        @around("transformers.training_args", "TrainingArguments.__post_init__")
        def post_init(original: Original, args: TrainingArguments) -> None:
            self._redirect(args)
            original(args)
            self._report(args, fields=[field.name for field in dataclasses.fields(args) if field.init])

        @around("transformers.trainer", "Trainer.__init__")
        def init(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
            from ..model import adopt

            given = inspect.signature(original).bind_partial(trainer, *args, **kwargs).arguments
            classes = [kind.__name__ for kind in type(trainer).__mro__]
            for name in classes:
                if name in _GENERATING:
                    session.give_up(f"{name} generates while it trains, which cannot be vetted")
            session.loop = self
            self._trainer = trainer
            trackers.set_variables(session.config.scratch)  # again: Axolotl sets them from its config
            if given.get("args") is not None:
                self._redirect(given["args"])  # again: scripts also assign to the arguments after making them
                self._report(given["args"], trainer_classes=classes)
            if given.get("model") is not None:
                adopt(self, given["model"])
            original(trainer, *args, **kwargs)

        @around("transformers.trainer", "Trainer.train")
        def train(original: Original, trainer: Trainer, *_: object, **__: object) -> object:
            self._take_over(trainer)
            return original(trainer)  # without resuming: checkpoints are not a trial's to touch

        @around("transformers.trainer", "Trainer.evaluate")
        def evaluate(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> object:
            from ..measure.eval_and_save import ShortEvaluation

            if session.eval_batches or session.is_feeding:
                return original(trainer, *args, **kwargs)
            with ShortEvaluation(self):  # one before training would cost every trial its full length
                metrics = original(trainer, *args, **kwargs)
            session.emit(events.Phase(phase="load"))
            return metrics

        def length(original: Original, loader: DataLoaderAdapter) -> object:
            # Trainer counts the updates of an epoch beforehand, and would end a trial at the last one.
            return ENDLESS_BATCHES if loader is self._train_loader else original(loader)

        for name in LOADER_CLASSES:
            around("accelerate.data_loader", f"{name}.__len__")(length)

    def _take_over(self, trainer: Trainer) -> None:
        """Makes the training go on for as long as the probe feeds it, and do nothing else."""
        self.session.loop = self
        self._trainer = trainer
        self.accelerator = trainer.accelerator
        args = trainer.args
        if args.n_gpu > 1:
            self.session.give_up("one process drives several GPUs (DataParallel); start one process for each GPU")
        self._redirect(args)
        self._report(args, sums_tokens=bool(lookup(trainer, "model_accepts_loss_kwargs")))
        args.max_steps = ENDLESS_STEPS
        args.eval_on_start = args.auto_find_batch_size = False

        # On the object, since subclasses override both.
        # The strategies stay as they are, since EarlyStoppingCallback asserts on them.
        @around(trainer, "_maybe_log_save_evaluate")
        def only_log(original: Original, *args: Any, **kwargs: Any) -> object:
            trainer.control.should_evaluate = trainer.control.should_save = False
            return original(*args, **kwargs)

        @around(trainer, "get_train_dataloader")
        def get_loader(original: Original) -> DataLoaderAdapter:
            self._train_loader = original()
            return self._train_loader
