"""`autofit explain` on a log of 1 GB, from a pipe:  python -m benchmarks.long_log"""

import json
import resource
import subprocess
import sys
import time

STEP = (
    "\r 5%|▌   | {0}/9999999 [00:10<01:00, 1.2s/it]\x1b[A[rank0]: {{'loss': 1.{0}, 'grad_norm': 0.5, 'epoch': 0.1}}\n"
)
END = "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 364.00 MiB.\n"


def main() -> None:
    block, pipe = "".join(map(STEP.format, range(10_000))).encode(), subprocess.PIPE
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "autofit", "explain", "--json", "-"], stdin=pipe, stdout=pipe)
    assert process.stdin
    for _ in range(10**9 // len(block) + 1):
        process.stdin.write(block)
    kind, usage = json.loads(process.communicate(END.encode())[0])["kind"], resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = f"{time.monotonic() - started:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU)"
    print(f"{kind} in {seconds} and {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
