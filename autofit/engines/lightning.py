"""Sharding and offload under Lightning and Fabric, which take both from the name of a strategy."""

from autofit.config.refs import SettingRef, VariableRef
from autofit.core.candidate import Candidate
from autofit.core.problem import Constraint, Obstacle, Problem
from autofit.engines.base import SHARDING_OR_OFFLOAD, EngineConfig
from autofit.engines.in_code import InCode
from autofit.knobs import KNOBS

STRATEGY_LOOPS = ("lightning", "fabric")  # the kinds of loop that have a strategy
_NAMES = {
    ("none", "none"): "ddp",
    ("zero1", "none"): "deepspeed_stage_1",
    ("zero2", "none"): "deepspeed_stage_2",
    ("zero2", "optimizer"): "deepspeed_stage_2_offload",
    ("zero3", "none"): "deepspeed_stage_3",
    ("zero3", "full"): "deepspeed_stage_3_offload",
    ("fsdp_full", "none"): "fsdp",
    ("fsdp_full", "full"): "fsdp_cpu_offload",
}
_ZERO = ("zero1", "zero2", "zero3")


class Strategy(InCode):
    def _setting(self) -> SettingRef:
        return self.script.ref("strategy")

    def _is_object(self) -> bool:
        """A strategy with arguments of its own, which a name would drop."""
        value = self._setting().get()
        has_parts = any(".strategy." in flag.dest for flag in self.script.facts.flags)
        return has_parts or isinstance(value, dict) or "Strategy" in str(value)

    def read(self, found: EngineConfig) -> None:
        if self._is_object():
            obstacle = Obstacle("the strategy is a class with its own arguments", "give it by name, such as ddp")
            found.fixed |= dict.fromkeys(SHARDING_OR_OFFLOAD, obstacle)
        elif not self._setting():
            where = self.call_of("Trainer|Fabric") or "the call that makes its Trainer or its Fabric"
            self.fix(found, SHARDING_OR_OFFLOAD, where, 'pass strategy=os.environ.get("STRATEGY", "auto") there')
        elif isinstance(setting := self._setting(), VariableRef) and setting.present():
            self.editor.variables.append(setting.name)
        for sharding in KNOBS["sharding"].choices:
            nameless = tuple(offload for offload in KNOBS["offload"].choices if (sharding, offload) not in _NAMES)
            values = {"sharding": (sharding,), "offload": nameless}
            found.forbidden += (Constraint(values, "Lightning has no strategy of that name"),)
        script = self.script.facts.script
        assert script
        if script.optimizes_manually:
            cause = "Lightning does not accumulate under manual optimization"
            found.fixed["accumulation"] = Obstacle(cause, "accumulate in training_step, and name that with --map")
        if script.loop == "lightning":
            found.forbidden += (self._scales_otherwise(),)
        if script.clips_by_norm:
            found.forbidden += (Constraint({"sharding": ("fsdp_full",)}, "Lightning's FSDP cannot clip by norm"),)
        if not script.has_host_optimizer:
            reason = "Lightning's ZeRO offloads only DeepSpeedCPUAdam; make that the optimizer to bring it in"
            found.forbidden += (Constraint({"sharding": _ZERO, "offload": ("optimizer", "full")}, reason),)
        if script.loop == "fabric":
            # Its loop divides the loss and clips by itself, and DeepSpeed would keep neither.
            found.forbidden += (Constraint({"sharding": _ZERO}, "a Fabric loop must be written for DeepSpeed"),)

    def _scales_otherwise(self) -> Constraint:
        """Lightning 2.6 divides the loss by the accumulation, and DeepSpeed then does so again."""
        facts = self.script.facts
        reason = (
            "under DeepSpeed, Lightning divides the loss by the accumulation twice, which would change the gradient"
        )
        if facts.knobs.get("sharding") in _ZERO and facts.accelerator_accumulation != 1:
            return Constraint({"sharding": ("none", "fsdp_full")}, reason)
        return Constraint({"sharding": _ZERO}, reason, if_accumulating=True)

    def apply(self, candidate: Candidate, problem: Problem) -> None:
        setting = self._setting()
        name = _NAMES[candidate.sharding, candidate.offload]
        setting.set("auto" if name == "ddp" and problem.topology.ranks == 1 else name)
        if isinstance(setting, VariableRef):
            self.editor.variables.append(setting.name)
