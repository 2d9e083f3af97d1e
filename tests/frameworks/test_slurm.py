"""Each framework's own command, from `autofit sbatch` to trained weights, on the two-node SLURM."""

import json
import os

import pytest

from tests.cuda.jobs import pins
from tests.frameworks.conftest import REFERENCE
from tests.frameworks.jobs import COMMANDS, saved_weights, write_job
from tests.project import ROOT
from tests.slurm.conftest import on_cluster  # noqa: F401
from tests.slurm.test_placements import assert_holds_anywhere, result_of

pytestmark = pytest.mark.slow

# As it is left from another cluster.
STALE = """\
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config: {zero_stage: 2, deepspeed_multinode_launcher: pdsh, deepspeed_hostfile: /gone/hostfile}
mixed_precision: bf16
num_machines: 4
num_processes: 32
machine_rank: 0
main_process_ip: head-node.invalid
main_process_port: 29500
"""
JOBS = {
    **{framework: (framework, command, "none") for framework, command in COMMANDS.items()},
    "axolotl-torchrun": ("axolotl", "axolotl train job.yaml --launcher torchrun -- --standalone", "none"),
    "trl-accelerate-zero2": ("trl", "trl sft --config job.yaml --accelerate_config stale.yaml", "zero2"),
}


@pytest.mark.parametrize(("framework", "command", "sharding"), JOBS.values(), ids=JOBS)
def test_the_script_tunes_and_trains_on_two_nodes(on_cluster, tmp_path, framework, command, sharding):  # noqa: F811
    project = on_cluster(gib=16)
    stack = ROOT / f".venv-{framework}"
    project.env |= {
        "PATH": f"{os.defpath}:/usr/sbin",  # the script must activate the framework's environment
        "HF_HOME": str(tmp_path / "cache"),
        "TORCH_EXTENSIONS_DIR": str(ROOT / "build" / "extensions"),
        "AXOLOTL_DO_NOT_TRACK": "1",
        "NOGPU_REAL_MIB": "0.25",
    }
    project.run([stack / "bin/python", REFERENCE / "prepare.py", "mistral", "--longest", "512", "--small"])
    write_job(project, framework)
    project.write("stale.yaml", STALE)
    options = project.own(pins(checkpointing="on", allocator=None, micro_batch=2, eval_batch=2, sharding=sharding))
    job = project.from_template(f"-N2 --gres gpu:1 -p main --activate {stack} {options} -- {command}")
    output = project.finish(job, seconds=1200)

    result = result_of(project)
    assert (result["nodes"], result["world_size"], result["global_batch"]) == (2, 2, 8)
    assert (result["knobs"]["micro_batch"], result["knobs"]["sharding"]) == (2, sharding)
    assert output.count("starting the training") == 1
    assert any("lora_A" in name for name in saved_weights(project))
    state = json.loads(project.read("output/checkpoint-2/trainer_state.json"))
    assert (state["global_step"], state["train_batch_size"]) == (2, 2)
    assert len(list(project.path.glob("output/checkpoint-2/rng_state_*.pth"))) == 2  # one from each rank
    assert_holds_anywhere(project, job)
