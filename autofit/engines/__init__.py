"""The libraries that spread a model over the ranks: plain DDP, DeepSpeed's ZeRO and FSDP. `base` has the interface.

Each has a folder with its `Engine` and rules, its `settings` and its `cost`. `rules` and `accelerate` serve them all.
`sequence` has the settings that split each sequence among several ranks.
Where the script itself sets the engine up, one class stands for all: `in_code`, `lightning` or `deepspeed.own_api`.
No other package compares an engine's name; it asks the `Engine` that `engine_of` gives.
"""

from pathlib import Path

from autofit.core.candidate import Candidate, Value
from autofit.core.facts import Facts
from autofit.core.problem import Problem
from autofit.core.workload import Workload
from autofit.engines.base import SHARDING_OR_OFFLOAD, Engine
from autofit.engines.ddp import DDP
from autofit.engines.deepspeed import DEEPSPEED
from autofit.engines.fsdp import FSDP
from autofit.knobs import KNOBS, SPLIT

ENGINES = (DEEPSPEED, FSDP, DDP)  # DDP is last, since a sharded checkpoint may also have the files of a plain one
_BY_SHARDING = {sharding: engine for engine in ENGINES for sharding in engine.shardings}


def engine_of(candidate: Candidate) -> Engine:
    return _BY_SHARDING[candidate.sharding]


def calls_deepspeed(facts: Facts) -> bool:
    return facts.script is not None and facts.script.loop == DEEPSPEED.name


def engine_running(candidate: Candidate, workload: Workload) -> Engine:
    """The one whose costs apply."""
    return DEEPSPEED if workload.calls_deepspeed else engine_of(candidate)


def value_of(candidate: Candidate, name: str) -> Value:
    """A knob's value. Where a failure is blamed, "engine" stands for all the shardings that one library does."""
    return engine_of(candidate).name if name == "engine" else candidate[name]


def shards_weights(candidate: Candidate) -> bool:
    return candidate.sharding in engine_of(candidate).weight_shardings


def master_bits(candidate: Candidate, problem: Problem) -> int:
    """The width of the weights that the optimizer updates."""
    is_mixed = problem.facts.mixed_precision not in (None, "no")
    return 32 if engine_of(candidate).widens_weights(is_mixed) else problem.model.trainable_bits


def needs_own_optimizer(checkpoint: Path) -> bool:
    return any(engine.needs_own_optimizer(checkpoint) for engine in ENGINES)


def can_resume(written_by: Candidate, candidate: Candidate) -> bool:
    """Whether a candidate goes on with the same training from another's checkpoint."""
    kept = [knob.name for knob in KNOBS.values() if knob.changes_training or not knob.may_change_on_resume]
    return all(candidate[knob] == written_by[knob] for knob in (*kept, *SPLIT, *SHARDING_OR_OFFLOAD))
