"""Times a few updates of any torch job, and ends it. It knows nothing of autofit."""

import os
import sys
import time

WARM_UP, TIMED = 2, 4  # updates


def time_updates(batches_in_update: int, path: str) -> None:
    import torch

    backward = torch.autograd.backward
    times = []
    passes = 0

    def counted(*args, **kwargs):
        nonlocal passes
        if passes in (WARM_UP * batches_in_update, (WARM_UP + TIMED) * batches_in_update):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
        if len(times) == 2:
            if torch.distributed.get_rank() == 0:
                with open(path, "w") as file:
                    print((times[1] - times[0]) / TIMED, file=file)
            torch.distributed.barrier()
            os._exit(0)
        passes += 1
        return backward(*args, **kwargs)

    torch.autograd.backward = counted


if "UPDATE_SECONDS_FILE" in os.environ and any(word.endswith(".py") for word in sys.orig_argv[1:3]):
    time_updates(int(os.environ["BATCHES_IN_UPDATE"]), os.environ["UPDATE_SECONDS_FILE"])
