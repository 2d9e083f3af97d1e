"""What the probe's records have said so far about one launch."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from autofit.core.candidate import Values
from autofit.core.facts import (
    DataFacts,
    DeviceFacts,
    Facts,
    Flag,
    Gradient,
    LoopFacts,
    ModelFacts,
    OptimizerFacts,
    TrainerFacts,
    TrainingFacts,
)
from autofit.core.paths import portable
from autofit.core.serial import build
from autofit.core.trial import Memory, NewShapes, Speed
from autofit.hardware.node import Node
from autofit.probe.events import Record

_PHASES = {"scan": "load", "loop_check": "step", "first_step": "step", "worst_step": "step", "timing": "step"}


Process = tuple[int, int]


def task_of(record: Record) -> int:
    return int(record.get("task", 0))


def process_of(record: Record) -> Process:
    return task_of(record), record["pid"]


class TrialEvents:
    def __init__(self, config_folder: Path | None = None, nodes: Sequence[Node] = ()) -> None:
        self._config_folder = config_folder
        self.nodes = nodes  # by task
        self.ranks: dict[Process, Record] = {}  # with its device
        self._records: dict[str, list[Record]] = defaultdict(list)
        self._beats: dict[Process, Record] = {}
        self._phases: Counter[Process] = Counter()
        self._host_peaks: Counter[Process] = Counter()
        self._on_host: Counter[int] = Counter()  # by task

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            kind, process = record["kind"], process_of(record)
            growth = max(record.get("host_bytes", 0) - self._host_peaks[process], 0)
            self._host_peaks[process] += growth
            self._on_host[process[0]] += growth + (record["bytes"] if kind == "host_projection" else 0)
            if kind == "device":
                self.ranks[process] = record
            if kind == "beat":
                self._beats[process] = record
            elif kind == "phase":
                # All ranks go through the same phases, and a slow node's word must not turn the launch back.
                self._phases[process] += 1
                if self._phases[process] > len(self._records[kind]):
                    self._records[kind].append(record)
            else:
                self._records[kind].append(record)

    def all(self, kind: str, **matching: Any) -> list[Record]:
        return [record for record in self._records[kind] if matching.items() <= record.items()]

    def last(self, kind: str) -> Record:
        return self._records[kind][-1] if self._records[kind] else {}

    @property
    def stage(self) -> str:
        """The probe's own name for what it is doing."""
        return str(self.last("phase").get("phase", "load"))

    @property
    def phase(self) -> str:
        if not self.ranks and self._records["forward"]:  # a loop that the probe does not feed
            return "step"
        return _PHASES.get(self.stage, self.stage)

    @property
    def setting(self) -> int:
        return int(self.last("phase").get("setting", 0))

    @property
    def progress(self) -> int:
        return sum(beat["progress"] for beat in self._beats.values()) + sum(map(len, self._records.values()))

    @property
    def is_compiling(self) -> bool:
        return any(beat.get("compiling") for beat in self._beats.values())

    @property
    def world_size(self) -> int:
        return int(self.last("device").get("world_size", 1))

    @property
    def trains_apart(self) -> bool:
        """Whether several tasks each make a job of their own."""
        tasks = {(record["rank"], task) for (task, _), record in self.ranks.items()}
        return bool(tasks) and (self.world_size < len(self.nodes) or len(tasks) > len({rank for rank, _ in tasks}))

    @property
    def finished(self) -> bool:
        return len({record["rank"] for record in self._records["done"]}) >= self.world_size

    def fullest_host(self) -> tuple[Node | None, int]:
        """The node that is nearest to its limit, and what its ranks take."""
        taken: Counter[str] = Counter()
        for task, node in enumerate(self.nodes):
            taken[node.name] += self._on_host[task]
        fullest = max(self.nodes, key=lambda node: taken[node.name] / node.host_bytes, default=None)
        return fullest, taken[fullest.name] if fullest else self._on_host[0]

    @property
    def host_bytes(self) -> int:
        return self.fullest_host()[1]

    def furthest_behind(self) -> Record | None:
        """The rank that has done less than any other, if there is one."""
        beats = sorted((self._beats[rank] for rank in self.ranks if rank in self._beats), key=lambda b: b["progress"])
        workers = [beat for beat in beats if beat["rank"]]  # the first also scans the data
        return workers[0] if len(workers) > 1 and workers[0]["progress"] < workers[1]["progress"] else None

    def on_node(self, record: Record) -> str:
        return f" on {self.nodes[task_of(record)].name}" if len(self.nodes) > 1 else ""

    def where(self, record: Record) -> str:
        """To follow a message."""
        several = self.world_size > 1 or len(self.nodes) > 1
        rank = f"rank {record['rank']}" if several and record.get("rank") is not None else ""
        return f" ({place})" if (place := (rank + self.on_node(record)).strip()) else ""

    def knobs(self) -> Values:
        values: Values = dict(self.last("accelerator").get("knobs", {}))
        for record in self._records["live"]:
            values.update(record["knobs"])
        if batch := self.last("eval").get("micro_batch"):
            values["eval_batch"] = batch
        if batches := self.last("loop").get("batches"):
            values.setdefault("accumulation", batches)
        return values

    def facts(self) -> Facts:
        def built(kind: Any, record: Record) -> Any:
            return build(kind, record) if record else None

        trainer = built(TrainerFacts, self.last("asked"))
        # transformers makes each part of a model before the whole.
        models = self.all("model", provisional=False) or sorted(self._records["model"], key=lambda m: m["parameters"])
        output = Path(trainer.output_dir) if trainer and trainer.output_dir else None
        flags = {tuple(flag["names"]): flag for record in self._records["flags"] for flag in record["flags"]}
        return Facts(
            knobs=self.knobs(),
            flags=tuple(build(Flag, flag) for flag in flags.values()),
            keys={key: default for record in self._records["keys"] for key, default in record["keys"].items()},
            overrides=self.last("overrides").get("keys", {}),
            trainer=trainer,
            device=self._device(),
            model=built(ModelFacts, models[-1] if models else {}),
            data=built(DataFacts, self.last("data")),
            mixed_precision=self.last("accelerator").get("mixed_precision"),
            accelerator_accumulation=self.last("accelerator").get("accumulation"),
            engine_clipping=self.last("accelerator").get("engine_clipping"),
            fsdp_version=self.last("accelerator").get("fsdp_version"),
            own_optimizer=built(OptimizerFacts, self.last("own_optimizer").get("optimizer", {})),
            training=built(TrainingFacts, self.last("training")),
            sources=tuple(sorted({portable(path) for record in self._records["sources"] for path in record["paths"]})),
            output_follows_config=bool(output and self._config_folder and output.is_relative_to(self._config_folder)),
        )

    def _device(self) -> DeviceFacts | None:
        latest = self.ranks.values()
        if not latest:
            return None
        tightest = min(latest, key=lambda record: record["capacity_bytes"] or math.inf)
        contexts = [record.get("context_bytes", 0) for record in (*latest, *self._records["memory"])]
        return dataclasses.replace(
            build(DeviceFacts, tightest),
            context_bytes=max(contexts),
            nodes=len({node.name for node in self.nodes}) or 1,
            uneven=len(set(Counter(task for task, _ in self.ranks).values())) > 1,
            # One share of the card is written for all nodes.
            cap_by_variable=all(r.get("cap_by_variable") and r["card_bytes"] == tightest["card_bytes"] for r in latest),
        )

    def _gradient(self, kind: str) -> Gradient | None:
        records = self._records[kind]
        if len(records) < self.world_size or records[0]["norm"] is None:
            return None
        loss, norm = statistics.fmean(record["loss"] for record in records), records[0]["norm"]
        weights = tuple(self.last("weights").get("values", ()))
        return Gradient(loss=loss, norm=norm, weights=weights) if math.isfinite(norm + loss) else None

    def gradient(self) -> Gradient | None:
        """On one repeated sample. None where that says nothing: a random loss, or a gradient of zero."""
        found = self._gradient("gradient")
        return found if found and found.norm and not self.all("gradient", random=True) else None

    def loop(self) -> LoopFacts | None:
        if not self._records["loop"]:
            return None
        values: Record = {"rates": {}}
        for record in self._records["loop"]:
            values = {**values, **record, "rates": values["rates"] | record["rates"]}
        gradient, updates = self._gradient("split_gradient"), self.all("split_gradient", rank=0)
        if not updates:
            return build(LoopFacts, values)
        (update,) = updates
        blank = update["blank"] and not (gradient and gradient.norm)
        random = update["random"] or bool(self.all("gradient", random=True))  # which also sees augmentation
        return dataclasses.replace(build(LoopFacts, values | update), gradient=gradient, blank=blank, random=random)

    def tightest(self, setting: int) -> Record | None:
        """The reading that came nearest to a rank's capacity, loading included."""
        records = self.all("memory", setting=setting) + self.all("memory", phase="load")
        return max(
            records, key=lambda r: (r["held_bytes"] + r["projected_bytes"]) / (r["capacity_bytes"] or 1), default=None
        )

    def memory(self, setting: int) -> Memory | None:
        tightest = self.tightest(setting)
        if tightest is None:
            return None
        readings = [*self.all("memory", setting=setting), *self.all("memory", phase="load")]
        return Memory(
            device_bytes=tightest["held_bytes"] + tightest["projected_bytes"],
            allocated_bytes=max(r["allocated_bytes"] for r in (tightest, *self.all("memory", setting=setting))),
            context_bytes=tightest["context_bytes"],
            capacity_bytes=tightest["capacity_bytes"],
            host_bytes=self.host_bytes,
            step_bytes=max(
                (r["allocated_bytes"] for r in self.all("memory", setting=setting, phase="step")), default=0
            ),
            peak_phase=tightest["phase"],
            cache_held=bool(self.all("memory", setting=setting, cache_held=True)),
            cap=min((r["cap"] for r in readings if r.get("cap")), default=None),
            reserved_bytes=max(r["held_bytes"] + r["projected_bytes"] - r["context_bytes"] for r in readings),
        )

    def speed(self, setting: int, accumulation: int | None) -> Speed | None:
        """At this accumulation: what the launch's own window lacks is made up from the time of a batch within it."""
        blocks = self.all("timing", setting=setting)
        blocks = [block for block in blocks if block.get("cap") == blocks[-1].get("cap")]  # a new cap times it anew
        by_rank: dict[int, list[Record]] = defaultdict(list)
        for block in blocks:
            by_rank[block["rank"]] += block["steps"]
        if len(by_rank) < self.world_size:
            return None
        steps = list(zip(*by_rank.values(), strict=False))
        accumulation = accumulation or steps[0][0]["batches"]
        seconds = [
            statistics.fmean(
                max(rank["seconds"] + (accumulation - rank["batches"]) * rank["batch_seconds"], rank["seconds"] / 100)
                for rank in step
            )
            for step in steps
        ]
        # A long run feels every slow step. A sweep is too short for one hiccup to be allowed to decide it.
        typical = statistics.median(seconds) if len(self.all("fits", rank=0)) > 1 else statistics.fmean(seconds)
        spread = statistics.stdev(seconds) / typical / math.sqrt(len(seconds)) if len(seconds) > 1 else 0.0
        micro_batch = blocks[0]["micro_batch"]
        samples = micro_batch * accumulation * self.world_size / typical
        tokens = sum(rank["tokens"] for step in steps for rank in step)
        per_sample = tokens / (micro_batch * sum(rank["batches"] for step in steps for rank in step))
        return Speed(
            samples_per_second=samples,
            tokens_per_second=samples * per_sample or None,
            uncertainty=spread,
            new_shapes=build(NewShapes, self.last("new_shapes") or None),
        )
