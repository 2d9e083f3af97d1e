"""Scripts of `autofit sbatch` are run with stand-ins for SLURM. What each task's launcher gets is read as a job."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from autofit import frameworks
from autofit.cli.main import main
from autofit.cluster import templates, wrappers
from autofit.config.argv import Argv
from autofit.core.errors import OutOfScopeError
from autofit.frameworks.base import Framework, FrameworkCommand
from autofit.job.job import Job

LAUNCHER = f"""#!{sys.executable} -IS
import json, os, sys
if "--hostfile" in sys.argv:  # the script removes it
    at = sys.argv.index("--hostfile") + 1
    open("hosts-kept", "w").write(open(sys.argv[at]).read())
    sys.argv[at] = "hosts-kept"
print(json.dumps([[os.path.basename(sys.argv[0]), *sys.argv[1:]], dict(os.environ)]))
"""
STAND_INS = {
    "scontrol": 'if [ "$2" = node ]; then echo NodeAddr=127.0.0.9; else seq -f "n%g" "$SLURM_NNODES"; fi',
    "squeue": "echo $SLURM_JOB_ID 4000000000",
    "srun": """while [ "${1#-}" != "$1" ]; do printf "%s " "$1" >>srun-options; shift; done
each=$((SLURM_NTASKS / SLURM_NNODES))
for task in $(seq 0 $((SLURM_NTASKS - 1))); do
  SLURM_PROCID=$task SLURM_NODEID=$((task / each)) SLURM_LOCALID=$((task % each)) "$@" || exit
done""",
    "autofit": """printf '%s\\0' "$@" >autofit-words
shift 3
[ "$1" = -- ] || exec accelerate launch "$@"
shift; exec "$@\"""",
    "uv": 'shift; exec "$@"',
    "conda": 'shift 3; exec "$@"',
}
LAUNCHERS = ("accelerate", "torchrun", "deepspeed", "python", "llamafactory-cli", "lmf", "axolotl", "trl", "sprout")
ACCELERATE = "compute_environment: LOCAL_MACHINE\ndistributed_type: {}\nnum_machines: {}\nnum_processes: {}\n"
FILES = {
    "x.yaml": "output_dir: out\n",
    "stale.yaml": ACCELERATE.format("MULTI_GPU", 4, 12) + "machine_rank: 3\nmain_process_ip: gone\ngpu_ids: '0,1,2'\n",
    "alone.yaml": ACCELERATE.format("'NO'", 1, 1),
    "zero.yaml": ACCELERATE.format("DEEPSPEED", 2, 4)
    + "deepspeed_config: {zero_stage: 2, deepspeed_multinode_launcher: pdsh, deepspeed_hostfile: hosts}\n",
    "hosts": "a slots=4\nb slots=4\nc slots=4\n",
    "trl.yaml": "nnodes: 4\nnode_rank: 3\nrdzv_backend: c10d\nrdzv_endpoint: gone:1\n",
}
COMMANDS = [
    "t.py --lr 1",
    "--num_machines 4 --machine_rank=0 --main-process-ip gone --rdzv_backend c10d --multi_gpu t.py",
    "--config_file stale.yaml t.py",
    "--config_file alone.yaml t.py",
    "--template torchrun t.py",
    "--template tune_then_train -- lmf train x.yaml",
    "-- accelerate launch --config_file zero.yaml t.py",
    "-- python -m accelerate.commands.launch --num_processes 2 -m package",
    "-- torchrun --standalone --nproc-per-node=gpu t.py",
    "-- torchrun --nnodes 1:4 --rdzv_backend c10d --rdzv_endpoint gone:1 t.py",
    "-- deepspeed --hostfile hosts --include a:0 t.py",
    "-- deepspeed --num_gpus 8 t.py",
    "-- llamafactory-cli train x.yaml a=b",
    "-- env NNODES=4 NODE_RANK=0 MIN_NNODES=1 MAX_NNODES=4 RDZV_ID=1 lmf train x.yaml",
    "llamafactory-cli train x.yaml",
    "-- axolotl train x.yaml",
    "-- axolotl train x.yaml --num-processes 8 --main-process-ip gone -- --config_file stale.yaml",
    "-- axolotl train x.yaml --launcher torchrun --node_rank 0 -- --nnodes 4 --rdzv_endpoint gone:1",
    "-- trl sft --config x.yaml",
    "-- trl sft --config x.yaml --accelerate_config zero.yaml --num_processes 8",
    "-- trl dpo --nproc_per_node 8",
    "-- trl sft --config trl.yaml",
    "-- uv run torchrun t.py",
    "-- conda run -n deepspeed llamafactory-cli train x.yaml",
    "-- env A=1 srun --label accelerate launch t.py",
    "-- bash -c 'cd . && NNODES=4 NODE_RANK=0 lmf train \"x.yaml\" 2>&1 | cat'",
    "-- srun -N4 bash -c 'T=t.py; exec uv run torchrun --nnodes $((2 * (1 + 1))) \\\n --node_rank $SLURM_PROCID t.py'",
    "-- sh -c 'deepspeed --num_nodes 4 t.py >/dev/stdout # --hostfile'",
]


@pytest.fixture
def tasks(desk, capfd, monkeypatch):
    """tasks(line) gives the command and the environment of each launcher that the script starts."""
    for name, text in {**dict.fromkeys(LAUNCHERS, LAUNCHER), **STAND_INS}.items():
        desk.file(f"bin/{name}", text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
        os.chmod(f"bin/{name}", 0o755)
    for name, text in FILES.items():
        desk.file(name, text)
    monkeypatch.setenv("HF_HOME", desk.env["HF_HOME"])

    def run(line, *arguments, **env):
        assert main(["sbatch", *shlex.split(line)]) == 0
        run.script, run.notes = capfd.readouterr()
        asked = dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=(?:gpu:)?(.*)", run.script))
        nodes = int(asked["nodes"])
        env |= {"SLURM_NNODES": str(nodes), "SLURM_NTASKS": str(nodes * int(asked["ntasks-per-node"]))}
        env |= {"SLURM_GPUS_ON_NODE": asked["gres"], "SLURM_JOB_ID": "4170007", "SLURM_NODEID": "0", "TUNED_BY": "1"}
        env |= {**desk.env, "PATH": f"{desk.path}/bin:{os.defpath}"}
        out = subprocess.check_output(["bash", "-c", run.script, "job.sbatch", *arguments], env=env, text=True)
        return [json.loads(said) for said in out.splitlines()]

    return run


@pytest.mark.parametrize(("nodes", "gpus"), [(3, 2), (2, 1), (1, 2)])
@pytest.mark.parametrize("command", COMMANDS)
def test_any_command_becomes_one_job_on_all_of_the_allocation(desk, tasks, command, nodes, gpus):
    started = tasks(f"-N{nodes} --gpus-per-node {gpus} {command}")
    assert len(started) == nodes
    for rank, (words, env) in enumerate(started):
        job = Job(words, env, {})
        rendezvous = job.rendezvous
        assert (rendezvous.launchers, job.world_size(gpus), rendezvous.hosts) == (nodes, nodes * gpus, ())
        assert not job.warnings and "gone" not in " ".join(words)
        if nodes > 1:
            assert (rendezvous.rank, rendezvous.address, rendezvous.port) == (str(rank), "127.0.0.9", "20007")
            assert rendezvous.ranks_itself == ("RDZV_ID" in command)
    own = (desk.path / "autofit-words").read_text().split("\0")[3:-1]
    if own[0] == "--" and wrappers.is_wrapped(own[1:]):
        assert wrappers.with_autofit(own[1:], ["launch"])
    assert not list(desk.path.glob(".hostfile*"))


@pytest.mark.parametrize("command", ["python t.py", "axolotl train x.yaml --launcher python", "uv run python t.py"])
def test_a_bare_interpreter_is_started_for_each_gpu_of_several_nodes(desk, tasks, command):
    jobs = [Job(*started, {}) for started in tasks(f"-N2 --gres=gpu:2 -- {command}")]
    ranks = [(job.rendezvous.launchers, job.rendezvous.rank, job.rendezvous.local_rank) for job in jobs]
    assert ranks == [(4, "0", "0"), (4, "1", "1"), (4, "2", "0"), (4, "3", "1")]
    assert "#SBATCH --cpus-per-task=8\n" in tasks.script
    assert [Job(*started, {}).world_size(2) for started in tasks(f"--gres=gpu:2 -- {command}")] == [1]
    assert [Job(*started, {}).world_size(2) for started in tasks(f"-n2 -N1 -- {command}")] == [2, 2]


def test_a_plugins_command_is_placed_too(tasks, monkeypatch):
    class Sprout(Framework):
        command = type("Command", (FrameworkCommand,), {"names": ("sprout",)})

    monkeypatch.setattr(frameworks, "load_plugins", lambda: frameworks.Plugins([Sprout], []))
    started = tasks("-N2 --gres=gpu:1 -- uv run sprout train x.yaml")
    assert [(env["RANK"], env["WORLD_SIZE"]) for _, env in started] == [("0", "2"), ("1", "2")]


@pytest.mark.parametrize(
    "command", ["-- trl grpo --config x.yaml", "-- axolotl train x.yaml --sweep x.yaml", "--use_megatron_lm t.py"]
)
def test_a_job_that_cannot_be_vetted_still_spans_the_nodes(tasks, command):
    for rank, (words, env) in enumerate(tasks(f"-N2 --gres=gpu:2 {command}")):
        assert f"--num_machines 2 --num_processes 4 --machine_rank {rank}" in " ".join(words)
        with pytest.raises(OutOfScopeError):
            Job(words, env, {})


def test_an_unknown_command_starts_on_each_node_with_the_usual_variables_and_a_note(desk, tasks):
    desk.file("train.sh", 'torchrun --nnodes "$NNODES" --node_rank "$NODE_RANK" t.py')
    assert [words[2:5:2] for words, _ in tasks("-N2 -- bash train.sh")] == [["2", "0"], ["2", "1"]]
    assert "must read NNODES, NODE_RANK" in tasks.notes
    desk.file("rank.sh", "python t.py")
    assert [env["RANK"] for _, env in tasks("-N2 -n4 -- bash rank.sh")] == ["0", "1", "2", "3"]


def test_an_srun_within_a_shells_text_is_not_started_on_each_node(tasks):
    started = tasks("-N2 -- bash -c 'srun torchrun --nnodes 2 t.py'")
    assert [words for words, _ in started] == [["torchrun", "--nnodes", "2", "t.py"]] * 2
    assert "an srun of its own" in tasks.notes


def test_the_users_srun_gives_its_resources_to_the_job_and_the_rest_to_the_step(desk, tasks):
    started = tasks("-p big -- srun -N 3 -p small --gres=gpu:2 --label --output=log '--comment=\"\\' torchrun t.py")
    comment = '--comment="\\'
    assert len(started) == 3
    assert {"#SBATCH --partition=big", "#SBATCH --gres=gpu:2"} <= set(tasks.script.splitlines())
    assert (desk.path / "srun-options").read_text().split() == [
        "--kill-on-bad-exit",
        "--label",
        "--output=log",
        comment,
    ]
    for_run_sh = json.loads(started[0][1]["AUTOFIT_SRUN_OPTIONS"])
    assert for_run_sh == ["--nodes=3", "--ntasks=3", "--cpu-bind=none", "--kill-on-bad-exit", "--label", comment]


@pytest.mark.parametrize(
    ("command", "nodes", "gpus"),
    [
        ("--config_file stale.yaml t.py", 4, 3),
        ("-- torchrun --nnodes 2 --nproc_per_node 3 t.py", 2, 3),
        ("-- deepspeed -H hosts t.py", 3, 4),
        ("-- env NNODES=2 NPROC_PER_NODE=1 lmf train x.yaml", 2, 1),
        ("-- axolotl train x.yaml --num-processes 2", 1, 2),
    ],
)
def test_the_jobs_own_numbers_count_unless_others_are_given(tasks, command, nodes, gpus):
    started = tasks(command)
    assert (len(started), Job(*started[0], {}).world_size(gpus), tasks.notes) == (nodes, nodes * gpus, "")
    tasks(f"-N5 {command}")
    assert f"the script trains on {5 * gpus}. The global batch changes" in tasks.notes


@pytest.mark.parametrize(
    ("line", "flag", "value"),
    [
        ("-N2 --gres=gpu:1 t.py", "--multi_gpu", True),
        ("-N2 --gres=gpu:2 --config_file alone.yaml t.py", "--multi_gpu", True),
        ("-N2 --gres=gpu:1 --config_file zero.yaml t.py", "--multi_gpu", False),
        ("-N1 --gres=gpu:1 --multi_gpu t.py", "--multi_gpu", False),
        ("-N2 --config_file stale.yaml t.py", "--gpu_ids", "all"),
        ("-N2 --config_file only-on-the-nodes.yaml t.py", "--deepspeed_multinode_launcher", "standard"),
    ],
)
def test_accelerate_is_kept_from_training_on_a_part_of_the_allocation(tasks, line, flag, value):
    use = Argv(tasks(line)[0][0]).find(flag)
    assert (use.value if isinstance(value, str) else use is not None) == value


@pytest.mark.parametrize("name", ["accelerate", "torchrun", "tune_then_train"])
def test_a_template_takes_its_script_from_sbatch(tasks, name):
    started = tasks(f"--template {name} --gres=gpu:2", "t.py", "--note", "a b")
    assert [Job(*one, {}).rendezvous.rank for one in started] == ["0", "1"]
    assert all(words[-3:] == ["t.py", "--note", "a b"] for words, _ in started)


TEXTS = ["a b", "$(touch made)", "`touch made`", "'\"\\", "x\ny\r", "~", "*", "", "é", "; touch made #"]


@pytest.mark.parametrize("command", ["", "-- uv run torchrun", "-- trl sft", "-- env A=1 lmf train"])
def test_a_users_text_stays_text_on_its_way_through_srun(desk, tasks, command):
    started = tasks(f"-N2 {command} t.py {shlex.join(TEXTS)}")
    assert all("\0".join(["t.py", *TEXTS]) in "\0".join(words) for words, _ in started)
    assert not (desk.path / "made").exists()


@pytest.mark.parametrize(
    "command",
    ["-- trl sft --hub_token KEY", "-- env HF_TOKEN=KEY lmf train", "-- bash -c 'torchrun t.py --hub_token KEY'"],
)
def test_a_secret_reaches_each_task_through_the_environment(tasks, monkeypatch, command):
    key = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3o"
    monkeypatch.setenv("HF_TOKEN", key)
    started = tasks(f"-N2 {command.replace('KEY', key)}", HF_TOKEN="at-run-time")
    assert key not in tasks.script
    assert all("at-run-time" in words or "lmf" in words for words, _ in started)


@pytest.mark.parametrize("nodes", [1, 2])
def test_modules_and_environments_are_set_up_in_order_before_the_job(desk, tasks, nodes):
    desk.file("my env/bin/activate", 'export STEPS="$STEPS venv"')
    desk.file("site.sh", 'export STEPS="$STEPS site:$#"')
    desk.file("bin/conda", """#!/bin/sh\necho 'conda() { export STEPS="$STEPS $1:$2"; }'\n""")
    module = {"BASH_FUNC_module%%": '() { export STEPS="$*"; }'}
    line = "--activate 'my env' --conda '$(x)' --source site.sh --module-load gcc/12,cuda --module-load nccl t.py"
    steps = [env["STEPS"] for _, env in tasks(f"-N{nodes} {line}", **module)]
    assert steps == ["load gcc/12 cuda nccl site:0 activate:$(x) venv"] * nodes


def test_each_template_has_a_place_for_the_setup():
    for name in templates.names():
        assert "\n# Load modules and activate" in templates.fill(name, {}, {}, [], [])
