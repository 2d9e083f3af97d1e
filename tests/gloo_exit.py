"""Lets gloo's threads finish before Python shuts down. The test environments import this at every start.

After a collective, a thread of gloo's takes the GIL to free its tensors. If a busy machine holds that thread up until
Python has begun to shut down, the rank aborts with "terminate called without an active exception", after a training
that went well.
"""

import atexit
import os
import sys
import time


def _is_busy(thread):
    try:
        with open(f"/proc/self/task/{thread}/stat") as file:
            return "(pt_gloo_runloop) R" in file.read()
    except OSError:  # it has ended
        return False


@atexit.register
def _wait_for_gloo():
    if "torch.distributed" in sys.modules and sys.platform == "linux":
        time.sleep(0.01)
        while any(map(_is_busy, os.listdir("/proc/self/task"))):
            time.sleep(0.01)
