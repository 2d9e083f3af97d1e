"""The jobs, each in its framework's own words."""

from __future__ import annotations

import json
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tests.emulator.models import write_model
from tests.project import JOBS, ROOT

HOME = (ROOT / "build").resolve() / "levers"
QUIET = {"report_to": "none", "save_strategy": "no", "output_dir": "output", "max_steps": 10_000}
_TINY = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 4}


@dataclass(frozen=True, kw_only=True)
class Case:
    """A job. `{length}` in a setting stands for the longest sample."""

    name: str
    program: str  # trl, axolotl, or a script of tests/jobs
    settings: dict[str, Any]
    model: str = "llama-3.2-1b"
    shape: dict[str, Any] = field(default_factory=dict)
    gpus: int = 1  # 0 for the CPU
    pace: float | None = 0.4
    pins: tuple[str, ...] = ("fused_loss=off",)  # the emulator cannot time Liger
    # With these settings the job must need a little more than there is. Without them it has 80 GiB.
    just_too_large: dict[str, Any] | None = None
    excess: float = 0.05  # by which it needs more than the budget, which leaves out the headroom
    length: int = 2048
    usual_length: int = 200  # the median
    first_lengths: tuple[int, ...] = ()  # at which the search for each version's longest sample begins
    padding: int = 0  # tokens by which the longest sample of TRL's or Axolotl's falls short of the cutoff
    updates: int = 12  # that are timed

    @property
    def folder(self) -> Path:
        return HOME / self.name

    @property
    def stack(self) -> str:
        return self.program if self.program in ("trl", "axolotl") else "cuda"

    def prepare(self) -> None:
        model = self.folder / "model"
        if model.exists():
            return
        if self.gpus:
            write_model(self.model, model, bos_token_id=0, eos_token_id=1, pad_token_id=2, **self.shape)
        else:
            import transformers

            transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TINY)).save_pretrained(model)
        sys.path.append(str(ROOT / "examples/reference"))
        from prepare import make_tokenizer  # one token for each byte

        make_tokenizer().save_pretrained(model)

    def command(self, length: int, **changes: Any) -> list[str]:
        """Writes the job's files."""
        settings = {key: length if value == "{length}" else value for key, value in (self.settings | changes).items()}
        if self.program not in ("trl", "axolotl"):
            launcher = ["torchrun", "--standalone", f"--nproc_per_node={self.gpus}"] if self.gpus > 1 else ["python"]
            settings |= {"usual_length": self.usual_length}
            flags = [str(word) for key, value in settings.items() for word in (f"--{key}", value)]
            return [*launcher, str(JOBS / self.program), *flags]
        self._write_data(length)
        (self.folder / "job.yaml").write_text(yaml.safe_dump(settings))
        return ["trl", "sft", "--config", "job.yaml"] if self.program == "trl" else ["axolotl", "train", "job.yaml"]

    def _write_data(self, length: int) -> None:
        """Log-normal lengths, and one sample that reaches the cutoff."""
        dice = random.Random(0)
        count = 4096 if self.pace else 32
        lengths = [min(int(self.usual_length * dice.lognormvariate(0, 0.8)) + 4, length - 2) for _ in range(count - 1)]
        lengths.append(length - self.padding - 1)  # the end of the text is one more token
        rows = [{"text": "".join(dice.choices("abcdefgh ", k=size))} for size in lengths]
        (self.folder / "data").mkdir(exist_ok=True)
        (self.folder / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


_TRAINER = {**QUIET, "model_name_or_path": "model", "max_length": "{length}", "per_device_train_batch_size": 1}
_BF16 = {**_TRAINER, "bf16": True, "dtype": "bfloat16"}
_TRL = {**_BF16, "dataset_name": "data"}
_AXOLOTL = {
    **{"base_model": "model", "output_dir": "output", "max_steps": 10_000, "bf16": True, "learning_rate": 1e-5},
    **{"micro_batch_size": 1, "sequence_len": "{length}", "dataset_num_proc": 1, "save_strategy": "no"},
    "datasets": [{"path": "data/train.jsonl", "ds_type": "json", "type": "completion"}],
    "dataset_prepared_path": "prepared",
}
_SHORT = {"gradient_accumulation_steps": 32, "attn_implementation": "flash_attention_2"}
_CPU = {**_TRAINER, "use_cpu": True, "rows": 4096}
_EVEN = 10**6  # as a usual length, it makes every sample reach the cutoff

SPEED = (
    Case(name="short-trl", program="trl", settings=_TRL | _SHORT),
    Case(name="short-axolotl", program="axolotl", settings=_AXOLOTL | _SHORT),
    *(
        Case(
            name=f"checkpointing-{percent}",
            program="uneven.py",
            settings=_BF16 | {"gradient_accumulation_steps": 4},
            model="llama-3.2-3b",
            just_too_large={},
            excess=percent / 100,
            length=4096,
            usual_length=_EVEN,
            updates=6,
        )
        for percent in (1, 5)
    ),
    # The host really updates what is offloaded, so the model is one whose optimizer fits this machine.
    *(
        Case(
            name=f"offload-{accumulation}",
            program="uneven.py",
            settings=_TRAINER | {"bf16": True, "gradient_accumulation_steps": accumulation},
            shape={"vocab_size": 32000, "num_hidden_layers": 8},
            pace=1,
            just_too_large={"gradient_checkpointing": True},
            usual_length=_EVEN,
            updates=6,
        )
        for accumulation in (1, 8)
    ),
    Case(
        name="cpu-short",
        program="uneven.py",
        settings=_CPU | {"gradient_accumulation_steps": 16},
        gpus=0,
        pins=(),
        length=256,
        usual_length=12,
        updates=30,
    ),
    Case(
        name="cpu-loading",
        program="uneven.py",
        settings=_CPU | {"gradient_accumulation_steps": 8, "load_seconds": 0.02, "rows": 256},
        gpus=0,
        pins=(),
        length=64,
        usual_length=_EVEN,
        updates=24,
    ),
)

_LONG: dict[str, Any] = {
    "model": "llama-3.2-3b",
    "shape": {"max_position_embeddings": 2**22},
    "gpus": 4,
    "pace": None,
    "pins": ("offload=none", "checkpointing=on", "micro_batch=1"),
}
LENGTH = (
    Case(
        name="long-trainer",
        program="uneven.py",
        settings=_BF16 | {"multiple": 8, "rows": 32},
        first_lengths=(221_184, 737_280),
        **_LONG,
    ),
    Case(name="long-trl", program="trl", settings=_TRL, first_lengths=(176_128, 655_360), **_LONG),
    # A ring pads to a multiple, and then transformers builds a mask.
    Case(name="long-trl-padded", program="trl", settings=_TRL, padding=1, first_lengths=(176_128, 491_520), **_LONG),
)
