"""A model's shape and the traces of its step, from the tracer's process."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.core.errors import UsageError
from autofit.core.serial import build
from autofit.core.workload import Shape, Workload

PATIENCE_SECONDS = 180.0  # for one answer; imports from a cluster's file system can take minutes
_ANSWER = "autofit-tracer:"

Terms = tuple[float, ...]  # bytes for each 1, S, S², B, B·S and B·S²

# By its path, so that autofit's site-packages stay off the path of the job's interpreter.
_START = """
import importlib, importlib.util, sys
spec = importlib.util.spec_from_file_location("_autofit_tracer", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
sys.path[:] = filter(None, sys.path)
importlib.import_module("_autofit_tracer.serve").main()
"""


@dataclass(frozen=True, kw_only=True)
class Way:
    """All that changes which tensors a step makes."""

    attention: str  # eager, masked or flash
    checkpointing: bool
    reentrant: bool
    chunked_loss: bool
    fused_norms: bool
    autocast: bool
    widened: bool
    quantized: bool  # it shows only under autocast
    weight_bits: int
    adapter_bits: int


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Without weights and their gradients."""

    head: tuple[Terms, ...]  # peaks from the forward pass to the loss's gradient, with one layer of each kind
    layer: tuple[Terms, ...]  # peaks in such a layer's backward pass
    skipped: Terms  # what the other layers keep
    kept: Terms  # what all layers keep
    inputs: Terms  # all layers' inputs
    written: Terms  # every tensor that is made


class Model:
    def __init__(self, process: subprocess.Popen[str], errors: Any, workload: Workload) -> None:
        self._process, self._errors = process, errors
        self._traces: dict[Way, Trace | None] = {}
        self.failure: str | None = None  # why a trace could not be made
        lora = {"rank": workload.lora_rank, "targets": workload.lora_targets, "dropout": workload.lora_dropout}
        answer = self._ask({"model": workload.model, "lora": lora})
        if "error" in answer:
            cause = answer["error"] if "hint" in answer else f"cannot build {workload.model}: {answer['error']}"
            raise UsageError(cause, answer.get("hint", "check its config.json, or measure it with autofit tune."))
        self.shape = build(Shape, answer)

    def _ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        timer = threading.Timer(PATIENCE_SECONDS, self._process.kill)
        timer.start()
        try:  # a wrapper or a sitecustomize may print before the tracer does
            line = next((line for line in self._process.stdout if line.startswith(_ANSWER)), None)
        finally:
            timer.cancel()
        if line:
            answer: dict[str, Any] = json.loads(line.removeprefix(_ANSWER))
            return answer
        self._errors.seek(0)
        last = (self._errors.read().decode(errors="replace").strip().splitlines() or ["it was killed"])[-1]
        return {"error": f"the model could not be traced: {last}", "hint": "run it where torch and transformers are."}

    def trace(self, way: Way) -> Trace | None:
        if way not in self._traces:
            answer = {"error": self.failure} if self.failure else self._ask(dataclasses.asdict(way))
            self.failure = answer.get("error")
            self._traces[way] = None if self.failure else build(Trace, answer)
        return self._traces[way]


@contextlib.contextmanager
def opened(workload: Workload, python: str, environment: Mapping[str, str]) -> Iterator[Model]:
    quiet = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_ETAG_TIMEOUT": "5", "USE_HUB_KERNELS": "0"}
    quiet["PYTORCH_JIT"] = "0"  # TorchScript cannot compile the tracer's stand-ins
    command = [python, "-c", _START, os.fspath(Path(__file__).with_name("tracer") / "__init__.py")]
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, text=True, errors="replace", env={**environment, **quiet}
        )
        try:
            yield Model(process, errors, workload)
        finally:
            process.kill()
            with contextlib.suppress(OSError, ValueError):
                process.communicate()
