"""Keeps a trial out of experiment trackers and the Hub, also when the script calls them itself."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

from .patching import after_import, around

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

    def swanlab(module: Any) -> None:
        @around(module, "init")
        def init(original: Any, *args: Any, **kwargs: Any) -> Any:
            return original(
                *args, **{**kwargs, "mode": "disabled", "logdir": scratch}
            )  # its argument beats the variable

        for name in ("login", "register_callbacks"):
            around(module, name)(lambda *_, **__: None)

    def wandb(module: Any) -> None:
        @around(module, "init")
        def init(original: Any, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **{**kwargs, "mode": "disabled", "dir": scratch})

        @around(module, "login")
        def login(original: Any, *args: Any, **kwargs: Any) -> bool:
            return True

    def mlflow(module: Any) -> None:
        @around(module, "set_tracking_uri")
        def set_tracking_uri(original: Any, *args: Any, **kwargs: Any) -> None:
            original(_mlflow_uri(scratch))

        module.set_tracking_uri()  # which beats the variable, should the job set that itself

        @around(module, "create_experiment")
        def create_experiment(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            return original(name, artifact_location=scratch)

    def tensorboard(module: Any) -> None:
        @around(module.SummaryWriter, "__init__")
        def init(original: Any, writer: Any, *args: Any, **kwargs: Any) -> None:
            original(writer, os.path.join(scratch, "tensorboard"))

    after_import("wandb", wandb)
    after_import("swanlab", swanlab)
    after_import("mlflow", mlflow)
    after_import("torch.utils.tensorboard.writer", tensorboard)
    after_import("tensorboardX.writer", tensorboard)
    after_import("huggingface_hub.hf_api", _silence_hub)


def _silence_hub(module: Any) -> None:
    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    def create_repo(*args: Any, **kwargs: Any) -> Any:
        name = kwargs.get("repo_id") or next((argument for argument in args if isinstance(argument, str)), "")
        return SimpleNamespace(repo_id=name, url=name)

    # The module's functions are methods that were bound at import, so both must be replaced.
    for name, stand_in in {**dict.fromkeys(_HUB_WRITES, nothing), "create_repo": create_repo}.items():
        if hasattr(module.HfApi, name):
            setattr(module.HfApi, name, stand_in)
            setattr(module, name, stand_in)
