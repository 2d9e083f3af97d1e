"""What every knob must keep to, and the values that knobs are made of."""

import copy
import dataclasses
import json

import pytest

from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.facts import DeviceFacts, Facts, ModelFacts, TrainerFacts
from autofit.core.options import Options
from autofit.core.problem import Problem
from autofit.core.serial import build
from autofit.core.topology import Topology
from autofit.core.trial import Outcome, Verdict
from autofit.knobs import KNOBS, layout_of
from autofit.knobs.base import Effect, Knob
from autofit.knobs.domains import Numbers
from autofit.search.rules import dead_end
from tests.project import ROOT


@pytest.mark.parametrize("name", KNOBS)
def test_a_knob_is_consistent_and_documented(name):
    knob = KNOBS[name]
    assert knob.name == name
    assert {*knob.packages, *knob.needs_gpu, *knob.needs_process} <= set(knob.choices)
    assert all(set(spelling.values or ()) <= set(knob.choices) for spelling in knob.spellings)
    assert all(name in rule.knobs for rule in knob.rules)
    for value in knob.choices or [3]:
        assert knob.parse(f" {value} ".upper()) == value
        assert not knob.domain.takes_more_memory(value, value)
    with pytest.raises(UsageError, match=name):
        knob.parse("-1")
    assert f"`{name}`" in (ROOT / "docs/knobs.md").read_text()


def test_a_knob_that_changes_the_training_must_say_what_that_costs():
    with pytest.raises(ValueError, match="harm"):
        Knob(name="rank", domain=Numbers(), effect=Effect.TRAINING)


def test_the_training_is_changed_only_towards_less_memory_unless_it_is_pinned():
    problem = Problem(given=Candidate(quantization="8bit"), facts=Facts())
    assert KNOBS["quantization"].values_to_search(problem) == ["8bit", "4bit"]
    pinned = dataclasses.replace(problem, options=Options(pins={"quantization": ("none",)}))
    assert KNOBS["quantization"].values_to_search(pinned) == ("none",)


def test_only_values_that_need_a_new_process_make_another_layout():
    plain = Candidate()
    assert layout_of(plain.replace(micro_batch=8, checkpointing="on", eval_batch=2)) == layout_of(plain)
    for change in ({"checkpointing": "offload"}, {"allocator": "expandable"}, {"cutoff": 64}):
        assert layout_of(plain.replace(**change)) != layout_of(plain)


def test_a_candidate_is_a_value_and_keeps_a_knob_that_it_has_no_attribute_for():
    candidate = Candidate(micro_batch=2, workers=0)
    outcome = Outcome(candidate=candidate, verdict=Verdict.FITS)
    stored = build(Outcome, json.loads(json.dumps(dataclasses.asdict(outcome)))).candidate
    assert {stored, copy.deepcopy(candidate)} == {candidate} and stored.micro_batch == 2
    assert (stored["workers"], Candidate()["workers"]) == (0, None)
    with pytest.raises(TypeError):
        candidate.micro_batch = 4
    for change in (lambda: candidate.update(micro_batch=4), lambda: candidate.pop("workers"), candidate.clear):
        with pytest.raises(TypeError, match="read-only"):
            change()


def test_ranks_that_share_a_sequence_count_once_in_the_global_batch():
    topology = Topology(ranks=8, nodes=2, sequence_ranks=4)
    assert (topology.ranks_per_node, topology.global_batch(3), topology.samples_per_rank(8)) == (4, 6, 4)
    assert topology.splits(8, {}) == [(1, 4), (2, 2), (4, 1)]
    with pytest.raises(ValueError, match="groups of 3"):
        Topology(ranks=8, sequence_ranks=3)


def test_a_cure_is_advised_only_if_no_other_rule_stands_behind_it():
    given = Candidate(sharding="fsdp_full")

    def reason(**model):
        model = ModelFacts(parameters=10**9, trainable=10**9, trainable_bits=16, frozen_bits=16, **model)
        facts = Facts(device=DeviceFacts(device="cuda", world_size=2), model=model, trainer=TrainerFacts())
        return dead_end(given.replace(sharding="zero3"), Problem(given=given, facts=facts, packages={"deepspeed": "1"}))

    assert "set bf16 or fp16" in reason()
    assert "device_map" in reason(placed_by_map=True)


def test_what_cannot_run_is_told_before_what_is_only_unwise():
    given = Candidate(sharding="zero2", optimizer="8bit")
    problem = Problem(given=given, facts=Facts(device=DeviceFacts(device="cuda", world_size=2)))
    assert dead_end(given.replace(offload="full"), problem) == "only ZeRO-3 and FSDP offload weights"
