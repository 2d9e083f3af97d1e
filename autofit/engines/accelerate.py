"""How accelerate is told which engine to use: by the YAML and flags of its own launcher, or else by variables."""

from autofit.config.argv import canonical
from autofit.config.document import Document
from autofit.config.refs import KeyRef, SettingRef, VariableRef, truth
from autofit.launchers.accelerate import Accelerate
from autofit.launchers.base import Launcher

# An engine's name here is also its word in accelerate's variables, flags and YAML.
_ENGINES = ("deepspeed", "fsdp")
_FLAG_PREFIXES = ("fsdp_", "deepspeed_", "zero_stage", "zero3_", "offload_", "gradient_")
# Those that are not the key in capitals.
_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
}
_SWITCHES = {engine: f"ACCELERATE_USE_{engine.upper()}" for engine in _ENGINES}


class ByVariables:
    """accelerate's settings under a launcher that knows nothing of them."""

    def __init__(self, launcher: Launcher) -> None:
        self._environment = launcher.environment

    def engine(self) -> str | None:
        return next((engine for engine, name in _SWITCHES.items() if truth(self._environment.get(name))), None)

    def mixed_precision(self) -> str | None:
        return self._environment.get("ACCELERATE_MIXED_PRECISION")

    def setting(self, key: str) -> SettingRef:
        """By the name that it has in accelerate's YAML."""
        return VariableRef(self._environment, _VARIABLES.get(key, key.upper()))

    def switch_to(self, engine: str | None, ranks: int) -> None:
        """Drops the settings of the engine in use, and turns on another."""
        for name in list(self._environment):
            if name.startswith(("FSDP_", "ACCELERATE_DEEPSPEED_")) or name in _SWITCHES.values():
                del self._environment[name]
        if engine:
            self._environment[_SWITCHES[engine]] = "true"


class ByLauncher(ByVariables):
    """accelerate's settings under `accelerate launch`, which makes the variables from its flags and its YAML."""

    def __init__(self, launcher: Accelerate) -> None:
        super().__init__(launcher)
        self._launcher = launcher

    def engine(self) -> str | None:
        kind = str(self._launcher.distributed_type()).lower()
        return kind if kind in _ENGINES else None

    def mixed_precision(self) -> str | None:
        precision = self._launcher.options.get("mixed_precision") or self._launcher.key("mixed_precision").get()
        return str(precision) if precision else None  # YAML reads a bare no as false

    def setting(self, key: str) -> SettingRef:
        block = "fsdp_config" if key.startswith("fsdp_") else "deepspeed_config"
        usual = self._launcher.setting(block, key)
        short = self._launcher.key(block, key.removeprefix("fsdp_"))  # accelerate adds the prefix where it is missing
        return short if short.present() and isinstance(usual, KeyRef) else usual

    def switch_to(self, engine: str | None, ranks: int) -> None:
        super().switch_to(None, ranks)
        launcher = self._launcher
        flags = [canonical(use.name) for use in launcher.options.uses()]
        launcher.options.remove("multi_gpu", *(f"use_{name}" for name in _ENGINES))
        launcher.options.remove(*(flag for flag in flags if flag.startswith(_FLAG_PREFIXES)))
        if launcher.config is None:
            settings = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "NO", "num_processes": ranks}
            launcher.config = Document.new("accelerate.yaml", settings)
            launcher.editor.attach(launcher.config, launcher.config_flag)
        plain_type = "MULTI_GPU" if ranks > 1 else "NO"
        launcher.key("distributed_type").set((engine or plain_type).upper())
        for name in _ENGINES:
            launcher.key(f"{name}_config").clear()
        if engine == "deepspeed":
            # accelerate refuses mixed_precision in its YAML beside a DeepSpeed file, but takes it as a flag.
            precision = launcher.key("mixed_precision")
            if precision.get() and not launcher.options.find("--mixed_precision"):
                launcher.options.set("--mixed_precision", str(precision.get()))
            precision.clear()
