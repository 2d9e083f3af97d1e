"""Each tuner on one job under one limit: what it cost, and how its answer does over an epoch."""

from __future__ import annotations

import json
import shutil
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.samplers import BaseSampler, GridSampler, TPESampler

from autofit.core.candidate import Candidate
from autofit.core.units import GiB, MiB
from autofit.hardware.node import free_port
from autofit.search import study
from benchmarks.peers import runs
from benchmarks.peers.jobs import GLOBAL_BATCH, Job
from benchmarks.peers.runs import Figures

HEADROOM = 0.05
TPE_LAUNCHES = 8
_AUTO = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
_CONTEXT_BYTES = 512 * MiB


@dataclass(frozen=True)
class Case:
    job: Job
    limit: str  # loose or tight
    table: list[dict[str, Any]]

    @property
    def limit_bytes(self) -> float:
        """On the CPU, all fits the loose one, and the tight one is midway between the extremes on a log scale."""
        if self.job.card_gib:
            return self.job.card_gib[self.limit == "tight"] * GiB
        peaks = [row["allocated"] for row in self.table]
        return 1.2 * max(peaks) if self.limit == "loose" else (min(peaks) * max(peaks)) ** 0.5

    @property
    def folder(self) -> Path:
        return self.job.folder / self.limit

    def fits(self, row: dict[str, Any]) -> bool:
        """With the headroom that autofit keeps."""
        usable, context = (0.9915, _CONTEXT_BYTES) if self.job.device == "cuda" else (1, self.job.mapped_bytes)
        return bool(row["survived"] and row["allocated"] + context <= self.limit_bytes * usable * (1 - HEADROOM))

    def epoch(self, words: list[str], variables: dict[str, str] | None = None, seconds: float = 400) -> Figures:
        with runs.machine(self.job, self.limit_bytes) as env:
            return runs.epoch(self.job, [*runs.launcher(self.job), *words], env | (variables or {}), seconds)


def _replay(case: Case, sampler: BaseSampler, most_launches: int) -> tuple[list[dict[str, Any]], Figures]:
    """autofit's study with another sampler, on the table. Gives the rows that fit, best first, and the cost."""
    untried = {Candidate(row["knobs"]): row for row in case.table}
    speeds, launched = {}, []
    while len(launched) < most_launches and (chosen := study.suggest(sampler, untried, speeds)):
        row = untried.pop(chosen)
        launched.append(row)
        speeds[chosen] = row["speed"] if case.fits(row) else 0.0
    cost = {"launches": len(launched), "tuning_seconds": sum(row["seconds"] for row in launched)}
    return sorted(filter(case.fits, launched), key=lambda row: -row["speed"]), cost


def grid(case: Case) -> Figures:
    """Its wall time is the sum of its launches, whose imports were shared."""
    sampler = GridSampler(study.values_by_knob([Candidate(row["knobs"]) for row in case.table]), seed=0)
    rows, cost = _replay(case, sampler, len(case.table))
    for row in rows:
        # Near the limit, only an epoch on the real size of card shows whether the allocator copes.
        is_sure = case.job.device == "cpu" or row["allocated"] < 0.8 * case.limit_bytes
        if (figures := row if is_sure else case.epoch(row["words"], row["variables"]))["survived"]:
            return figures | cost | {"config": row}
    return {"survived": False, **cost}


def optuna_tpe(case: Case) -> Figures:
    """The median of 21 seeds."""
    replays = (_replay(case, TPESampler(seed=seed, n_startup_trials=3), TPE_LAUNCHES) for seed in range(21))
    found = [(rows[0] if rows else {"survived": False}) | cost for rows, cost in replays]
    return sorted(found, key=lambda figures: figures.get("speed", 0))[len(found) // 2]


def autofit(case: Case, version: str = "autofit") -> Figures:
    job, out = case.job, case.folder / version / "result"
    shutil.rmtree(out.parent, ignore_errors=True)
    out.parent.mkdir(parents=True)
    own = ["--pin", "fused_loss=off"] if job.device == "cuda" else ["--memory-limit", f"{int(case.limit_bytes)}B"]
    command = [
        sys.executable,
        "-m",
        "autofit",
        "tune",
        "--out",
        str(out),
        *own,
        "--",
        *runs.launcher(job),
        *job.words(),
    ]
    with runs.machine(job, case.limit_bytes if job.device == "cuda" else None, paced=True) as env:
        started = time.monotonic()
        source = {"PYTHONPATH": str(runs.source_of(version))}
        status = runs.call(command, env | source, job.folder, out.parent / "log", 3600)
        seconds = time.monotonic() - started
    result = json.loads((out / "result.json").read_text())
    cost = {"launches": result["launches"], "tuning_seconds": seconds, "knobs": result["knobs"]}
    if status:
        return {"survived": False, **cost}
    config = {"words": runs.script_words(result["command"]), "variables": result["env"]}
    with runs.machine(job, case.limit_bytes) as env:
        return runs.epoch(job, [str(out / "run.sh")], env) | cost | config


def auto_find_batch_size(case: Case) -> Figures:
    return case.epoch([*case.job.words(), "--auto_find_batch_size", "true"], seconds=150) | {
        "launches": 0,
        "tuning_seconds": 0,
    }


def _with_zero(case: Case, name: str, config: dict[str, Any], micro_batch: int, accumulation: int) -> list[str]:
    path = case.folder / f"{name}.json"
    path.write_text(json.dumps(config | _AUTO | {"bf16": {"enabled": "auto"}, "zero_allow_untested_optimizer": True}))
    return [*case.job.words(micro_batch, accumulation), "--deepspeed", str(path)]


def _zero_epoch(case: Case, words: list[str]) -> Figures:
    with runs.machine(case.job, case.limit_bytes) as env:
        launcher = ["torchrun", f"--nproc_per_node={case.job.ranks}", "--standalone", runs.SCRIPT]
        return runs.epoch(case.job, [*launcher, *words], env)


def safe_recipe(case: Case) -> Figures:
    config = {"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"}}
    words = _with_zero(case, "safe", config, 1, GLOBAL_BATCH // case.job.ranks)
    return _zero_epoch(case, [*words, "--gradient_checkpointing", "true"]) | {"launches": 0, "tuning_seconds": 0}


def deepspeed(case: Case) -> Figures:
    """In its fast mode, over all stages, and up to the job's global batch."""
    job, home = case.job, case.folder / "deepspeed"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    flags = {"train_micro_batch_size_per_gpu": "--per_device_train_batch_size"}
    flags |= {"gradient_accumulation_steps": "--gradient_accumulation_steps"}
    tuning = {"enabled": True, "fast": True, "max_train_batch_size": GLOBAL_BATCH, "arg_mappings": flags}
    config = {
        "autotuning": tuning,
        "zero_optimization": {"stage": "all"},
        "train_micro_batch_size_per_gpu": "auto",
    }
    config |= {"bf16": {"enabled": True}, "zero_allow_untested_optimizer": True}
    (home / "ds.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "benchmarks.peers.deepspeed_tuner", "--autotuning=tune", f"--num_gpus={job.ranks}"]
    command += [f"--master_port={free_port()}", runs.SCRIPT, *job.words(1), "--deepspeed", "ds.json"]
    with runs.machine(job, case.limit_bytes, paced=True) as env:
        started = time.monotonic()
        runs.call(command, env | {"LOCAL_SIZE": str(job.ranks)}, home, home / "log", 3600)
        cost = {"tuning_seconds": time.monotonic() - started, "launches": len(list(home.glob("**/cmd.txt")))}
    if not (best := home / "autotuning_results/ds_config_optimal.json").exists():
        return {"survived": False, **cost}
    chosen, share = json.loads(best.read_text()), GLOBAL_BATCH // job.ranks
    size, zero = chosen["train_micro_batch_size_per_gpu"], {"zero_optimization": chosen["zero_optimization"]}
    own = _zero_epoch(case, _with_zero(case, "chosen", zero, size, chosen.get("gradient_accumulation_steps", 1)))
    if own.get("global_batch") != GLOBAL_BATCH:  # for its speed at the job's own
        size = max(each for each in range(1, size + 1) if share % each == 0)
        own["speed"] = _zero_epoch(case, _with_zero(case, "chosen", zero, size, share // size)).get("speed")
    return own | cost | {"stage": zero["zero_optimization"]["stage"]}


def rematch(case: Case, ours: dict[str, Any], best: dict[str, Any], pairs: int) -> Figures:
    """Two configs, in turns."""
    ratios = []
    with runs.machine(case.job, case.limit_bytes) as env, runs.quick_epochs(case.job, env) as run:
        for turn in range(pairs):
            order = -1 if turn % 2 else 1
            speeds = [run(row["words"], row["variables"])["speed"] for row in [ours, best][::order]][::order]
            ratios.append(speeds[0] / speeds[1])
    return {"ratio": statistics.fmean(ratios), "deviation": statistics.stdev(ratios)}


NEED_CARDS = ("safe", "deepspeed")  # on the CPU, ZeRO-3 fails after from_pretrained
TUNERS = {
    "grid": grid,
    "autofit": autofit,
    "tpe": optuna_tpe,
    "safe": safe_recipe,
    "auto_find_batch_size": auto_find_batch_size,
    "deepspeed": deepspeed,
}
