"""A Trainer job on samples of unequal length. It prints each update's loss, gradient norm and samples.

--quirk gives it the faults that a way to save padding or to split sequences must not be trusted with.
"""

import dataclasses
import json
import random
import time

import torch
import transformers


@dataclasses.dataclass
class Job:
    model_name_or_path: str
    quirk: str = ""
    rows: int = 64
    max_length: int = 512
    usual_length: int = 48
    multiple: int = 1  # that the collator pads to. autofit does not know this name
    padding_free: bool = False
    dtype: str = "float32"
    attn_implementation: str = "sdpa"
    load_seconds: float = 0.0  # of each sample


job, args = transformers.HfArgumentParser((Job, transformers.TrainingArguments)).parse_args_into_dataclasses()
quirks = job.quirk.split(",")
transformers.set_seed(args.seed)
model = transformers.AutoModelForCausalLM.from_pretrained(
    job.model_name_or_path, dtype=getattr(torch, job.dtype), attn_implementation=job.attn_implementation
)
model.config.use_cache = False


class Rows(torch.utils.data.Dataset):
    """A row's first token is its number. The last row is as long as the cutoff."""

    def __len__(self):
        return job.rows

    def __getitem__(self, index):
        if index >= job.rows:
            raise IndexError
        time.sleep(job.load_seconds)
        dice = random.Random(index)
        length = job.max_length if index == job.rows - 1 else int(job.usual_length * dice.lognormvariate(0, 0.6)) + 4
        tokens = [index % 128, *(dice.randrange(128) for _ in range(min(length, job.max_length) - 1))]
        if "augments" in quirks and random.random() < 0.01:
            tokens.reverse()
        return {"input_ids": tokens}


def collate(rows):
    if job.padding_free:
        return transformers.DataCollatorWithFlattening()(rows)
    width = -(-max(len(row["input_ids"]) for row in rows) // job.multiple) * job.multiple
    padded = [(row["input_ids"], [-100] * (width - len(row["input_ids"]))) for row in rows]
    labels = torch.tensor([fill + tokens if "pads_left" in quirks else tokens + fill for tokens, fill in padded])
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}
    if "gives_positions" in quirks:
        batch["position_ids"] = torch.arange(width).repeat(len(rows), 1)
    return batch


class Trainer(transformers.Trainer):
    def get_batch_samples(self, *arguments):
        batches, tokens = super().get_batch_samples(*arguments)
        starts = [batch["position_ids"] == 0 if job.padding_free else (slice(None), 0) for batch in batches]
        firsts = [batch["input_ids"][start].tolist() for batch, start in zip(batches, starts, strict=True)]
        self.samples = [number for numbers in firsts for number in numbers]
        return batches, tokens

    def log(self, logs, *arguments):
        if "loss" in logs:
            figures = {"update": self.state.global_step, "loss": logs["loss"], "norm": logs["grad_norm"]}
            print(f"\nupdate: {json.dumps(figures | {'samples': self.samples})}\n", end="", flush=True)
        super().log(logs, *arguments)


trainer = Trainer(model=model, args=args, train_dataset=Rows(), data_collator=collate)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.accelerator.end_training()
