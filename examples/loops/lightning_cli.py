"""A LightningCLI project. Lightning starts the ranks, and its strategy shards the model.

autofit launch -- python lightning_cli.py fit --config lightning.yaml
"""

import lightning
import torch
from lightning.pytorch.cli import LightningCLI
from model import Config, LanguageModel, Text
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(
        self, hidden_size: int = 64, num_layers: int = 2, vocab_size: int = 256, gradient_checkpointing: bool = False
    ) -> None:
        super().__init__()
        self.config = Config(hidden_size, num_layers, vocab_size)
        self.net = LanguageModel(self.config, gradient_checkpointing)

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.net(tokens)

    def validation_step(self, tokens: torch.Tensor) -> None:
        self.log("held_out_loss", self.net(tokens), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 8, tokens: int = 128) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.tokens = tokens

    def train_dataloader(self) -> DataLoader:
        return DataLoader(Text(1024, self.tokens), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(Text(32, self.tokens), self.batch_size)


if __name__ == "__main__":
    LightningCLI(Module, Data, seed_everything_default=0)
