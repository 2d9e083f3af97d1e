"""Times a Trainer's first $BENCH_UPDATES updates, writes each rank's figures beside $BENCH_OUT, and ends the process."""

import ctypes
import json
import os
import time

import torch
import transformers

fetch = transformers.Trainer.get_batch_samples
marks = []


def clock():
    """The wall's, and the emulated card's own."""
    if not torch.cuda.is_available():
        return time.monotonic(), 0.0
    torch.cuda.synchronize()
    read = ctypes.CDLL(None).nogpu_busy_seconds
    read.restype = ctypes.c_double
    return time.monotonic(), read()


def timed_fetch(trainer, *arguments):
    wall, card = clock()
    batches, items = fetch(trainer, *arguments)
    tokens = sum(
        int(one["attention_mask"].sum()) if "attention_mask" in one else one["input_ids"].numel() for one in batches
    )
    marks.append({"wall": wall, "card": card, "tokens": tokens})
    if len(marks) > int(os.environ["BENCH_UPDATES"]):
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
        with open(f"{os.environ['BENCH_OUT']}.{trainer.args.process_index}", "w") as file:
            json.dump({"marks": marks, "allocated": peak}, file)
        trainer.accelerator.wait_for_everyone()
        os._exit(0)
    return batches, items


transformers.Trainer.get_batch_samples = timed_fetch
