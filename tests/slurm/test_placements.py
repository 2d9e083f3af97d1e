"""Tuning and training through sbatch, in each way that people launch. The templates are submitted as they print."""

import json
import re
import shutil

import pytest

from tests.cuda.jobs import TINY, pins
from tests.project import ROOT
from tests.slurm.cluster import NODES

FIRST = "export MASTER_ADDR=127.0.0.1 MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))\n"


def trained(project, folder="output", ranks=2):
    """What every rank has trained with."""
    ran = [json.loads(project.read(f"{folder}/rank-{rank}.json")) for rank in range(ranks)]
    assert ran == ran[:1] * ranks
    assert ran[0]["ranks"] == ranks
    return ran[0]


def result_of(project, folder="result"):
    result = json.loads(project.read(f"{folder}/result.json"))
    assert result["status"] == "vetted"
    return result


def assert_holds_anywhere(project, job):
    result = result_of(project)
    files = [project.path / "result/run.sh", *(project.path / "result/config").iterdir()]
    lasting = json.dumps([result[key] for key in ("command", "env", "fingerprint")])
    lasting += "".join(path.read_text() for path in files if not path.is_symlink())  # links lead to the user's own
    assert not re.findall("|".join([*NODES, job, str(20000 + int(job) % 10000), r"127\.0\.0\.1"]), lasting)


def test_inside_srun_with_ddp_and_out_of_memory_on_the_second_node_only(on_cluster):
    project = on_cluster(gib=(8, 1.75))
    job = project.from_template(f"--nodes 2 --gpus-per-node 1 {project.own(pins())} wide.py")
    output = project.finish(job)
    result = result_of(project)
    assert result["as_given"]["verdict"] == "device_oom"
    assert result["as_given"]["reason"].endswith(f"(rank 1 on {NODES[1]})")
    assert (result["nodes"], result["world_size"], result["global_batch"]) == (2, 2, 8)
    assert result["device_capacity_bytes"] < 1.75 * 2**30
    split = [result["knobs"]["micro_batch"], result["knobs"]["accumulation"]]
    assert trained(project)["split"] == split != [4, 1]
    lines = output.splitlines()
    assert re.match(r"autofit: tuning in result on 2 nodes, within 7\d min", lines[0]), output
    assert lines[1].startswith("autofit: expected cost") and "GPU-hours" in lines[1]
    assert output.count("trial 1:") == output.count("autofit: vetted") == output.count("starting the training") == 1
    assert_holds_anywhere(project, job)

    # A colleague's copy, in another allocation and without autofit.
    copy = shutil.copytree(project.path, project.path.parent / "colleague", ignore=shutil.ignore_patterns("output"))
    (copy / "autofit.py").write_text("raise ImportError('uninstalled')")
    project.finish(project.submit("result/run.sh", cwd=copy), cwd=copy)
    assert trained(project, "../colleague/output")["split"] == split


def test_inside_srun_with_fsdp_under_trainer_and_the_training_in_a_dependent_job(on_cluster):
    project = on_cluster()
    options = project.own(pins(sharding="fsdp_full", micro_batch=4))
    script = TINY.replace("--save_strategy no", "--save_steps 2")
    job = project.from_template(f"--template tune_then_train --gpus-per-node 1 {options} {script}")
    assert "starting the training" not in project.finish(job)
    assert {"save", "worst_batch"} <= set(result_of(project)["checked"])
    output = project.finish(str(int(job) + 1))
    assert "reusing the stored result" in output and "trial" not in output.partition("vetted")[0]
    assert '{"finished": 2, "global_batch": 16}' in output
    assert (project.path / "output/checkpoint-2/pytorch_model_fsdp.bin").exists()
    assert_holds_anywhere(project, job)


def test_around_srun_with_ddp_and_c10d_in_a_shell_string(on_cluster):
    project = on_cluster()
    launcher = (
        "torchrun --nnodes 2 --rdzv_backend c10d --rdzv_id $SLURM_JOB_ID --rdzv_endpoint $MASTER_ADDR:$MASTER_PORT"
    )
    command = f'CMD="cd . && {launcher} wide.py --output_dir out/$SLURM_JOB_ID 2>&1"\n'
    job = project.submit(
        f'{FIRST}{command}autofit launch {project.own(pins(micro_batch=2))} -- srun -K1 bash -c "$CMD"'
    )
    project.finish(job)
    assert trained(project, f"out/{job}")["split"] == [2, 2]
    assert "exec srun -K1 sh" in project.read("result/run.sh")
    assert_holds_anywhere(project, job)


def test_around_srun_with_zero_through_accelerate(on_cluster):
    project = on_cluster()
    config = "distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 2\nmachine_rank: 0\n"
    project.write("a.yaml", f"{config}compute_environment: LOCAL_MACHINE\nmain_process_ip: 127.0.0.1\n")
    launcher = "accelerate launch --config_file a.yaml --machine_rank $SLURM_NODEID"
    options = project.own(pins(sharding="zero2", micro_batch=4))
    job = project.submit(f"autofit launch {options} -- srun bash -c '{launcher} {TINY}'")
    assert '{"finished": 2, "global_batch": 16}' in project.finish(job)
    assert project.trials()[-1]["facts"]["knobs"]["sharding"] == "zero2"
    assert not (project.path / ".deepspeed_env").exists()
    assert_holds_anywhere(project, job)


@pytest.mark.parametrize("template", ["torchrun", "deepspeed"])
@pytest.mark.slow
def test_the_other_templates_for_several_nodes(on_cluster, template):
    project = on_cluster()
    job = project.from_template(f"--template {template} --gpus-per-node 1 {project.own(pins(micro_batch=2))} wide.py")
    project.finish(job)
    assert trained(project)["split"] == [2, 2]
    assert_holds_anywhere(project, job)


@pytest.mark.slow
def test_one_task_for_each_gpu(on_cluster):
    project = on_cluster(gpus=2)
    line = f"srun autofit launch {project.own(pins(micro_batch=2))} -- python wide.py --from_slurm"
    job = project.submit(FIRST + line, "--ntasks-per-node=2", "--gres=gpu:2")
    assert project.finish(job).count("autofit: vetted") == 1
    assert trained(project, ranks=4)["split"] == [2, 2]
    assert [result_of(project)[key] for key in ("nodes", "tasks", "global_batch")] == [2, 4, 16]
    assert_holds_anywhere(project, job)


@pytest.mark.slow
def test_the_tasks_of_an_array_each_have_a_result(on_cluster):
    project = on_cluster()
    line = f"--array 0-1 --gpus-per-node 1 {project.own(pins(micro_batch=2))} wide.py"
    script = project.run(f"autofit sbatch --mem 12G {line}").out
    own = "--output_dir out-$SLURM_ARRAY_TASK_ID --batch_size $((4 + 4 * SLURM_ARRAY_TASK_ID))"
    project.write("job.sbatch", script.replace('"$@"', f'"$@" {own}'))
    project.finish(project.sbatch("job.sbatch"))
    assert [trained(project, f"out-{task}", ranks=1)["split"] for task in (0, 1)] == [[2, 2], [2, 4]]
    results = [json.loads(path.read_text()) for path in project.path.glob("result/**/result.json")]
    assert sorted(result["global_batch"] for result in results) == [4, 8]


@pytest.mark.slow
def test_hybrid_sharding_on_two_nodes_of_two_cards(on_cluster):
    project = on_cluster(gpus=2)
    options = project.own(pins(sharding="fsdp_hybrid", micro_batch=4))
    job = project.from_template(f"--template torchrun --gpus-per-node 2 {options} {TINY}")
    assert '{"finished": 2, "global_batch": 32}' in project.finish(job)
    assert project.trials()[-1]["facts"]["knobs"]["sharding"] == "fsdp_hybrid"


@pytest.mark.parametrize(
    "command",
    [
        "python lightning_cli.py fit --config lightning.yaml --trainer.num_nodes 2 --data.tokens 16",
        pytest.param(
            "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:$MASTER_PORT plain_torch.py --tokens 16",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["lightning", "torch"],
)
def test_a_loop_of_the_scripts_own_evaluates_and_saves_on_two_nodes(on_cluster, command):
    project = on_cluster()
    shutil.copytree(ROOT / "examples/loops", project.path, dirs_exist_ok=True)
    project.finish(project.submit(f"{FIRST}srun autofit launch {project.own(pins(micro_batch=4))} -- {command}"))
    result = result_of(project)
    assert (result["nodes"], result["world_size"], result["knobs"]["micro_batch"]) == (2, 2, 4)
    assert {"eval", "save", "gradients"} <= set(result["checked"])
    assert [*project.path.glob("output/**/*.ckpt"), *project.path.glob("model.pt")]
