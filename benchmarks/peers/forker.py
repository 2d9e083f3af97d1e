"""Starts the job's ranks from a process that has already done the imports, which are most of a short launch's time.

One JSON line in, with the script's words, its variables and the number of ranks; the ranks' worst status out.
"""

import ctypes
import json
import os
import signal
import sys
import traceback

import peft  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
import transformers

from autofit.hardware.node import free_port
from benchmarks.peers import train


def rank_main(request, rank, port):
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    own = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_PORT": port}
    own |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], request["ranks"])
    os.environ.update(request["env"] | {name: str(value) for name, value in own.items() if request["ranks"] > 1})
    try:
        train.main(request["words"])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    if request["ranks"] == 1:
        ctypes.CDLL(None).exit(0)  # the counter of tensor bytes reports in a destructor
    os._exit(0)


def main():
    assert transformers.Trainer and transformers.LlamaForCausalLM  # lazy modules
    for line in sys.stdin:
        request, port = json.loads(line), free_port()
        running = {os.fork() or rank_main(request, rank, port) for rank in range(request["ranks"])}
        worst = 0
        while running:
            pid, status = os.wait()
            running.discard(pid)
            worst = worst or status
            for other in running if status else ():
                os.kill(other, signal.SIGKILL)
        print(worst, flush=True)


if __name__ == "__main__":
    main()
