"""Jobs that fail late on emulated GPUs finish under one launch."""

import pytest

from tests.recovery.emulated import JOB, TWO_RANKS, WAYS, assert_finished, launch_beside_neighbour, pins

SHARDINGS = ("none", "zero2", "zero3", "fsdp_full")
QUICK = {("zero3", "eval")}
CASES = [
    pytest.param(sharding, way, marks=[] if (sharding, way) in QUICK else [pytest.mark.slow])
    for sharding in SHARDINGS
    for way in WAYS
]


@pytest.mark.parametrize(("sharding", "way"), CASES)
def test_it_finishes(new_project, record_property, sharding, way):
    project = new_project(gpus=2)
    line = f"launch --recover 3 {pins(sharding)} -- {TWO_RANKS} {JOB} {WAYS[way]}"
    if way == "neighbour":
        launch_beside_neighbour(project, line)
    else:
        project.autofit(line)
    first, *_ = recoveries = assert_finished(project, 70 if way == "sample" else 20)
    record_property("recoveries", recoveries)
    assert (first["verdict"], first["phase"]) == ("device_oom", "eval" if way == "eval" else "step")
    assert bool(first["neighbour_bytes"]) == (way == "neighbour")
    assert project.result()["knobs"] == (first["before"] if way == "neighbour" else recoveries[-1]["after"])
    if way == "eval":
        assert first["after"]["eval_batch"] < 16
    if way == "sample":
        assert [number for update in project.updates() for number in update] == list(range(70 * 32))


@pytest.mark.slow
def test_a_neighbour_that_has_left_again_is_known_by_the_message(new_project):
    project = new_project(gpus=2)
    launch_beside_neighbour(
        project, f"launch --recover 3 {pins('none')} -- {TWO_RANKS} {JOB} --late neighbour", stays=False
    )
    assert assert_finished(project, 20)[0]["neighbour_bytes"] > 2**30
