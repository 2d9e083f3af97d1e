"""One version of autofit on one case, and the training that it writes."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autofit.core.options import Options
from benchmarks.levers.cases import Case
from benchmarks.peers.runs import call, source_of
from tests.emulator.cards import USABLE_SHARE, emulated_cards
from tests.project import ROOT, GiB, cpu_environment

WARM_UP = 2  # updates
PARTS = 3  # of the timed updates, whose spread is the noise
_STARTUP = str(Path(__file__).with_name("startup"))  # also while tuning, since run.sh keeps the PYTHONPATH
_CONTEXT_GIB = 0.5
Env = dict[str, str]


@contextlib.contextmanager
def machine(case: Case, gib: float, version: str, paced: bool = True) -> Iterator[Env]:
    with contextlib.ExitStack() as stack:
        env = cpu_environment()
        if case.gpus:
            has_flash = "flash" in case.settings.get("attn_implementation", "")
            cards = emulated_cards(case.gpus, gib, speedup=case.pace if paced else None, flash=has_flash)
            env = stack.enter_context(cards).env | {
                "NOGPU_REAL_MIB": "0.25" if case.pace else "8"
            }  # a mask must hold its values
        yield env | {
            "PATH": os.pathsep.join([str(ROOT / f".venv-{case.stack}/bin"), os.defpath]),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(source_of(version)), _STARTUP, env.get("PYTHONPATH")])),
            "HF_HOME": str(case.folder / "cache"),
            "TORCH_EXTENSIONS_DIR": str(ROOT / "build/extensions"),
            "AXOLOTL_DO_NOT_TRACK": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }


def tune(case: Case, version: str, gib: float, length: int, *pins: str) -> dict[str, Any]:
    out = case.folder / version / "result"  # with no other beside it, whose trials would give it a warm start
    shutil.rmtree(out.parent, ignore_errors=True)
    options = [word for pin in (*case.pins, *pins) for word in ("--pin", pin)]
    command = ["python", "-m", "autofit", "tune", "--out", str(out), *options, "--", *case.command(length)]
    with machine(case, gib, version) as env:
        started = time.monotonic()
        call(command, env, case.folder, case.folder / f"{version}-{length}.log", 3600)
    result = json.loads((out / "result.json").read_text())
    given = result["as_given"]["candidate"]
    changed = {knob: value for knob, value in (result["knobs"] or {}).items() if value != given.get(knob)}
    return {
        "vetted": result["status"] == "vetted",
        "changed": changed,
        "launches": result["launches"],
        "seconds": time.monotonic() - started,
        "peak": result["peak_device_bytes"],
    }


def train(case: Case, command: list[str], gib: float, updates: int, paced: bool = True) -> list[dict[str, Any]]:
    """Each rank's figures. Empty if it failed."""
    with machine(case, gib, "today", paced) as env, tempfile.TemporaryDirectory() as name:
        own = {"BENCH_OUT": f"{name}/out", "BENCH_UPDATES": str(updates)}
        call(command, env | own, case.folder, case.folder / "train.log", 900)
        return [json.loads(path.read_text()) for path in Path(name).glob("out.*")]


def speeds(case: Case, version: str, gib: float) -> dict[str, Any]:
    """Tokens a second in each part of the timed updates, by the wall's clock, and over all of them by the card's."""
    (rank,) = train(case, [str(case.folder / version / "result/run.sh")], gib, WARM_UP + case.updates)
    marks = rank["marks"][WARM_UP:]

    def rate(some: list[dict[str, float]], clock: str) -> float:
        return sum(mark["tokens"] for mark in some[:-1]) / ((some[-1][clock] - some[0][clock]) or float("inf"))

    size = case.updates // PARTS
    parts = [rate(marks[start : start + size + 1], "wall") for start in range(0, case.updates, size)]
    return {"parts": parts, "wall": statistics.fmean(parts), "card": rate(marks, "card")}


def card_gib(case: Case) -> float:
    if case.just_too_large is None:
        return 80
    (rank,) = train(case, case.command(case.length, **case.just_too_large), 80, 2, paced=False)
    budget_gib = (rank["allocated"] / GiB + _CONTEXT_GIB) / (1 + case.excess)
    return round(budget_gib / (1 - Options.headroom) / USABLE_SHARE, 1)
