"""What Trainer adds to the hooks: its output folder, its trackers, and the ways in which it would end a trial."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import os
from typing import Any

from . import trackers
from .patching import after_import, around
from .session import Session

ENDLESS_STEPS = 10**6
_ASKED = (
    "output_dir",
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "max_grad_norm",
    "max_steps",
    "num_train_epochs",
    "optim",
    "use_liger_kernel",
    "bf16",
    "fp16",
    "eval_strategy",
    "save_strategy",
    "save_only_model",
    "load_best_model_at_end",
    "auto_find_batch_size",
    "loss_type",
)
_GENERATING = ("GRPOTrainer", "PPOTrainer", "RLOOTrainer", "OnlineDPOTrainer", "GKDTrainer")


def install(session: Session) -> None:
    after_import("transformers.training_args", lambda module: _arguments(session, module))
    after_import("transformers.modeling_utils", lambda module: _models(session, module))
    after_import("transformers.trainer", lambda module: _trainer(session, module))


def _late(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def _report(session: Session, args: Any, **more: Any) -> None:
    values = {name: getattr(args, name, None) for name in _ASKED if name != "output_dir"}
    session.asked.update({name: getattr(value, "value", value) for name, value in values.items()}, **more)
    session.fact("asked", **session.asked)


def _redirect(session: Session, args: Any) -> None:
    output = os.fspath(args.output_dir or "trainer_output")
    args.output_dir = session.overlay.add(output)
    if args.output_dir != output:
        session.asked["output_dir"] = os.path.abspath(os.path.expanduser(output))
    if getattr(args, "logging_dir", None):
        args.logging_dir = session.overlay.add(args.logging_dir)
    args.report_to, args.push_to_hub, args.resume_from_checkpoint = [], False, None


def _arguments(session: Session, module: Any) -> None:
    @around(module.TrainingArguments, "__post_init__")
    def post_init(original: Any, args: Any) -> None:
        _redirect(session, args)
        original(args)
        _report(session, args, fields=[field.name for field in dataclasses.fields(args) if field.init])


def _models(session: Session, module: Any) -> None:
    @around(module.PreTrainedModel, "post_init")
    def post_init(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        if session.model is None:  # in case that loading the weights is what runs out of memory
            session.fact("model", provisional=True, **_late("model").describe(model))
        return result


def _trainer(session: Session, module: Any) -> None:
    @around(module.Trainer, "__init__")
    def init(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind_partial(trainer, *args, **kwargs).arguments
        kinds = [kind.__name__ for kind in type(trainer).__mro__]
        if generating := next((kind for kind in kinds if kind in _GENERATING), None):
            session.give_up(f"{generating} generates while it trains, which cannot be vetted")
        session.trainer = trainer
        trackers.set_variables(session.plan.scratch)  # again: Axolotl sets them from its config
        if given.get("args") is not None:
            _redirect(session, given["args"])  # again: scripts also assign to the arguments after making them
            _report(session, given["args"], trainer_classes=kinds)
        if given.get("model") is not None:
            _late("model").adopt(session, given["model"])
        original(trainer, *args, **kwargs)

    @around(module.Trainer, "train")
    def train(original: Any, trainer: Any, *_: Any, **__: Any) -> Any:
        session.trainer, session.accelerator, args = trainer, trainer.accelerator, trainer.args
        if args.n_gpu > 1:
            session.give_up("one process drives several GPUs (DataParallel); start one process for each GPU")
        _redirect(session, args)
        _report(session, args, sums_tokens=bool(getattr(trainer, "model_accepts_loss_kwargs", False)))
        args.max_steps = ENDLESS_STEPS
        args.eval_on_start = args.auto_find_batch_size = False

        # The strategies stay as they are, since EarlyStoppingCallback asserts on them.
        @around(trainer, "_maybe_log_save_evaluate")
        def only_log(original: Any, *args: Any, **kwargs: Any) -> Any:
            trainer.control.should_evaluate = trainer.control.should_save = False
            return original(*args, **kwargs)

        @around(trainer, "get_train_dataloader")
        def get_loader(original: Any) -> Any:
            session.train_loader = original()
            return session.train_loader

        return original(trainer)  # without resuming: checkpoints are not a trial's to touch

    @around(module.Trainer, "evaluate")
    def evaluate(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if session.evaluating or session.feeding:
            return original(trainer, *args, **kwargs)
        with _late("eval_and_save").short_evaluation(session):  # or it would cost every trial its full length
            return original(trainer, *args, **kwargs)
