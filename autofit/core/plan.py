"""What `autofit plan --json` prints. Every figure in it is predicted. docs/plan.md describes each key."""

from dataclasses import dataclass, field
from enum import Enum

from autofit.core.candidate import Values


class Fit(str, Enum):
    FITS = "fits"  # plainly: the whole range does
    FITS_IF = "fits_if"  # it depends on what had to be assumed
    NEAR_LIMIT = "near_limit"  # within the prediction's error
    DOES_NOT_FIT = "does_not_fit"


@dataclass(frozen=True)
class Condition:
    """An assumption that would turn the verdict."""

    holds_if: str
    otherwise_bytes: int | None = None  # needed on each GPU if it does not hold, where that can be predicted


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What is predicted for one config, on each GPU."""

    knobs: Values
    fits: bool
    near_limit: bool  # the range crosses the limit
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
    verdict: Fit = Fit.FITS
    conditions: list[Condition] = field(default_factory=list)
    needed_range_bytes: list[int] = field(default_factory=list)  # the least and the most
    allocated_by_phase: dict[str, int] = field(default_factory=dict)
    host_peak_in: str = "step"


class NodeObstacle(str, Enum):
    """Why a number of nodes has no config."""

    GLOBAL_BATCH = "global_batch"  # its GPUs cannot divide that
    PINS = "pins"  # they can, but not with a pinned micro-batch or accumulation
    MEMORY = "memory"


@dataclass(frozen=True, kw_only=True)
class NodeCount:
    """The job on one number of nodes. It has either an obstacle or the rest."""

    nodes: int
    gpus: int
    fastest: Forecast | None = None  # that fits, with the same training
    seconds: float | None = None
    gpu_hours: float | None = None
    obstacle: NodeObstacle | None = None


@dataclass(frozen=True, kw_only=True)
class NodeComparison:
    """The same updates, of the same global batch, on several numbers of nodes."""

    gpus_per_node: int
    network_gigabits_per_second: float  # of each node
    updates: int  # that the rows' times are for
    updates_from: str | None  # None if the job's length is not known, and that is only a round number
    rows: list[NodeCount]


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
    no_gpus_suffice: str | None = None  # why: "host", or the largest part of the leanest config's breakdown
    not_modelled: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    by_nodes: NodeComparison | None = None
