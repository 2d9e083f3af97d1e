"""What a step holds beyond weights and gradients, at a candidate's batch and length."""

import math

from autofit.core.candidate import Candidate
from autofit.core.workload import Shape
from autofit.engines import engine_running
from autofit.engines.cost import EngineCost
from autofit.knobs.checkpointing import one_layer_in
from autofit.predict.model import Model
from autofit.predict.tracer.messages import NOTHING, StepSettings, Terms, Trace

# For each token and weight of a model whose layers are not known. The first measurement scales it.
_GUESSED_BYTES = 2e-4
# For each logit: itself, its 32-bit logarithm of the softmax, and the gradients of one piece in eight.
_WIDENED_IN_PIECES_BYTES = 2 + 4 + 1


def attention_kind(cost: EngineCost) -> str:
    """SDPA takes the flash kernel unless it is given a mask, as padding and a sliding window make transformers do."""
    attention = cost.candidate.attention or "sdpa"
    if attention == "eager" or (attention == "sdpa" and not cost.shape.has_sdpa):
        return "eager"
    if cost.candidate.sequence_ranks > 1:  # the mask is dropped
        return "flash"
    is_masked = (
        (cost.workload.padded or cost.is_flattened) and cost.sequences > 1
    ) or 0 < cost.shape.window <= cost.length
    return "masked" if attention == "sdpa" and is_masked else "flash"


def _step_settings(cost: EngineCost, given: Candidate) -> StepSettings:
    workload = cost.workload
    loaded_bits = max(workload.loaded_bits(cost.shape), 16)
    compute_bits = cost.compute_width * 8
    # With 16-bit weights the engines differ little in what they cast, and each further trace takes time.
    engine = engine_running(cost.candidate if loaded_bits == 32 else given, workload)
    computes_on_copy = engine.widens_weights(workload.is_mixed)
    autocast = workload.is_mixed and engine.cost.autocasts
    is_fused = cost.candidate.fused_loss == "on" and workload.task == "sft"
    is_chunked = cost.candidate.fused_loss == "chunked" and workload.task == "sft"
    return StepSettings(
        attention=attention_kind(cost),
        checkpointing=cost.candidate.checkpointing != "off",
        reentrant=workload.reentrant,
        chunked_loss=is_fused or is_chunked or workload.chunks_loss,
        fused_norms=is_fused and workload.fuses_norms,
        autocast=autocast,
        quantized=cost.quantized > 0 and autocast,
        widened=cost.quantized > 0 and workload.widens_unquantized and workload.is_mixed and not computes_on_copy,
        weight_bits=compute_bits if computes_on_copy or cost.quantized else loaded_bits,
        adapter_bits=compute_bits if computes_on_copy else workload.adapter_bits,
    )


def _by_rule_of_thumb(shape: Shape, settings: StepSettings) -> Trace:
    """For a model that is not traced: gated layers of its width, and three copies of the logits."""

    def terms(per_token: float, per_pair_of_tokens: float = 0.0) -> Terms:
        return 0.0, 0.0, 0.0, 0.0, per_token, per_pair_of_tokens

    if not (shape.hidden and shape.layers):
        guess = terms(shape.parameters * _GUESSED_BYTES / (2 if settings.checkpointing else 1))
        return Trace(head=(NOTHING,), layer=(NOTHING,), skipped=guess, kept=guess, inputs=NOTHING, written=guess)
    width = 2 if settings.autocast else settings.weight_bits // 8
    hidden = shape.hidden * width
    scores = shape.heads * (4 + width) if settings.attention == "eager" else 0
    layer = 12 * hidden + 4 * shape.intermediate * width
    kept = hidden if settings.checkpointing else layer
    kept_scores = 0 if settings.checkpointing else scores
    loss = 4 * hidden if settings.chunked_loss else 12 * shape.vocabulary
    return Trace(
        head=(terms(kept + loss, kept_scores),),
        layer=(terms(1.3 * layer, 2 * scores),),
        skipped=terms(kept * (shape.layers - 1), kept_scores * (shape.layers - 1)),
        kept=terms(kept * shape.layers, kept_scores * shape.layers),
        inputs=terms(hidden * shape.layers),
        written=terms(5 * layer * shape.layers, 5 * scores * shape.layers),
    )


def recomputed_share(cost: EngineCost) -> float:
    """Of the layers."""
    layers = max(cost.shape.layers, 1)
    checkpointing = cost.candidate.checkpointing
    return 0.0 if checkpointing == "off" else math.ceil(layers / one_layer_in(checkpointing)) / layers


class Activations:
    """The bytes of one micro-batch's tensors. Without a model that can be traced, they are by the rule of thumb."""

    def __init__(self, cost: EngineCost, model: Model | None, given: Candidate) -> None:
        shape = cost.shape
        batch = cost.rows
        length = cost.width
        settings = _step_settings(cost, given)
        share = recomputed_share(cost)

        def traced(checkpointing: bool) -> Trace:
            wanted = settings._replace(checkpointing=checkpointing)
            return (model and model.trace(wanted)) or _by_rule_of_thumb(shape, wanted)

        def at(t: Terms) -> float:
            return t[0] + length * (t[1] + length * t[2]) + batch * (t[3] + length * (t[4] + length * t[5]))

        # Where only some layers are checkpointed, the peaks within a layer are those of one that is not.
        trace = traced(checkpointing=share == 1)
        recomputing = traced(checkpointing=True) if 0 < share < 1 else trace
        # Each kind of model takes its pictures in its own way, so the tower is not traced: one for each sequence.
        tower_inputs = (
            cost.sequences * shape.tower_tokens * shape.tower_hidden * cost.compute_width * shape.tower_layers
        )
        # For the backward pass.
        self.kept = share * (at(recomputing.kept) + 2 * tower_inputs) + (1 - share) * (
            at(trace.kept) + 17 * tower_inputs
        )
        if cost.candidate.checkpointing == "selective":  # attention's output and its logsumexp
            self.kept += batch * length * (shape.hidden * cost.compute_width + 4 * shape.heads) * shape.layers
        if (
            cost.candidate.sequence_ranks > 1 and cost.workload.padded
        ):  # the model makes its mask before that is dropped
            self.kept += batch * length**2
        self.offloaded = self.kept if cost.candidate.checkpointing == "offload" else 0  # of that, on the host
        self.kept_by_one_layer = at(trace.kept) - at(trace.skipped)
        self.layer_inputs = at(trace.inputs)
        self.written = share * at(recomputing.written) + (1 - share) * at(trace.written)
        # The peaks at the loss and in a layer's backward pass, beyond what is kept.
        self.at_loss = max(map(at, trace.head)) - self.kept_by_one_layer
        logits = batch * length * shape.vocabulary
        if cost.workload.keeps_logits and not settings.chunked_loss:
            self.at_loss += logits * cost.compute_width
        if cost.candidate.fused_loss == "chunked" and cost.workload.chunks_keep_logits:
            self.at_loss += logits * _WIDENED_IN_PIECES_BYTES
        worst = max(trace.layer, key=at)
        self.in_layer = at(worst) - self.kept_by_one_layer
        if cost.quantized:  # one weight at a time is dequantized
            self.in_layer += shape.largest_linear * cost.compute_width
        # A ring gathers the keys and values of the whole sequence, and sums their gradients in 32 bits.
        self.in_layer += cost.gathered_keys_bytes * (1 + 4 / cost.candidate.sequence_ranks)
        self.attention_scores = min(length**2 * (worst[2] + batch * worst[5]), max(self.in_layer, 0))  # of in_layer
