"""The search on a simulated cluster: 7B to 72B models on 8 to 128 GPUs. Nothing is trained.

    python -m benchmarks.simulated [CASES [FIRST_SEED]] [-v] [--no-peers]

The truth is the prediction with seeded errors of up to 20% in memory and in speed, and every measurement is noisy.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import json
import math
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optuna.samplers import BaseSampler, GridSampler, TPESampler

from autofit.core.candidate import Candidate
from autofit.core.facts import DataFacts, DeviceFacts, Facts, Gradient, LoopFacts, ModelFacts, TrainerFacts
from autofit.core.problem import Problem
from autofit.core.trial import Memory, Outcome, Purpose, Request, Speed, Trial, Verdict
from autofit.core.units import GiB
from autofit.core.workload import Workload
from autofit.hardware import catalog
from autofit.knobs import KNOBS, layout_of, training_of
from autofit.knobs.checkpointing import PARTIAL, one_layer_in
from autofit.predict import model
from autofit.predict.prior import Prior
from autofit.search.estimator import WarmStart
from autofit.search.search import search
from autofit.search.space import Space
from autofit.search.study import values_by_knob
from tests.emulator.models import SHAPES

MOST_ERROR, STEP_NOISE, LAUNCH_NOISE = 0.20, 0.015, 0.01
_DEFAULTS = {knob.name: knob.default for knob in KNOBS.values() if knob.default is not None}
_LONG_TAIL = ((1 / 32, 300_000), (1 / 16, 400_000), (1 / 8, 200_000), (1 / 4, 90_000), (1 / 2, 9_000), (1, 1_000))
_MISTRAL = SHAPES["mistral-7b"] | {"sliding_window": None}
MODELS = {
    "7B": _MISTRAL,
    "14B": SHAPES["qwen2-72b"]
    | {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 48, "num_attention_heads": 40},
    "34B": _MISTRAL
    | {"hidden_size": 7168, "intermediate_size": 20480, "num_hidden_layers": 60, "num_attention_heads": 56},
    "72B": SHAPES["qwen2-72b"],
}


class Cluster:
    """One seeded job. It runs requests as the probe does: lightest first, until memory runs out."""

    def __init__(self, seed: int, models: dict[tuple[str, int], model.Model]) -> None:
        self._seed, dice = seed, random.Random(seed)
        self.name, rank = dice.choice(list(MODELS)), dice.choice([0, 0, 16])
        traced, gpus = models[self.name, rank], dice.choice([8, 16, 32, 64, 128])
        card, shape = catalog.parse(dice.choice(["A100-80GB", "H100-80GB", "A100-40GB"]))[1], traced.shape
        length, size = dice.choice([1024, 2048, 4096, 8192]), dice.choice([1, 2, 4, 8])
        given = Candidate(
            _DEFAULTS,
            micro_batch=size,
            accumulation=dice.choice([1, 2, 4]) * (1 + (size < 4)),
            checkpointing=dice.choice(["off", "on"]),
            sharding=dice.choice(["none", "zero2", "zero3", "fsdp_full"]),
            attention="flash",
            cutoff=length,
        )
        seen = ModelFacts(
            parameters=shape.parameters + shape.adapters,
            trainable=shape.adapters or shape.parameters,
            quantizable=shape.linear * bool(rank),
            trainable_bits=32 if rank else 16,
            frozen_bits=16,
            logits=shape.vocabulary,
            adapters=bool(rank),
            attentions=("sdpa", "flash"),
            attends_fully=True,
            key_heads=shape.key_heads,
            **{
                name: getattr(shape, name)
                for name in ("hidden", "layers", "heads", "intermediate", "largest_layer", "largest_tensor")
            },
        )
        self.capacity = card.capacity_bytes
        device = DeviceFacts(
            device="cuda",
            world_size=gpus,
            nodes=gpus // 8,
            capacity_bytes=self.capacity,
            context_bytes=GiB,
            capability=8,
        )
        is_uneven = self._draw("lengths") > 0
        lengths = tuple((int(share * length), rows) for share, rows in (_LONG_TAIL if is_uneven else [(1, 10**6)]))
        text = {"is_text": True, "width_multiple": 256, "lengths": lengths, "orders": ("first", "second")}
        facts = Facts(
            model=seen,
            data=DataFacts(rows=10**6, scanned=10**6, whole=True, longest=length, **text),
            trainer=TrainerFacts(bf16=True, optim="adamw_torch_fused", max_steps=5000, sums_tokens=True),
            mixed_precision="bf16",
            device=device,
        )
        packages = dict.fromkeys(
            ["deepspeed", "bitsandbytes", "flash-attn", *["liger-kernel"] * dice.randrange(2)], "1"
        )
        packages |= {"torch": "2.14", "accelerate": "1.16"}
        self.problem = Problem(given=given, facts=facts, packages=packages, host_bytes=1024 * GiB)
        workload = Workload(lora_rank=rank, weight_bits=16, mixed_precision="bf16", optimizer="adamw_torch_fused")
        self.prior = Prior(self.problem, traced, workload, card)
        self._error, self._dice = functools.cache(self._draw), dice
        self.label = f"{self.name} {'LoRA' if rank else 'full'} {'up to ' * is_uneven}{length} on {gpus} × {card.name}"
        self.trials: list[Trial] = []

    def _draw(self, *about: object) -> float:
        return random.Random(repr((self._seed, about))).uniform(-1, 1)

    def _lever_error(self, about: str, c: Candidate, *knobs: str) -> float:
        return sum(self._error(about, knob, c[knob]) for knob in knobs if c[knob] != _DEFAULTS[knob])

    def _checkpointing_error(self, c: Candidate) -> float:
        """Some layers are as with checkpointing and the others as without, so their errors mix in the same way."""
        if c.checkpointing not in PARTIAL:
            return self._error(c.checkpointing, c.fused_loss)
        share = 1 / one_layer_in(c.checkpointing)
        return share * self._error("on", c.fused_loss) + (1 - share) * self._error("off", c.fused_loss)

    def allocated(self, c: Candidate) -> float:
        error, moments = self._error, self.prior.moments(c)
        of_state = 1 + 0.10 * error("state") + 0.10 * error(c.sharding, c.offload)
        of_activations = 1 + 0.15 * error("activations") + 0.10 * self._checkpointing_error(c)
        of_state += 0.05 * self._lever_error("state", c, "offload_percent")
        of_activations += 0.10 * self._lever_error("activations", c, "padding", "sequence_split")
        predicted = max(map(sum, moments))
        true = max(state * of_state + held * of_activations for state, held in moments)
        return min(max(true, predicted * (1 - MOST_ERROR)), predicted * (1 + MOST_ERROR))

    def held(self, c: Candidate) -> float:
        # Spelled out, so that a new knob does not draw other errors for every case.
        layout = (c.sharding, c.offload, c.attention, c.fused_loss, c.allocator, c.checkpointing == "offload")
        layout += (c.quantization, c.cutoff, c.optimizer)
        gaps = (0.03 if c.allocator == "expandable" else 0.12) * (1 + 0.8 * self._error("gaps", layout))
        return GiB + self.allocated(c) + gaps * max(self.allocated(c) - self.prior.resident_bytes(c), 0)

    def fits(self, c: Candidate) -> bool:
        return self.held(c) <= self.problem.budget_bytes and self.prior.host_bytes(c) <= 1024 * GiB

    def speed(self, c: Candidate) -> float:
        error, predicted = self._error, self.prior.speed(c)
        overhead = abs(math.log(self.prior.speed(c.replace(sharding="none", offload="none")) / predicted))
        off = overhead * 0.4 * error("overhead", c.sharding, c.offload) + 0.04 * error("size") * math.log2(
            c.micro_batch
        )
        off += sum(0.04 * error(knob, c[knob]) for knob in ("sharding", "checkpointing", "fused_loss", "micro_batch"))
        off += 0.08 * self._lever_error("speed", c, "padding", "sequence_split", "offload_percent")
        return predicted * min(max(math.exp(off), 1 - MOST_ERROR), 1 + MOST_ERROR)

    def loop(self, launched: Candidate) -> LoopFacts | None:
        """The first updates have short samples, and fit if the weights, gradients and optimizer state do."""
        if not launched.has_update_of(self.problem.given):
            return None
        fits = self.prior.floor_bytes(launched) < self.capacity or self.fits(launched)
        gradient = Gradient(loss=1.0, norm=1.0, weights=()) if fits else None
        return LoopFacts(
            stop=5000, stop_understood=True, gradient=gradient, uneven_gradient=gradient, uneven_samples="a"
        )

    def run(self, request: Request) -> bool:
        outcomes, drift = [], self._dice.gauss(1, LAUNCH_NOISE)
        for candidate in request.candidates:
            as_run = candidate.replace(accumulation=1 if candidate.accumulation == 1 else request.window)
            outcome, allocated = (
                Outcome(candidate=candidate, verdict=Verdict.FITS, window=as_run.accumulation),
                int(self.allocated(as_run)),
            )
            if self.held(as_run) > self.capacity:
                outcomes.append(dataclasses.replace(outcome, verdict=Verdict.DEVICE_OOM))
                break
            memory = Memory(
                device_bytes=int(self.held(as_run)),
                allocated_bytes=allocated,
                step_bytes=allocated,
                capacity_bytes=self.capacity,
            )
            rate = self.speed(candidate) * drift * self._dice.gauss(1, STEP_NOISE)
            speed = Speed(samples_per_second=rate, tokens_per_second=None, uncertainty=STEP_NOISE)
            verdict = Verdict.FITS if self.fits(as_run) else Verdict.OVER_LIMIT
            outcomes.append(
                dataclasses.replace(outcome, verdict=verdict, memory=memory, speed=speed if self.fits(as_run) else None)
            )
        gradient = Gradient(loss=1.0, norm=1.0, weights=()) if outcomes[0].memory else None
        number = len(self.trials) + 1
        if request.purpose is Purpose.SPLIT_CHECK:
            outcomes = []
        loop = self.loop(request.launched)
        self.trials.append(
            Trial(number=number, request=request, outcomes=tuple(outcomes), seconds=240, gradient=gradient, loop=loop)
        )
        return True

    def tune(self, traced: bool = True, earlier: tuple[WarmStart, ...] = (), **how: Any) -> Candidate | None:
        given, self.trials = self.problem.given, []
        self.run(Request(purpose=Purpose.AS_GIVEN, candidates=(given,), window=given.accumulation))
        prior = self.prior if traced else Prior(self.problem)
        answer = search(
            lambda: (self.problem, self.trials),
            self.run,
            make_prior=lambda *_: prior,
            warm_starts=lambda _: earlier,
            **how,
        )
        return answer.confirmed.request.launched if answer.confirmed else None

    def tune_by(self, sampler: BaseSampler, launches: int) -> Candidate | None:
        """The same search with another sampler. After that many launches it confirms the best, once anything fits."""
        # Each choice is made in a new study, and TPE remembers the search space of the last one that it saw.
        return self.tune(make_sampler=lambda *_: copy.deepcopy(sampler), hurried=lambda: len(self.trials) >= launches)


@contextlib.contextmanager
def traced_models() -> Iterator[dict[tuple[str, int], model.Model]]:
    with contextlib.ExitStack() as stack:
        folder, models = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for name, shape in MODELS.items():
            (folder / f"{name}.json").write_text(json.dumps(shape))
            for rank in (0, 16):
                workload = Workload(model=str(folder / f"{name}.json"), lora_rank=rank)
                models[name, rank] = stack.enter_context(model.opened(workload, sys.executable, os.environ))
        yield models


def _results(cluster: Cluster, candidates: list[Candidate]) -> Iterator[tuple[str, Candidate | None, int]]:
    yield "autofit", cluster.tune(), len(cluster.trials)
    if "-v" in sys.argv:
        for trial in cluster.trials:
            told = [f"{o.candidate.micro_batch}{o.candidate.checkpointing}:{o.verdict.value}" for o in trial.outcomes]
            print("   ", trial.request.purpose.value, *layout_of(trial.request.launched), *told)
    measured = tuple(o for trial in cluster.trials for o in trial.outcomes if o.memory)
    yield "autofit, warm", cluster.tune(earlier=(WarmStart(measured),)), len(cluster.trials)
    yield "autofit, untraced", cluster.tune(traced=False), len(cluster.trials)
    if "--no-peers" in sys.argv:
        return
    peers = {
        "TPE, 4 launches": (TPESampler(seed=0, n_startup_trials=3), 4),
        "TPE, 8 launches": (TPESampler(seed=0, n_startup_trials=3), 8),
        "grid, 8 launches": (GridSampler(values_by_knob(candidates), seed=0), 8),
    }
    for name, (sampler, launches) in peers.items():
        yield name, cluster.tune_by(sampler, launches), len(cluster.trials)
    given = cluster.problem.given
    yield (
        "safe recipe",
        given.replace(
            micro_batch=1, accumulation=given.micro_batch * given.accumulation, checkpointing="on", sharding="zero3"
        ),
        0,
    )


def main() -> None:
    numbers = [int(word) for word in sys.argv[1:] if word.isdigit()]
    count, first = numbers + [120, 1000][len(numbers) :]
    rows: dict[str, list[tuple[float | None, int]]] = {}
    proposals = []
    with traced_models() as models:
        for seed in range(first, first + count):
            cluster = Cluster(seed, models)
            space = Space(cluster.problem)
            candidates = space.candidates(space.tiers[0])
            best = max(filter(cluster.fits, candidates), key=cluster.speed, default=None)
            if best is None:
                cluster.tune()
                proposals.append(len(cluster.trials))
                continue
            for name, chosen, launches in _results(cluster, candidates):
                works = chosen is not None and cluster.fits(chosen) and training_of(chosen) == training_of(best)
                rows.setdefault(name, []).append(
                    (1 - cluster.speed(chosen) / cluster.speed(best) if chosen and works else None, launches)
                )
                if "-v" in sys.argv and name == "autofit":
                    print(
                        seed,
                        cluster.label,
                        rows[name][-1],
                        "best:",
                        *layout_of(best),
                        best.micro_batch,
                        best.checkpointing,
                    )
    print("simulated          found   behind the best: median, 90th percentile, worst   launches: median, mean, most")
    for name, own in rows.items():
        behind, launches = [loss for loss, _ in own if loss is not None], [each for _, each in own]
        spread = f"{statistics.median(behind):6.1%} {statistics.quantiles(behind, n=10)[-1]:6.1%} {max(behind):6.1%}"
        within = f"{sum(loss > 0.1 for loss in behind)} over 10%"
        cost = f"{statistics.median(launches):4} {statistics.fmean(launches):5.2f} {max(launches)}"
        print(f"{name:18} {len(behind):3}/{len(own)} {spread} {within:12} {cost}")
    print(f"{len(proposals)} more do not fit with the training as it is. Their launches: {sorted(proposals)}")


if __name__ == "__main__":
    main()
