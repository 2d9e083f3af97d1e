"""The names and values by which a script takes a knob."""

from collections.abc import Mapping
from dataclasses import dataclass

from autofit.core.candidate import Value

SWITCH = {"off": False, "on": True}
# Parts of a knob's `likely_names`.
NOT_TRAINING = r"(?!.*(eval|val|dev_|test|gen|infer|target|label|answer|new|out|min|tokeniz|map|proc))"
NOT_A_SIZE = r"(?!.*(global|total|effective|num_|batches|accum|every|per_batch|dir|path))"


@dataclass(frozen=True)
class Spelling:
    """One way to set a knob, by a flag or a key with any of these names."""

    names: tuple[str, ...]
    values: Mapping[str, object] | None = None  # what to write for each of the knob's choices; None for a number
    otherwise: object = None  # what to write while another spelling says the value
    has_other_values: bool = False  # which are not this knob's, and so are never overwritten with `otherwise`
    advised: str | None = None  # the name that advice shows, where that is not the first

    def says(self, value: Value) -> bool:
        return self.values is None or value in self.values
