"""What the contract's jobs share: their options, their data, and the faults that each can be asked to have."""

import argparse
import os
import time
import urllib.request

import torch
from model import Config, LanguageModel, Text

FAULTS = ("hang", "counts_batches", "eval_memory", "save_memory", "eval_error", "save_error", "uploads")
DEFAULTS = {**vars(Config()), "tokens": 128, "updates": 40, "epochs": 20, "extra_mib": 0, "eval_rows": 32}


def parser(**more):
    made = argparse.ArgumentParser()
    for name, default in (DEFAULTS | more).items():
        made.add_argument(f"--{name}", type=type(default), default=default)
    made.add_argument("--fault", choices=FAULTS)
    made.add_argument("--url")
    made.add_argument("--gradient_checkpointing", action="store_true")
    return made


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def device():
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def join_ranks():
    if "RANK" in os.environ:
        torch.distributed.init_process_group("nccl" if device().type == "cuda" else "gloo")
    return int(os.environ.get("WORLD_SIZE", 1))


def mixed_precision(dtype=torch.bfloat16):
    return torch.autocast("cuda", dtype, enabled=torch.cuda.is_available())


class Job:
    def __init__(self, args):
        self.args = args
        self.batches = 0
        self.text = Text(512, args.tokens)
        self.held_out = Text(args.eval_rows, args.tokens)

    def model(self):
        args = self.args
        torch.manual_seed(0)
        return LanguageModel(Config(args.hidden_size, args.num_layers, args.vocab_size), args.gradient_checkpointing)

    def in_step(self):
        self.batches += 1
        if self.args.fault == "hang" and self.batches == 6 and rank() == 1:
            time.sleep(3600)

    def in_evaluation(self, tokens):
        if self.args.fault == "eval_memory" and self.batches:
            torch.ones(len(tokens) * self.args.extra_mib, 2**18, device=device())
        if self.args.fault == "eval_error" and self.batches:
            raise KeyError("no such metric")

    def in_saving(self):
        if self.args.fault == "save_memory":
            torch.ones(self.args.extra_mib, 2**18, device=device())
        if self.args.fault == "save_error":
            raise KeyError("no such tokenizer")

    def after_saving(self):
        if self.args.fault == "uploads":
            urllib.request.urlopen(self.args.url, b"weights", timeout=5)
