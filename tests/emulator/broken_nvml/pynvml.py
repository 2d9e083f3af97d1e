"""Shadows pynvml with a copy that is broken as NOGPU_NVML says. torch calls the library itself, and is spared."""

import importlib.machinery
import importlib.util
import os
import sys

FOREIGN_PID_OFFSET = 2**22  # the largest pid_max, so that no process here has such a pid

path = [entry for entry in sys.path if os.path.abspath(entry) != os.path.dirname(os.path.abspath(__file__))]
spec = importlib.machinery.PathFinder.find_spec("pynvml", path)
real = sys.modules["pynvml"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(real)
find_function = real._nvmlGetFunctionPointer
list_processes = real.nvmlDeviceGetComputeRunningProcesses_v3


def no_library():
    raise real.NVMLError(real.NVML_ERROR_LIBRARY_NOT_FOUND)


def find_failing_function(name):
    return (lambda *_: real.NVML_ERROR_UNKNOWN) if name.startswith("nvmlDevice") else find_function(name)


def list_foreign_processes(handle):
    processes = list_processes(handle)
    for process in processes:
        process.pid += FOREIGN_PID_OFFSET
    return processes


match os.environ["NOGPU_NVML"]:
    case "missing":
        real._LoadNvmlLibrary = no_library
    case "failing":
        real._nvmlGetFunctionPointer = find_failing_function
    case "foreign-pids":
        real.nvmlDeviceGetComputeRunningProcesses_v3 = list_foreign_processes
