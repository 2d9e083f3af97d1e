"""Learns which flags and config keys the script accepts, by watching its argument parser."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from .patching import after_import, around
from .records import Writer

_LAUNCHER_ARGUMENTS = {"training_script", "user_script"}


def watch(emit: Writer) -> None:
    def argparse(module: Any) -> None:
        @around(module.ArgumentParser, "parse_known_args")
        def parse(original: Any, parser: Any, args: Any = None, namespace: Any = None) -> Any:
            parsed = original(parser, args, namespace)
            is_scripts = not any(hasattr(parsed[0], name) for name in _LAUNCHER_ARGUMENTS)
            # `parse_args([])` and the like only fetch defaults: a flag added to the command would not reach them.
            if is_scripts and emit.rank == 0 and (args is None or args or not sys.argv[1:]):
                emit("flags", flags=[_flag(action, parsed[0]) for action in parser._actions if _is_long(action)])
            return parsed

    def hf_argparser(module: Any) -> None:
        @around(module.HfArgumentParser, "parse_dict")
        def parse_dict(original: Any, parser: Any, *args: Any, **kwargs: Any) -> Any:
            if emit.rank == 0:
                fields = [field for kind in parser.dataclass_types for field in dataclasses.fields(kind) if field.init]
                emit("keys", keys={field.name: _plain(field.default) for field in fields})
            return original(parser, *args, **kwargs)

    after_import("argparse", argparse)
    after_import("transformers.hf_argparser", hf_argparser)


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
