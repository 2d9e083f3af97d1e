"""`make demo`: the example runs out of memory as given, and trains to the end under autofit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE.parent / "build" / "demo"
TENSOR_MIB = 200
JOB = ["train.py", "--config", "config.yaml"]
# On a GPU the limit also covers the CUDA context, as it is after a first kernel.
CONTEXT = """
import torch
if torch.cuda.is_available():
    (torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")).sum().item()
    import os, pynvml
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    own = [p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(card) if p.pid == os.getpid()]
    free, total = torch.cuda.mem_get_info()
    print(((own and own[0]) or total - free) - torch.cuda.memory_reserved() >> 20)
"""


def run(title: str, command: list[str], small: bool) -> subprocess.CompletedProcess[str]:
    print(f"\n== {title}\n$ {' '.join(command)}", flush=True)
    env = {**os.environ, "PYTHONWARNINGS": "ignore"}
    env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if small:
        env |= {"DEMO_TENSOR_BYTES": str(TENSOR_MIB << 20), "PYTHONPATH": str(HERE / "small_device")}
    hidden = subprocess.PIPE if command[0] == "accelerate" else None
    return subprocess.run(command, cwd=WORK, env=env, stderr=hidden, text=True)


def main() -> int:
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    for name in ("train.py", "config.yaml"):
        shutil.copy(HERE / name, WORK)
    context_mib = int(subprocess.check_output([sys.executable, "-c", CONTEXT], text=True) or 0)
    limit = ["--memory-limit", f"{TENSOR_MIB + context_mib}MiB"]

    given = run(
        f"As given, on a device with room for {TENSOR_MIB} MiB of tensors", ["accelerate", "launch", *JOB], True
    )
    error = next((line for line in given.stderr.splitlines() if "Error: " in line and "out of memory" in line), None)
    print(error[:150] if error else f"{given.stderr}\nIt was meant to run out of memory.")
    if error is None or run("Tuning", ["autofit", "tune", *limit, *JOB], False).returncode:
        return 1
    return run(
        "Training on the same small device, with the stored result", ["autofit", "launch", *limit, *JOB], True
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
