"""What else could run: the fastest configs that fit, the longest cutoff, and the fewest GPUs."""

import bisect
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.plan import Forecast
from autofit.core.problem import Problem
from autofit.engines.cost import Hardware
from autofit.knobs import KNOBS
from autofit.planning.doubts import cannot_shard
from autofit.planning.plan_input import PlanInput
from autofit.predict.predictor import EVALUATION, Predictor
from autofit.search import rules
from autofit.search.space import Space

_GPU_COUNTS = (*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
_CUTOFF_STEP = 128
_LONGEST_CUTOFF = 2**21
_WORTH_HARM = 1.05  # times the speed, for an option that changes the training to be shown beside one that does not
_TIE = 0.01  # within this share of the speed, fewer changes win


class Explorer:
    """Goes through the search's own space, with predictions in place of trials."""

    def __init__(self, inputs: PlanInput, pins: Mapping[str, tuple[int | str, ...]]) -> None:
        self._given = given = inputs.problem.given
        self._inputs = inputs
        self._pins = pins
        # These are no options of their own: the allocator and the cutoff change only to make a config fit.
        cutoff = max(pins.get("cutoff", ()), default=given.cutoff)
        held = {"allocator": (given.allocator,), "cutoff": (cutoff,), "eval_batch": ()}
        options = dataclasses.replace(inputs.problem.options, pins={**pins, **held}, allowed=tuple(KNOBS))  # type: ignore[dict-item]
        self._problem = dataclasses.replace(inputs.problem, options=options)
        self._space = Space(self._problem)
        self._space.check_pins()
        # From the least harm to the most. Values that compete on speed share a tier, but here each is an option.
        by_competing_value = zip(*map(self._space.bases, self._space.tiers), strict=True)
        self._unharmed, *self._harmed = (base for bases in by_competing_value for base in bases)

    def _fitting(self, predictor: Predictor, candidate: Candidate, hardware: Hardware) -> Forecast | None:
        """With headroom, as tuning would have it. The allocator and evaluation's batch change only if they must."""
        share = 1 - self._problem.options.headroom
        budget_bytes = hardware.card.capacity_bytes * share
        if predictor.cost(candidate, hardware).memory().floor > budget_bytes:  # that needs no trace
            return None
        other = candidate.allocator if predictor.workload.versions.before("torch", 2, 1) else "expandable"
        for allocator in self._pins.get("allocator") or dict.fromkeys([candidate.allocator, other]):
            for eval_batch in self._eval_batches():
                forecast = predictor.predict(candidate.replace(allocator=allocator, eval_batch=eval_batch), hardware)
                fits_host = forecast.peak_host_bytes <= (hardware.host_bytes or math.inf) * share
                if fits_host and forecast.needed_device_bytes <= budget_bytes:
                    return forecast
                if forecast.peak_at != EVALUATION:
                    break
        return None

    def _eval_batches(self) -> Sequence[int | None]:
        """Largest first."""
        own = self._given.eval_batch
        if "eval_batch" in self._pins:
            return sorted(map(int, self._pins["eval_batch"]), reverse=True)
        if own is None or "eval_batch" in self._problem.constraints.fixed:
            return [own]
        return [own >> halvings for halvings in range(own.bit_length())]

    def _layouts(self, space: Space, base: Candidate) -> Iterator[Candidate]:
        return (layout for layout in space.layouts(base) if not cannot_shard(self._inputs.predictor.shape, layout))

    def _leanest(self, space: Space) -> list[Candidate]:
        """For each sharding, offload, checkpointing and split. The last wins: choices go from heavy to lean."""
        layouts = self._layouts(space, self._unharmed)
        lean = {(c.sharding, c.offload, c.checkpointing, c.sequence_ranks): c for c in layouts}
        return [layout for layout in lean.values() if layout.checkpointing in ("on", "offload")] or list(lean.values())

    def _all_fitting(self, base: Candidate) -> list[Forecast]:
        layouts = list(self._layouts(self._space, base))
        splits = {ranks: self._splits(layout) for ranks, layout in {c.sequence_ranks: c for c in layouts}.items()}
        candidates = (layout.replace(**split) for layout in layouts for split in splits[layout.sequence_ranks])
        fitting = (self._fitting(self._inputs.predictor, each, self._inputs.hardware) for each in candidates)
        return list(filter(None, fitting))

    def by_harm(self) -> Iterator[list[Forecast]]:
        """All that fits: first with the same training, and then with each change to it."""
        yield from map(self._all_fitting, (self._unharmed, *self._harmed))
        if shortened := self.longest_cutoff():
            yield self._all_fitting(self._unharmed.replace(cutoff=min(shortened, self._given.cutoff or shortened)))

    def _splits(self, layout: Candidate) -> list[dict[str, int]]:
        every = [{"micro_batch": size, "accumulation": count} for size, count in self._space.splits(layout)]
        allowed = [split for split in every if not rules.objection(self._given.replace(**split), self._problem)]
        return allowed or every

    def _ranked(self, base: Candidate) -> list[Forecast]:
        """The fastest for each way of sharding and offloading."""

        def merit(option: Forecast) -> float:
            return option.samples_per_second * (1 - _TIE) ** len(Candidate(option.knobs).changes_from(self._given))

        slowest_first = sorted(self._all_fitting(base), key=merit)
        best = {(option.knobs["sharding"], option.knobs["offload"]): option for option in slowest_first}
        return sorted(best.values(), key=merit, reverse=True)

    def fastest(self) -> Forecast | None:
        """That fits, with the same training."""
        return next(iter(self._ranked(self._unharmed)), None)

    def options(self) -> list[Forecast]:
        if self._pins and not any(self._space.layouts(self._unharmed)):
            pinned = self._unharmed.replace(**{knob: values[0] for knob, values in self._pins.items()})
            why = rules.objection(pinned, self._problem)
            raise UsageError(f"the pins leave nothing to plan: {why}", "drop or change a --pin.")
        found = self._ranked(self._unharmed)
        harmed = list(self._harmed)
        if not found and "cutoff" not in self._pins and (shortened := self.longest_cutoff()):
            harmed.append(self._unharmed.replace(cutoff=shortened))
        worth_it = max((option.samples_per_second for option in found), default=0) * _WORTH_HARM
        for base in harmed:
            found += [option for option in self._ranked(base)[:1] if option.samples_per_second > worth_it]
        return found

    def longest_of(self, candidate: Candidate) -> int | None:
        """The longest cutoff at which it fits, whatever the data's own longest sample."""
        own = self._inputs.predictor
        predictor = dataclasses.replace(own, workload=dataclasses.replace(own.workload, longest=None))
        top = max(own.shape.positions or _LONGEST_CUTOFF, self._given.cutoff or 0)
        cutoffs = [*range(_CUTOFF_STEP, min(top, _LONGEST_CUTOFF), _CUTOFF_STEP), top]

        def too_long(cutoff: int) -> bool:
            return self._fitting(predictor, candidate.replace(cutoff=cutoff), self._inputs.hardware) is None

        if not own.shape.has_text or too_long(cutoffs[0]):
            return None
        return cutoffs[bisect.bisect_left(cutoffs, True, key=too_long) - 1]

    def longest_cutoff(self) -> int | None:
        layouts = self._leanest(self._space)
        leanest = [layout.replace(**split) for layout in layouts for split in self._splits(layout)[:1]]
        return max(filter(None, map(self.longest_of, leanest)), default=None)

    def fewest_gpus(self) -> tuple[int | None, int | None]:
        """At micro-batch 1 and with the training as it is: in any way, and without offload."""
        fewest = None
        for count in _GPU_COUNTS:
            hardware = dataclasses.replace(self._inputs.hardware, gpus=count)
            leanest = self._leanest_on(hardware)
            fitting = [layout for layout in leanest if self._fitting(self._inputs.predictor, layout, hardware)]
            if fitting and fewest is None:
                fewest = count
            if any(layout.offload == "none" and layout.checkpointing != "offload" for layout in fitting):
                return fewest, count
        return fewest, None

    def _leanest_on(self, hardware: Hardware) -> list[Candidate]:
        space = Space(dataclasses.replace(self._problem, facts=self._inputs.on(hardware).problem.facts))
        return [_one_at_a_time(layout, hardware, self._problem) for layout in self._leanest(space)]

    def obstacle(self) -> str | None:
        """Where no number of GPUs would do: "host", or the largest part of the config that comes closest."""
        hardware = dataclasses.replace(self._inputs.hardware, gpus=_GPU_COUNTS[-1])
        smallest = (layout.replace(eval_batch=self._eval_batches()[-1]) for layout in self._leanest_on(hardware))
        forecasts = [self._inputs.predictor.predict(layout, hardware) for layout in smallest]
        if not forecasts:
            return None
        closest = min(forecasts, key=lambda forecast: forecast.needed_device_bytes)
        if closest.needed_device_bytes <= hardware.card.capacity_bytes * (1 - self._problem.options.headroom):
            return "host" if hardware.host_bytes else None
        return max(closest.breakdown, key=closest.breakdown.__getitem__)


def _one_at_a_time(layout: Candidate, hardware: Hardware, problem: Problem) -> Candidate:
    rounded_up = math.ceil(problem.global_batch * layout.sequence_ranks / hardware.topology.ranks)
    return layout.replace(micro_batch=1, accumulation=rounded_up)
