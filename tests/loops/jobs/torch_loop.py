"""Plain torch with a DataLoader, under DDP, FSDP or FSDP2."""

import common
import torch
from model import Block
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import DataLoader, DistributedSampler


def wrap(model, how, ranks):
    if how == "fsdp":
        policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({Block})
        return torch.distributed.fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy)
    if how == "fsdp2":
        for block in model.blocks:
            torch.distributed.fsdp.fully_shard(block)
        return torch.distributed.fsdp.fully_shard(model)
    return torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model


def train(job, model, optimizer, ranks):
    args = job.args
    loader = DataLoader(job.text, args.batch_size, sampler=DistributedSampler(job.text, ranks, common.rank()))
    scaler = torch.amp.GradScaler(common.device().type, enabled=bool(args.loss_scale), init_scale=args.loss_scale)
    done = 0
    for _ in range(args.epochs):
        model.train()
        for number, tokens in enumerate(loader, 1):
            job.in_step()
            with common.mixed_precision(torch.float16 if args.loss_scale else torch.bfloat16):
                loss = model(tokens.to(common.device())) / args.grad_accum
            scaler.scale(loss).backward()
            if number % args.grad_accum == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            done += args.fault == "counts_batches" or number % args.grad_accum == 0
            if done >= args.updates:
                break
        model.eval()
        for tokens in DataLoader(job.held_out, args.batch_size):
            with torch.no_grad(), common.mixed_precision():
                model(tokens.to(common.device()))
            job.in_evaluation(tokens)
        if done >= args.updates:
            break


def main():
    job = common.Job(common.parser(batch_size=16, grad_accum=1, wrap="ddp", loss_scale=0.0).parse_args())
    ranks = common.join_ranks()
    model = wrap(job.model().to(common.device()), job.args.wrap, ranks)
    train(job, model, torch.optim.AdamW(model.parameters(), lr=1e-3), ranks)
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    job.in_saving()
    if common.rank() == 0:
        torch.save(weights, "model.pt")
        job.after_saving()


main()
