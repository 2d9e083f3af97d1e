"""autofit writes nothing that the installed DeepSpeed refuses or misreads."""

import dataclasses
import json

import pytest

from autofit.core.errors import OutOfScopeError, UsageError
from autofit.core.facts import DeviceFacts, Facts, TrainerFacts
from autofit.core.problem import Problem
from autofit.doctor import examine
from autofit.search import rules
from tests.unit.conftest import MODEL, TRAINER_FIELDS

SHORTHAND = "accelerate launch --use_deepspeed --zero_stage 2 t.py"
TWO_NODES = "deepspeed --hostfile hosts t.py"


def install(desk, version):
    """The lines that matter, as each release has them."""
    release = tuple(map(int, version.split(".")))
    flags = ["--no_ssh_check", *["--no_ssh", "--node_rank"] * (release >= (0, 14, 5))]
    desk.file(f"site/deepspeed-{version}.dist-info/METADATA", "")
    desk.file("site/deepspeed/__init__.py", "")
    desk.file("site/deepspeed/launcher/runner.py", "".join(f'parser.add_argument("{flag}")\n' for flag in flags))
    desk.file("site/deepspeed/runtime/zero/config.py", "stage: int\n" + "leaf_module: dict\n" * (release >= (0, 18)))
    if release >= (0, 18):
        defaults = '["transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock"]'
        desk.file("site/deepspeed/runtime/zero/leaf_module_config.py", defaults)
    desk.file("hosts", "a slots=2\nb slots=2\n")
    desk.env["PYTHONPATH"] = str(desk.path / "site")


def problem_of(job, experts=("Experts",), ranks=2, own="none"):
    facts = Facts(
        knobs={"sharding": own},
        trainer=TrainerFacts(fields=TRAINER_FIELDS, bf16=True),
        device=DeviceFacts(device="cuda", world_size=ranks),
        model=dataclasses.replace(MODEL, expert_classes=experts),
    )
    given = job.given(facts)
    return Problem(given=given, facts=facts, constraints=job.constraints(facts, given), packages=job.packages)


def objection(problem, **knobs):
    return rules.objection(problem.given.replace(**knobs), problem)


def written_zero3(desk, job, problem):
    written = job.write(problem.given.replace(sharding="zero3", offload="full"), problem, desk.path / "out")
    return json.loads(written.files["deepspeed.json"])["zero_optimization"]


def test_experts_are_marked_as_leaf_modules_from_0_18(desk):
    install(desk, "0.18.0")
    job = desk.job("torchrun t.py")
    assert objection(problem_of(job), sharding="zero3") is None
    assert written_zero3(desk, job, problem_of(job))["leaf_module"] == {"classes": ["Experts"]}


def test_before_0_18_zero3_is_left_out_for_a_mixture_of_experts_alone(desk):
    install(desk, "0.17.6")
    job = desk.job("torchrun t.py")
    reason = objection(problem_of(job), sharding="zero3")
    assert "deepspeed 0.17.6" in reason and 'pip install "deepspeed>=0.18' in reason
    assert objection(problem_of(job), sharding="zero2") is None
    assert objection(problem_of(job, experts=()), sharding="zero3") is None
    assert objection(problem_of(job, own="zero3"), offload="full") is None


def test_one_gpu_needs_no_leaf_modules_and_an_old_deepspeed_gets_none(desk):
    install(desk, "0.17.6")
    job = desk.job("torchrun t.py")
    problem = problem_of(job, ranks=1)
    assert objection(problem, sharding="zero3", offload="full") is None
    assert "leaf_module" not in written_zero3(desk, job, problem)


def test_accelerates_shorthand_can_shard_only_the_experts_that_deepspeed_knows(desk):
    install(desk, "0.18.0")
    job = desk.job(SHORTHAND)
    assert "deepspeed_config_file" in objection(problem_of(job, own="zero2"), sharding="zero3")
    assert objection(problem_of(job, ("MixtralSparseMoeBlock",), own="zero2"), sharding="zero3") is None


@pytest.mark.parametrize("own", ["none", "zero2"])
@pytest.mark.parametrize(
    ("deepspeed", "transformers", "accelerate", "ranks", "is_refused"),
    [
        ("0.16.0", "4.47.0", "1.8.0", 2, True),
        ("0.15.4", "4.47.0", "1.8.0", 2, False),
        ("0.16.0", "4.47.1", "1.8.0", 2, False),
        ("0.16.0", "4.47.0", "1.9.0", 2, False),
        ("0.16.0", "4.47.0", "1.8.0", 1, False),
    ],
)
def test_no_accumulation_where_zero_refuses_no_sync(desk, own, deepspeed, transformers, accelerate, ranks, is_refused):
    install(desk, deepspeed)
    desk.file(f"site/transformers-{transformers}.dist-info/METADATA", "")
    desk.file(f"site/accelerate-{accelerate}.dist-info/METADATA", "")
    job = desk.job("torchrun t.py --per_device_train_batch_size 8 --gradient_accumulation_steps 1")
    problem = problem_of(job, experts=(), ranks=ranks, own=own)
    assert problem.given.accumulation == 1

    def reason(**knobs):
        return rules.barred_by_job(problem.given.replace(**knobs), problem)

    expected = (
        'accelerate 1.8.0 cannot accumulate under ZeRO-2 or 3 of deepspeed 0.16.0; pip install "accelerate>=1.9" '
        "to bring it in"
    )
    for sharding in ("zero2", "zero3"):
        assert reason(sharding=sharding, accumulation=2) == (expected if is_refused else None)
        assert reason(sharding=sharding) is None
    assert reason(sharding="zero1", accumulation=2) is None


def test_several_nodes_are_started_without_ssh_from_0_14_5(desk):
    install(desk, "0.14.5")
    assert {"--no_ssh", "--node_rank"} <= set(desk.job(TWO_NODES).as_given().command)
    with pytest.raises(UsageError, match="no --node_rank"):
        desk.job("deepspeed --hostfile hosts --no_ssh t.py")


@pytest.mark.parametrize("line", [TWO_NODES, "deepspeed --hostfile hosts --no_ssh t.py"])
def test_before_0_14_5_several_nodes_cannot_be_tuned(desk, line):
    install(desk, "0.14.4")
    with pytest.raises(OutOfScopeError, match=r'deepspeed 0\.14\.4 lacks; pip install "deepspeed>=0\.14\.5"'):
        desk.job(line)


def test_before_0_14_5_one_node_gets_neither_flag(desk):
    install(desk, "0.14.4")
    desk.env["SLURM_JOB_ID"] = "7"
    job = desk.job("deepspeed --hostfile hosts --include a t.py")
    assert not {"--no_ssh", "--node_rank"} & set(job.as_given(rendezvous=job.rendezvous.anywhere()).command)


@pytest.mark.parametrize(
    ("more", "causes"),
    [
        ({"deepspeed": "0.14.4"}, ["autofit needs deepspeed>=0.14.5, and finds 0.14.4"]),
        ({"deepspeed": "0.14.5"}, []),
        ({}, []),
    ],
)
def test_the_doctor_has_a_lower_bound_for_an_installed_deepspeed(more, causes):
    found = examine.bad_versions({"torch": "2.4.0", "accelerate": "1.0.0", **more})
    assert [trouble.cause for trouble in found] == causes
