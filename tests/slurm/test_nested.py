"""A batch script that is submitted from within a step inherits that step's variables."""

import shlex
import sys

from autofit.config.editor import RenderedJob
from autofit.launchers.base import reference
from autofit.secrets.hiding import Secrets
from autofit.store import run_script
from tests.project import ROOT
from tests.slurm.cluster import NODES, two_nodes

TASKS = "import os; from autofit.hardware import slurm; print('tasks', slurm.step_tasks(os.environ))"


def test_a_script_that_a_step_submitted_is_no_step_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    count = f"PYTHONPATH={shlex.quote(str(ROOT))} {shlex.join([sys.executable, '-c', TASKS])}"
    command = ["sh", "-c", f'echo "rank $0 on $SLURMD_NODENAME, $({count})"', reference("NODE_RANK")]
    tasks = run_script.Tasks(count=2, srun=["--nodes=2", "--ntasks=2"])
    written = RenderedJob(command=command, environment={})
    (tmp_path / "run.sh").write_text(run_script.render(written, {}, tmp_path, Secrets([], {}), "", tasks))
    (tmp_path / "job.sh").write_text(f'#!/bin/sh\necho "step $SLURM_STEP_ID, $({count})"\nexec sh run.sh\n')
    submit = '[ "$SLURM_PROCID" != 1 ] || sbatch --parsable --nodes=2 --mem=1G --output=out job.sh'
    with two_nodes(1, [{}, {}]) as cluster:
        job = cluster.ask("srun", "--nodes=1", "--ntasks=3", "--mem=1G", "sh", "-c", submit).strip()
        assert cluster.wait(job, 60) == ("COMPLETED", 0), (tmp_path / "out").read_text()
    batch, *ranks = (tmp_path / "out").read_text().splitlines()
    assert batch in ("step 0, tasks 1", "step -5, tasks 1")
    assert sorted(ranks) == [f"rank {rank} on {node}, tasks 2" for rank, node in enumerate(NODES)]
