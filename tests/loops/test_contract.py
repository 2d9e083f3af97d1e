"""What every kind of loop must pass. CI runs each test on a few kinds, and `make test-loops` on all."""

import re

import pytest

from tests.cuda.jobs import pins
from tests.loops.kinds import COMMANDS, CPU, GPUS, NEED_GPUS
from tests.project import MiB

CHECKS = {"load", "worst_batch", "optimizer_step", "eval", "save"}


def every_loop(*quick, machines=(CPU, GPUS)):
    """`quick` names the pairs that CI runs, as "kind-machine"."""
    pairs = [(kind, one) for kind in COMMANDS for one in machines if one is GPUS or kind not in NEED_GPUS]
    names = {f"{kind}-{machine.name}": (kind, machine) for kind, machine in pairs}
    assert set(quick) <= names.keys()
    cases = [pytest.param(*names[name], id=name, marks=[] if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize(("kind", "machine"), cases)


def only_split(kind, **more):
    """Leaves the search nothing but the split."""
    return pins(sharding=None if "fsdp" in kind else "none", **more)


def split_of(result):
    return result["knobs"]["micro_batch"], result["knobs"]["accumulation"]


@every_loop("scaler-cpu", "lightning-cpu", "deepspeed-gpus", "fsdp2-gpus")
def test_a_job_that_runs_out_of_memory_is_given_a_split_that_fits_and_trains(new_project, kind, machine):
    project = new_project(machine, machine.tight_bytes)
    result = project.tune(project.command_of(kind), only_split(kind))
    assert result["as_given"]["verdict"] == ("over_limit" if machine is CPU else "device_oom")
    micro_batch, accumulation = split_of(result)
    assert micro_batch < 16
    assert (micro_batch * accumulation, result["global_batch"], result["changes_training"]) == (16, 32, [])
    assert result["facts"]["knobs"]["sharding"] == ("fsdp_full" if "fsdp" in kind else "none")
    # On the emulator large tensors hold zeros, so there is no gradient to compare.
    checks = CHECKS | {"gradients"} if machine is CPU else CHECKS
    assert set(result["checked"]) == checks - ({"worst_batch"} if kind == "own_batches" else set())
    assert project.trials()[result["confirmed_in_trial"] - 1]["facts"]["has_ended"]
    shorter = "" if kind == "lightning" else "--updates 3"
    project.run(f"result/run.sh {shorter}")
    assert any((project.path / name).exists() for name in ("model.pt", "model.ckpt", "output"))
    assert "reusing the stored result" in project.autofit(project.last_line).err


@every_loop("deepspeed-cpu")
def test_pinned_knobs_come_into_force(new_project, kind, machine):
    project = new_project(machine, machine.roomy_bytes)
    result = project.tune(project.command_of(kind), only_split(kind, micro_batch=2, checkpointing="on"))
    in_force = project.trials()[result["confirmed_in_trial"] - 1]["facts"]["knobs"]
    assert (in_force["micro_batch"], in_force["accumulation"], in_force["checkpointing"]) == (2, 8, "on")
    # Of tensors. Under Fabric the allocator's cache grows to three times as much, also without autofit.
    memory = project.trials()[result["confirmed_in_trial"] - 1]["outcomes"][0]["memory"]
    assert memory["step_bytes"] < result["as_given"]["memory"]["step_bytes"] / 2


@every_loop("lightning-cpu")
def test_one_ranks_hang_is_ended_and_named(new_project, kind, machine):
    project = new_project(machine, machine.roomy_bytes)
    result = project.tune(f"{project.command_of(kind)} --fault hang", expect=4)
    assert (result["as_given"]["verdict"], result["launches"]) == ("hang", 1)
    assert "no rank made progress" in result["reason"]


@every_loop("own_batches-cpu")
def test_a_loop_that_counts_batches_keeps_its_split(new_project, kind, machine):
    project = new_project(machine, machine.tight_bytes)
    result = project.tune(f"{project.command_of(kind)} --fault counts_batches", only_split(kind), expect=3)
    stops = re.search(r"stop after (\d+) updates under (\d+) × (\d+), and after (\d+) under", result["reason"])
    fewer, _, accumulation, own = map(int, stops.groups())
    assert fewer == pytest.approx(own / accumulation, abs=1)


@every_loop("ddp-cpu")
def test_an_evaluation_that_runs_out_of_memory_gets_a_smaller_batch(new_project, kind, machine):
    project = new_project(machine, machine.roomy_bytes)
    command = f"{project.command_of(kind)} --fault eval_memory --extra_mib {machine.sample_mib}"
    result = project.tune(command, only_split(kind))
    assert (result["as_given"]["phase"], "eval" in result["checked"]) == ("eval", True)
    micro_batch, _ = split_of(result)
    assert micro_batch * machine.sample_mib * MiB < result["peak_device_bytes"] < machine.roomy_bytes


@every_loop("accelerate-cpu", "fabric-gpus")
def test_a_save_that_runs_out_of_memory_is_found_before_the_training(new_project, kind, machine):
    project = new_project(machine, machine.roomy_bytes)
    command = f"{project.command_of(kind)} --fault save_memory --extra_mib {machine.roomy_bytes // MiB}"
    result = project.tune(command, only_split(kind), expect=3)
    assert (result["status"], result["as_given"]["phase"]) == ("nothing_fits", "save")


@pytest.mark.parametrize(("check", "error"), [("eval", "no such metric"), ("save", "no such tokenizer")])
@every_loop("lightning-cpu", machines=[CPU])
def test_an_error_in_evaluation_or_saving_is_quoted_and_not_called_checked(new_project, kind, machine, check, error):
    project = new_project(machine, machine.roomy_bytes)
    result = project.tune(f"{project.command_of(kind)} --fault {check}_error", only_split(kind, micro_batch=16))
    assert error in result["unchecked"][check]
    assert ("eval" in result["checked"], "save" in result["checked"]) == (check == "save", False)


@every_loop("ddp-cpu", machines=[CPU])
def test_its_own_upload_reaches_no_server(new_project, server, kind, machine):
    project = new_project(machine, machine.roomy_bytes)
    command = f"{project.command_of(kind)} --fault uploads --url {server.url}"
    result = project.tune(command, only_split(kind, micro_batch=16))
    assert f"tried to reach {server.url.removeprefix('http://')}" in result["unchecked"]["save"]
    assert server.uploads == []
    project.run(f"result/run.sh {'' if kind == 'lightning' else '--updates 3'}")
    assert set(server.uploads) == {b"weights"}
