"""A loop on deepspeed.initialize. Its JSON has the batch sizes, the stage and the offload.

autofit launch -- deepspeed deepspeed_api.py --deepspeed_config deepspeed.json
"""

import argparse

import deepspeed
import torch
from model import Config, LanguageModel, Text

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
for name, default in {**vars(Config()), "tokens": 128, "epochs": 2, "local_rank": -1}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--gradient_checkpointing", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
net = LanguageModel(Config(args.hidden_size, args.num_layers, args.vocab_size), args.gradient_checkpointing)
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
engine, _, loader, _ = deepspeed.initialize(args, net, optimizer, training_data=Text(1024, args.tokens))

for epoch in range(args.epochs):
    engine.train()
    for tokens in loader:
        engine.backward(engine(tokens.to(engine.device)))
        engine.step()
    engine.eval()
    with torch.no_grad():
        losses = [engine(tokens.to(engine.device)) for tokens in engine.deepspeed_io(Text(32, args.tokens))]
    print(f"epoch {epoch}: held-out loss {sum(losses) / len(losses):.3f}")

engine.save_checkpoint("output")
