"""A loop of plain torch, alone or under DDP.

autofit launch -- torchrun --nproc-per-node 2 plain_torch.py --batch_size 16
"""

import argparse
import os

import torch
import torch.distributed as dist
from model import Config, LanguageModel, Text
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
for name, default in {**vars(Config()), "tokens": 128, "batch_size": 8, "grad_accum": 1, "epochs": 2}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--gradient_checkpointing", action="store_true")
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
with device:
    net = LanguageModel(Config(args.hidden_size, args.num_layers, args.vocab_size), args.gradient_checkpointing)
model = net
if device.type == "cuda":
    torch.cuda.set_device(device)
if ranks > 1:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
text = Text(1024, args.tokens)
loader = DataLoader(text, args.batch_size, sampler=DistributedSampler(text, ranks, rank))
mixed_precision = torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")

for epoch in range(args.epochs):
    model.train()
    loader.sampler.set_epoch(epoch)
    for number, tokens in enumerate(loader, 1):
        model.require_backward_grad_sync = number % args.grad_accum == 0
        with mixed_precision:
            loss = model(tokens.to(device)) / args.grad_accum
        loss.backward()
        if number % args.grad_accum == 0:
            optimizer.step()
            optimizer.zero_grad()
    if rank == 0:
        net.eval()
        with torch.no_grad(), mixed_precision:
            losses = [net(tokens.to(device)) for tokens in DataLoader(Text(32, args.tokens), args.batch_size)]
        print(f"epoch {epoch}: held-out loss {sum(losses) / len(losses):.3f}")

if rank == 0:
    torch.save(net.state_dict(), "model.pt")
if ranks > 1:
    dist.destroy_process_group()
