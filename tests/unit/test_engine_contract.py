"""The contract that every registered engine keeps, on files alone. tests/cuda/test_knobs.py runs each for real."""

import ast
import re

import pytest

from autofit.core.candidate import Candidate
from autofit.engines import ENGINES, can_resume, engine_of
from autofit.job import unlaunched
from autofit.knobs import KNOBS
from tests.project import ROOT

# In accelerate's variables, in its YAML, and in a framework's own config.
LINES = ["torchrun t.py", "accelerate launch --num_processes 2 t.py", "axolotl train x.yaml"]
CONFIGS = [{"sharding": sharding, "offload": "none"} for engine in ENGINES for sharding in engine.shardings]
CONFIGS += [{"sharding": sharding, "offload": "full"} for engine in ENGINES for sharding in engine.weight_shardings]
# A file of a real checkpoint, by the sharding that it tells.
CHECKPOINT_FILES = {
    "none": "optimizer.pt",
    "zero2": "global_step2/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
    "zero3": "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt",
    "fsdp_full": "pytorch_model_fsdp.bin",
}


def test_each_sharding_belongs_to_one_engine():
    assert sorted(sharding for engine in ENGINES for sharding in engine.shardings) == sorted(KNOBS["sharding"].choices)


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.name)
def test_it_resumes_from_itself_alone_and_claims_no_empty_checkpoint(engine, tmp_path):
    own = Candidate(sharding=engine.shardings[0])
    resuming = {engine_of(Candidate(config)) for config in CONFIGS if can_resume(own, Candidate(config))}
    assert resuming == {engine}
    assert engine.sharding_in(tmp_path) is None


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.name)
def test_it_tells_its_own_checkpoints_and_no_others(engine, desk):
    assert set(engine.checkpoint_files) <= set(engine.shardings) & set(CHECKPOINT_FILES)
    for sharding, name in CHECKPOINT_FILES.items():
        desk.file(f"{sharding}/{name}", "")
        assert engine.sharding_in(desk.path / sharding) == (sharding if sharding in engine.shardings else None)


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.name)
def test_its_rules_name_knobs_and_its_weight_shardings_are_its_own(engine):
    assert {knob for rule in engine.rules for knob in rule.knobs} <= set(KNOBS)
    assert set(engine.weight_shardings) <= set(engine.shardings)


@pytest.mark.parametrize("sharding", [engine.shardings[-1] for engine in ENGINES])
def test_a_job_that_moves_to_it_can_still_be_split_otherwise(desk, sharding):
    job = desk.job("torchrun t.py --micro_batch_size 8 --grad_accum 1")
    job = desk.reread(desk.write(job, out="start", trainer=False, sharding=sharding))
    written = desk.write(job, own={"sharding": sharding}, trainer=False, micro_batch=2, accumulation=4)
    assert written.command[-4:] == ["--micro_batch_size", "2", "--grad_accum", "4"]
    assert not [text for text in written.files.values() if re.search(r"batch\w*\W+8\b", text)]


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


@pytest.mark.parametrize("flags", ["--deepspeed ds.json", "--fsdp full_shard --fsdp_config {}"])
def test_a_job_that_leaves_it_keeps_none_of_its_settings_in_the_script(desk, flags):
    desk.file("ds.json", "{}")
    job = desk.job(f"torchrun t.py {flags}")
    written = desk.write(job, own={"sharding": unlaunched.read(job).given.sharding}, sharding="none")
    assert (written.command[-1], written.files) == ("t.py", {})


def engine_comparisons(source):
    """The lines that hold a value against an engine, its name or one of its shardings."""
    names = {name for engine in ENGINES for name in (engine.name, *engine.shardings)} - {"none"}
    spelled = {*map(repr, names), *(engine.name.upper() + end for engine in ENGINES for end in ("", ".name"))}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            # In `"deepspeed" in versions`, it is a package that is looked up.
            sides = node.comparators if isinstance(node.ops[0], (ast.In, ast.NotIn)) else [node.left, *node.comparators]
            values = [value for side in sides for value in getattr(side, "elts", [side])]
            if spelled & set(map(ast.unparse, values)):
                yield node.lineno


def test_no_engine_is_compared_outside_its_package():
    assert list(engine_comparisons('a == "zero3"\nb in ("fsdp", "x")\nc is not FSDP\nd == "on"')) == [1, 2, 3]
    # The probe cannot import the engines, and the self-test names shardings as a user does.
    exempt = ("engines", "probe", "selftest")
    paths = [path.relative_to(ROOT) for path in ROOT.glob("autofit/**/*.py")]
    outside = [path for path in paths if path.parts[1] not in exempt]
    assert [f"{path}:{line}" for path in outside for line in engine_comparisons((ROOT / path).read_text())] == []
