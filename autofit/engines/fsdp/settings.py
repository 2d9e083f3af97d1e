"""FSDP1 and FSDP2: in Trainer's `fsdp` and `fsdp_config`, or in the launcher's settings."""

from __future__ import annotations

from typing import Any

from autofit.config.installed import at_least
from autofit.config.refs import KeyRef, SettingRef, inside, truth, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.core.candidate import Candidate, Values
from autofit.core.problem import Problem
from autofit.engines import master_bits
from autofit.launchers.base import Launcher

_STRATEGIES = {"fsdp_grad": "SHARD_GRAD_OP", "fsdp_full": "FULL_SHARD", "fsdp_hybrid": "HYBRID_SHARD"}


class Fsdp:
    def __init__(self, script: ScriptSettings, launcher: Launcher) -> None:
        self._script, self._launcher, self._editor = script, launcher, script.editor

    def _in_script(self) -> SettingRef | None:
        place = self._script.find("fsdp")
        return place if place and truth(place.get()) else None

    def in_use(self) -> bool:
        return self._in_script() is not None or self._launcher.engine(self._editor) == "fsdp"

    def _script_setting(self, key: str) -> SettingRef | None:
        source = self._script.place("fsdp_config")
        if source is None:
            return None
        value = source.get()
        in_file = isinstance(value, str) and value and not value.startswith("{")
        places = [
            KeyRef(self._editor.follow(source), (name,)) if in_file else inside(source, name)
            for name in (f"fsdp_{key}", key)
        ]
        return places[0] if places[0].present() else places[1]

    def _launcher_setting(self, key: str) -> SettingRef:
        return self._launcher.engine_setting(self._editor, f"fsdp_{key}")

    def open(self) -> None:
        if self._in_script():
            self._script_setting("version")

    def own_checkpointing(self) -> SettingRef | None:
        """FSDP's own switch, if it is on. Trainer refuses to have its checkpointing on as well."""
        if not self.in_use():
            return None
        key = "activation_checkpointing"
        place = self._script_setting(key) if self._in_script() else self._launcher_setting(key)
        return place if place and truth(place.get()) else None

    def _value(self, *keys: str) -> Any:
        places = map(self._script_setting if self._in_script() else self._launcher_setting, keys)
        return next((place.get() for place in places if place and place.get() is not None), None)

    def version(self) -> int | None:
        if not self.in_use():
            return None
        top = self._script.find("fsdp_version")
        # Trainer's own setting has come to mean FSDP2, while accelerate's still means FSDP1.
        newer = 'fsdp_config.get("version", 2)' in self._editor.installed.source("transformers/training_args.py")
        return whole_number(self._value("version") or (top and top.get())) or (2 if newer and self._in_script() else 1)

    def stated(self) -> Values:
        if not self.in_use():
            return {}
        words = self._script.find("fsdp")
        said = f"{words and words.get()} {self._value('sharding_strategy', 'reshard_after_forward')}".upper()
        numbered = {"2": "fsdp_grad", "FALSE": "fsdp_grad", "3": "none", "4": "fsdp_hybrid"}.get(said.split()[-1])
        named = (name for name, word in {**_STRATEGIES, "none": "NO_SHARD"}.items() if word in said)
        offloads = "OFFLOAD" in said or truth(self._value("offload_params", "cpu_offload"))
        return {"sharding": next(named, numbered or "fsdp_full"), "offload": "full" if offloads else "none"}

    def clear(self) -> None:
        while place := self._in_script():  # an override may have hidden the file's own
            place.clear()
            if config := self._script.find("fsdp_config"):
                config.clear()

    @staticmethod
    def strategy(candidate: Candidate) -> str:
        return _STRATEGIES[candidate.sharding]

    def write(self, candidate: Candidate, problem: Problem) -> None:
        version = version_for(candidate, problem)
        if place := self._in_script():
            self._write_in_script(place, candidate, version, problem)
            return
        if not self.in_use():
            self._launcher.switch_engine(self._editor, "fsdp", problem.topology.ranks)
            for key, value in generated(version, problem).items():
                self._launcher_setting(key).set(value)
        elif version != (problem.facts.fsdp_version or 1):
            self._launcher_setting("version").set(version)
        strategy, reshard = self.strategy(candidate), self._launcher_setting("reshard_after_forward")
        if version == 2:
            reshard.set(candidate.sharding == "fsdp_full")
        else:
            # Under FSDP1 the launcher's default for the older key beats the newer one.
            self._launcher_setting("sharding_strategy").set(strategy)
            if reshard.present():
                reshard.set(strategy)
        if (candidate.offload == "full") != truth(self._launcher_setting("offload_params").get()):
            self._launcher_setting("offload_params").set(candidate.offload == "full")

    def _write_in_script(self, place: SettingRef, candidate: Candidate, version: int, problem: Problem) -> None:
        strategy, offloads, value = self.strategy(candidate).lower(), candidate.offload == "full", place.get()
        by_words = isinstance(value, list) or (isinstance(value, str) and value.lower() not in ("true", "1", "yes"))
        if by_words:
            words = value if isinstance(value, list) else value.split()
            kept = [word for word in words if "shard" not in word and word != "offload"]
            words = [strategy, *(["offload"] if offloads else []), *kept]
            place.set(words if isinstance(value, list) else " ".join(words))
        settings = {
            "reshard_after_forward": strategy == "full_shard" if version == 2 else strategy,
            "cpu_offload": offloads,
        }
        for key, wanted in settings.items():
            if (setting := self._script_setting(key)) and (setting.present() or not by_words):
                setting.set(wanted)
        if version != problem.facts.fsdp_version and (setting := self._script_setting("version")):
            setting.set(version)
        if offloads and version == 2:  # it clips on the host, and only with these does accelerate add gloo for that
            self._editor.environment.update(ACCELERATE_USE_FSDP="true", FSDP_OFFLOAD_PARAMS="true")


def _loads_on_rank_0_only(problem: Problem, bytes_per_weight: int) -> bool:
    """Only where the host needs it: a model that the script does not prepare would be left empty on the other ranks."""
    weights = problem.facts.model.parameters if problem.facts.model else 0
    return weights * bytes_per_weight * problem.topology.ranks_per_node > (problem.host_bytes or float("inf")) / 2


def version_for(candidate: Candidate, problem: Problem) -> int:
    if candidate.sharding == "fsdp_hybrid":  # Trainer has it only for FSDP1
        return 1
    if problem.facts.fsdp_version:
        return problem.facts.fsdp_version
    packages, model = problem.packages, problem.facts.model
    recent = at_least(packages.get("torch"), 2, 6) and at_least(packages.get("accelerate"), 1, 7)
    plain_tensors = candidate.quantization == "none" and candidate.optimizer == "own"
    # For FSDP2 accelerate widens the whole model to 32 bits on the host; for FSDP1 it widens each shard.
    widens = model is not None and master_bits(candidate, problem) > model.trainable_bits
    return 2 if recent and plain_tensors and not (widens and _loads_on_rank_0_only(problem, 4)) else 1


def generated(version: int, problem: Problem) -> dict[str, Any]:
    model = problem.facts.model
    settings: dict[str, Any] = {"version": version} if version > 1 else {}
    if model and model.layer_classes:
        settings["auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
        settings["transformer_layer_cls_to_wrap"] = ",".join(model.layer_classes)
    else:
        settings["auto_wrap_policy"] = "SIZE_BASED_WRAP"
        settings["min_num_params"] = max(model.parameters // 32, 1) if model else 10**7
    settings["state_dict_type"] = "FULL_STATE_DICT"  # with the sharded kind, Trainer.save_model writes nothing
    efficient = _loads_on_rank_0_only(problem, (model.frozen_bits if model else 32) // 8)
    settings["cpu_ram_efficient_loading"] = efficient
    if version == 1:
        # Without use_orig_params, an optimizer that was made before the wrapping learns nothing.
        settings.update(use_orig_params=True, sync_module_states=efficient, backward_prefetch="BACKWARD_PRE")
    return settings
