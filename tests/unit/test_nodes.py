"""Commands for several nodes: how they are read, written for any allocation, and entered from outside."""

import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autofit.cluster import wrappers
from autofit.core.errors import UsageError
from autofit.core.options import Options
from autofit.launchers import hostfile
from autofit.secrets.hiding import Secrets
from autofit.store import arrays, relatives, run_script
from autofit.tuning.context import Context

YAML = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 16\n"
# With the rank that each says, and its ranks in all.
SHAPES = {
    "accelerate launch --num_machines 2 --num_processes 16 --machine_rank 1 --main_process_ip HOST "
    "--main_process_port PORT t.py": "1",
    "accelerate launch --config_file a.yaml t.py": "1",
    "accelerate launch --num_machines 2 --num_processes 16 --rdzv_backend c10d --main_process_ip HOST "
    "--main_process_port PORT t.py": "0",
    "torchrun --nnodes 2 --nproc_per_node 8 --rdzv_backend c10d --rdzv_id JOB --rdzv_endpoint HOST:PORT t.py": None,
    "python -u -m torch.distributed.run --nnodes=2:2 --node-rank 1 --nproc-per-node 8 --master-addr HOST "
    "--master-port=PORT --local-addr HOST --role HOST: --log-dir logs/JOB t.py --run_name try-JOB": "1",
    "deepspeed --hostfile hosts-JOB --no_ssh --node_rank 1 --master_port PORT t.py": "1",
    "deepspeed -H hosts-JOB --exclude spare --master_port PORT t.py": "0",
    "axolotl train x.yaml --launcher torchrun -- --nnodes 2 --nproc_per_node 8 --rdzv_backend c10d --rdzv_id JOB "
    "--rdzv_endpoint HOST:PORT": None,
    "trl sft --config_file a.yaml": "1",
    "llamafactory-cli train x.yaml": "1",
}


def in_allocation(desk, line, host, port, job):
    def filled(text):
        return text.replace("HOST", host).replace("PORT", port).replace("JOB", job)

    desk.file("a.yaml", filled(YAML + "machine_rank: 1\nmain_process_ip: HOST\nmain_process_port: PORT\n"))
    spare = "spare slots=8\n" * ("spare" in line)
    desk.file(f"hosts-{job}", filled(f"\ufeff# ours\r\nHOST slots=8\r\n\r\n{spare}HOST-b slots=8\r\n"))
    desk.file("x.yaml", "output_dir: out\n")
    desk.env["SLURM_JOB_ID"] = job
    if "llamafactory" in line:
        desk.env.update(NNODES="2", NODE_RANK="1", MASTER_ADDR=host, MASTER_PORT=port)
        desk.env.update(FORCE_TORCHRUN="1", NPROC_PER_NODE="8")
    return desk.job(filled(line))


@pytest.mark.parametrize(("line", "rank"), SHAPES.items())
def test_each_shape_is_read_bound_afresh_and_written_for_any_allocation(desk, line, rank):
    job = in_allocation(desk, line, "host-7", "23456", "880011")
    rendezvous = job.rendezvous
    assert (rendezvous.launchers, rendezvous.rank, rendezvous.address) == (2, rank, "host-7")
    assert (rendezvous.port, job.world_size(None)) == ("23456", 16)
    trial = job.as_given(port=45678)
    said = " ".join([*trial.command, *trial.environment.values()])
    assert "45678" in said and "23456" not in said and "host-7" in said

    given = desk.write(job, ranks=16) and desk.problem.given
    written = job.write(given, desk.problem, desk.path / "out", rendezvous=rendezvous.anywhere())
    script = run_script.render(written, job.environment, desk.path, Secrets([], {}), "", run_script.Tasks(count=2))
    lasting = script + "".join(written.files.values())
    assert not [word for word in ("host-7", "23456", "880011", "\0") if word in lasting]
    assert written.files == job.write(given, desk.problem, desk.path / "out", port=45678).files

    here = Context(job, Options()).fingerprint(())
    assert Context(in_allocation(desk, line, "other-9", "31000", "990022"), Options()).fingerprint(()) == here


def test_run_sh_takes_the_rendezvous_from_where_it_runs_and_leaves_the_users_text_alone(desk):
    job = desk.job("torchrun --nnodes 2 --master_addr a --rdzv_id 1 t.py --note '${NODE_RANK}'")
    given = desk.write(job).folder and desk.problem.given
    written = job.write(given, desk.problem, desk.path / "out", rendezvous=job.rendezvous.anywhere())
    written.command[0] = "/not/on/this/machine/echo"
    desk.file("run.sh", run_script.render(written, desk.env, desk.path, Secrets([], {}), "", run_script.Tasks(count=2)))
    ran = subprocess.run("NODE_RANK=1 MASTER_ADDR=b sh run.sh", shell=True, capture_output=True, text=True)
    assert "--master_addr b --rdzv_id 0 --node_rank 1 --master_port 29500 t.py --note ${NODE_RANK}" in ran.stdout
    lacking = subprocess.run("MASTER_ADDR=b sh run.sh", shell=True, capture_output=True, text=True)
    assert lacking.returncode and "NODE_RANK: set it" in lacking.stderr


@pytest.mark.parametrize(
    ("hosts", "told"),
    [("a slots=8\nb SLOTS=8\n", "hosts:2: 'b SLOTS=8' is no host"), ("a slots=1\na slots=1\n", "a is listed twice")],
)
def test_a_bad_hostfile_is_refused_with_its_line(desk, hosts, told):
    desk.file("hosts", hosts)
    with pytest.raises(UsageError, match=told):
        desk.job("deepspeed --hostfile hosts t.py")


def test_the_cards_that_a_filter_picks_are_kept(desk):
    desk.file("hosts", "a slots=4\nb slots=4\nc slots=4\n")
    written = desk.write(desk.job("deepspeed --hostfile hosts --include c:1,3@a t.py"))
    assert written.files["hostfile"] == "node0 slots=4\nnode1 slots=4\n"
    assert "node0:0,1,2,3@node1:1,3" in written.command


@pytest.mark.parametrize(
    "line",
    [
        "srun HERE accelerate launch t.py --backend deepspeed",
        "srun -J deepspeed --label -N 2 -K1 --gres=gpu:8 HERE torchrun t.py",
        "srun -ul HERE python -u -m torch.distributed.run t.py",
        "srun conda run -n deepspeed HERE llamafactory-cli train x.yaml",
        "uv run --frozen HERE torchrun --no-python python t.py",
        "uv run --with deepspeed HERE accelerate launch t.py",
        "conda run -n deepspeed HERE python t.py",
        "env A=1 HERE python t.py",
        "srun bash -c 'source env.sh; python prep.py && A=\"b c\" HERE torchrun t.py 2>&1 | tee log'",
        "srun --wait 60 bash -lc '# torchrun\necho \"a; deepspeed b\"\nexec uv run HERE accelerate launch \\\n t.py'",
        "srun --container-image img.sqsh bash -c 'HERE axolotl train x.yml'",
        "srun apptainer exec --nv img.sif HERE torchrun t.py",
    ],
)
def test_autofit_goes_directly_before_the_launcher(line):
    program = "autofit" if "img" in line else f"{sys.executable} -m autofit"
    entered = wrappers.with_autofit(shlex.split(line.replace("HERE ", "")), ["launch", "--out=x"])
    assert entered == shlex.split(line.replace("HERE", f"{program} launch --out=x --"))


@pytest.mark.parametrize("line", ["srun ./train.sh", "srun bash -c '$LAUNCHER t.py'", "sh -c 'torchrun a; torchrun b'"])
def test_no_guess_is_made_at_the_launcher(line):
    assert wrappers.with_autofit(shlex.split(line), ["tune"]) is None


def test_tune_ends_a_shell_string_at_the_launcher():
    *_, script = wrappers.with_autofit(["sh", "-c", "cd x && A=1 uv run torchrun t.py && ./upload"], ["tune"])
    assert script == f"cd x && A=1 exec uv run {sys.executable} -m autofit tune -- torchrun t.py && ./upload"


def test_an_old_jobs_variables_in_deepspeed_env_are_not_passed_on(desk):
    desk.file(".deepspeed_env", "SLURM_JOB_ID=99\r\nCUDA_VISIBLE_DEVICES=3\r\nNCCL_DEBUG='WARN'\r\n\r\n")
    assert hostfile.variables({}) == {"NCCL_DEBUG": "WARN"}


def test_sruns_options_are_kept_unless_they_name_nodes():
    line = "srun -w n1,n2 --jobid 5 --gpus-per-task 1 -xn3 --exclude=n4 -l torchrun --nnodes 2"
    assert wrappers.lasting_srun_options(line.split()) == ["--gpus-per-task", "1", "-l"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.text("ab '\"\\;&|#$()\n-", max_size=12), max_size=3), st.text(max_size=10).filter(str.isprintable))
def test_quoted_text_in_a_shell_string_is_never_taken_for_the_launcher(texts, option):
    before = shlex.join(["echo", *(f"{text} torchrun" for text in texts)])
    *_, script = wrappers.with_autofit(["sh", "-c", f"{before}; torchrun t.py"], ["launch", option])
    assert script == f"{before}; {shlex.join([sys.executable, '-m', 'autofit', 'launch', option])} -- torchrun t.py"


def test_tasks_of_an_array_never_share_a_folder(tmp_path):
    out = tmp_path / "out"
    assert [arrays.own_folder(out, task, False) for task in (3, 1, 3, None)] == [out, out / "task-1", out, out]
    own = arrays.own_folder(out, 2, True)
    with_results = [out, out / "task-1", tmp_path / "out-task-5"]
    for folder in (own, *with_results):
        folder.mkdir(exist_ok=True)
        (folder / "result.json").touch()
    assert (own.name, relatives.of(out, own)) == ("out-task-2", with_results)
