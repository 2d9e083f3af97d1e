"""Several nodes that were started by hand, or from a hostfile."""

import contextlib
import json
import shutil

import pytest

from autofit.hardware.node import free_port
from tests.cuda.jobs import pins
from tests.emulator.cards import emulated_cards
from tests.project import JOBS, Project
from tests.slurm.test_placements import trained


@pytest.fixture
def nodes(tmp_path):
    """One project, as each of two machines sees it."""
    with contextlib.ExitStack() as exits:
        cards = [exits.enter_context(emulated_cards(1, gib)) for gib in (8, 1.75)]
        fabric = {"NOGPU_FABRIC": cards[0].env["NOGPU_STATE"]}
        projects = [Project(tmp_path / "my project", node.env | fabric) for node in cards]
        shutil.copy(JOBS / "wide.py", projects[0].path)
        yield projects
        for project in projects:
            project.assert_nothing_left(within=10)


@pytest.mark.slow
def test_each_node_with_an_accelerate_config_of_its_own(nodes):
    port = free_port()
    common = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 2\n"
    for rank, node in enumerate(nodes):
        own = f"machine_rank: {rank}\nmain_process_ip: 127.0.0.1\nmain_process_port: {port}\n"
        node.write(f"node{rank}.yaml", common + own)
    line = f"launch {pins(micro_batch=2)} --config_file node{{}}.yaml wide.py"
    with nodes[1].start(line.format(1)) as second:
        first = nodes[0].autofit(line.format(0))
        out, err = second.communicate(timeout=60)
    assert (second.returncode, out) == (0, "") and "autofit" not in err
    assert "warning" not in first.err.partition("starting the training")[0]
    assert first.result["as_given"]["verdict"] == "device_oom"
    assert trained(nodes[0])["split"] == [2, 2]


@pytest.mark.slow
def test_a_hostfile_from_the_first_node(nodes):
    """In place of sshd, each host's command is run here, with only what a login would give it."""
    project, port = nodes[0], free_port()
    logins = {
        f"host{rank}": {**node.env, "TEST_PROJECT": project.env["TEST_PROJECT"]} for rank, node in enumerate(nodes)
    }
    project.write("../bin/logins.json", json.dumps(logins))
    login = "json.load(open(os.path.dirname(__file__) + '/logins.json'))[sys.argv[-2]]"
    project.write(
        "../bin/ssh",
        f"#!/usr/bin/env python\nimport json, os, sys\nenv = {login}\n"
        "os.chdir('/')\nos.execve('/bin/sh', ['sh', '-c', sys.argv[-1]], env)\n",
    )
    (project.path.parent / "bin/ssh").chmod(0o755)
    project.write("hosts", "host0 slots=1\nhost1 slots=1\n")
    project.write(".deepspeed_env", "ACCELERATE_MIXED_PRECISION=bf16\n")
    job = f"deepspeed --hostfile hosts --master_addr 127.0.0.1 --master_port {port} wide.py"
    path = f"{project.path.parent / 'bin'}:{project.env['PATH']}"
    result = project.autofit(f"launch {pins(micro_batch=2)} -- {job}", PATH=path).result
    assert (result["as_given"]["verdict"], result["facts"]["mixed_precision"]) == ("device_oom", "bf16")
    assert trained(project)["split"] == [2, 2]
