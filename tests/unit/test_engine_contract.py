"""The contract that every registered engine keeps, on files alone. tests/cuda/test_knobs.py runs each for real."""

import pytest

from autofit.core.candidate import Candidate
from autofit.engines import ENGINES, can_resume, engine_of
from autofit.job import unlaunched
from autofit.knobs import KNOBS

# In accelerate's variables, in its YAML, and in a framework's own config.
LINES = ["torchrun t.py", "accelerate launch --num_processes 2 t.py", "axolotl train x.yaml"]
CONFIGS = [{"sharding": sharding, "offload": "none"} for engine in ENGINES for sharding in engine.shardings]
CONFIGS += [{"sharding": sharding, "offload": "full"} for engine in ENGINES for sharding in engine.weight_shardings]


def test_each_sharding_belongs_to_one_engine():
    assert sorted(sharding for engine in ENGINES for sharding in engine.shardings) == sorted(KNOBS["sharding"].choices)


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.name)
def test_it_resumes_from_itself_alone_and_claims_no_empty_checkpoint(engine, tmp_path):
    own = Candidate(sharding=engine.shardings[0])
    resuming = {engine_of(Candidate(config)) for config in CONFIGS if can_resume(own, Candidate(config))}
    assert resuming == {engine}
    assert engine.sharding_in(tmp_path) is None


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("start", [engine.shardings[-1] for engine in ENGINES])
def test_a_job_moves_from_it_to_any_config_and_reads_back_as_that(desk, line, start):
    desk.file("x.yaml", "learning_rate: 1\n")
    job = desk.reread(desk.write(desk.job(line), out="start", sharding=start))
    facts = unlaunched.read(job).facts
    for config in CONFIGS:
        written = desk.write(job, own={"sharding": start}, more={"fsdp_version": facts.fsdp_version}, **config)
        assert config.items() <= unlaunched.read(desk.reread(written)).given.items()
        said = " ".join([*written.command[1:], *written.files.values(), *written.environment]).lower()
        others = [engine.name for engine in ENGINES if engine is not engine_of(Candidate(config))]
        assert not [name for name in others if f"use_{name}" in said or f"distributed_type: {name}" in said]
