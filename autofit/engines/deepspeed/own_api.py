"""ZeRO in a script that calls `deepspeed.initialize` itself: in its JSON, or in a dict that its flags fill in."""

import re

from autofit.config.refs import NOWHERE, SettingRef, VariableRef, whole_number
from autofit.core.candidate import Candidate, Values
from autofit.core.problem import Constraint, Problem
from autofit.core.topology import Topology
from autofit.engines.base import SHARDING_OR_OFFLOAD, EngineConfig
from autofit.engines.deepspeed.settings import ZERO, DeepSpeedSettings, bucket_sizes
from autofit.engines.fsdp.settings import STRATEGIES
from autofit.engines.in_code import InCode
from autofit.knobs import SPLIT

_CONFIG_NAME = re.compile(r"(deepspeed|ds|zero)(_(config|cfg|json))?(_(file|path))?|config(_file|_path)?")
_OWN_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu")  # a config must have one of them
_FREEING = 'save that config as ds.json, pass config=os.environ.get("DEEPSPEED_CONFIG") there, and set that to ds.json'


class OwnApi(InCode, DeepSpeedSettings):
    """No sharding is stage 0 here, since the script needs its engine in any case."""

    reads_bom = True

    def _in_script(self) -> SettingRef:
        for name in filter(_CONFIG_NAME.fullmatch, self.script.names()):
            ref = self.script.find(name)
            value = ref.get()
            is_file = isinstance(value, str) and value.lower().endswith(".json")
            if is_file and not name.startswith("config"):
                return ref
            data = self.editor.follow(ref).data if is_file else value
            if isinstance(data, dict) and any(key in data for key in _OWN_KEYS):
                return ref
        return NOWHERE

    def in_use(self) -> bool:
        return True

    @property
    def _json(self) -> SettingRef:
        return super()._json if self._in_script() else NOWHERE

    def _setting(self, *keys: str) -> SettingRef:
        return super()._setting(*keys) if self._json else NOWHERE

    def _stage_flag(self) -> SettingRef:
        """For a dict in the code. A bare `stage` counts only if it holds the stage that is in force."""
        in_force = str(self.script.facts.knobs.get("sharding")).replace("none", "zero0")
        is_bare_one = in_force == f"zero{self.script.number('stage')}"
        return self.script.ref("zero_stage") or (self.script.ref("stage") if is_bare_one else NOWHERE)

    def _knobs(self, stage: int | None) -> Values:
        return super()._knobs(stage or 0)

    def read(self, found: EngineConfig) -> None:
        found.forbidden += (Constraint({"sharding": tuple(STRATEGIES)}, "the script calls deepspeed.initialize"),)
        found.on_cpu = ("sharding",)
        if self._json:
            self._read_json(found)
            return
        script = self.script.facts.script
        where = script.engine_where if script else self.call_of("initialize")
        held = ("offload",) if self._stage_flag() else SHARDING_OR_OFFLOAD
        self.fix(found, (*SPLIT, *held), where, _FREEING)
        found.unless_set = SPLIT

    def _read_json(self, found: EngineConfig) -> None:
        DeepSpeedSettings.read(self, found)
        found.owns_optimizer = False  # it keeps the optimizer at any stage
        found.writes = SPLIT
        if not whole_number(self._setting(ZERO, "stage").get()) and not self._setting(ZERO, "reduce_bucket_size").get():
            found.zero = None  # `apply` sizes the buckets
            found.bucket_elements = 0
        if isinstance(source := self._in_script(), VariableRef):
            self.editor.variables.append(source.name)
        if "checkpointing.configure(" in self.code.text:
            found.checkpoint_offload = self._setting("activation_checkpointing", "cpu_checkpointing")

    def apply(self, candidate: Candidate, problem: Problem) -> None:
        if not self._json:
            self._stage_flag().set(0 if candidate.sharding == "none" else int(candidate.sharding[-1]))
            return
        if candidate.sharding == "none":
            self._setting(ZERO, "stage").set(0)
            self._setting(ZERO, "offload_optimizer").clear()
            self._setting(ZERO, "offload_param").clear()
            return
        DeepSpeedSettings.apply(self, candidate, problem)
        if problem.given.sharding == "none":
            for key, size in bucket_sizes(candidate, problem).items():
                if not self._setting(ZERO, key).present():
                    self._setting(ZERO, key).set(size)
        if not self._setting("optimizer").present():  # DeepSpeed refuses these for an optimizer of the script's
            if problem.given.sharding == "none" and not problem.uses_adam:
                self._setting("zero_allow_untested_optimizer").set(True)
            if candidate.offload != "none" and problem.given.offload == "none":
                self._setting("zero_force_ds_cpu_optimizer").set(False)

    def match_batch(self, candidate: Candidate, topology: Topology) -> None:
        if self._json:
            DeepSpeedSettings.match_batch(self, candidate, topology)
