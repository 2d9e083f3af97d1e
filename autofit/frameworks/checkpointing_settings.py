"""Where a job says more of its checkpointing than on or off: which layers, what they keep, and where."""

from autofit.config.refs import NOWHERE, SettingRef, inside, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.core.candidate import Value
from autofit.knobs.checkpointing import one_layer_in


class CheckpointingSettings:
    """Trainer's. A framework with switches of its own subclasses this."""

    offload_key: str | None = None  # the switch that keeps checkpoints on the host, if it is not the usual one
    offload_value: object = True  # what turns it on

    def __init__(self, script: ScriptSettings) -> None:
        self.script = script
        self.engine_offload = NOWHERE  # the engine's switch for checkpoints on the host, if the script heeds one

    def option(self, key: str) -> SettingRef:
        """A key of the options that Trainer gives to the model."""
        names = ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")
        places = (look(name) for look in (self.script.find, self.script.offer) for name in names)
        return inside(next(filter(None, places), NOWHERE), key)

    def offload(self) -> SettingRef:
        """The framework's switch, or TRL's, or the key that transformers reads from the options."""
        switch = self.script.ref(self.offload_key or "activation_offloading") or self.engine_offload
        model = self.script.facts.model
        if switch or self.offload_key or not (model and model.can_offload_checkpoints):
            return switch
        return self.option("offload")

    def every(self) -> SettingRef:
        is_known = "every_n_layers" in self.script.editor.installed.source("transformers/trainer.py")
        option = self.option("every_n_layers")
        # A job that is read without a launch has shown no Trainer yet.
        return option if is_known and (self.script.facts.trainer or option.present()) else NOWHERE

    def selective(self) -> SettingRef:
        return NOWHERE

    def setting(self, value: Value) -> SettingRef:
        """The one that a value needs beside the switch. Not for on and off."""
        if value == "offload":
            return self.offload()
        return self.selective() if value == "selective" else self.every()

    def read(self, switched: Value) -> Value:
        """`switched` is what the job's switch says, if it has one."""
        if self.offload().is_on() and not (self.engine_offload and switched == "off"):
            return "offload"
        if switched == "off":
            return switched
        if (every := whole_number(self.every().get()) or 1) > 1:
            return f"every_{every}"
        return "selective" if self.selective().is_on() else switched

    def write(self, value: Value) -> None:
        if (value == "offload") != self.offload().is_on():
            self.offload().set(self.offload_value if value == "offload" else False)
        if (value == "selective") != self.selective().is_on():
            self.selective().set(value == "selective")
        if one_layer_in(value) != (whole_number(self.every().get()) or 1):
            self.every().set(one_layer_in(value))
        if value == "selective" and self.option("use_reentrant").is_on():  # a policy needs the other kind
            self.option("use_reentrant").set(False)
