"""Learns which flags and config keys the script accepts, by watching its argument parser."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import events, facts
from .patching import Original, around

if TYPE_CHECKING:
    from argparse import Action, ArgumentParser

    from .session import Session

_LAUNCHER_ARGUMENTS = {"training_script", "user_script"}
_STEP_LIMIT = re.compile(r"((max|num|total|n)_)?(train(ing)?_)?(steps|iters)")
_ENOUGH_STEPS = 10_000


class ParsedArguments:
    """What the script's argument parsers gave it, among which may be the limit on its steps."""

    def __init__(self) -> None:
        self.namespaces: list[object] = []
        self._own_limits: dict[tuple[int, str], tuple[object, int]] = {}  # each with its namespace, by id and name

    def lift_step_limits(self) -> None:
        """For a script's own loop that would stop before the measurements do. Its schedule has been made by now."""
        # A script without a parser keeps its settings as globals.
        for namespace in self.namespaces or [sys.modules["__main__"]]:
            for name, value in list(vars(namespace).items()):
                if _STEP_LIMIT.fullmatch(name) and type(value) is int and value > 0:
                    self._own_limits.setdefault((id(namespace), name), (namespace, value))
                    setattr(namespace, name, max(value, _ENOUGH_STEPS))

    def restore_step_limits(self) -> None:
        for (_, name), (namespace, value) in self._own_limits.items():
            setattr(namespace, name, value)

    @contextlib.contextmanager
    def own_step_limits(self) -> Iterator[None]:
        self.restore_step_limits()
        try:
            yield
        finally:
            self.lift_step_limits()


def watch(session: Session) -> None:
    @around("argparse", "ArgumentParser.parse_known_args")
    def parse(original: Original, parser: ArgumentParser, args: object = None, namespace: object = None) -> object:
        result = original(parser, args, namespace)
        parsed = result[0]
        if any(hasattr(parsed, name) for name in _LAUNCHER_ARGUMENTS):
            return result
        # Several parsers may fill one namespace.
        if not any(parsed is known for known in session.arguments.namespaces):
            session.arguments.namespaces.append(parsed)
        # `parse_args([])` and the like only fetch defaults: a flag added to the command would not reach them.
        # TRL's parser has nothing left once it has taken out --config.
        if args is None or args or not sys.argv[1:] or hasattr(parser, "parse_args_and_config"):
            flags = [_flag(action, parsed) for action in parser._actions if _is_long(action)]
            session.emit_once(events.Flags(flags=flags))
        return result

    @around("transformers.hf_argparser", "HfArgumentParser.parse_dict")
    def parse_dict(original: Original, parser: Any, *args: Any, **kwargs: Any) -> object:
        fields = [field for kind in parser.dataclass_types for field in dataclasses.fields(kind) if field.init]
        session.emit_once(events.ConfigKeys(keys={field.name: _plain(field.default) for field in fields}))
        return original(parser, *args, **kwargs)

    @around("jsonargparse", "ArgumentParser.parse_args")
    def parse_nested(original: Original, parser: Any, *args: Any, **kwargs: Any) -> object:
        """LightningCLI's parser and LitGPT's. They take any setting as a dotted flag."""
        parsed = original(parser, *args, **kwargs)
        caller = sys._getframe(2).f_globals["__name__"]
        if caller == "jsonargparse._cli" or not caller.startswith("jsonargparse"):  # it parses parts by itself too
            settings = parsed
            while settings.get("subcommand"):
                settings = settings[settings.subcommand]
            session.emit_once(events.Flags(flags=[_dotted_flag(*leaf) for leaf in _leaves(settings.as_dict())]))
        return parsed

    @around("fire.core", "_MakeParseFn")
    def parse_for(original: Original, function: Any, *args: Any, **kwargs: Any) -> object:
        """Fire makes a flag of each of the function's parameters."""
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            parameters = inspect.signature(function).parameters.values()
            named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
            session.emit_once(events.Flags(flags=[facts.python_flag(one.name, one.default) for one in named]))
        return original(function, *args, **kwargs)

    @around("hydra.core.utils", "run_job")
    def run_job(original: Original, *args: Any, **kwargs: Any) -> object:
        config = kwargs["config"]
        settings = sys.modules["omegaconf"].OmegaConf.to_container(config)
        sources = settings.pop("hydra")["runtime"]["config_sources"]
        homes = [source["path"] for source in sources if source["schema"] == "file"]
        session.emit_once(events.HydraKeys(keys=dict(_leaves(settings))))
        session.emit_once(events.Sources(paths=[path for home in homes for path in _configs_in(home, config)]))
        config.hydra.run.dir = session.output_folders.add(str(config.hydra.run.dir))  # it logs there
        return original(*args, **kwargs)


def _leaves(settings: dict[object, object], prefix: str = "") -> Iterator[tuple[str, int | None]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _plain(value)


def _dotted_flag(path: str, value: int | None) -> facts.Flag:
    """jsonargparse takes an argument of a class with `init_args` before it, or without."""
    names = dict.fromkeys((f"--{path.replace('.init_args.', '.')}", f"--{path}"))
    return facts.Flag(names=tuple(names), dest=path, value=value)


def _configs_in(home: str, config: Any) -> list[str]:
    """The main config and the chosen option of each group."""
    chosen = [f"{group}/{option}" for group, option in config.hydra.runtime.choices.items()]
    names = (str(name).removesuffix(".yaml") + ".yaml" for name in (config.hydra.job.config_name, *chosen))
    return [path for path in (os.path.join(home, name) for name in names) if os.path.isfile(path)]


def _is_long(action: Action) -> bool:
    return any(name.startswith("--") for name in action.option_strings)


def _plain(value: object) -> int | None:
    """Numbers and switches only: a string could be a secret."""
    return value if isinstance(value, int) else None


def _flag(action: Action, parsed: object) -> facts.Flag:
    return facts.Flag(
        names=tuple(action.option_strings),
        dest=action.dest,
        takes_value=action.nargs != 0,
        const=action.const if isinstance(action.const, bool) else None,
        default=_plain(action.default),
        value=_plain(getattr(parsed, action.dest, None)),
        text_is_true=action.type is bool,
    )
