"""The contract that every registered launcher keeps. tests/cuda/test_knobs.py runs each for real."""

import argparse
from dataclasses import replace

import pytest

from autofit.config.argv import canonical
from autofit.engines import ENGINES
from autofit.job import unlaunched
from autofit.launchers import LAUNCHERS, named_by
from autofit.launchers.accelerate import Accelerate
from autofit.launchers.base import Rendezvous
from autofit.launchers.torchrun import Torchrun

# Each way in which a launcher says that it is started, with no options.
PLAIN = [f"{name} t.py" for launcher in LAUNCHERS for name in launcher.names]
PLAIN += [f"python -m {module} t.py" for launcher in LAUNCHERS for module in launcher.modules]
# Command, and its ranks on a machine of four GPUs.
LAUNCHES = {
    "accelerate launch t.py": 4,
    "accelerate launch --multi-gpu --num_processes=2 --mixed_precision bf16 t.py": 2,
    "accelerate launch --config_file a.yaml -m package.module": 3,
    "python -u -m accelerate.commands.launch --num_processes 1 t.py": 1,
    "torchrun --nproc-per-node gpu t.py": 4,
    "torchrun --rdzv_backend c10d --rdzv_endpoint localhost:29400 --nproc_per_node=2 t.py": 2,
    "python -m torch.distributed.run --nproc_per_node 2 -m package.module": 2,
    "deepspeed --num_gpus 2 t.py": 2,
    "deepspeed --include localhost:0,2,3 --module package.module": 3,
    "python -u t.py": 1,
}
# The second of two launchers, which meet at first:23456. A bare interpreter has that from its variables.
ON_TWO_NODES = [
    "accelerate launch --num_machines 2 --num_processes 2 --machine_rank 1 --main_process_ip first "
    "--main_process_port 23456 t.py",
    "torchrun --nnodes 2 --node_rank 1 --master_addr first --master_port 23456 t.py",
    "deepspeed --hostfile hosts --no_ssh --node_rank 1 --master_port 23456 t.py",
    "python t.py",
]
ARGUMENTS = ["--per_device_train_batch_size", "8", "--gradient_accumulation_steps", "1", "--num_processes", "9"]


@pytest.fixture(params=dict.fromkeys([*PLAIN, *LAUNCHES]))
def job(request, desk):
    desk.file("a.yaml", "distributed_type: MULTI_GPU\nnum_processes: 3\n")
    return desk.job(f"{request.param} {' '.join(ARGUMENTS)}")


def test_each_has_a_command_here_and_the_name_that_fingerprints_hold():
    assert {named_by(line.split()) for line in LAUNCHES} == set(LAUNCHERS)
    assert {named_by(line.split()) for line in ON_TWO_NODES} == set(LAUNCHERS)
    assert {"Accelerate", "Torchrun", "DeepSpeed", "Python"} <= {launcher.__name__ for launcher in LAUNCHERS}


@pytest.mark.parametrize(("line", "ranks"), LAUNCHES.items())
def test_it_counts_the_ranks(desk, line, ranks):
    desk.file("a.yaml", "distributed_type: MULTI_GPU\nnum_processes: 3\n")
    assert desk.job(line).world_size(4) == ranks


def test_it_finds_the_script(job):
    assert job.target in ("t.py", "package.module")
    assert job.arguments == ARGUMENTS
    assert job.rendezvous.launchers == 1


def test_it_warns_of_its_own_option_after_the_script(job, desk):
    for option in named_by(job.command).launcher_only:
        warnings = desk.job(f"{' '.join(job.command)} --{option} 2").warnings
        assert any(warning.message.startswith(f"--{option} comes after") for warning in warnings)


@pytest.mark.parametrize("line", ON_TWO_NODES)
def test_it_reads_its_rendezvous_and_takes_another(desk, line):
    desk.file("hosts", "first slots=1\nsecond slots=1\n")
    if line.startswith("python"):
        desk.env.update(WORLD_SIZE="2", RANK="1", MASTER_ADDR="first", MASTER_PORT="23456")
    job = desk.job(line)
    assert job.rendezvous == Rendezvous(launchers=2, rank="1", address="first", port="23456")
    assert job.world_size(1) == 2
    other = replace(job.rendezvous, rank="0", address="elsewhere", port="45678")
    assert desk.reread(job.as_given(rendezvous=other)).rendezvous == other


def test_unchanged_it_is_the_same_command(job):
    assert job.as_given().command == job.command


def test_a_port_is_given_before_the_script_or_not_needed(job):
    command = job.as_given(port=45678).command
    assert command[-len(ARGUMENTS) - 1 :] == [job.target, *ARGUMENTS]
    assert ("45678" in " ".join(command)) == (job.command[1:3] != ["-u", "t.py"])


@pytest.mark.parametrize("sharding", [engine.shardings[0] for engine in ENGINES])
def test_it_stays_the_launcher_and_carries_any_engine(job, desk, sharding):
    ranks = job.world_size(4)
    again = desk.reread(desk.write(job, ranks=ranks, sharding=sharding))
    assert named_by(again.command) is named_by(job.command)
    assert (again.world_size(4), unlaunched.read(again).given.sharding) == (ranks, sharding)


def accelerates_parser():
    from accelerate.commands.launch import launch_command_parser

    return launch_command_parser()


def torchruns_parser():
    from torch.distributed.run import get_args_parser

    return get_args_parser()


@pytest.mark.parametrize(("launcher", "parser"), [(Accelerate, accelerates_parser), (Torchrun, torchruns_parser)])
def test_the_table_of_valueless_options_agrees_with_the_real_parser(launcher, parser):
    listed = set(map(canonical, launcher.valueless))
    for action in parser()._actions:
        for name in action.option_strings:
            assert action.nargs in (0, None, argparse.REMAINDER)
            assert (canonical(name) in listed) == (action.nargs == 0), name
