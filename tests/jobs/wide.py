"""A plain loop that starts quickly and takes about 0.4 GiB for each sample. Files in $SIGNALS make it stand still."""

import argparse
import json
import os
import re
import time
from pathlib import Path

import accelerate
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=4)
parser.add_argument("--gradient_accumulation_steps", type=int, default=1)
parser.add_argument("--learning_rate", type=float, default=0.01)
parser.add_argument("--width", type=int, default=2**25)
parser.add_argument("--output_dir", default="output")
parser.add_argument("--local_rank", type=int)
parser.add_argument("--from_slurm", action="store_true")
args = parser.parse_args()
if args.from_slurm:
    names = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_NTASKS"}
    os.environ.update({name: os.environ[theirs] for name, theirs in names.items()})


def pause():
    trial = re.search(r"/trials/(\d+)/", os.environ.get("AUTOFIT_PROBE_PLAN", ""))
    gate = Path(os.environ.get("SIGNALS", "/"), f"pause-trial-{trial[1]}" if trial else "pause-training")
    if gate.exists():
        os.system(f"touch {gate.parent}/paused-{accelerator.process_index}")  # past the probe's redirection
    while gate.exists():
        time.sleep(0.1)


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)

    def forward(self, inputs):
        self.ballast = None
        self.ballast = torch.empty(len(inputs), 3, args.width, device=inputs.device)
        return self.linear(inputs.to(self.linear.weight.dtype)).square().mean()


accelerator = accelerate.Accelerator(gradient_accumulation_steps=args.gradient_accumulation_steps)
torch.manual_seed(0)
model = Wide()
loader = torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=args.batch_size)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), args.learning_rate), loader)
pause()
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
ran = {"split": [args.batch_size, args.gradient_accumulation_steps], "ranks": accelerator.num_processes}
ran |= {"engine": accelerator.distributed_type.value, "learning_rate": args.learning_rate}
os.makedirs(args.output_dir, exist_ok=True)
Path(args.output_dir, f"rank-{accelerator.process_index}.json").write_text(json.dumps(ran))
accelerator.end_training()
