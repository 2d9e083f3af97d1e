"""Times every split of the job's batch, with and without checkpointing:  grid.py MOST_BYTES FLAGS_OF_THE_JOB...

It is one process for all, since starting one takes longer than timing a config.
"""

import gc
import json
import sys
from pathlib import Path

import torch
import train  # type: ignore[import-not-found]


def main() -> None:
    most_bytes = int(sys.argv.pop(1))
    job, args = train.parse()
    runs = []
    update = args.per_device_train_batch_size
    for checkpointing in (False, True):
        for size in (size for size in range(1, update + 1) if update % size == 0):
            args.per_device_train_batch_size = size
            args.gradient_accumulation_steps = update // size
            model = train.load(job)
            if checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            try:
                runs.append(train.Trainer(job, args, model).train_and_time())
            except torch.cuda.OutOfMemoryError:
                break
            if runs[-1]["reserved_bytes"] > most_bytes:
                break
    Path(job.figures).write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
