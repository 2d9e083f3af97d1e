"""Dead ends that hold for more than one engine."""

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.engines import engine_of, master_bits, shards_weights
from autofit.engines.base import SHARDING, SHARDING_OR_OFFLOAD
from autofit.engines.ddp import DDP
from autofit.engines.deepspeed import DEEPSPEED
from autofit.knobs.base import Rule

_NEED_WHOLE_WEIGHTS = ("galore", "apollo", "lomo")


def _meets_device_map(candidate: Candidate, problem: Problem) -> bool:
    keeps_map = problem.given.quantization == "none" and not problem.constraints.places_by_engine
    return shards_weights(candidate) and problem.model.placed_by_map and keeps_map


RULES = (
    Rule(
        SHARDING, _meets_device_map, "the script loads its model with a device_map, which sharding the weights refuses"
    ),
    Rule(
        SHARDING_OR_OFFLOAD,
        lambda c, p: c.offload == "optimizer" and engine_of(c) is not DEEPSPEED,
        "only ZeRO offloads the optimizer alone",
    ),
    Rule(
        SHARDING_OR_OFFLOAD,
        lambda c, p: c.offload == "full" and not shards_weights(c),
        "only ZeRO-3 and FSDP offload weights",
    ),
    Rule(
        ("quantization", "sharding"),
        lambda c, p: c.quantization == "8bit" and shards_weights(c),
        "8-bit weights cannot be sharded",
    ),
    Rule(
        ("optimizer",),
        lambda c, p: p.constraints.engine_owns_optimizer,
        "the optimizer comes from the DeepSpeed config",
    ),
    Rule(
        SHARDING,
        lambda c, p: master_bits(c, p) < master_bits(p.given, p),
        "the job's engine keeps 32-bit master weights, and this one would train in 16 bits",
        advisory=True,
    ),
    Rule(
        SHARDING,
        lambda c, p: engine_of(c) is not DEEPSPEED and p.constraints.engine_owns_optimizer,
        "the optimizer or schedule comes from the DeepSpeed config",
    ),
    Rule(
        SHARDING,
        lambda c, p: shards_weights(c) and not shards_weights(p.given) and p.constraints.saves_whole_weights_at,
        "{constraints.saves_whole_weights_at} would save shards or hang; call trainer.save_model or "
        "accelerator.get_state_dict there, on every rank, to bring it in",
        advisory=True,
        has_cure=True,
    ),
    Rule(
        SHARDING,
        lambda c, p: engine_of(c) is not DDP and p.trainer.save_only_model and p.trainer.load_best_model_at_end,
        "Trainer refuses it with both save_only_model and load_best_model_at_end",
    ),
    Rule(
        SHARDING,
        lambda c, p: engine_of(c) is not DDP and any(name in p.trainer.optim for name in _NEED_WHOLE_WEIGHTS),
        "the job's optimizer needs whole weights",
    ),
)
