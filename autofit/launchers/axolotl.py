"""`axolotl train CONFIG [--launcher NAME] [OVERRIDES] [-- LAUNCHER'S OPTIONS]`."""

from __future__ import annotations

from collections.abc import Mapping

from autofit.config.argv import Argv
from autofit.config.editor import JobEditor
from autofit.config.installed import Installed
from autofit.core.errors import OutOfScopeError, UsageError, choices_hint
from autofit.launchers.accelerate import Accelerate
from autofit.launchers.base import Launcher
from autofit.launchers.command import Command, program_length, take_out
from autofit.launchers.python import Python
from autofit.launchers.torchrun import Torchrun

_LAUNCHERS: dict[str, Launcher] = {"accelerate": Accelerate(), "torchrun": Torchrun(), "python": Python()}


class AxolotlCommand(Command):
    framework = "axolotl"

    @classmethod
    def read(cls, words: list[str], environment: Mapping[str, str], installed: Installed) -> Command | None:
        named = program_length(words, ("axolotl",), "axolotl.cli.main")
        if not named:
            return None
        rest = words[named + 1 :]
        end = rest.index("--") if "--" in rest else len(rest)
        own = Argv(rest[:end])
        if words[named : named + 1] != ["train"] or own.find("--cloud") or own.find("--sweep"):
            raise OutOfScopeError("of Axolotl's commands, only train can be tuned, and without --cloud or --sweep")
        name = own.get("--launcher") or "accelerate"
        if name not in _LAUNCHERS:
            raise UsageError(f"Axolotl has no launcher {name!r}", choices_hint(name, _LAUNCHERS))
        launcher = _LAUNCHERS[name]
        # It hands the launcher whatever it does not know, also from before the "--".
        options = take_out(own, launcher.telltale) + rest[end + 1 :]
        return cls(launcher, words[:named], options, "train", own.words)

    def join(self, options: list[str], arguments: list[str]) -> list[str]:
        return [*self.program, self.target, *arguments, *(["--", *options] if options else [])]

    def claim_allocator(self, editor: JobEditor, ranks: int) -> None:
        # It fills in the first of the two variables that is unset, and torch prefers the older one.
        older = ",roundup_power2_divisions:16" if "PYTORCH_ALLOC_CONF" in editor.environment else ""
        editor.environment.setdefault("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:True{older}")
