"""Keeps a trial out of experiment trackers and the Hub, also when the script calls them itself."""

from __future__ import annotations

import os
from types import ModuleType, SimpleNamespace

from ..patching import Original, after_import, around, require

_HUB_WRITES = ("create_commit", "upload_file", "upload_folder", "upload_large_folder", "create_branch", "create_tag")


def _mlflow_uri(scratch: str) -> str:
    return "sqlite:///" + os.path.join(scratch, "mlflow.db")


def set_variables(scratch: str) -> None:
    os.environ.update(
        WANDB_MODE="disabled",
        WANDB_DIR=scratch,
        MLFLOW_TRACKING_URI=_mlflow_uri(scratch),
        COMET_MODE="DISABLED",
        COMET_START_ONLINE="0",
        COMET_OFFLINE_DIRECTORY=scratch,
        NEPTUNE_MODE="debug",
        CLEARML_OFFLINE_MODE="1",
        SWANLAB_MODE="disabled",
        TRACKIO_DIR=scratch,
        AXOLOTL_DO_NOT_TRACK="1",
    )
    # They name rows of the real store, or a Space to report to.
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "TRACKIO_SPACE_ID"):
        os.environ.pop(name, None)


def silence(scratch: str) -> None:
    def set_tracking_uri(original: Original, *_: object, **__: object) -> None:
        original(_mlflow_uri(scratch))

    def create_experiment(original: Original, name: str, *_: object, **__: object) -> object:
        return original(name, artifact_location=scratch)

    def make_writer(original: Original, writer: object, *_: object, **__: object) -> None:
        original(writer, os.path.join(scratch, "tensorboard"))

    set_variables(scratch)
    _hook("wandb", "init", _with_arguments(mode="disabled", dir=scratch))
    _hook("wandb", "login", lambda *_, **__: True)
    _hook("swanlab", "init", _with_arguments(mode="disabled", logdir=scratch))
    _hook("swanlab", "login", _nothing)
    _hook("swanlab", "register_callbacks", _nothing, optional=True)  # not in its early versions
    _hook("mlflow", "create_experiment", create_experiment, optional=True)  # the package mlflow-tracing has none
    _hook("mlflow", "set_tracking_uri", set_tracking_uri)
    after_import("mlflow", lambda module: module.set_tracking_uri())  # which beats a variable that the job sets itself
    _hook("torch.utils.tensorboard.writer", "SummaryWriter.__init__", make_writer)
    _hook("tensorboardX.writer", "SummaryWriter.__init__", make_writer)
    after_import("huggingface_hub.hf_api", _silence_hub)


def _hook(library: str, function: str, hook: Original, optional: bool = False) -> None:
    after_import(library, lambda module: around(module, function, optional=optional)(hook))


def _nothing(*_: object, **__: object) -> None:
    return None


def _with_arguments(**forced: object) -> Original:
    """A hook that overrides keyword arguments, which beat the variables."""
    return lambda original, *args, **kwargs: original(*args, **kwargs | forced)


def _silence_hub(module: ModuleType) -> None:
    def create_repo(*args: object, **kwargs: object) -> SimpleNamespace:
        name = kwargs.get("repo_id") or next((argument for argument in args if isinstance(argument, str)), "")
        return SimpleNamespace(repo_id=name, url=name)

    require(module, "HfApi.create_commit")  # the other uploads, which come and go with the versions, go through it
    # The module's functions are methods that were bound at import, so both must be replaced.
    for name, stand_in in {**dict.fromkeys(_HUB_WRITES, _nothing), "create_repo": create_repo}.items():
        if hasattr(module.HfApi, name):
            setattr(module.HfApi, name, stand_in)
            setattr(module, name, stand_in)
