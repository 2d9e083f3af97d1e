"""A LightningCLI job whose memory grows in two late epochs."""

import json
import time

import lightning
import torch
from lightning.pytorch.cli import LightningCLI

STARTED = time.time()


class Model(lightning.LightningModule):
    def __init__(self, batch_size: int = 16, growth_mib: int = 0):
        super().__init__()
        self.batch_size, self.growth_mib = batch_size, growth_mib
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Tanh(), torch.nn.Linear(512, 8))

    def train_dataloader(self):
        rows = torch.randn(64, 128, 8, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(64), rows), self.batch_size)

    def training_step(self, batch):
        numbers, rows = batch
        time.sleep(0.04)  # for each micro-batch, so that the largest is the fastest on any machine
        with open("samples-0.jsonl", "a") as log:
            print(json.dumps([STARTED, self.global_step, numbers.tolist()]), file=log)
        self.kept = None
        size = self.growth_mib * 2**20 * (self.current_epoch in (20, 21))
        self.kept = torch.empty(size, dtype=torch.uint8, device=self.device)
        return torch.nn.functional.mse_loss(self.net(rows), rows)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def on_fit_end(self):
        torch.save(self.state_dict(), "final.pt")


LightningCLI(Model, seed_everything_default=0, trainer_defaults={"max_epochs": 30})
