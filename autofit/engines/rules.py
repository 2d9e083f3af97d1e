"""Dead ends that hold for more than one engine."""

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.engines import engine_of, master_bits, shards_weights
from autofit.engines.base import SHARDING, SHARDING_OR_OFFLOAD
from autofit.engines.ddp import DDP
from autofit.engines.deepspeed import DEEPSPEED
from autofit.engines.fsdp import FSDP
from autofit.knobs.base import Rule
from autofit.knobs.offload_percent import WHOLE

_NEED_WHOLE_WEIGHTS = ("galore", "apollo", "lomo")


def _meets_device_map(candidate: Candidate, problem: Problem) -> bool:
    keeps_map = problem.given.quantization == "none" and not problem.constraints.places_by_engine
    return shards_weights(candidate) and problem.model.placed_by_map and keeps_map


def _has_ring(candidate: Candidate) -> bool:
    return candidate.number("sequence_split", 1) > 1


def _offloads_a_part(candidate: Candidate) -> bool:
    return candidate.number("offload_percent", WHOLE) != WHOLE


RULES = (
    Rule(
        ("sequence_split", "sharding"),
        lambda c, p: _has_ring(c) and (engine_of(c) is not FSDP or c.sharding == "fsdp_hybrid"),
        "a ring needs FSDP2, as fsdp_full or fsdp_grad",
    ),
    Rule(
        ("sequence_split", "quantization", "optimizer"),
        lambda c, p: _has_ring(c) and (c.quantization != "none" or c.optimizer != "own"),
        "a ring needs FSDP2, which takes neither quantized weights nor the 8-bit optimizer",
    ),
    Rule(
        ("ulysses_split", "sharding"),
        lambda c, p: c.number("ulysses_split", 1) > 1 and engine_of(c) is not DEEPSPEED,
        "Ulysses needs DeepSpeed",
    ),
    Rule(
        ("offload_percent", *SHARDING_OR_OFFLOAD),
        lambda c, p: _offloads_a_part(c) and (c.sharding != "zero3" or c.offload == "none"),
        "only ZeRO-3 offloads a part of the optimizer",
    ),
    Rule(
        ("offload_percent", "offload"),
        lambda c, p: _offloads_a_part(c) and c.offload == "full",
        "offloading the weights costs more than offloading the rest of the optimizer",
        advisory=True,
    ),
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
