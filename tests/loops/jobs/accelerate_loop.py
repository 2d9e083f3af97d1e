"""A loop around an Accelerator."""

import accelerate
import common
import torch
from torch.utils.data import DataLoader

args = common.parser(batch_size=16, grad_accum=1).parse_args()
job = common.Job(args)
precision = "bf16" if torch.cuda.is_available() else "no"
accelerator = accelerate.Accelerator(gradient_accumulation_steps=args.grad_accum, mixed_precision=precision)
model = job.model()
model, optimizer, loader, held_out = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters(), lr=1e-3),
    DataLoader(job.text, args.batch_size, shuffle=True),
    DataLoader(job.held_out, args.batch_size),
)

done = 0
for _ in range(args.epochs):
    model.train()
    for tokens in loader:
        job.in_step()
        with accelerator.accumulate(model):
            accelerator.backward(model(tokens))
            optimizer.step()
            optimizer.zero_grad()
        done += args.fault == "counts_batches" or accelerator.sync_gradients
        if done >= args.updates:
            break
    model.eval()
    for tokens in held_out:
        with torch.no_grad():
            model(tokens)
        job.in_evaluation(tokens)
    if done >= args.updates:
        break

accelerator.save_model(model, "output")
job.in_saving()
job.after_saving()
