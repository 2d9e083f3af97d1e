"""An ordinary Trainer job that knows nothing of autofit, and times its own updates."""

from __future__ import annotations

import dataclasses
import json
import random
import time
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel, TrainerControl, TrainerState, TrainingArguments

ROWS = 4096
BLOCK = 16  # rows that have each of the lengths once, so that a few updates stand for the whole epoch
PAD_TO = 128
FEWEST_STEPS = 6

Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass
class Job:
    model_name_or_path: str
    dtype: str = "bfloat16"
    max_length: int = 1024
    figures: str = ""  # a JSON file for the updates' times
    stop_after: float = 0.0  # seconds of timed updates
    failing_rank: int = -1


def make_rows(cutoff: int) -> list[Tensors]:
    dice = random.Random(0)
    generator = torch.Generator().manual_seed(0)
    lengths = [min(cutoff // 5 + at * cutoff // (BLOCK + 1), cutoff) for at in range(BLOCK)]
    drawn = [length for _ in range(ROWS // BLOCK) for length in dice.sample(lengths, BLOCK)]
    return [{"input_ids": torch.randint(32000, (length,), generator=generator)} for length in drawn]


def collate(rows: list[Tensors]) -> Tensors:
    labels = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=-100)
    labels = torch.nn.functional.pad(labels, (0, -labels.shape[1] % PAD_TO), value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


class Watch(transformers.TrainerCallback):  # type: ignore[misc]
    """Leaves out updates with a new shape, for which cuDNN may take a second to build a plan."""

    def __init__(self, job: Job, model: PreTrainedModel) -> None:
        self.seconds: list[float] = []
        self.shapes: set[tuple[torch.Size, bool]] = set()  # each with whether the batch is without padding
        self._job = job
        self._model = model
        self._weights = sum(getattr(weight, "ds_numel", weight.numel()) for weight in model.parameters())
        self._known_shapes = 0
        self._ended = 0.0

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step == 3 and args.process_index == self._job.failing_rank:
            raise RuntimeError("this rank fails on purpose")
        if state.global_step == 2 and args.process_index == 0:
            print(f"share of the weights on rank 0: {self._held_weights() / self._weights:.3f}", flush=True)
        if not self._job.figures:
            return
        torch.cuda.synchronize()
        began = self._ended
        self._ended = time.perf_counter()
        if len(self.shapes) == self._known_shapes and state.global_step > 2:
            self.seconds.append(self._ended - began)
        self._known_shapes = len(self.shapes)
        control.should_training_stop |= len(self.seconds) >= FEWEST_STEPS and sum(self.seconds) > self._job.stop_after

    def _held_weights(self) -> int:
        """ZeRO-3 and FSDP2 keep a rank's part in an attribute, and FSDP1 in the weight itself."""
        parts = (getattr(w, "ds_tensor", getattr(w, "_local_tensor", w)) for w in self._model.parameters())
        return sum(part.numel() for part in parts)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    def __init__(self, job: Job, args: TrainingArguments, model: PreTrainedModel) -> None:
        self._watch = Watch(job, model)
        rows = make_rows(job.max_length)
        super().__init__(model, args, train_dataset=rows, data_collator=collate, callbacks=[self._watch])

    def _get_train_sampler(self, *_: object) -> object:
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def training_step(self, model: PreTrainedModel, batch: Tensors, *more: object, **named: object) -> object:
        self._watch.shapes.add((batch["input_ids"].shape, bool(batch["attention_mask"].all())))
        return super().training_step(model, batch, *more, **named)

    def train_and_time(self) -> dict[str, object]:
        self.train()
        return {
            "micro_batch": self.args.per_device_train_batch_size,
            "checkpointing": bool(self.model.is_gradient_checkpointing),
            "samples": self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps,
            "seconds": self._watch.seconds,
            "reserved_bytes": torch.cuda.max_memory_reserved(),
        }


def load(job: Job) -> PreTrainedModel:
    name = "dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype"
    return transformers.AutoModelForCausalLM.from_pretrained(job.model_name_or_path, **{name: torch.bfloat16})


def parse() -> tuple[Job, TrainingArguments]:
    job, args = transformers.HfArgumentParser((Job, TrainingArguments)).parse_args_into_dataclasses()
    return job, args


def main() -> None:
    job, args = parse()
    # As scripts do. A trial must not leave these behind.
    Path(args.output_dir).mkdir(exist_ok=True)
    Path(f"started-{args.process_index}.txt").write_text(time.ctime())
    trainer = Trainer(job, args, load(job))
    figures = trainer.train_and_time()
    trainer.save_model()
    if job.figures:
        Path(job.figures).write_text(json.dumps([figures]))


if __name__ == "__main__":
    main()
