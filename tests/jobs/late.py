"""A Trainer job that passes its trials and runs out of memory later. --late says how; --quirk how it resumes."""

import dataclasses
import json
import os
import random
import time
from pathlib import Path

import torch
import transformers


@dataclasses.dataclass
class Job:
    late: str = ""  # sample, growth, eval, neighbour, save, host or error
    quirk: str = ""
    at: float = 0.6  # the share of the training from which it fails
    factor: int = 3  # how much longer the long samples are
    growth_mib: int = 0  # by the end
    failing_rank: int = -1  # for growth; all by default
    pause_at: int = 0
    hidden: int = 32
    vocabulary: int = 512
    tokens: int = 32
    rows: int = 96
    long_row: int = 2100  # of the stream, beyond what a trial scans


job, args = transformers.HfArgumentParser((Job, transformers.TrainingArguments)).parse_args_into_dataclasses()


def amount(name):
    """A test that must first see the tuned config writes late.json. No trial gets as far as reading that."""
    return json.loads(Path("late.json").read_text())[name] if os.path.exists("late.json") else vars(job)[name]


def row(number, factor=1):
    """Its first two tokens are its number."""
    dice = random.Random(number)
    length = factor * (job.tokens - number % 3)
    return {"input_ids": [*divmod(number, 256), *(dice.randrange(256) for _ in range(length - 2))]}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for number in range(2**16):
            yield row(number, amount("factor") if job.late == "sample" and number == job.long_row else 1)


def collate(rows):
    sequences = [torch.tensor(one["input_ids"]) for one in rows]
    labels = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


class Late(transformers.TrainerCallback):
    kept = None

    def on_step_begin(self, args, state, control, **_):
        past = (state.global_step / state.max_steps - job.at) / (1 - job.at)
        if past < 0:
            return
        if job.late == "growth" and job.failing_rank in (-1, args.process_index):
            self.kept = None
            self.kept = torch.empty(int(past * amount("growth_mib") * 2**20), dtype=torch.uint8, device=args.device)
        elif job.late == "eval":
            held_out[:] = [row(number, amount("factor")) for number in range(len(held_out))]
        elif job.late == "error":
            raise KeyError("no column named 'text'")
        elif job.late == "host" and args.process_index == job.failing_rank and not os.path.exists("taken"):
            Path("taken").touch()
            self.kept = b"x" * job.growth_mib * 2**20
            time.sleep(600)
        if os.path.exists("pause") and state.global_step >= amount("pause_at"):  # for the test to act
            torch.cuda.empty_cache()
            Path(f"paused-{args.process_index}").touch()
            while os.path.exists("pause"):
                time.sleep(0.05)


class Trainer(transformers.Trainer):
    def training_step(self, model, batch, *more, **named):
        time.sleep(0.04)  # for each micro-batch, so that the largest is the fastest on any machine
        numbers = [high * 256 + low for high, low in batch["input_ids"][:, :2].tolist()]
        with open(f"samples-{args.process_index}.jsonl", "a") as log:
            print(json.dumps([STARTED, self.state.global_step, numbers, time.time()]), file=log)
        return super().training_step(model, batch, *more, **named)

    def _save_checkpoint(self, *more, **named):
        super()._save_checkpoint(*more, **named)
        is_late = self.state.global_step / self.state.max_steps >= job.at
        is_cut = job.late == "save" and is_late and args.should_save and not os.path.exists("cut")
        if is_cut:  # as if it had been killed in the middle
            Path("cut").touch()
            os.truncate(f"{args.output_dir}/checkpoint-{self.state.global_step}/optimizer.pt", 1000)
            torch.empty(2**50, dtype=torch.uint8, device=args.device)


STARTED = time.time()
args.accelerator_config.dispatch_batches = False  # it would join the ranks' batches, whose lengths differ
transformers.set_seed(0)
shape = {"hidden_size": job.hidden, "intermediate_size": 2 * job.hidden, "num_hidden_layers": 2}
config = transformers.LlamaConfig(vocab_size=job.vocabulary, num_attention_heads=2, use_cache=False, **shape)
held_out = [row(number) for number in range(32)]
trainer = Trainer(
    transformers.LlamaForCausalLM(config),
    args,
    train_dataset=Stream() if job.late == "sample" or job.quirk == "stream" else list(map(row, range(job.rows))),
    eval_dataset=held_out if job.late == "eval" else None,
    data_collator=collate,
    callbacks=[Late()],
)
checkpoint = None if job.quirk == "ignores_resume" else args.resume_from_checkpoint
if job.quirk == "resumes_by_itself" and os.path.isdir(args.output_dir):
    checkpoint = transformers.trainer_utils.get_last_checkpoint(args.output_dir)
trainer.train(resume_from_checkpoint=checkpoint)
trainer.save_model()
trainer.save_state()
trainer.accelerator.end_training()
