"""The benchmark's job: Trainer on random tokens. With $BENCH_OUT it takes --timed_epochs, and reports there."""

import copy
import dataclasses
import json
import os
import random
import sys
import time
from pathlib import Path

import torch
import transformers
from torch.nn import functional


@dataclasses.dataclass
class Job:
    model_name_or_path: str
    max_length: int
    rows: int
    long_tailed: bool = False
    task: str = "sft"
    lora_rank: int = 0
    dtype: str = "float32"
    timed_epochs: int = 1


def make_rows(job):
    dice = random.Random(0)
    lengths = [job.max_length] * job.rows
    if job.long_tailed:
        lengths[1:] = [min(int(job.max_length / 4 * dice.lognormvariate(0, 0.6)) + 2, size) for size in lengths[1:]]
    return [{"input_ids": [dice.randrange(1, 200) for _ in range(length)]} for length in lengths]


def collate(rows, pairs):
    sequences = [torch.tensor(row["input_ids"]) for row in rows]
    sequences += [sequence.flip(0) for sequence in sequences] * pairs
    labels = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


class DpoTrainer(transformers.Trainer):
    reference = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]

        def margins(scorer):
            logits = scorer(**inputs).logits[:, :-1].flatten(0, 1).float()
            scores = -functional.cross_entropy(logits, labels.flatten(), reduction="none").view_as(labels).sum(1)
            return torch.sub(*scores.chunk(2))

        with torch.no_grad():
            earlier = margins(self.reference)
        return -functional.logsigmoid(0.1 * (margins(model) - earlier)).mean()


class Clock(transformers.TrainerCallback):
    """Leaves out the first update. On the emulator it reads the card's own clock, and the wall's beside it."""

    def __init__(self, epochs):
        self.epochs = epochs

    def on_train_begin(self, *_, **__):
        self.marks = []
        self.wall_marks = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            from tests.emulator.clock import busy_seconds

            torch.cuda.synchronize()
            self.marks.append(busy_seconds())
        else:
            self.marks.append(time.perf_counter())
        self.wall_marks.append(time.perf_counter())

    def on_epoch_end(self, arguments, state, control, **_):
        if round(state.epoch) < self.epochs:
            return
        control.should_training_stop = True
        batch = state.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
        batch //= int(os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "1"))  # the ranks of a ring share their samples
        figures = {"global_batch": batch, "micro_batch": state.train_batch_size}
        for name, marks in (("speed", self.marks), ("wall_speed", self.wall_marks)):
            figures[name] = batch * (len(marks) - 1) / (marks[-1] - marks[0])
        if torch.cuda.is_available():
            figures["allocated"] = torch.cuda.max_memory_allocated()
        Path(f"{os.environ['BENCH_OUT']}.{arguments.process_index}").write_text(json.dumps(figures))


def main(words):
    job, arguments = transformers.HfArgumentParser((Job, transformers.TrainingArguments)).parse_args_into_dataclasses(
        words
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model_name_or_path, dtype=getattr(torch, job.dtype))
    model.config.use_cache = False
    if job.task == "dpo":
        config = copy.deepcopy(model.config)
        with torch.device("meta"):  # under ZeRO-3, from_pretrained would shard it too
            frozen = type(model)(config).to(model.dtype)
        DpoTrainer.reference = frozen.to_empty(device=arguments.device).requires_grad_(False).eval()
        for tensor in [*frozen.parameters(), *frozen.buffers()]:
            tensor.zero_()
    if job.lora_rank:
        import peft

        model.enable_input_require_grads()
        adapters = peft.LoraConfig(r=job.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    trainer = (DpoTrainer if job.task == "dpo" else transformers.Trainer)(
        model=model,
        args=arguments,
        train_dataset=make_rows(job),
        data_collator=lambda rows: collate(rows, job.task == "dpo"),
        callbacks=[Clock(job.timed_epochs)] * ("BENCH_OUT" in os.environ),
    )
    trainer.model_accepts_loss_kwargs &= job.task != "dpo"
    trainer.train()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1:])
