"""`autofit sbatch`. The templates are submitted in tests/slurm."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autofit.cli import arguments, sbatch_arguments
from autofit.cli.main import main
from autofit.cluster import templates
from autofit.cluster.batch import directives

ECHO = f"#!{sys.executable} -IS\nimport json, sys; print(json.dumps(sys.argv[1:]))\n"


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text("a '\"\\$`;*#!é\r\n\t{}()", max_size=8), min_size=1, max_size=4))
def test_a_users_text_reaches_the_job_as_it_was_typed(desk, words):
    desk.file("bin/autofit", ECHO)
    (desk.path / "bin/autofit").chmod(0o755)
    script = templates.fill("one_node", {"job-name": "a $(b) #c"}, {}, [f"--out={words[0]}"], ["t.py", *words])
    assert '#SBATCH --job-name="a $(b) #c"\n' in script and "\r" not in script
    path = {"PATH": f"{desk.path}/bin:{os.defpath}", "LC_ALL": "C.UTF-8"}
    ran = subprocess.run(["bash", "-c", script], env=path, capture_output=True, text=True, check=True)
    assert json.loads(ran.stdout) == ["launch", "--recover", "3", f"--out={words[0]}", "t.py", *words]


def test_options_of_both_kinds_may_be_mixed(desk, capfd):
    line = "sbatch --nodes 4 --allow cutoff --gpus-per-node=a100:8 --config_file a.yaml --account lab t.py --time 3"
    assert main(line.split()) == 0
    lines = capfd.readouterr().out.splitlines()
    wanted = ["#SBATCH --nodes=4", "#SBATCH --gres=gpu:a100:8", "#SBATCH --account=lab", "#SBATCH --time=08:00:00"]
    assert {*wanted, "options=(--allow=cutoff)", "set -- --config_file a.yaml t.py --time 3"} <= set(lines)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["--job-name", "a\nrm -r b"], "line breaks"),
        (["--gpu-mps", "t.py"], "goes to sbatch itself"),
        (["--partiton", "a", "t.py"], "did you mean --partition?"),
        (["--alow", "cutoff", "t.py"], "did you mean --allow?"),
        (["--mail", "END", "t.py"], "--mail-type or --mail-user"),
        (["-Z", "t.py"], "there is no option -Z"),
        (["-p"], "-p has no value"),
        (["-p", "-N2", "t.py"], "-p has no value"),
        (["--hold=yes"], "takes no value"),
        (["--wrap", "torchrun t.py"], "after --"),
        (["--mem", "1G", "--mem-per-gpu", "1G"], "--mem and --mem-per-gpu exclude each other"),
        (["-c4", "--cpus-per-gpu=4"], "exclude each other"),
        (["--gres=gpu:2", "--gpus-per-node=2"], "exclude each other"),
        (["--gres=gpu:0"], "asks for no GPU"),
        (["-N2", "-G3"], "give a multiple of 2"),
        (["-N2-4", "-G8"], "an open number of nodes"),
        (["-N2", "-G8", "--gres=gpu:2"], "is not 2 on each of 2 nodes"),
        (["-N2", "--ntasks-per-node=8", "t.py"], "would start the launcher 8 times"),
        (["--export=ALL,WANDB_API_KEY=0f3a9c1e7b5d2468ace013579bdf2468ace01357"], "holds a secret"),
        (["--image", "a.sif", "--container-image", "b"], "give one of them"),
        (["--image", "a.sif", "--bind", "/a:b"], "give a folder, or two"),
        (["--container-image", "a", "--container-writable"], "--container-option=--container-writable"),
        (["--template", "tune_then_train", "-W"], "would wait for the second"),
        (["--config_file", "a.yaml", "axolotl", "train", "x.yaml"], "a launcher's go after its name"),
        (["--image", "a.sif", "--template", "deepspeed"], "needs the job"),
        (["--activate="], "is empty"),
        (["--", "srun", "-N2"], "no command"),
        (["--template", "torchrun", "--config_file", "a.yaml", "t.py"], "no launcher's option"),
        (["--nodes", "two"], "a whole number"),
        (["--time", "8h"], "08:00:00"),
        (["--template", "torchrn"], "did you mean torchrun?"),
        (["--template", "one_node", "--nodes", "2"], "is for one node"),
        (["--bind", "/data"], "there is no container"),
        (["--training-time", "60"], "no use for --training-time"),
        (["--pin", "shardng=zero3", "t.py"], "did you mean sharding?"),
        (["--nodes", "2", "--", "torchrun"], "names no script"),
    ],
)
def test_refusals(desk, capfd, words, told):
    assert main(["sbatch", *words]) == 2
    out, err = capfd.readouterr()
    assert not out and told in err


@pytest.fixture
def script(desk, capfd, monkeypatch):
    monkeypatch.setenv("HF_HOME", desk.env["HF_HOME"])

    def write(line):
        assert main(["sbatch", *shlex.split(line)]) == 0
        return capfd.readouterr().out

    return write


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("", "nodes=1 ntasks-per-node=1 gres=gpu:4 cpus-per-task=32 mem=240G"),
        ("-G1", "nodes=1 ntasks-per-node=1 gpus=1 cpus-per-task=8 mem=60G"),
        ("-N2 --gres gpu", "nodes=2 ntasks-per-node=1 gres=gpu cpus-per-task=8 mem=60G"),
        ("-N 2 -G h100:4", "nodes=2 ntasks-per-node=1 gpus=h100:4 gres=gpu:h100:2 cpus-per-task=16 mem=120G"),
        ("-G6 --gpus-per-node 2", "nodes=3 ntasks-per-node=1 gpus=6 gres=gpu:2 cpus-per-task=16 mem=120G"),
        ("--gres=disk:9 --gpus-per-node=2 -c3", "nodes=1 ntasks-per-node=1 gres=gpu:2,disk:9 cpus-per-task=3 mem=120G"),
        ("--gres=disk:9 --mem 1T", "nodes=1 ntasks-per-node=1 gres=gpu:4,disk:9 cpus-per-task=32 mem=1T"),
        ("-G2 --mem-per-gpu 9G --cpus-per-gpu 3", "nodes=1 ntasks-per-node=1 gpus=2 mem-per-gpu=9G cpus-per-gpu=3"),
        ("-n3 --gpus-per-task 2", "nodes=3 ntasks=3 ntasks-per-node=1 gpus-per-task=2 cpus-per-task=16 mem=120G"),
        ("--exclusive", "nodes=1 ntasks-per-node=1 gres=gpu:4 mem=0 exclusive"),
        ("--exclusive=user", "nodes=1 ntasks-per-node=1 gres=gpu:4 cpus-per-task=32 mem=240G exclusive=user"),
        ("-N2-4", "nodes=2-4 ntasks-per-node=1 gres=gpu:8 cpus-per-task=64 mem=480G"),
        ("-w a,b --gres=gpu:a:1,gpu:b", "nodelist=a,b ntasks-per-node=1 gres=gpu:a:1,gpu:b cpus-per-task=16 mem=120G"),
    ],
)
def test_cpus_and_memory_follow_the_gpus_unless_they_are_given(script, line, wanted):
    text = script(f"{line} t.py")
    always = {"job-name=finetune", "time=08:00:00", "open-mode=append"}
    assert sorted(re.findall(r"(?m)^#SBATCH --(.*)", text)) == sorted([*wanted.split(), *always])
    assert "\nset -- t.py\n" in text
    assert ("\nexec srun" in text) == ("nodes=1" not in wanted)


@pytest.mark.parametrize("name", templates.names())
def test_a_templates_own_resources_are_those_that_would_be_worked_out(script, name):
    assert script(f"--template {name}") == (templates.FOLDER / f"{name}.sbatch").read_text()


@pytest.mark.parametrize(
    ("line", "directive", "job"),
    [
        ("-q high t.py", "qos=high", "t.py"),
        ("-q t.py -q", None, "-q t.py -q"),
        ("--quiet t.py", None, "--quiet t.py"),
        ("--quiet -- python t.py", "quiet", "python t.py"),
        ("-m block:cyclic t.py", "distribution=block:cyclic", "t.py"),
        ("-m package.train", None, "-m package.train"),
        ("-t 30 --tee 3 t.py", "time=30", "--tee 3 t.py"),
        ("--out result --outp log t.py", "output=log", "t.py"),
        ("--mail-type=BEGIN --mail_type END t.py", "mail-type=BEGIN,END", "t.py"),
        ("-Hk t.py", "no-kill", "t.py"),
    ],
)
def test_options_that_several_programs_have(script, line, directive, job):
    text = script(line)
    added = set(re.findall(r"(?m)^#SBATCH --(.*)", text)) - set(re.findall(r"(?m)^#SBATCH --(.*)", script("")))
    assert added - {"hold"} == {directive} - {None}
    assert f"\nset -- {job}\n" in text


def test_every_switch_of_launch_is_passed_on(script):
    for switch in arguments._SWITCHES:
        for typed in (switch, f"--{switch[2:].replace('-', '_')}"):
            assert {f"options=({switch})", "#SBATCH --nodes=2"} <= set(script(f"{typed} -N2 t.py").splitlines())


@st.composite
def spelled_options(draw):
    """An option of sbatch's, and one of the ways to type it."""
    name = draw(st.sampled_from([name for name in directives.NAMES if name not in ("quiet", "distribution")]))
    letters = [letter for letter, long in directives.SHORT.items() if long == name]
    value = draw(st.text("ab1:,= /%", min_size=1, max_size=5).filter(lambda text: text[0] not in "=/"))
    if name in directives.SWITCHES or (name in directives.OPTIONAL and draw(st.booleans())):
        return (name, None), draw(st.sampled_from([[f"--{name}"], *([f"-{letter}"] for letter in letters)]))
    ways = [[f"--{name}={value}"], *([f"-{letter}{value}"] for letter in letters)]
    if name in directives.VALUED:
        ways += [[f"--{name}", value], *([f"-{letter}", value] for letter in letters)]
    return (name, value), draw(st.sampled_from(ways))


OTHERS = [["--allow", "cutoff"], ["--retune"], ["--config_file", "a.yaml"], ["--multi_gpu"], ["--out=x"]]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(spelled_options() | st.sampled_from(OTHERS).map(lambda words: (None, words)), max_size=6))
def test_each_option_reaches_its_reader_and_none_takes_the_script(typed):
    job = ["t.py", "-N", "2", "--mem=1"]
    split = sbatch_arguments.split([word for _, words in typed for word in words] + job)
    assert split.sbatch == [option for option, _ in typed if option]
    assert split.launch == [word for option, words in typed if not option for word in words] + job


SOUP = "-N -N2 2 0 -G -n -c --gres gpu:2 gpu: --gpus-per-task a:1,b:2 --exclusive --image -- t.py srun bash -c - = -D"


@settings(max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from([*SOUP.split(), "trl", "sft", "python", "env", "torchrun t.py", ""]), max_size=7))
def test_any_words_give_a_script_or_an_error_with_a_hint(desk, capfd, words):
    status = main(["sbatch", *words])
    out, err = capfd.readouterr()
    assert (status, out[:11]) == (0, "#!/bin/bash") or (status, out, "\nhint: " in err) == (2, "", True)


def bound(text):
    lists = (re.search(rf"(?m)^{name}=\((.*?)\)( +#.*)?$", text)[1] for name in ("inputs", "outputs"))
    return [sorted(shlex.split(listed)) for listed in lists]


def test_the_folders_that_a_command_and_its_configs_name_are_bound(desk, script, monkeypatch):
    top = desk.path
    for name in ("hub/blobs/1", "corpus/a.json", "linked/b.json", "indexed/c.json", "zero/ds.json", "shards/0.tar"):
        desk.file(name, "{}")
    desk.file("project/data/dataset_info.json", json.dumps({"c": {"file_name": f"{top}/indexed/c.json"}}))
    desk.file("hub/snapshot/config.json", "{}")
    (top / "hub/snapshot/weights").symlink_to("../blobs/1")
    (top / "project/more").symlink_to(top / "linked")
    desk.file(
        "project/x.yaml",
        "model: ${oc.env:TOP}/hub/snapshot\ndatasets: [{path: ../corpus/a.json}, {path: more}]\n"
        f"output_dir: {top}/runs/12:30/a\nshards: {top}/shards/*.tar\n"
        "template: /\nshell: /usr/bin/env\nname: org/model\n",
    )
    monkeypatch.setenv("TOP", str(top))
    line = f"-D project --image a.sif --bind ../extra --out {top}/results/a -- env HF_HOME={top}/caches/hf"
    inputs, outputs = bound(script(f"{line} /opt/conda/bin/lmf train x.yaml deepspeed={top}/zero/ds.json"))
    names = ["corpus", "extra", "hub/blobs", "hub/snapshot", "indexed", "linked", "shards", "zero"]
    assert inputs == [f"{top}/{name}" for name in names]
    assert outputs == [f"{top}/{name}" for name in ("caches", "results", "runs")]


def test_the_folders_in_a_shells_text_are_bound(script):
    text = script("--container-image a -- bash -c 'cd /code && /opt/bin/torchrun t.py --log_dir \"/my logs/a\" >x'")
    assert bound(text) == [["/code"], ["/my logs"]]


def test_a_path_under_one_of_the_users_mounts_is_not_the_hosts(script):
    text = script("--container-image a --container-mounts /big/x:/mnt:ro t.py --data /mnt/a --output_dir /mnt/b/c")
    assert bound(text) == [[], []]
    assert "\nmounts=/big/x:/mnt:ro\n" in text


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("-G16 t.py", "16 GPUs on one node; give --nodes"),
        ("-N2 --config_file a.yaml t.py", "warning: there is no file a.yaml"),
        ("--image a.sif t.py --output_dir /workspace/out/a", "add --bind FOLDER:/workspace/out"),
    ],
)
def test_what_would_fail_after_the_wait_in_the_queue_is_told_at_once(desk, capfd, monkeypatch, line, told):
    monkeypatch.setattr(os, "access", lambda path, mode: str(path) != "/")  # as for anyone but root
    assert main(["sbatch", *line.split()]) == 0
    assert told in capfd.readouterr().err
