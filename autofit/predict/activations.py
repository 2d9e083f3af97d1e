"""What a step holds beyond weights and gradients, at a candidate's batch and length."""

from __future__ import annotations

from dataclasses import dataclass

from autofit.core.workload import Shape
from autofit.engines.cost import EngineCost
from autofit.predict.model import Model, Terms, Trace, Way


@dataclass(frozen=True, kw_only=True)
class Activations:
    kept: float  # by all layers, for the backward pass
    kept_by_one: float
    inputs: float
    at_head: float  # beyond what is kept
    in_layer: float
    squares: float  # of the last: attention's scores and masks
    written: float


def _at(terms: Terms, batch: int, length: int) -> float:
    return (
        terms[0]
        + length * (terms[1] + length * terms[2])
        + batch * (terms[3] + length * (terms[4] + length * terms[5]))
    )


def attention_kind(sizes: EngineCost) -> str:
    """SDPA takes the flash kernel unless it is given a mask, as padding and a sliding window make transformers do."""
    attention, shape = sizes.candidate.attention or "sdpa", sizes.shape
    if attention == "eager" or (attention == "sdpa" and not shape.has_sdpa):
        return "eager"
    masked = (sizes.workload.padded and sizes.sequences > 1) or 0 < shape.window <= sizes.length
    return "masked" if attention == "sdpa" and masked else "flash"


def _by_rule_of_thumb(shape: Shape, way: Way) -> Trace:
    """For a model that cannot be traced: a gated layer of its width, and three copies of the logits."""
    width = 2 if way.autocast else way.weight_bits // 8

    def terms(per_token: float, per_pair: float = 0.0) -> Terms:
        return 0.0, 0.0, 0.0, 0.0, per_token, per_pair

    hidden, scores = shape.hidden * width, shape.heads * (4 + width) * (way.attention == "eager")
    layer = 12 * hidden + 4 * shape.intermediate * width
    kept, kept_scores = (hidden, 0) if way.checkpointing else (layer, scores)
    return Trace(
        head=(terms(kept + (4 * hidden if way.chunked_loss else 12 * shape.vocabulary), kept_scores),),
        layer=(terms(1.3 * layer, 2 * scores),),
        skipped=terms(kept * (shape.layers - 1), kept_scores * (shape.layers - 1)),
        kept=terms(kept * shape.layers, kept_scores * shape.layers),
        inputs=terms(hidden * shape.layers),
        written=terms(5 * layer * shape.layers, 5 * scores * shape.layers),
    )


def activations(model: Model, way: Way, sizes: EngineCost) -> Activations:
    shape, batch, length = model.shape, sizes.sequences, sizes.length
    trace = model.trace(way) or _by_rule_of_thumb(shape, way)

    def at(terms: Terms) -> float:
        return _at(terms, batch, length)

    kept, one = at(trace.kept), at(trace.kept) - at(trace.skipped)
    worst = max(trace.layer, key=at)
    logits = batch * length * shape.vocabulary * sizes.width * (sizes.workload.keeps_logits and not way.chunked_loss)
    # Each kind of model takes its pictures in its own way, so the tower is not traced: one picture for each sequence.
    tower = batch * shape.tower_tokens * shape.tower_hidden * sizes.width
    dequantized = shape.largest_linear * sizes.width * bool(sizes.quantized)
    return Activations(
        kept=kept + tower * shape.tower_layers * (2 if way.checkpointing else 17),
        kept_by_one=one,
        inputs=at(trace.inputs),
        at_head=max(map(at, trace.head)) - one + logits,
        in_layer=at(worst) - one + dequantized,
        squares=length**2 * (worst[2] + batch * worst[5]),
        written=at(trace.written),
    )
