"""A small language model and made-up text, which the jobs in this folder share."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


@dataclass
class Config:
    hidden_size: int = 64
    num_layers: int = 2
    vocab_size: int = 256


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class LanguageModel(nn.Module):
    def __init__(self, config: Config, checkpointing: bool = False) -> None:
        super().__init__()
        self.config = config
        self.recompute = checkpoint if checkpointing else None
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config.hidden_size) for _ in range(config.num_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Gives the mean loss of predicting each token from those before it."""
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.recompute(block, x, use_reentrant=False) if self.recompute else block(x)
        return functional.cross_entropy(self.lm_head(x).flatten(0, 1).float(), tokens.roll(-1, 1).flatten())


class Text(torch.utils.data.Dataset):
    def __init__(self, rows: int, tokens: int) -> None:
        self.rows = torch.randint(256, (rows, tokens), generator=torch.Generator().manual_seed(rows))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index]
