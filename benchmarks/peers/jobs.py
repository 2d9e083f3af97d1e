"""Six kinds of job, each small on the CPU and at full size on two emulated cards."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.emulator.models import write_model

HOME = (Path(__file__).resolve().parents[2] / "build").resolve() / "peers"
GLOBAL_BATCH = 16
LIMITS = ("loose", "tight")
SMALL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4}
# 3.5 B weights, in the code of Mixtral.
EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": 32000}


@dataclass(frozen=True)
class Job:
    name: str
    device: str
    model: str  # of tests.emulator.models, or a model type
    flags: str
    shape: dict[str, Any] = field(default_factory=dict)
    card_gib: tuple[float, float] | None = None  # loose and tight. On the CPU they follow from the grid
    real_mib: float = 0.25  # emulated tensors up to this size hold true values, which costs the host time

    @property
    def ranks(self) -> int:
        return 1 if self.device == "cpu" else 2

    @property
    def folder(self) -> Path:
        return HOME / f"{self.device}-{self.name}"

    @property
    def mapped_bytes(self) -> int:
        """On the CPU the weights stay mapped from their file, where the C allocator does not count them."""
        return (self.folder / "model/model.safetensors").stat().st_size

    def words(self, micro_batch: int | None = None, accumulation: int = 1) -> list[str]:
        """As given, it takes the whole batch at once. It is long enough to be worth tuning."""
        precision = "--use_cpu true" if self.device == "cpu" else "--dtype bfloat16 --bf16 true"
        batch = f"--per_device_train_batch_size {micro_batch or GLOBAL_BATCH // self.ranks}"
        quiet = "--report_to none --save_strategy no --output_dir output --disable_tqdm true --max_steps 10000"
        rest = f"{self.flags} {precision} {batch} --gradient_accumulation_steps {accumulation} {quiet}"
        return ["--model_name_or_path", str(self.folder / "model"), *rest.split()]

    def prepare(self) -> None:
        if (self.folder / "model").exists():
            return
        if self.device != "cpu":
            write_model(self.model, self.folder / "model", **self.shape)
            return
        import transformers

        config = transformers.AutoConfig.for_model(self.model, **SMALL | self.shape)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(self.folder / "model")


JOBS = (
    Job("dense", "cpu", "llama", "--max_length 128 --rows 192"),
    Job("long-tailed", "cpu", "llama", "--max_length 384 --rows 192 --long_tailed true"),
    Job("vocabulary", "cpu", "llama", "--max_length 64 --rows 128", {"vocab_size": 16384}),
    Job("lora", "cpu", "llama", "--max_length 64 --rows 192 --lora_rank 8", {"hidden_size": 256}),
    Job("experts", "cpu", "mixtral", "--max_length 64 --rows 192", {"num_local_experts": 4}),
    Job("dpo", "cpu", "llama", "--max_length 64 --rows 192 --task dpo"),
    Job("dense", "cuda", "llama-3.2-3b", "--max_length 4096 --rows 32", card_gib=(80, 40)),
    Job(
        "long-tailed",
        "cuda",
        "llama-3.2-1b",
        "--max_length 8192 --rows 80 --long_tailed true --timed_epochs 4",  # each shuffle pads differently
        card_gib=(80, 32),
    ),
    Job("vocabulary", "cuda", "llama-3.2-1b", "--max_length 4096 --rows 32", card_gib=(80, 20)),
    Job("lora", "cuda", "llama-3.2-1b", "--max_length 2048 --rows 32 --lora_rank 16", card_gib=(48, 12)),
    Job(
        "experts",
        "cuda",
        "llama-3.2-1b",
        "--max_length 4096 --rows 32",
        EXPERTS | {"intermediate_size": 4096},
        (80, 40),
        real_mib=2,  # the router's outputs: without their values, the experts skip work at the largest batch
    ),
    Job("dpo", "cuda", "llama-3.2-1b", "--max_length 2048 --rows 32 --task dpo", card_gib=(80, 24)),
)
