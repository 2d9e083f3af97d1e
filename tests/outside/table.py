"""The Markdown table of a run."""

from dataclasses import dataclass

from tests.outside.case import Case
from tests.outside.workspace import Training

HEADINGS = (
    "Script",
    "From",
    "Device",
    "Limit",
    "Status",
    "What changed, or the reason",
    "Launches",
    "Updates alone / tuned",
    "Largest difference in first losses",
    "Checks",
)
NONE = "–"


@dataclass
class Row:
    """Filled in as a case goes, so that one that fails still shows how far it came."""

    case: Case
    alone: Training | None = None
    result: dict | None = None
    tuned: Training | None = None
    passed: bool = False

    def cells(self) -> list[str]:
        case, result = self.case, self.result or {}
        updates = [str(len(training.losses)) if training else NONE for training in (self.alone, self.tuned)]
        return [
            f"`{case.script.path}`",
            f"{case.script.repository}@{case.script.commit[:7]}",
            f"{case.gpus} × emulated GPU" if case.gpus else "CPU",
            f"{case.memory_bytes >> 30} GiB" if case.gpus else f"{case.memory_bytes >> 20} MiB",
            result.get("status", NONE),
            self._change(result) if result.get("status") == "vetted" else result.get("reason", NONE),
            str(result.get("launches", NONE)),
            " / ".join(updates),
            self._loss_difference(),
            "pass" if self.passed else "FAIL",
        ]

    def _change(self, result: dict) -> str:
        given = result["as_given"]["candidate"]
        changed = {knob: value for knob, value in result["knobs"].items() if value not in (None, given.get(knob))}
        parts = [", ".join(f"{knob} {given.get(knob)} → {value}" for knob, value in changed.items()) or "nothing"]
        if cause := result["left_out"].get("micro_batch"):
            parts.append(f"micro_batch stays: {cause}")
        return "; ".join(parts)

    def _loss_difference(self) -> str:
        if self.case.gpus or not (self.alone and self.tuned):
            return NONE
        pairs = zip(self.alone.losses, self.tuned.losses, strict=False)
        return f"{max((abs(alone - tuned) for alone, tuned in pairs), default=float('nan')):.1e}"


def markdown(rows: list[Row]) -> str:
    lines = [HEADINGS, ["---"] * len(HEADINGS), *(row.cells() for row in rows)]
    return "".join("| " + " | ".join(map(_on_one_line, cells)) + " |\n" for cells in lines)


def _on_one_line(cell: str) -> str:
    return " ".join(cell.split()).replace("|", r"\|")
