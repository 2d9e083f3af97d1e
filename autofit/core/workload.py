"""A job as far as it can be told without running it: what the predictor needs beyond the knobs."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ZeroBuffers:
    """In weights. None stands for "auto", which transformers makes from the hidden size."""

    reduce_bucket: int | None = None
    prefetch: int | None = None
    reuse_distance: int | None = None
    sub_group: int | None = None
    overlaps: bool = True


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Where a job does not say, the defaults are the usual choices that take more memory."""

    model: str | None = None
    task: str = "sft"
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()  # none for all linear layers
    lora_dropout: float = 0.05
    weight_bits: int | None = None  # None: as the checkpoint has them
    adapter_bits: int = 32
    mixed_precision: str = "no"
    optimizer: str = "adamw_torch"  # as Trainer names it
    longest: int | None = None  # tokens in the longest sample, if that is below the cutoff
    padded: bool = False  # so that SDPA gets a mask
    keeps_logits: bool = True  # through the backward pass, as a loop that holds the model's output does
    chunks_loss: bool = False  # whatever the knob says
    fuses_norms: bool = True  # along with the loss, as Liger does
    reentrant: bool = True
    widens_unquantized: bool = False  # PEFT's prepare_model_for_kbit_training
    quantizes_experts: bool = True
    fsdp_version: int = 1
    zero: ZeroBuffers | None = None  # the job's own

    @property
    def sequences(self) -> int:
        """For each sample."""
        return 2 if self.task == "dpo" else 1


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Counts are of weights. A dimension that the model does not have is 0."""

    name: str
    dtype: str
    parameters: int
    active: int  # that each token is multiplied with
    adapters: int
    unmatched: tuple[str, ...]  # LoRA targets that name no linear layer
    linear: int
    fused_experts: int  # in 3-D tensors, as transformers 5 has them
    outside_layers: int
    head: int
    largest_layer: int
    largest_linear: int
    largest_tensor: int
    layer_classes: tuple[str, ...]
    layers: int
    hidden: int
    intermediate: int
    heads: int
    vocabulary: int
    positions: int
    window: int
    has_text: bool
    has_sdpa: bool
    is_quantized: bool
    tower: int
    tower_tokens: int
    tower_hidden: int
    tower_layers: int
