"""With $BENCH_OUT, times a Trainer's first $BENCH_UPDATES updates, writes each rank's figures, and ends the process."""

import ctypes
import json
import os
import time

marks = []


def clock():
    """The wall's, and the emulated card's own."""
    if not torch.cuda.is_available():
        return time.monotonic(), 0.0
    torch.cuda.synchronize()
    read = ctypes.CDLL(None).nogpu_busy_seconds
    read.restype = ctypes.c_double
    return time.monotonic(), read()


def count_tokens(batch):
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()


def timed_fetch(trainer, *arguments):
    wall, card = clock()
    batches, items = fetch(trainer, *arguments)
    marks.append({"wall": wall, "card": card, "tokens": sum(map(count_tokens, batches))})
    if len(marks) > int(os.environ["BENCH_UPDATES"]):
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
        with open(f"{os.environ['BENCH_OUT']}.{trainer.args.process_index}", "w") as file:
            json.dump({"marks": marks, "allocated": peak}, file)
        os._exit(0)
    return batches, items


if "BENCH_OUT" in os.environ:
    import torch
    import transformers

    fetch = transformers.Trainer.get_batch_samples
    transformers.Trainer.get_batch_samples = timed_fetch
