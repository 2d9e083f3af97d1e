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
    set_variables(scratch)
    around("wandb", "init")(_with_arguments(mode="disabled", dir=scratch))
    around("wandb", "login")(lambda *_, **__: True)
    around("swanlab", "init")(_with_arguments(mode="disabled", logdir=scratch))
    around("swanlab", "login")(_nothing)
    around("swanlab", "register_callbacks", optional=True)(_nothing)  # not in its early versions
    around("mlflow", "set_tracking_uri")(lambda original, *_, **__: original(_mlflow_uri(scratch)))
    after_import("mlflow", lambda module: module.set_tracking_uri())  # which beats a variable that the job sets itself
    after_import("huggingface_hub.hf_api", _silence_hub)

    @around("mlflow", "create_experiment", optional=True)  # the package mlflow-tracing has none
    def create_experiment(original: Original, name: str, *_: object, **__: object) -> object:
        return original(name, artifact_location=scratch)

    for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):

        @around(module, "SummaryWriter.__init__")
        def init(original: Original, writer: object, *_: object, **__: object) -> None:
            original(writer, os.path.join(scratch, "tensorboard"))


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
