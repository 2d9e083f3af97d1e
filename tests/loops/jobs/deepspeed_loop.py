"""deepspeed.initialize with a JSON, and a loader that the script sizes from a flag."""

import common
import deepspeed
import torch
from torch.utils.data import DataLoader, DistributedSampler

args = deepspeed.add_config_arguments(common.parser(batch_size=16, local_rank=-1, updates=200)).parse_args()
job = common.Job(args)
model = job.model()
engine, *_ = deepspeed.initialize(args, model, torch.optim.AdamW(model.parameters(), lr=1e-3))
assert engine.train_micro_batch_size_per_gpu() == args.batch_size
batches = iter(
    deepspeed.utils.RepeatingLoader(DataLoader(job.text, args.batch_size, sampler=DistributedSampler(job.text)))
)

window = 1 if args.fault == "counts_batches" else engine.gradient_accumulation_steps()
for step in range(1, args.updates * window + 1):
    job.in_step()
    engine.backward(engine(next(batches).to(engine.device)))
    engine.step()
    if step % (100 * window) == 0:
        engine.eval()
        for tokens in DataLoader(job.held_out, args.batch_size):
            with torch.no_grad():
                engine(tokens.to(engine.device))
            job.in_evaluation(tokens)
        engine.train()

engine.save_checkpoint("output")
job.in_saving()
job.after_saving()
