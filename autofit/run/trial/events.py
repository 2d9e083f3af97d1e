"""The events of one trial so far, and the facts and measurements that follow from them."""

import dataclasses
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar, cast

from autofit.core import facts as core
from autofit.core.candidate import Candidate, Values
from autofit.core.paths import portable
from autofit.core.serial import build
from autofit.core.topology import Topology
from autofit.core.trial import Memory, NewShapes, Speed
from autofit.hardware.node import Node
from autofit.probe import events
from autofit.probe.facts import Record

E = TypeVar("E", bound=events.Event)
R = TypeVar("R", bound=Record)
S = TypeVar("S", events.Fits, events.Memory, events.Timing)
Process = tuple[int, int]  # task and pid

WITH_HOST_BYTES = (events.Beat, events.Memory, events.Done)
_PHASES = {"scan": "load", "loop_check": "step", "first_step": "step", "worst_step": "step", "timing": "step"}
_IN_SCRATCH = re.compile(r"^.*/autofit-[-\w]+/outputs(?=/)")
_MOST_SAVED_FILES = 32
_LOADING = events.Phase(phase="load")
_NO_ENGINE = events.EnginePlan(knobs={})


def _as(kind: type[R], event: R | None) -> R | None:
    """The facts that an event carries, without its time and its process."""
    return event and kind(**{field.name: vars(event)[field.name] for field in dataclasses.fields(kind)})


def _data_wait_share(steps: Sequence[Sequence[events.StepTiming]]) -> float | None:
    """In each update, the rank that waits longest holds up the others."""
    if any(rank.starved_seconds is None for step in steps for rank in step):
        return None
    starved = sum(max(rank.starved_seconds or 0.0 for rank in step) for step in steps)
    return starved / sum(max(rank.seconds for rank in step) for step in steps)


class TrialEvents:
    """What the probe and the launches have reported, from all nodes."""

    def __init__(self, config_folder: Path | None = None, nodes: Sequence[Node] = ()) -> None:
        self._config_folder = config_folder
        self.nodes = nodes  # by task
        self.ranks: dict[Process, events.Device] = {}
        self._events: dict[type[events.Event], list[events.Event]] = defaultdict(list)
        self.beats: dict[Process, events.Beat] = {}  # the latest of each
        self._phase_counts: Counter[Process] = Counter()
        self._own_phases: dict[Process, events.OwnPhase] = {}
        self._host_peaks: Counter[Process] = Counter()
        self._host_bytes_by_task: Counter[int] = Counter()

    def add(self, news: Iterable[events.Event]) -> None:
        for event in news:
            process = (event.task, event.pid)
            if isinstance(event, WITH_HOST_BYTES) and event.host_bytes > self._host_peaks[process]:
                self._host_bytes_by_task[event.task] += event.host_bytes - self._host_peaks[process]
                self._host_peaks[process] = event.host_bytes
            match event:
                case events.HostProjection():
                    self._host_bytes_by_task[event.task] += event.bytes
                case events.Device():
                    self.ranks[process] = event
                case events.Beat():
                    self.beats[process] = event
                    continue
                case events.OwnPhase():
                    self._own_phases[process] = event
                case events.Phase():
                    self._own_phases.pop(process, None)
                    # All ranks go through the same phases, and a slow node's word must not turn the launch back.
                    self._phase_counts[process] += 1
                    if self._phase_counts[process] <= len(self.all(events.Phase)):
                        continue
            self._events[type(event)].append(event)

    def all(self, kind: type[E]) -> Sequence[E]:
        return cast("list[E]", self._events[kind])

    def last(self, kind: type[E]) -> E | None:
        return self.all(kind)[-1] if self._events[kind] else None

    def failures_of_ranks(self) -> list[events.Failure]:
        return [event for event in self.all(events.Failure) if (event.task, event.pid) in self.ranks]

    @property
    def current(self) -> events.Phase:
        """What the probe is doing, in its own finer phases."""
        common = self.last(events.Phase) or _LOADING
        # One rank may evaluate or save while the others wait in their next step. One that has failed knows best.
        ends = sorted([*self.all(events.OutOfMemory), *self.all(events.Failure)], key=lambda event: event.time)
        failed = [self._own_phases[end.task, end.pid] for end in ends if (end.task, end.pid) in self._own_phases]
        aside = [own for own in self._own_phases.values() if own.phase != "worst_step"]
        own = next(iter(failed or aside or self._own_phases.values()), None)
        return dataclasses.replace(common, phase=own.phase) if own else common

    @property
    def phase(self) -> str:
        """load, step, eval or save."""
        return _PHASES.get(self.current.phase, self.current.phase)

    @property
    def is_past_steps(self) -> bool:
        return bool(self.all(events.Ending) or (self.phase in ("eval", "save") and self.all(events.Fits)))

    @property
    def saved(self) -> events.Saved | None:
        """The last word on saving, unless an earlier one found a fault."""
        return next((event for event in self.all(events.Saved) if event.fault), self.last(events.Saved))

    @property
    def progress(self) -> int:
        return sum(beat.progress for beat in self.beats.values()) + sum(map(len, self._events.values()))

    @property
    def world_size(self) -> int:
        device = self.last(events.Device)
        return device.world_size if device else 1

    @property
    def trains_apart(self) -> bool:
        """Whether several tasks each make a job of their own."""
        places = {(device.rank, device.task) for device in self.ranks.values()}
        has_rank_twice = len(places) > len({rank for rank, _ in places})
        return has_rank_twice or (bool(places) and self.world_size < len(self.nodes))

    @property
    def finished(self) -> bool:
        done = self.all(events.Done)
        return len({event.rank for event in done}) >= self.world_size or any(event.ends_trial for event in done)

    def fullest_host(self) -> tuple[int, int]:
        """A task on the node that is nearest to its limit, and the bytes that all ranks of that node take."""
        if not self.nodes:
            return 0, self._host_bytes_by_task[0]
        taken: Counter[str] = Counter()
        for task, node in enumerate(self.nodes):
            taken[node.name] += self._host_bytes_by_task[task]
        fullest = max(self.nodes, key=lambda node: taken[node.name] / node.host_bytes)
        return self.nodes.index(fullest), taken[fullest.name]

    def on_node(self, task: int) -> str:
        return f" on {self.nodes[task].name}" if len(self.nodes) > 1 else ""

    def where(self, task: int, rank: int | None = None) -> str:
        """Such as " (rank 3 on n2)", to follow a message. It leaves out what goes without saying."""
        if rank is not None and max(self.world_size, len(self.nodes)) > 1:
            return f" (rank {rank}{self.on_node(task)})"
        return f" (on {self.nodes[task].name})" if len(self.nodes) > 1 else ""

    def knobs(self) -> Values:
        values: Values = dict((self.last(events.EnginePlan) or _NO_ENGINE).knobs)
        for event in self.all(events.KnobsInForce):
            values.update(event.knobs)
        if (evaluated := self.last(events.Evaluated)) and evaluated.micro_batch:
            values["eval_batch"] = evaluated.micro_batch
        if (loop := self.last(events.Loop)) and loop.batches:
            values.setdefault("accumulation", loop.batches)
        return values

    def facts(self) -> core.Facts:
        engine = self.last(events.EnginePlan) or _NO_ENGINE
        trainer = _as(core.TrainerFacts, self.last(events.TrainerArguments))
        # transformers makes each part of a model before the whole, so the largest stands in until the job has one.
        models = [model for model in self.all(events.Model) if not model.provisional]
        models = models or sorted(self.all(events.Model), key=lambda model: model.parameters)
        flags = {flag.names: flag for event in self.all(events.Flags) for flag in event.flags}
        hydra = self.last(events.HydraKeys)
        own = self.last(events.OwnOptimizer)
        output = trainer and trainer.output_dir
        folder = self._config_folder
        precision = self.last(events.Precision)
        ending = self.last(events.Ending)
        return core.Facts(
            knobs=self.knobs(),
            flags=tuple(flags.values()),
            keys={key: default for event in self.all(events.ConfigKeys) for key, default in event.keys.items()},
            overrides=hydra.keys if hydra else {},
            trainer=trainer,
            script=_as(core.ScriptFacts, self.last(events.Script)),
            has_ended=self.finished and all(event.has_ended for event in self.all(events.Done)),
            open_connections=ending.cannot_stop if ending else "",
            device=self._device(),
            model=_as(core.ModelFacts, models[-1]) if models else None,
            data=_as(core.DataFacts, self.last(events.Data)),
            data_wait=_as(core.DataWait, max(self.all(events.DataWait), key=lambda wait: wait.share, default=None)),
            sees_neighbour=bool(self.all(events.SeesNeighbour)),
            mixed_precision=engine.mixed_precision or (precision.mixed if precision else None),
            accelerator_accumulation=engine.accumulation,
            engine_clipping=engine.engine_clipping,
            fsdp_version=engine.fsdp_version,
            own_optimizer=own.optimizer if own else None,
            training=_as(core.TrainingFacts, self.last(events.Training)),
            sources=tuple(sorted({portable(path) for event in self.all(events.Sources) for path in event.paths})),
            saved_files=self._saved_files(),
            output_follows_config=bool(output and folder and Path(output).is_relative_to(folder)),
        )

    def _saved_files(self) -> tuple[str, ...]:
        """An output folder in scratch has its real path below that."""
        written = (event.name for event in self.all(events.Read) if event.how == "written")
        files = (name for name in written if name.endswith(core.CHECKPOINT_SUFFIXES))
        return tuple(sorted({portable(_IN_SCRATCH.sub("", name)) for name in files})[:_MOST_SAVED_FILES])

    def _device(self) -> core.DeviceFacts | None:
        devices = self.ranks.values()
        if not devices:
            return None
        tightest = min(devices, key=lambda device: device.capacity_bytes or math.inf)
        contexts = [device.context_bytes for device in devices] + [m.context_bytes for m in self.all(events.Memory)]
        return dataclasses.replace(
            build(core.DeviceFacts, vars(tightest)),
            card=tightest.card if all(one.card == tightest.card for one in devices) else "",
            context_bytes=max(contexts),
            nodes=len({node.name for node in self.nodes}) or 1,
            uneven=len(set(Counter(device.task for device in devices).values())) > 1,
            # One share of the GPU is written for all nodes.
            cap_by_variable=all(one.cap_by_variable and one.card_bytes == tightest.card_bytes for one in devices),
        )

    def _gradient(self, updates: Sequence[events.Gradient]) -> core.Gradient | None:
        if len(updates) < self.world_size or updates[0].norm is None:
            return None
        loss = statistics.fmean(update.loss for update in updates)
        if not math.isfinite(updates[0].norm + loss):
            return None
        weights = self.last(events.Weights)
        return core.Gradient(loss=loss, norm=updates[0].norm, weights=tuple(weights.values) if weights else ())

    def gradient(self) -> core.Gradient | None:
        """On one repeated sample. None where that says nothing: a random loss, or a gradient of zero."""
        updates = self.all(events.Gradient)
        found = self._gradient(updates)
        return found if found and found.norm and not any(update.random for update in updates) else None

    def loop(self) -> core.LoopFacts | None:
        loops = self.all(events.Loop)
        if not loops:
            return None
        values = vars(loops[-1]) | {"rates": {step: rate for loop in loops for step, rate in loop.rates.items()}}
        updates = [update for update in self.all(events.SplitGradient) if update.rank == 0]
        if not updates:
            return build(core.LoopFacts, values)
        (update,) = updates
        gradient = self._gradient(self.all(events.SplitGradient))
        uneven = self.all(events.UnevenGradient)
        return dataclasses.replace(
            build(core.LoopFacts, values | vars(update)),
            gradient=gradient,
            uneven_gradient=self._gradient(uneven),
            uneven_samples=uneven[0].samples if uneven else "",
            blank=update.blank and not (gradient and gradient.norm),
            # The update on a repeated sample also shows augmentation.
            random=any(one.random for one in (update, *self.all(events.Gradient))),
        )

    def of_setting(self, kind: type[S], setting: int) -> list[S]:
        return [event for event in self.all(kind) if event.setting == setting]

    def _peaks_with_loading(self, setting: int) -> list[events.Memory]:
        return self.of_setting(events.Memory, setting) + [one for one in self.all(events.Memory) if one.phase == "load"]

    def tightest(self, setting: int) -> events.Memory | None:
        """The peak that came nearest to a rank's capacity, loading included."""
        peaks = self._peaks_with_loading(setting)
        return max(peaks, key=lambda p: (p.held_bytes + p.projected_bytes) / (p.capacity_bytes or 1), default=None)

    def memory(self, setting: int) -> Memory | None:
        tightest = self.tightest(setting)
        if tightest is None:
            return None
        own = self.of_setting(events.Memory, setting)
        with_loading = self._peaks_with_loading(setting)
        return Memory(
            device_bytes=tightest.held_bytes + tightest.projected_bytes,
            allocated_bytes=max(peak.allocated_bytes for peak in (tightest, *own)),
            context_bytes=tightest.context_bytes,
            capacity_bytes=tightest.capacity_bytes,
            host_bytes=self.fullest_host()[1],
            step_bytes=max((peak.allocated_bytes for peak in own if peak.phase == "step"), default=0),
            peak_phase=tightest.phase,
            cache_held=any(peak.cache_held for peak in own),
            cap=min((peak.cap for peak in with_loading if peak.cap), default=None),
            reserved_bytes=max(peak.held_bytes + peak.projected_bytes - peak.context_bytes for peak in with_loading),
        )

    def speed(self, setting: int, accumulation: int | None) -> Speed | None:
        """At this accumulation: what the launch's own window lacks is made up from the time of a batch within it."""
        timings = self.of_setting(events.Timing, setting)
        timings = [timing for timing in timings if timing.cap == timings[-1].cap]  # a new cap times it anew
        by_rank: dict[int, list[events.StepTiming]] = defaultdict(list)
        for timing in timings:
            by_rank[timing.rank] += timing.steps
        if len(by_rank) < self.world_size:
            return None
        steps = list(zip(*by_rank.values(), strict=False))  # each with one timing for each rank
        batches = accumulation or steps[0][0].batches

        def seconds_of(rank: events.StepTiming) -> float:
            return max(rank.seconds + (batches - rank.batches) * rank.batch_seconds, rank.seconds / 100)

        seconds = [statistics.fmean(map(seconds_of, step)) for step in steps]
        # A long run feels every slow step. A sweep is too short for one hiccup to be allowed to decide it.
        is_sweep = sum(event.rank == 0 for event in self.all(events.Fits)) > 1
        typical = statistics.median(seconds) if is_sweep else statistics.fmean(seconds)
        micro_batch = timings[0].micro_batch
        # Under Ulysses each rank fetches batches of its own, and in a ring all fetch the same.
        topology = Topology(ranks=self.world_size, sequence_ranks=Candidate(self.knobs()).number("sequence_split", 1))
        samples_per_second = topology.global_batch(micro_batch * batches) / typical
        every = [rank for step in steps for rank in step]
        samples = micro_batch * sum(rank.batches for rank in every)
        tokens_per_sample = sum(rank.tokens for rank in every) / samples
        flops_per_sample = sum(rank.flops for rank in every) / samples if all(rank.flops for rank in every) else 0.0
        return Speed(
            samples_per_second=samples_per_second,
            tokens_per_second=samples_per_second * tokens_per_sample or None,
            uncertainty=statistics.stdev(seconds) / typical / math.sqrt(len(seconds)) if len(seconds) > 1 else 0.0,
            new_shapes=_as(NewShapes, self.last(events.NewShapes)),
            flops_per_second=samples_per_second * flops_per_sample or None,
            data_wait_share=None if accumulation else _data_wait_share(steps),
        )
