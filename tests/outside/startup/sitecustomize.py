"""Runs at the start of every Python process of a case."""

import os
import sys


def runs(script):
    """Whether this process is Python on that script, and not a launcher of it."""
    return next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "").endswith(script)


# The ranks that Lightning starts have only LOCAL_RANK.
if "OUTSIDE_UPDATES" in os.environ and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
    import update_log

    update_log.observe(os.environ["OUTSIDE_UPDATES"])

# This script reads DistributedType.TPU, which accelerate 1.0 removed, so it cannot run even alone without the old name.
if runs("run_clm_no_trainer.py"):
    from accelerate import DistributedType

    DistributedType.TPU = DistributedType.XLA

# torchvision downloads CIFAR-10 unless its files have the md5 sums of the real ones.
if runs("cifar10_deepspeed.py"):
    from torchvision.datasets import cifar

    cifar.check_integrity = lambda path, md5: os.path.isfile(path)
    sys.modules["torch"].manual_seed(0)  # it sets none, and two runs must start from the same weights

# The emulator lacks cuDNN's batch norm, so this script gets torch's own.
if "OUTSIDE_NO_CUDNN" in os.environ and runs(os.environ["OUTSIDE_NO_CUDNN"]):
    import torch

    torch.backends.cudnn.enabled = False

# A leak that sets in after so many updates. Trials make more than that, and must not meet it.
if "OUTSIDE_BALLAST" in os.environ and "AUTOFIT_PROBE_PLAN" not in os.environ and runs(os.environ["OUTSIDE_SCRIPT"]):
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def leak(optimizer, *_):
        update, size = map(int, os.environ["OUTSIDE_BALLAST"].split())
        weight, state = next(iter(optimizer.state.items()))
        if state["step"] >= update and not hasattr(torch, "ballast"):
            torch.ballast = torch.empty(size, dtype=torch.uint8, device=weight.device)

    register_optimizer_step_post_hook(leak)
