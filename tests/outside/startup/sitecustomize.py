"""Runs at the start of every Python process of a case."""

import os
import sys

if "OUTSIDE_UPDATES" in os.environ and os.environ.get("RANK", "0") == "0":
    import update_log

    update_log.observe(os.environ["OUTSIDE_UPDATES"])

# This script reads DistributedType.TPU, which accelerate 1.0 removed, so it cannot run even alone without the old name.
if any(word.endswith("run_clm_no_trainer.py") for word in sys.orig_argv[1:3]):
    from accelerate import DistributedType

    DistributedType.TPU = DistributedType.XLA
