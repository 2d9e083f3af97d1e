"""The splits of a sequence, in accelerate's parallelism config: a ring under FSDP2, or Ulysses under DeepSpeed."""

import math

from autofit.config.installed import Installed
from autofit.config.refs import SettingRef, VariableRef, inside, truth, where, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.problem import Obstacle, Problem
from autofit.engines.base import EngineConfig
from autofit.knobs.attention import IMPLEMENTATIONS
from autofit.launchers.accelerate import Accelerate
from autofit.launchers.base import Launcher

SIZES = {"sequence_split": "cp_size", "ulysses_split": "sp_size"}  # by knob

_SWITCH = "ACCELERATE_USE_PARALLELISM_CONFIG"
_BLOCK = "parallelism_config"
_FLAG = "--use_parallelism_config"
# With one of these, accelerate takes the YAML's block for switched off.
_TYPE_FLAGS = ("--multi_gpu", "--use_fsdp", "--use_deepspeed")
# What Trainer's source has once it can split in that way.
_IN_TRAINER = {"sequence_split": "_prepare_context_parallel_inputs", "ulysses_split": "deepspeed_ulysses_dl_adapter"}


class SequenceSettings:
    """One job's settings for them. A framework with keys of its own subclasses this."""

    def __init__(self, script: ScriptSettings, launcher: Launcher) -> None:
        self.script = script
        self._launcher = launcher

    def _setting(self, key: str) -> SettingRef:
        """In the launcher's flags or YAML where it would heed them, and else in the variable that it would make."""
        launcher = self._launcher
        if isinstance(launcher, Accelerate):
            has_yaml = launcher.config is not None and not launcher.options.find(*_TYPE_FLAGS)
            if launcher.options.find(_FLAG) or (has_yaml and not truth(launcher.environment.get(_SWITCH))):
                return launcher.setting(_BLOCK, f"{_BLOCK}_{key}")
        return VariableRef(launcher.environment, f"{_BLOCK}_{key}".upper())

    def _size(self, key: str) -> int:
        ref = self._setting(key)
        is_heeded = not isinstance(ref, VariableRef) or truth(self._launcher.environment.get(_SWITCH))
        if not is_heeded or ref.get() is None:
            return 1
        size = whole_number(ref.get())
        if not size:
            raise UsageError(
                f"{where(ref)}: {key} cannot be {ref.get()!r}", "give a number of GPUs, or 1 for no split."
            )
        return size

    def read(self, found: EngineConfig) -> None:
        for knob, key in SIZES.items():
            found.knobs = {**found.knobs, knob: self._size(key)}
            if obstacle := self._obstacle(knob, self.script.editor.installed):
                found.fixed[knob] = obstacle

    def _obstacle(self, knob: str, installed: Installed) -> Obstacle | None:
        if self.script.facts.trainer is None:
            return Obstacle("only Trainer splits its batches when it is told to", "split them in the script's loop")
        if installed.lacks("transformers/trainer.py", _IN_TRAINER[knob]):
            return Obstacle(f"{installed.named('transformers')} cannot split sequences so", "upgrade it to bring it in")
        config = installed.source("accelerate/parallelism_config.py")
        # A Trainer that knows Ulysses asks every parallelism config for it.
        is_too_old = "pc.sp_backend" in installed.source("transformers/trainer.py") and "sp_backend" not in config
        if SIZES[knob] not in config or is_too_old:
            return Obstacle(f"{installed.named('accelerate')} cannot split sequences so", "upgrade it to bring it in")
        if self._size("dp_replicate_size") > 1:
            return Obstacle("the job lays out its own device mesh", f"set {SIZES[knob]} in it yourself")
        return None

    def apply(self, candidate: Candidate, problem: Problem) -> None:
        if candidate.sequence_ranks == 1:
            self._clear()
            return
        is_ring = candidate.number("sequence_split", 1) > 1
        data_ranks = problem.topology.under(candidate).data_ranks
        settings: dict[str, object] = {key: candidate[knob] for knob, key in SIZES.items() if candidate[knob] != 1}
        if is_ring:
            settings["dp_shard_size"] = data_ranks
        else:
            attention = IMPLEMENTATIONS.get(str(candidate.attention), candidate.attention)
            settings |= {"sp_attn_implementation": attention, "sp_seq_length_is_variable": True}
        for key in (*SIZES.values(), "dp_shard_size"):
            if key not in settings and self._setting(key).present():
                settings[key] = 1
        for key, value in settings.items():
            self._setting(key).set(value)
        if isinstance(self._setting("cp_size"), VariableRef):
            self._launcher.environment[_SWITCH] = "true"
        if is_ring and "sync_each_batch" in self.script.editor.installed.source("transformers/trainer.py"):
            self._reduce_in_each_batch()
        self._pad_to(2 * candidate.sequence_ranks if is_ring else candidate.sequence_ranks, problem)

    def _reduce_in_each_batch(self) -> None:
        """A ring makes the job accumulate, for which FSDP would keep whole gradients on every rank."""
        ref = self.script.ref("accelerator_config")
        value = ref.get()
        if not isinstance(value, str) or value.startswith("{"):  # or it names a file
            inside(ref, "gradient_accumulation_kwargs", "sync_each_batch").set(True)

    def _pad_to(self, multiple: int, problem: Problem) -> None:
        data = problem.facts.data
        own = data.width_multiple if data else 1
        if own % multiple:
            ref = self.script.ref("pad_to_multiple_of")
            ref.set(math.lcm(multiple, whole_number(ref.get()) or 1))

    def _clear(self) -> None:
        launcher = self._launcher
        for name in [name for name in launcher.environment if name.startswith(_BLOCK.upper()) or name == _SWITCH]:
            del launcher.environment[name]
        if isinstance(launcher, Accelerate):
            launcher.options.remove(_FLAG, *(use.name for use in launcher.options.uses() if _BLOCK in use.name))
            launcher.key(_BLOCK).clear()
