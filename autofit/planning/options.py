"""What else could run: the fastest configs that fit, the longest cutoff, and the fewest GPUs."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from autofit.core.candidate import Candidate, Value
from autofit.core.errors import UsageError
from autofit.core.problem import Problem
from autofit.core.splits import splits
from autofit.engines.cost import Hardware
from autofit.knobs import FREE, KNOBS
from autofit.planning.plan_input import PlanInput
from autofit.predict.predictor import Prediction
from autofit.search import rules

Option = tuple[Candidate, Prediction]

_LAYOUT = [knob for knob in FREE if knob != "allocator"]
_GPU_COUNTS = (*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
_CUTOFF_STEP, _LONGEST = 128, 2**21
_WORTH_HARM = 1.05  # times the speed, for an option that changes the training to be shown beside one that does not
_TIE = 0.01  # within this share of the speed, fewer changes win


class Explorer:
    def __init__(self, inputs: PlanInput, pins: Mapping[str, Sequence[Value]]) -> None:
        self._inputs, self._predictor, self._given, self._pins = inputs, inputs.predictor, inputs.given, pins
        self._options = dataclasses.replace(inputs.options, pins=dict(pins))  # type: ignore[arg-type]
        self._problem = dataclasses.replace(inputs.problem(), options=self._options)

    def _values(self, knob: str) -> Sequence[Value]:
        return self._pins.get(knob) or KNOBS[knob].choices

    def _layouts(self, base: Candidate, problem: Problem) -> Iterator[Candidate]:
        for values in itertools.product(*(self._values(knob) for knob in _LAYOUT)):
            candidate = base.replace(**dict(zip(_LAYOUT, values, strict=True)))
            if rules.objection(candidate, problem) is None:
                yield candidate

    def _fitting(self, candidate: Candidate, hardware: Hardware) -> Option | None:
        """With headroom, as tuning would have it, and with expandable segments only where it takes them."""
        share = 1 - self._options.headroom
        if self._predictor.least_bytes(candidate, hardware) > hardware.card.capacity_bytes * share:
            return None
        for allocator in self._pins.get("allocator") or dict.fromkeys([candidate.allocator, "expandable"]):
            prediction = self._predictor.predict(candidate.replace(allocator=allocator), hardware)
            on_host = prediction.host_bytes <= (hardware.host_bytes or math.inf) * share
            if on_host and prediction.needed_bytes <= hardware.card.capacity_bytes * share:
                return candidate.replace(allocator=allocator), prediction
        return None

    def _splits(self) -> list[tuple[int, int]]:
        found = splits(self._problem.global_batch, self._problem.topology, self._options)
        own = self._given
        allowed = [
            s for s in found if not rules.objection(own.replace(micro_batch=s[0], accumulation=s[1]), self._problem)
        ]
        return sorted(allowed or found)

    def _ranked(self, base: Candidate) -> list[Option]:
        """The fastest for each way of sharding and offloading."""
        hardware, every = self._inputs.hardware, self._splits()
        found: list[Option] = []
        for layout in self._layouts(base, self._problem):
            options = (self._fitting(layout.replace(micro_batch=a, accumulation=b), hardware) for a, b in every)
            found += filter(None, options)

        def merit(option: Option) -> float:
            return option[1].samples_per_second * (1 - _TIE) ** len(option[0].changes_from(self._given))

        best = {(option[0].sharding, option[0].offload): option for option in sorted(found, key=merit)}
        return sorted(best.values(), key=merit, reverse=True)

    def _tiers(self) -> list[Candidate]:
        """From the least harm to the most, as the search has them."""
        given, quantizations = self._given, KNOBS["quantization"].choices
        cutoff = max(map(int, self._pins.get("cutoff", ())), default=given.cutoff)  # type: ignore[arg-type]
        smaller = self._pins.get("quantization") or quantizations[quantizations.index(given.quantization) :]
        optimizers = self._pins.get("optimizer") or dict.fromkeys([given.optimizer, "8bit"])
        return [given.replace(quantization=q, optimizer=o, cutoff=cutoff) for q in smaller for o in optimizers]

    def options(self) -> list[Option]:
        first, *others = self._tiers()
        if self._pins and not any(self._layouts(first, self._problem)):
            pinned = first.replace(**{knob: values[0] for knob, values in self._pins.items()})
            why = rules.objection(pinned, self._problem)
            raise UsageError(f"the pins leave nothing to plan: {why}", "drop or change a --pin.")
        found = self._ranked(first)
        shortened = None if found or "cutoff" in self._pins else self.longest_cutoff()
        worth_it = max((option[1].samples_per_second for option in found), default=0) * _WORTH_HARM
        for base in [*others, *([first.replace(cutoff=shortened)] if shortened else [])]:
            found += [option for option in self._ranked(base)[:1] if option[1].samples_per_second > worth_it]
        return found

    def _leanest(self, base: Candidate, problem: Problem) -> list[Candidate]:
        """For each way of sharding, offloading and checkpointing."""
        lean = {}
        for layout in self._layouts(base, problem):
            lean[layout.sharding, layout.offload, layout.checkpointing] = layout  # the values go from heavy to lean
        checkpointed = [layout for layout in lean.values() if layout.checkpointing != "off"]
        return checkpointed or list(lean.values())

    def longest_of(self, candidate: Candidate) -> int:
        """Whatever the data's own longest sample."""
        predictor = self._predictor
        workload, predictor.workload = predictor.workload, dataclasses.replace(predictor.workload, longest=None)
        top = max(predictor.model.shape.positions or _LONGEST, self._given.cutoff or 0)
        lengths = [*range(_CUTOFF_STEP, min(top, _LONGEST), _CUTOFF_STEP), top]

        def too_long(cutoff: int) -> bool:
            return self._fitting(candidate.replace(cutoff=cutoff), self._inputs.hardware) is None

        count = 0 if too_long(lengths[0]) else bisect.bisect_left(lengths, True, key=too_long)
        predictor.workload = workload
        return lengths[count - 1] if count else 0

    def longest_cutoff(self) -> int | None:
        if not self._predictor.model.shape.has_text:
            return None
        size, count = self._splits()[0]
        base = self._tiers()[0].replace(micro_batch=size, accumulation=count)
        return max(map(self.longest_of, self._leanest(base, self._problem)), default=0) or None

    def fewest_gpus(self) -> tuple[int | None, int | None]:
        """At micro-batch 1 and with the training as it is: in any way, and without offload."""
        fewest = None
        for count in _GPU_COUNTS:
            hardware = dataclasses.replace(self._inputs.hardware, gpus=count)
            problem = dataclasses.replace(
                self._inputs.problem(hardware, self._problem.constraints), options=self._options
            )
            base = self._tiers()[0].replace(micro_batch=1, accumulation=math.ceil(self._problem.global_batch / count))
            fitting = [layout for layout in self._leanest(base, problem) if self._fitting(layout, hardware)]
            fewest = fewest or (count if fitting else None)
            if any(layout.offload == "none" and layout.checkpointing != "offload" for layout in fitting):
                return fewest, count
        return fewest, None


def explorers(inputs: PlanInput) -> tuple[Explorer, Explorer]:
    """One that keeps to all pins, and one without those that only describe the job."""
    pins = inputs.options.pins
    lasting = {knob: values for knob, values in pins.items() if inputs.job or len(values) > 1}
    return Explorer(inputs, pins), Explorer(inputs, lasting)
