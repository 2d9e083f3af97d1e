"""A framework in a package of its own. Install it beside autofit, and `autofit tune -- sprout train job.yaml` works.

Sprout is invented: an Accelerate loop that reads one flat YAML, whose keys are the fields of a dataclass in
sprout/config.py. autofit imports this module for every job, so it must not import Sprout or torch.
"""

from collections.abc import Iterator

from autofit.config.diagnostics import Diagnostic, unknown_keys
from autofit.config.refs import NOWHERE, KeyRef, SettingRef
from autofit.config.script_settings import ScriptSettings
from autofit.frameworks.base import Framework, FrameworkCommand
from autofit.knobs.spelling import Spelling


class SproutCommand(FrameworkCommand):
    """`sprout train CONFIG`. Under a launcher it is `torchrun -m sprout train CONFIG`, which needs nothing here."""

    names = ("sprout",)


class SproutSettings(ScriptSettings):
    def offer(self, name: str) -> SettingRef:
        """A key that the job leaves at its default can be added to its config."""
        if self.configs and name in self.fields:
            return KeyRef(self.configs[0], (name,))
        return NOWHERE


class Sprout(Framework):
    name = "Sprout"
    package = "sprout"
    command = SproutCommand
    spellings = {  # noqa: RUF012
        "micro_batch": (Spelling(("rows_per_pass",)),),
        "accumulation": (Spelling(("passes_per_update",)),),
    }
    schemas = ("sprout/config.py",)
    uses_trainer = False
    script_class = SproutSettings

    def out_of_scope(self) -> str | None:
        if self.script.is_on("self_play"):
            return "with self_play it generates while it trains, which cannot be vetted"
        return None

    def review(self) -> Iterator[Diagnostic]:
        yield from super().review()
        if self.script.fields:
            yield from unknown_keys(self.script.top_level(), self.script.fields, self.name, "ignores it")
