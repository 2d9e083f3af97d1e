import dataclasses
import json
import time

import pytest

from autofit.probe import events, facts
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.records import EventReader, parse, to_record


def test_events_come_back_as_they_were_written(tmp_path):
    step = events.StepTiming(seconds=1.0, batch_seconds=0.5, batches=2, tokens=9, retries=0, allocated_bytes=7)
    write = events.EventWriter(str(tmp_path))
    write.rank = 3
    write(events.Timing(setting=1, micro_batch=4, steps=[step]))
    write(events.Training(stepped=False))
    reader = EventReader(str(tmp_path))
    timing, training = reader.new()
    assert (timing.rank, timing.setting, timing.steps) == (3, 1, [step])
    assert timing.pid > 0 and training.optimizer is None
    assert parse(json.loads(json.dumps(to_record(timing), default=vars))) == timing
    assert reader.new() == []


def test_unknown_kinds_unknown_keys_and_torn_lines_are_passed_over(tmp_path):
    lines = [
        '{"format": 1, "kind": "stray", "time": 1, "pid": 5, "rank": 0, "path": "x"}',
        '{"format": 1, "kind": "beat", "ti',
        '{"format": 1, "kind": "oom", "time": 2, "pid": 5, "rank": 1, "wanted_bytes": 8}',
        '{"format": 1, "kind": "done", "time": 3',
    ]
    (tmp_path / "5.jsonl").write_text("\n".join(lines))
    assert EventReader(str(tmp_path)).new() == [events.OutOfMemory(time=2, pid=5, rank=1)]


def test_an_event_is_frozen_and_takes_exactly_its_fields():
    event = events.Exit(status=1)
    assert event.time == pytest.approx(time.time(), abs=60)
    assert dataclasses.replace(event, task=2) == events.Exit(status=1, task=2, time=event.time) != event
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.status = 0
    for values in ({}, {"status": 1, "rank": 0}):
        with pytest.raises(TypeError, match="Exit has the fields"):
            events.Exit(**values)


def test_the_facts_of_a_trial_are_those_that_its_events_carried(tmp_path):
    flag = facts.Flag(names=("--batch",), dest="batch")
    adam = facts.OptimizerFacts(rule="adam", betas=(0.9, 0.99))
    write = events.EventWriter(str(tmp_path))
    write(events.Flags(flags=[flag]))
    write(events.Model(parameters=9, trainable=3, layer_classes=("Block",)))
    write(events.Training(stepped=True, optimizer=adam))
    seen = TrialEvents()
    seen.add(EventReader(str(tmp_path)).new())
    found = seen.facts()
    assert (found.flags, found.training) == ((flag,), facts.TrainingFacts(optimizer=adam))
    assert {found.model} == {facts.ModelFacts(parameters=9, trainable=3, layer_classes=("Block",))}


def test_only_the_earliest_of_a_read_that_several_processes_tell_is_passed_on(tmp_path):
    def tell(pid, *reads):
        with open(tmp_path / f"{pid}.jsonl", "a") as file:
            for at, how, name in reads:
                print(json.dumps({"kind": "read", "time": at, "pid": pid, "how": how, "name": name}), file=file)

    tell(5, (1, "opened", "a"), (6, "opened", "b"))
    tell(6, (2, "written", "a"), (3, "opened", "a"), (4, "opened", "b"))
    reader = EventReader(str(tmp_path))
    assert [read.time for read in reader.new()] == [1, 2, 4]
    tell(7, (7, "opened", "a"), (8, "opened", "c"))
    assert [read.name for read in reader.new()] == ["c"]


def test_the_modules_of_a_process_are_passed_on_unless_another_had_the_same(tmp_path):
    write = events.EventWriter(str(tmp_path))
    for files in (["/a.py", "/b.py"], ["/b.py", "/a.py"], ["/a.py", "/c.py"]):
        write(events.Installed(modules={"torch": files}))
    told = [event.modules["torch"] for event in EventReader(str(tmp_path)).new()]
    assert told == [["/a.py", "/b.py"], ["/a.py", "/c.py"]]
