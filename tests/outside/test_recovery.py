"""Public scripts resume through their own settings after a late lack of memory."""

import dataclasses
import json

import pytest

from tests.outside.cases import CASES
from tests.project import GiB, MiB
from tests.recovery.project import limited_cpu

BY_NAME = {case.name: case for case in CASES}
ROOMY = {"memory_bytes": 160 * MiB}
# The case, what is added to its command and to autofit's options, the update that the leak follows, and the checkpoint.
RECOVERIES = {
    "clm": (ROOMY, "--max_steps 8 --save_steps 3 --save_strategy steps", "", 4, "output/checkpoint-3"),
    "clm_no_trainer": (ROOMY, "--max_train_steps 8 --checkpointing_steps 3", "", 4, "output/step_3"),
    "full_size_nanogpt": (
        {"memory_bytes": 24 * GiB},
        "--n_layer=2 --eval_interval=5",
        "--map resume=--init_from=resume",
        8,
        "out/ckpt.pt",
    ),
}


@pytest.fixture(params=RECOVERIES)
def case(request):
    return dataclasses.replace(BY_NAME[request.param], **RECOVERIES[request.param][0])


def test_it_is_recovered(case, new_workspace, tmp_path):
    _, more, options, update, checkpoint = RECOVERIES[case.name]
    workspace = new_workspace("recovered")
    if not case.gpus:
        limit = limited_cpu(tmp_path) | {"TENSOR_LIMIT_BYTES": str(case.memory_bytes)}
        workspace.env |= {name: limit[name] for name in ("LD_PRELOAD", "LD_LIBRARY_PATH", "TENSOR_LIMIT_BYTES")}
        options += f" --memory-limit {case.memory_bytes}B"
    line = f"{options} --pin sharding=none --pin offload=none -- {case.command} {more}"
    tuned = workspace.autofit(f"tune {line}").result
    memory = workspace.trials()[tuned["confirmed_in_trial"] - 1]["outcomes"][0]["memory"]
    size = memory["capacity_bytes"] - memory["context_bytes"] - int(0.8 * memory["step_bytes"])
    ran = workspace.autofit(
        f"launch --recover 3 {line}", OUTSIDE_BALLAST=f"{update} {size}", OUTSIDE_SCRIPT=case.script_name
    )
    first, *_ = json.loads(workspace.read("result/result.json"))["recoveries"]
    assert (first["restarted"], first["checkpoint"]) == (True, checkpoint), ran.err[-3000:]
