"""Learns which flags and config keys the script accepts, by watching its argument parser."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from .patching import after_import, around
from .session import Session

_LAUNCHER_ARGUMENTS = {"training_script", "user_script"}
_STEP_LIMIT = re.compile(r"((max|num|total|n)_)?(train(ing)?_)?(steps|iters)")
_ENOUGH_STEPS = 10_000


def watch(session: Session) -> None:
    emit = session.emit

    def argparse(module: Any) -> None:
        @around(module.ArgumentParser, "parse_known_args")
        def parse(original: Any, parser: Any, args: Any = None, namespace: Any = None) -> Any:
            parsed = original(parser, args, namespace)
            is_scripts = not any(hasattr(parsed[0], name) for name in _LAUNCHER_ARGUMENTS)
            if is_scripts:
                session.parsed.append(parsed[0])
            # `parse_args([])` and the like only fetch defaults: a flag added to the command would not reach them.
            # TRL's parser has nothing left once it has taken out --config.
            takes_flags = args is None or args or not sys.argv[1:] or hasattr(parser, "parse_args_and_config")
            if is_scripts and emit.rank == 0 and takes_flags:
                emit("flags", flags=[_flag(action, parsed[0]) for action in parser._actions if _is_long(action)])
            return parsed

    def hf_argparser(module: Any) -> None:
        @around(module.HfArgumentParser, "parse_dict")
        def parse_dict(original: Any, parser: Any, *args: Any, **kwargs: Any) -> Any:
            if emit.rank == 0:
                fields = [field for kind in parser.dataclass_types for field in dataclasses.fields(kind) if field.init]
                emit("keys", keys={field.name: _plain(field.default) for field in fields})
            return original(parser, *args, **kwargs)

    def hydra(module: Any) -> None:
        @around(module, "run_job")
        def run_job(original: Any, *args: Any, **kwargs: Any) -> Any:
            config = kwargs["config"]
            settings = sys.modules["omegaconf"].OmegaConf.to_container(config)
            homes = [
                source["path"]
                for source in settings.pop("hydra")["runtime"]["config_sources"]
                if source["schema"] == "file"
            ]
            session.fact("overrides", keys=dict(_leaves(settings)))
            session.fact("sources", paths=[path for home in homes for path in _configs_in(home, config)])
            config.hydra.run.dir = session.overlay.add(str(config.hydra.run.dir))  # it logs there
            return original(*args, **kwargs)

    after_import("hydra.core.utils", hydra)
    after_import("argparse", argparse)
    after_import("transformers.hf_argparser", hf_argparser)


def lift_step_limit(session: Session) -> None:
    """For a plain loop that would stop before the measurements do. Its schedule has been made by now."""
    for namespace in session.parsed:
        for name, value in list(vars(namespace).items()):
            if _STEP_LIMIT.fullmatch(name) and type(value) is int and value > 0:
                session.step_limits.setdefault((id(namespace), name), (namespace, value))
                setattr(namespace, name, max(value, _ENOUGH_STEPS))


@contextlib.contextmanager
def own_step_limits(session: Session) -> Iterator[None]:
    for (_, name), (namespace, value) in session.step_limits.items():
        setattr(namespace, name, value)
    try:
        yield
    finally:
        lift_step_limit(session)


def _leaves(settings: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, int | None]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _plain(value)


def _configs_in(home: str, config: Any) -> list[str]:
    """The main config and the chosen option of each group."""
    chosen = [f"{group}/{option}" for group, option in config.hydra.runtime.choices.items()]
    names = (str(name).removesuffix(".yaml") + ".yaml" for name in (config.hydra.job.config_name, *chosen))
    return [path for path in (os.path.join(home, name) for name in names) if os.path.isfile(path)]


def _is_long(action: Any) -> bool:
    return any(name.startswith("--") for name in action.option_strings)


def _plain(value: Any) -> int | None:
    """Numbers and switches only: a string could be a secret."""
    return value if isinstance(value, int) else None


def _flag(action: Any, parsed: Any) -> dict[str, Any]:
    return {
        "names": list(action.option_strings),
        "dest": action.dest,
        "takes_value": action.nargs != 0,
        "const": action.const if isinstance(action.const, bool) else None,
        "default": _plain(action.default),
        "value": _plain(getattr(parsed, action.dest, None)),
        # argparse's type=bool reads any text but the empty one as true.
        "text_is_true": action.type is bool,
    }
