"""One editable copy of a job, in the hands of its launcher, its framework and the engines."""

import os
from dataclasses import replace

from autofit.analysis.saving import needs_whole_weights
from autofit.config.refs import KeyRef
from autofit.config.setting_roles import in_files
from autofit.core.candidate import Candidate, Values
from autofit.core.problem import JobConstraints, Problem
from autofit.engines import ENGINES, engine_of
from autofit.engines.base import Engine, EngineConfig, EngineSettings
from autofit.engines.sequence import SIZES
from autofit.frameworks.base import Framework
from autofit.frameworks.knob_settings import TRAINER_NUMBERS
from autofit.knobs import KNOBS, allocator, fused_optimizer
from autofit.launchers.base import Command, Launcher, Placement


class OpenJob:
    """A job whose knobs can be read, or changed once."""

    def __init__(self, command: Command, launcher: Launcher, framework: Framework) -> None:
        self._command = command
        self.launcher = launcher
        self.framework = framework
        self.script = framework.script
        self.editor = launcher.editor
        self._engines: dict[Engine, EngineSettings] = {}
        self.engine_config = EngineConfig()
        own_setup = framework.engine_setup(launcher)
        for engine in ENGINES:
            kind = next((own for own in framework.engine_classes if engine.settings in own.__bases__), engine.settings)
            self._engines[engine] = own_setup or kind(self.script, launcher, by_script=framework.loads_for_engine)
        for settings in dict.fromkeys(self._engines.values()):
            settings.read(self.engine_config)
        self._sequence = framework.sequence_class(self.script, launcher)
        self._sequence.read(self.engine_config)
        framework.knobs.checkpointing.engine_offload = self.engine_config.checkpoint_offload

    def given(self) -> Candidate:
        facts = self.script.facts
        if facts.device is None or facts.device.device == "cuda":
            self._claim_allocator(facts.topology.ranks)
        values: Values = {knob.name: knob.default for knob in KNOBS.values() if knob.default is not None}
        values["micro_batch"] = 8 if facts.trainer or not facts.model else 1
        values["offload_percent"] = self.engine_config.knobs.get("offload_percent", values["offload_percent"])
        if facts.script and facts.script.engine_micro_batch:
            values["micro_batch"] = facts.script.engine_micro_batch
        values.update(self.framework.read(), allocator=allocator.read(self.editor.environment))
        if trainer := facts.trainer:
            values |= {knob: vars(trainer)[name] for knob, name in TRAINER_NUMBERS.items()}
            stated = values.get("checkpointing")
            switched_on = "on" if stated in (None, "off") else stated
            switches = {
                "fused_loss": "on" if trainer.use_liger_kernel else "off",
                "checkpointing": switched_on if trainer.gradient_checkpointing else "off",
            }
            if values["fused_loss"] == "chunked":
                del switches["fused_loss"]
            values |= {knob: value for knob, value in switches.items() if value in self.framework.trusted_from_trainer}
            if trainer.optim in fused_optimizer.NAMES.values():
                values["fused_optimizer"] = "on" if trainer.optim == fused_optimizer.NAMES["on"] else "off"
        elif self.engine_config.accumulation:
            values["accumulation"] = self.engine_config.accumulation
        elif (facts.accelerator_accumulation or 1) > 1:
            values["accumulation"] = facts.accelerator_accumulation
        if self.engine_config.checkpoints:
            values["checkpointing"] = "on"
        in_force = dict(facts.knobs)
        if in_force.get("checkpointing") == "off" and not (facts.trainer or facts.training):
            del in_force["checkpointing"]  # it may have failed before the backward pass that would show it
        return Candidate(values | in_force)

    def _claim_allocator(self, ranks: int) -> None:
        """Moves the allocator's settings to its variable from wherever they would overwrite that."""
        self._command.claim_allocator(self.editor, ranks)
        if section := self.framework.variables_key:
            for key in (KeyRef(file, (section, name)) for file in self.script.configs for name in allocator.VARIABLES):
                if key.present():
                    self.editor.environment[key.keys[-1]] = str(key.get())
                    key.clear()

    def constraints(self, given: Candidate) -> JobConstraints:
        constraints = self.framework.constraints(given)
        engine = self.engine_config
        # A loader's size that stands in the code does not follow the engine's.
        literals = {one.knob for one in constraints.in_code if one.knob == "micro_batch"}
        freed = set(engine.writes) - literals
        by_script = {knob for knob in engine.unless_set if knob not in constraints.fixed or knob in literals}
        held = {knob: why for knob, why in engine.fixed.items() if knob not in by_script}
        in_code = [one for one in constraints.in_code if one.knob not in (*freed, *held)]
        return replace(
            constraints,
            fixed={knob: why for knob, why in constraints.fixed.items() if knob not in freed} | held,
            in_code=(*in_code, *(one for one in engine.in_code if one.knob in held)),
            on_cpu=engine.on_cpu,
            forbidden=(*self.engine_config.forbidden, *constraints.forbidden),
            bucket_elements=self.engine_config.bucket_elements,
            engine_owns_optimizer=self.engine_config.owns_optimizer,
            saves_whole_weights_at=needs_whole_weights(self.framework.code),
        )

    def apply(self, candidate: Candidate, problem: Problem, cap: float | None) -> None:
        self.editor.variables += [setting.label for setting in self.framework.knobs.in_variables()]
        changes = candidate.changes_from(problem.given)
        for engine, settings in self._engines.items():
            switch = settings.own_checkpointing()
            if switch and (engine is not engine_of(candidate) or "checkpointing" in changes):
                switch.set(False)
                changes["checkpointing"] = candidate.checkpointing
        self.framework.apply(changes, candidate, problem)
        if cap or "allocator" in changes:
            self._claim_allocator(problem.topology.ranks)
        if "allocator" in changes:
            is_expandable = candidate.allocator == "expandable"
            allocator.set_option(self.editor.environment, "expandable_segments", str(is_expandable))
        if cap:
            allocator.cap(self.editor.environment, cap)
        if changes.keys() & {"sharding", "offload", "offload_percent", "sequence_split"}:  # a ring needs FSDP2
            self._shard(candidate, problem)
        if changes.keys() & SIZES or (candidate.sequence_ranks > 1 and "attention" in changes):
            self._sequence.apply(candidate, problem)
        for settings in self._engines.values():
            settings.match_batch(candidate, problem.topology)
        if problem.on_cuda and not (problem.facts.device and problem.facts.device.uneven):
            self.launcher.apply(Placement(ranks=problem.topology.ranks))
        if problem.facts.output_follows_config:
            self._anchor_outputs()

    def _shard(self, candidate: Candidate, problem: Problem) -> None:
        wanted = self._engines[engine_of(candidate)]
        if wanted is not next(settings for settings in self._engines.values() if settings.in_use()):
            for settings in self._engines.values():
                settings.clear()
            if wanted.accelerate.engine():
                wanted.accelerate.switch_to(None, problem.topology.ranks)
        wanted.apply(candidate, problem)

    def _anchor_outputs(self) -> None:
        """The script takes a relative path from its config's folder, and the written copy is in another."""
        for setting in in_files(self.editor.documents.values()):
            if setting.is_output and isinstance(setting.ref, KeyRef) and setting.value[0] not in "/~$":
                home = setting.ref.document.path.absolute().parent
                setting.ref.set(os.path.normpath(home / setting.value))
