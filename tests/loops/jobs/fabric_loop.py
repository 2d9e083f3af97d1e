"""Lightning Fabric, with a loop that ends in a `while`."""

import common
import lightning
import torch
from torch.utils.data import DataLoader


def train(job, fabric, model, optimizer):
    args = job.args
    loader = fabric.setup_dataloaders(DataLoader(job.text, args.batch_size, shuffle=True))
    done = 0
    while done < args.updates:
        for number, tokens in enumerate(loader, 1):
            job.in_step()
            fabric.backward(model(tokens) / args.grad_accum)
            if number % args.grad_accum == 0:
                optimizer.step()
                optimizer.zero_grad()
            done += args.fault == "counts_batches" or number % args.grad_accum == 0


def main():
    args = common.parser(batch_size=16, grad_accum=1, strategy="ddp", updates=400).parse_args()
    job = common.Job(args)
    precision = "bf16-mixed" if torch.cuda.is_available() else "32-true"
    fabric = lightning.Fabric(devices=2, strategy=args.strategy, precision=precision)
    fabric.launch()
    model = fabric.setup(job.model())
    train(job, fabric, model, fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=1e-3)))
    model.eval()
    for tokens in fabric.setup_dataloaders(DataLoader(job.held_out, args.batch_size)):
        with torch.no_grad():
            model(tokens)
        job.in_evaluation(tokens)
    fabric.save("model.ckpt", {"model": model})
    job.in_saving()
    job.after_saving()


main()
