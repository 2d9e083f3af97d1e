import pytest

from autofit.core.trial import Verdict
from autofit.diagnose.failures import from_exception, from_log

SPELLINGS = {
    Verdict.DEVICE_OOM: [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 364.00 MiB. GPU 0 has a total capacty of",
        "RuntimeError: HIP out of memory.",
        "RuntimeError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "Error out of memory at line 380 in file /csrc/pythonInterface.cpp",
        "NCCL WARN Cuda failure 2 'out of memory'",
        'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"',
    ],
    Verdict.HOST_OOM: [
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes",
        "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.0",
        "MemoryError: ",
    ],
    Verdict.HANG: [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.",
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL",
    ],
    Verdict.DISK_FULL: ["OSError: [Errno 28] No space left on device"],
    Verdict.CRASHED: [
        "RuntimeError: DataLoader worker (pid 3) is killed by signal: Bus error.",
        "OutOfResources: out of resource: shared memory, Required: 1",
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore.",
        "ValueError: Must flatten tensors with uniform dtype",
    ],
}


@pytest.mark.parametrize(
    ("verdict", "text"), [(verdict, text) for verdict, texts in SPELLINGS.items() for text in texts]
)
def test_each_spelling_in_an_exception_and_in_a_log(verdict, text):
    assert from_exception(text, f"Traceback (most recent call last):\n{text}\n").verdict is verdict
    log = f"10%|#  |\r\x1b[31m[rank1]: {text}\x1b[0m\nChildFailedError: train.py FAILED\n"
    assert from_log(log, 1, oom_killed=False).verdict is verdict


def test_a_source_line_that_mentions_an_error_is_not_that_error():
    trace = '  File "t.py", line 3\n    except torch.OutOfMemoryError: raise KeyError(1)\nKeyError: 1'
    assert from_exception("KeyError: 1", trace).verdict is Verdict.CRASHED


def test_running_out_while_pinning_is_the_hosts_memory():
    trace = '  File "pin_memory.py", line 5, in pin_memory\nRuntimeError: CUDA error: out of memory'
    assert from_exception("RuntimeError: CUDA error: out of memory", trace).verdict is Verdict.HOST_OOM


@pytest.mark.parametrize(
    ("counted", "verdict"), [(True, Verdict.HOST_OOM), (None, Verdict.HOST_OOM), (False, Verdict.CRASHED)]
)
def test_a_sigkill_is_the_hosts_memory_unless_the_kernel_denies_it(counted, verdict):
    failure = from_log("exitcode  : -9 (pid: 5)", 1, counted)
    assert failure.verdict is verdict
    assert ("probably" in failure.reason) == (counted is None)


def test_a_log_gives_the_first_error_not_the_launchers():
    log = "t.py: error: unrecognized arguments: --x\nsubprocess.CalledProcessError: Command returned 2\n"
    assert from_log(log, 1, False).reason == "t.py: error: unrecognized arguments: --x"
