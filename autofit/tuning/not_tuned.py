"""--no-tune: says how today's job differs from the nearest one that has a result."""

from autofit.core.errors import NotTunedError
from autofit.core.result import Result, Status
from autofit.report.summary import headline
from autofit.tuning import reuse
from autofit.tuning.context import Context
from autofit.tuning.reuse import Match, Stored

HINT = "run the same command without --no-tune."
_OPTIONS = {"pins": "--pin", "allowed": "--allow", "global_batch": "--global-batch", "headroom": "--headroom"}


def check(context: Context, match: Match | None) -> None:
    if context.options.no_tune and not reuse.holds(match):
        raise NotTunedError(f"no stored result holds for this job: {_reason(context, match)}", HINT)


def _reason(context: Context, match: Match | None) -> str:
    if match:
        return f"it differs from that in {match.source.folder} in {reuse.describe_changes(match.changes)}"
    latest = context.folder.read_result()
    told: list[str] = []
    reuse.best_match(context, latest, told.append)
    if told:
        return told[0].removesuffix(", and goes on")
    stored = list(reuse.stored_results(context, latest))
    if not stored:
        return f"there is none in {context.folder} or beside it"
    nearest = min(stored, key=lambda one: len(_differences(context, one)))
    if differences := _differences(context, nearest):
        shown = [*differences[:5], f"and {len(differences) - 5} more"] if len(differences) > 5 else differences
        return f"it differs from that in {nearest.folder} in {', '.join(shown)}"
    if nearest.result.status is Status.VETTED:
        return f"that in {nearest.folder} has been edited, lacks its reads/, or would not load the job's checkpoints"
    return f"that in {nearest.folder} is not vetted ({headline(nearest.result)})"


def _differences(context: Context, stored: Stored) -> list[str]:
    changes = [change.what for change in reuse.job_changes(context, stored.result)]
    return [*changes, *_other_options(context, stored.result)]


def _other_options(context: Context, result: Result) -> list[str]:
    today = context.options.steering()
    differing = [name for name in _OPTIONS if result.steering.get(name) != today[name]]
    return [
        f"{_OPTIONS[name]} ({_spell(name, result.steering.get(name))} → {_spell(name, today[name])})"
        for name in differing
    ]


def _spell(name: str, value: object) -> str:
    if name == "headroom" and isinstance(value, (int, float)):
        return f"{value * 100:g}"
    if isinstance(value, dict):
        value = [f"{knob}={_spell(knob, values)}" for knob, values in value.items()]
    if isinstance(value, list):
        value = ",".join(map(str, value))
    return str(value or "not set")
