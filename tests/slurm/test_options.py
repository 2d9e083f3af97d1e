"""What SLURM itself makes of the options in a script from `autofit sbatch`."""

import gzip
import os
import re
import shlex
import subprocess

from autofit.cli.main import main
from autofit.cluster.batch import directives

# With what each task then has: the launcher's ranks on the node, its CPUs, and the node's memory in MiB.
CASES = {
    "-N2 -G2 -pmain -J 'a b#c' --mail-type END -t 5": ["1 8 61440"] * 2,
    "-N 2 --gres=gpu:2 --export=NONE": ["2 16 122880"] * 2,
    "--nodes=2 --gpus-per-node 1 --cpus-per-gpu 3 --mem-per-cpu 1G": ["1 3 "] * 2,
    "-n2 --gpus-per-task 1 --mem-per-gpu 2G": ["1 8 "] * 2,
    "-w gpu-alpha,gpu-beta --gres gpu:1 -c2 --mem 1G": ["1 2 1024"] * 2,
    "-N2 --gres gpu:1 --exclusive": ["1 32 "] * 2,
    "--gpus 2 --nice": ["2 16 122880"],
}
TELLS = """#!/bin/bash
until [[ $1 == --nproc_per_node ]]; do shift; done
echo "$2 $SLURM_CPUS_ON_NODE ${SLURM_MEM_PER_NODE#0}"
"""


def put_in_autofits_place(project, script):
    project.write("venv/bin/activate", f"export PATH={shlex.quote(str(project.path))}/venv/bin:{os.defpath}")
    project.write("venv/bin/autofit", script)
    (project.path / "venv/bin/autofit").chmod(0o755)


def test_slurm_takes_the_scripts_and_gives_each_task_its_share(on_cluster, capfd):
    project = on_cluster(gpus=2)
    put_in_autofits_place(project, TELLS)
    jobs = {}
    for options in CASES:
        assert main(["sbatch", *shlex.split(options), "--activate", "venv", "--", "torchrun", "t.py"]) == 0
        project.write("job.sbatch", capfd.readouterr().out)
        jobs[options] = project.sbatch("job.sbatch")
    assert {options: project.finish(job).splitlines() for options, job in jobs.items()} == CASES
    assert "JobName=a b#c\n" in project.cluster.ask("scontrol", "show", "job", next(iter(jobs.values())))

    put_in_autofits_place(project, '#!/bin/sh\necho "$RANK of $WORLD_SIZE: $LOCAL_RANK in $CUDA_VISIBLE_DEVICES"\n')
    for options in ("-n4 --gpus-per-task 1", "--gres gpu:2", "-G4 --ntasks-per-gpu 1"):
        output = project.finish(project.from_template(f"-N2 {options} --activate venv -- python t.py"))
        assert sorted(output.splitlines()) == [f"{rank} of 4: {rank % 2} in 0,1" for rank in range(4)], options


def test_every_option_in_the_installed_manual_is_known_with_its_letter_and_its_kind_of_value():
    path = subprocess.check_output(["dpkg", "-L", "slurm-client"], text=True)
    with gzip.open(re.search(r"(?m)^.*/sbatch\.1\.gz$", path)[0], "rt") as file:
        manual = re.sub(r"\\f.|\\", "", file.read())
    listed = re.findall(r"(?m)^\.TP\n(?:-(\w), )?--([\w-]+)(\[?=)?", manual)
    assert len(listed) > 80
    kinds = {"=": directives.VALUED, "[=": directives.OPTIONAL, "": (*directives.SWITCHES, *directives.OPTIONAL)}
    for letter, name, value in listed:
        assert name == "help" or (name in kinds[value] and directives.SHORT.get(letter, name) == name), name
        assert name == "help" or not letter or letter in directives.SHORT


def test_the_second_job_is_queued_once_also_where_no_variable_is_exported(on_cluster):
    project = on_cluster()
    put_in_autofits_place(project, '#!/bin/sh\necho "$1"\n')
    job = int(project.from_template("--template tune_then_train -G2 --export=NONE --activate venv -- lmf train x.yaml"))
    assert project.finish(job).splitlines()[1:] == ["tune"] * 2
    assert project.finish(job + 1).splitlines() == ["launch"] * 2
