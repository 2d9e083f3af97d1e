"""The sandbox on several nodes, which share one view of the project."""

import json

from autofit.hardware.node import free_port
from tests.cuda.jobs import pins
from tests.cuda.test_sandbox import preparations, write_job
from tests.promises.test_sandbox import need
from tests.slurm.test_without_slurm import nodes  # noqa: F401


def test_what_the_first_rank_prepares_reaches_the_other_node_and_never_the_user(nodes):  # noqa: F811
    need("landlock")
    project = nodes[0]
    write_job(project)
    before = project.files()
    launcher = f"torchrun --nnodes 2 --node_rank {{}} --master_addr 127.0.0.1 --master_port {free_port()}"
    line = f"tune {pins(micro_batch=2)} -- {launcher} job.py"
    with nodes[1].start(line.format(1)) as second:
        result = project.autofit(line.format(0)).result
        second.communicate(timeout=60)
    assert (result["status"], second.returncode) == ("vetted", 0)
    assert project.files() == before and not (project.path / "result/cache/sandbox").exists()
    assert json.loads(project.read("result/trials/1/task-1/plan.json"))["sandbox"]["tier"] == "landlock"
    first, *later = preparations(project)
    assert first and later and not any(later)
