"""What `autofit plan --json` prints. Every figure in it is predicted. docs/plan.md describes each key."""

from dataclasses import dataclass, field

from autofit.core.candidate import Values


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What is predicted for one config, on each GPU."""

    knobs: Values
    fits: bool
    near_limit: bool  # the verdict is within the prediction's error
    peak_allocated_bytes: int
    peak_device_bytes: int  # what this GPU will show
    needed_device_bytes: int  # the smallest GPU that it runs on
    peak_host_bytes: int  # of a node
    peak_at: str
    breakdown: dict[str, int]
    samples_per_second: float
    tokens_per_second: float | None
    changes_training: list[str]
    edits: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Plan:
    format: int = 1
    predicted: bool = True
    model: str
    parameters: int
    trainable_parameters: int
    card: str
    gpus: int
    nodes: int
    device_capacity_bytes: int
    host_capacity_bytes: int | None
    headroom: float  # the options leave it free; the verdict on the job as given does not
    global_batch: int
    as_given: Forecast
    options: list[Forecast]
    longest_cutoff: int | None
    longest_cutoff_as_given: int | None
    fewest_gpus: int | None
    fewest_gpus_without_offload: int | None
    assumptions: list[str]
