"""`autofit plan` against trials of the same commands on emulated A100s, for engines that no published run has.

    python -m benchmarks.prediction_emulated [NAME...]      in the CUDA environment

Trials are kept in build/, so a second run repeats only the predictions.
"""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

from autofit.core.options import Options
from autofit.core.units import GiB
from autofit.job.job import Job, resolve_program
from autofit.tuning.budget import Budget
from autofit.tuning.context import Context
from autofit.tuning.launches import Launches
from tests.emulator.cards import emulated_cards
from tests.emulator.models import write_model

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build" / "prediction"
MISTRAL, LLAMA, SHORT_LLAMA = ("mistral-7b", {}), ("llama-3.2-3b", {}), ("llama-3.2-1b", {"num_hidden_layers": 2})
LORA, NO_CHECKPOINTS = {"lora_rank": 16}, {"gradient_checkpointing": False}


def zero(stage: int, *offloaded: str, auto: bool = True) -> dict[str, Any]:
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size")[: 1 + (stage == 3)] * auto
    block = {"stage": stage, "overlap_comm": True, **dict.fromkeys(sizes, "auto")}
    block |= {f"offload_{part}": {"device": "cpu"} for part in offloaded}
    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {"deepspeed": {**dict.fromkeys(batches, "auto"), "bf16": {"enabled": "auto"}, "zero_optimization": block}}


def fsdp2(reshards: bool = True, offloads: bool = False) -> dict[str, Any]:
    return {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": reshards, "cpu_offload": offloads}}


# Model, cards, micro-batch, accumulation, tokens, and further settings.
JOBS = {
    "zero1": (LLAMA, 2, 1, 2, 2048, zero(1)),
    "zero2": (LLAMA, 2, 2, 2, 1024, zero(2, auto=False) | NO_CHECKPOINTS),
    "zero3": (MISTRAL, 2, 2, 2, 4096, zero(3)),
    "zero3-4-cards": (LLAMA, 4, 4, 1, 4096, zero(3, auto=False)),
    "zero2-offload": (SHORT_LLAMA, 2, 2, 2, 2048, zero(2, "optimizer")),
    "zero2-offload-lora": (MISTRAL, 2, 2, 2, 2048, zero(2, "optimizer", auto=False) | LORA),
    "zero3-offload": (SHORT_LLAMA, 2, 1, 2, 1024, zero(3, "optimizer", "param")),
    "zero3-offload-lora": (MISTRAL, 2, 1, 1, 8192, zero(3, "optimizer", "param") | LORA),
    "fsdp2": (MISTRAL, 2, 8, 1, 2048, fsdp2()),
    "fsdp2-accumulating": (LLAMA, 2, 2, 2, 2048, fsdp2()),
    "fsdp2-grad": (LLAMA, 2, 2, 1, 2048, fsdp2(reshards=False) | NO_CHECKPOINTS),
    "fsdp2-lora": (MISTRAL, 2, 2, 2, 2048, fsdp2() | LORA),
    "fsdp2-offload-lora": (MISTRAL, 2, 1, 1, 2048, fsdp2(offloads=True) | LORA),
    "ddp-eager": (LLAMA, 2, 1, 2, 4096, {"attn_implementation": "eager"}),
    "qlora": (MISTRAL, 1, 4, 2, 2048, {"load_in_4bit": True} | LORA),
}


def prepare(name: str) -> list[str]:
    (model, changes), cards, size, count, tokens, more = JOBS[name]
    folder = HOME / "-".join([model, *map(str, changes.values())])
    if not folder.exists():
        write_model(model, folder, **changes)
    (HOME / name).mkdir(exist_ok=True)
    os.chdir(HOME / name)
    shutil.copy(ROOT / "examples/train.py", ".")
    settings = {"model_name_or_path": str(folder), "dtype": "bfloat16", "bf16": True, "packing": True}
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": count, "max_length": tokens}
    settings |= {"gradient_checkpointing": True, "save_strategy": "no", "report_to": "none", "output_dir": "output"}
    Path("job.yaml").write_text(yaml.safe_dump(settings | more))
    return ["torchrun", f"--nproc_per_node={cards}", "train.py", "--config", "job.yaml"]


def measured(command: list[str], cards: int) -> int:
    if not Path("measured.json").exists():
        with emulated_cards(cards, 80) as machine:
            env = machine.env | {"NOGPU_REAL_MIB": "0.25", "TORCH_EXTENSIONS_DIR": str(ROOT / "build/extensions")}
            if "cpu_offload: true" in Path("job.yaml").read_text():  # or the process group lacks gloo
                env |= {"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"}
            context = Context(Job(resolve_program(command, env, False), env, {}), Options(out=Path("result")))
            launches = Launches(context, Budget(None, {}))
            launches.run_as_given()
            (outcome,) = launches.trials[0].outcomes
        assert outcome.memory and outcome.memory.step_bytes, outcome
        Path("measured.json").write_text(json.dumps(outcome.memory.step_bytes))
    return int(Path("measured.json").read_text())


def main() -> None:
    HOME.mkdir(parents=True, exist_ok=True)
    errors = []
    for name in sys.argv[1:] or JOBS:
        command, cards = prepare(name), JOBS[name][1]
        plan = [sys.executable, "-m", "autofit", "plan", "--json", f"--gpus={cards}xA100-80GB", "--", *command]
        trial, own = measured(command, cards), json.loads(subprocess.check_output(plan))["as_given"]
        errors.append(own["peak_allocated_bytes"] / trial - 1)
        print(f"{name:20} trial {trial / GiB:6.2f} GiB, predicted {errors[-1]:+6.1%}, at {own['peak_at']}", flush=True)
    print(f"median {statistics.median(map(abs, errors)):.1%}, worst {max(map(abs, errors)):.1%}")


if __name__ == "__main__":
    main()
