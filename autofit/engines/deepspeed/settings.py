"""ZeRO: in the user's DeepSpeed JSON, in accelerate's shorthand for one, or in a JSON made for the job."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from autofit.config.diagnostics import Diagnostic
from autofit.config.document import Document
from autofit.config.refs import KeyRef, SettingRef, inline_json_fault, inside, truth, where, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.config.unknown_keys import unknown_value
from autofit.core.candidate import Candidate, Values
from autofit.core.facts import Facts
from autofit.core.problem import Problem
from autofit.core.workload import ZeroBuffers
from autofit.launchers.base import Launcher

_ZERO = "zero_optimization"
_OFFLOADED = ("offload_optimizer", "offload_param")
_DEFAULT_BUCKET = 500_000_000
_GATHER_ON_SAVE = (_ZERO, "stage3_gather_16bit_weights_on_model_save")
_LEAF_CLASSES = (_ZERO, "leaf_module", "classes")
_SHORTHAND = {
    (_ZERO, "stage"): "zero_stage",
    (_ZERO, "offload_optimizer", "device"): "offload_optimizer_device",
    (_ZERO, "offload_param", "device"): "offload_param_device",
    _GATHER_ON_SAVE: "zero3_save_16bit_model",
    ("gradient_accumulation_steps",): "gradient_accumulation_steps",
}


class DeepSpeed:
    def __init__(self, script: ScriptSettings, launcher: Launcher, *, by_script: bool = False) -> None:
        """`by_script`: the program must be told itself, since it loads and saves by its own `deepspeed` setting."""
        self._script, self._launcher, self._editor, self._by_script = script, launcher, script.editor, by_script

    def _in_script(self) -> SettingRef | None:
        place = self._script.find("deepspeed") or self._script.find("deepspeed_config")
        # A script's own --deepspeed may be a mere switch.
        named = (
            place
            and isinstance(place.get(), (str, dict))
            and str(place.get()).lower() not in ("true", "none", "null", "~")
        )
        return place if place and named and truth(place.get()) else None

    def _in_launcher(self) -> bool:
        return self._launcher.engine(self._editor) == "deepspeed"

    def in_use(self) -> bool:
        return self._in_script() is not None or self._in_launcher()

    def _setting(self, *keys: str) -> SettingRef | None:
        """By its path in the JSON. None where the shorthand has no word for it."""
        source = self._in_script() or self._launcher.engine_setting(self._editor, "deepspeed_config_file")
        value = source.get()
        if isinstance(value, dict) or str(value).startswith("{"):
            return inside(source, *keys)
        if value and value != "none":
            return KeyRef(self._editor.follow(source), keys)
        return self._launcher.engine_setting(self._editor, _SHORTHAND[keys]) if keys in _SHORTHAND else None

    def _get(self, *keys: str) -> Any:
        place = self._setting(*keys)
        return place.get() if place else None

    def _set(self, keys: tuple[str, ...], value: Any) -> None:
        if place := self._setting(*keys):
            place.set(value)

    def open(self) -> None:
        if self.in_use():
            self._setting(_ZERO, "stage")

    def review(self) -> Iterator[Diagnostic]:
        source = self._in_script()
        if source and (fault := inline_json_fault(source)):
            yield Diagnostic(f"{where(source)}: the DeepSpeed config is not JSON: {fault}", "use double quotes in it.")
            return
        place = self._setting(_ZERO, "stage") if self.in_use() else None
        if isinstance(place, KeyRef) and place.document.is_json and place.document.text.startswith("\ufeff"):
            message = f"{place.document.path}, line 1: accelerate cannot read a JSON that begins with a byte order mark"
            yield Diagnostic(message, "save it as UTF-8 without a BOM.")
        if isinstance(place, KeyRef):
            yield from unknown_value("the ZeRO stage", place, ("0", "1", "2", "3", "auto"))
            for part in _OFFLOADED:
                device = self._setting(_ZERO, part, "device")
                yield from unknown_value(f"{part}'s device", device, ("cpu", "nvme", "none", "auto"))

    def stated(self) -> Values:
        stage = whole_number(self._get(_ZERO, "stage")) if self.in_use() else 0
        if stage == 0:
            return {}
        optimizer, weights = (self._get(_ZERO, part, "device") in ("cpu", "nvme") for part in _OFFLOADED)
        offload = "full" if weights and stage == 3 else "optimizer" if optimizer else "none"
        return {"sharding": f"zero{stage or 2}", "offload": offload}  # accelerate's default

    def precision(self) -> str | None:
        enabled = (name for name in ("bf16", "fp16") if self.in_use() and self._get(name, "enabled") is True)
        return next(enabled, None)

    def has_optimizer(self) -> bool:
        return self.in_use() and bool(self._get("optimizer"))

    def buffers(self) -> ZeroBuffers | None:
        def size(key: str, default: float) -> int | None:
            value = self._get(_ZERO, key)
            return int(default) if value is None else whole_number(value)

        if not self.in_use():
            return None
        return ZeroBuffers(
            reduce_bucket=size("reduce_bucket_size", _DEFAULT_BUCKET),
            prefetch=size("stage3_prefetch_bucket_size", 5e7),
            reuse_distance=size("stage3_max_reuse_distance", 1e9),
            sub_group=size("sub_group_size", 1e9),
            overlaps=truth(self._get(_ZERO, "overlap_comm")),
        )

    def owns_optimizer(self) -> bool:
        return self.in_use() and bool(self._get("optimizer") or self._get("scheduler"))

    def buffered_elements(self) -> int:
        """Before stage 3, overlap_comm keeps a second bucket."""
        if not self.in_use():
            return 0
        size = self._get(_ZERO, "reduce_bucket_size")
        doubled = truth(self._get(_ZERO, "overlap_comm")) and whole_number(self._get(_ZERO, "stage")) != 3
        return (_DEFAULT_BUCKET if size is None else whole_number(size) or 0) * (1 + doubled)

    def accumulation(self) -> int | None:
        """A literal one, which accelerate takes over the script's."""
        return whole_number(self._get("gradient_accumulation_steps")) if self.in_use() else None

    def _takes_leaf_modules(self) -> bool:
        """Before 0.18, DeepSpeed refuses the key, as it does any that it does not know."""
        return not self._editor.installed.lacks("deepspeed/runtime/zero/config.py", "leaf_module")

    def fixed(self, facts: Facts) -> dict[str, str]:
        """ZeRO-3 and why it is left out, where a mixture of experts cannot be marked as leaf modules."""
        experts = facts.model.expert_classes if facts.model else ()
        if not experts or facts.device is None or facts.device.world_size == 1:
            return {}
        installed = self._editor.installed
        cause = "a mixture of experts would hang without leaf_module, which {} lacks; {} to bring it in"
        if not self._takes_leaf_modules():
            # 0.18.0 has the key, but up to 0.18.2 ZeRO-2 has given wrong gradients.
            return {"sharding=zero3": cause.format(installed.named("deepspeed"), 'pip install "deepspeed>=0.18.3"')}
        is_shorthand = self.in_use() and self._setting(*_LEAF_CLASSES) is None
        # DeepSpeed marks a few well-known classes by default.
        defaults = "deepspeed/runtime/zero/leaf_module_config.py"
        if is_shorthand and any(installed.lacks(defaults, f'.{name}"') for name in experts):
            return {"sharding=zero3": cause.format("accelerate's deepspeed_config", "name a deepspeed_config_file")}
        return {}

    def clear(self) -> None:
        while place := self._in_script():  # an override may have hidden the file's own
            place.clear()

    def write(self, candidate: Candidate, problem: Problem) -> None:
        if not self.in_use():
            self._turn_on(candidate, problem)
        stage = int(candidate.sharding[-1])
        self._set((_ZERO, "stage"), stage)
        offloaded = {"offload_optimizer": candidate.offload != "none", "offload_param": candidate.offload == "full"}
        for part, wanted in offloaded.items():
            device = self._get(_ZERO, part, "device")
            if wanted != (device not in (None, "none")):
                self._set((_ZERO, part, "device"), "cpu" if wanted else "none")
                if wanted and device is None:
                    self._set((_ZERO, part, "pin_memory"), True)
        if stage == 3 and problem.given.sharding != "zero3":
            self._set(_GATHER_ON_SAVE, True)  # or save_model leaves only shards
            if self._by_script and problem.facts.mixed_precision in ("bf16", "fp16"):
                # Axolotl shards the weights before "auto" is filled in, and would then compute in 32 bits.
                self._set((problem.facts.mixed_precision, "enabled"), True)
            if self._in_launcher():
                self._launcher.engine_setting(self._editor, "zero3_init_flag").set(True)
            if problem.facts.model and problem.facts.model.expert_classes and self._takes_leaf_modules():
                # Ranks route to different experts, and would wait for each other's gathers for ever.
                self._set(_LEAF_CLASSES, list(problem.facts.model.expert_classes))

    def _turn_on(self, candidate: Candidate, problem: Problem) -> None:
        launcher, editor = self._launcher, self._editor
        by_script = self._by_script or (problem.facts.trainer and not launcher.has_engine_config)
        place = self._script.place("deepspeed") if by_script else None
        if place is None:
            launcher.switch_engine(editor, "deepspeed", problem.topology.ranks)
            place = launcher.engine_setting(editor, "deepspeed_config_file")
        launcher.provide_process_group(editor, problem.topology.ranks)
        editor.attach(Document.new("deepspeed.json", _generated(candidate, problem)), place)

    def match_batch(self, candidate: Candidate, world_size: int) -> None:
        """Trainer refuses literal batch sizes that differ from its own."""
        sizes = {
            "train_micro_batch_size_per_gpu": candidate.micro_batch,
            "gradient_accumulation_steps": candidate.accumulation,
            "train_batch_size": candidate.micro_batch * candidate.accumulation * world_size,
        }
        for key, size in sizes.items():
            value = self._get(key)
            # accelerate takes a JSON without accumulation to mean 1.
            missing = key == "gradient_accumulation_steps" and value is None and self._setting("bf16") and size > 1
            if missing or whole_number(value) not in (None, size):
                self._set((key,), size)


def bucket_elements(problem: Problem) -> int:
    """DeepSpeed's default of 5e8 takes gigabytes whatever the model. transformers' rule is the hidden size squared."""
    model = problem.facts.model
    return int(min(_DEFAULT_BUCKET, max(model.hidden**2 or model.parameters / 100, 1e4))) if model else int(5e7)


def _generated(candidate: Candidate, problem: Problem) -> dict[str, Any]:
    """With no optimizer or scheduler block, since either would replace the job's own."""
    bucket = bucket_elements(problem)
    zero: dict[str, Any] = {"stage": int(candidate.sharding[-1]), "overlap_comm": True, "reduce_bucket_size": bucket}
    if candidate.sharding == "zero3":
        zero["stage3_prefetch_bucket_size"] = int(0.9 * bucket)
        zero["stage3_param_persistence_threshold"] = int(10 * bucket**0.5)
        zero["stage3_max_live_parameters"] = zero["stage3_max_reuse_distance"] = 16 * bucket
        zero["sub_group_size"] = 16 * bucket
    else:
        zero["allgather_bucket_size"] = bucket
    return {
        "train_batch_size": "auto",
        # accelerate can fill this in only if the loop prepares its loader in the same call as its model.
        "train_micro_batch_size_per_gpu": "auto" if problem.facts.trainer else candidate.micro_batch,
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": problem.facts.clipping or 0.0,  # left out or "auto", it can mean 1.0
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        _ZERO: zero,
    }
