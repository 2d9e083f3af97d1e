"""The engine of a script that sets it up in its own code, so that autofit cannot choose another."""

import ast
import re

from autofit.analysis.code import Code, nodes_in, text_of
from autofit.config.script_settings import ScriptSettings
from autofit.core.problem import FixedKnob, Obstacle
from autofit.engines.base import SHARDING_OR_OFFLOAD, EngineConfig, EngineSettings
from autofit.launchers.base import Launcher


class InCode(EngineSettings):
    """Plain torch. Subclasses are for scripts that may take some of the engine's settings from outside."""

    def __init__(self, script: ScriptSettings, launcher: Launcher, code: Code) -> None:
        super().__init__(script, launcher)
        self.code = code

    def read(self, found: EngineConfig) -> None:
        where = self.call_of(r"DDP|DistributedDataParallel|FSDP|FullyShardedDataParallel|fully_shard")
        cause = f"the script wraps its model itself, at {where}" if where else "the script does not wrap its model"
        obstacle = Obstacle(cause, "torch's fully_shard in the script would shard it")
        found.fixed |= dict.fromkeys(SHARDING_OR_OFFLOAD, obstacle)

    def call_of(self, pattern: str) -> str:
        """The file and line of the first call of a function with such a name. Empty if there is none."""
        for source in self.code.sources:
            calls = nodes_in(source.tree, ast.Call)
            if lines := [call.lineno for call in calls if re.fullmatch(rf"(.*\.)?({pattern})", text_of(call.func))]:
                return source.where(min(lines))
        return ""

    def fix(self, found: EngineConfig, knobs: tuple[str, ...], where: str, change: str) -> None:
        """Reports knobs that one change to the script would free."""
        found.fixed |= dict.fromkeys(knobs, Obstacle(f"it is fixed in code at {where}", change))
        found.in_code += tuple(FixedKnob(knob=knob, where=where, change=change) for knob in knobs)
