"""A user's project on a two-node SLURM, each node with emulated cards of its own."""

import contextlib
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.emulator.cards import emulated_cards
from tests.project import JOBS, wait_until
from tests.recovery.project import LateProject
from tests.slurm.cluster import two_nodes

HEADER = "#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=1 --gres=gpu:1 --mem=12G --time=60 --open-mode=append\n"


class OnCluster(LateProject):
    def __init__(self, path, cluster, cards, signals):
        self.signals = signals
        env = {**cards[0].env, "SLURM_CONF": cluster.env["SLURM_CONF"], "SIGNALS": str(self.signals)}
        env["NOGPU_FABRIC"] = env["NOGPU_STATE"]
        del env["MASTER_ADDR"]
        super().__init__(path, env)
        shutil.copy(JOBS / "wide.py", path)
        self.cluster, self.cards = cluster, cards

    def own(self, options=""):
        """autofit's options, for a batch script."""
        return f"--out result --scratch {shlex.quote(str(self.scratch))} {options}"

    def sbatch(self, *words, cwd=None, **env):
        return self.cluster.ask("sbatch", "--parsable", *words, cwd=cwd or self.path, env={**self.env, **env}).strip()

    def submit(self, body, *options, cwd=None, **env):
        script = self.path.parent / "job.sbatch"
        script.write_text(f"{HEADER}{body}\n")
        return self.sbatch(*options, script, cwd=cwd, **env)

    def from_template(self, line):
        script = self.run([self._python, "-m", "autofit", "sbatch", "--mem", "12G", *shlex.split(line)]).out
        self.write("job.sbatch", script)
        return self.sbatch("job.sbatch")

    def finish(self, job, state="COMPLETED", status=0, cwd=None, seconds=300):
        """Gives its output."""
        ended = self.cluster.wait(job, seconds)
        paths = sorted((cwd or self.path).glob(f"slurm-{job}*.out"))
        output = "".join(path.read_text(errors="replace") for path in paths)  # nodes cut into each other's characters
        assert (ended[0], status and ended[1]) == (state, status), output[-6000:]
        return output

    @contextlib.contextmanager
    def paused_in(self, place, job_id):
        """For wide.py: the block runs while both ranks stand still in `trial-N` or in `training`."""
        gate = self.signals / f"pause-{place}"
        gate.touch()
        job = job_id()
        wait_until(lambda: len(list(self.signals.glob("paused-*"))) == 2 or self._has_ended(job), 150, every=0.3)
        assert not self._has_ended(job), self.read(f"slurm-{job}.out")[-6000:]
        try:
            yield job
        finally:
            for path in self.signals.iterdir():
                path.unlink()

    def _has_ended(self, job):
        return self.cluster.field(job, "JobState")[0] not in ("PENDING", "RUNNING", "COMPLETING")


@pytest.fixture
def on_cluster(tmp_path):
    """on_cluster(gpus, gib) gives the project. `gib` may be a pair, for nodes that differ."""
    with contextlib.ExitStack() as exits:

        def make(gpus=1, gib=8):
            sizes = gib if isinstance(gib, tuple) else (gib, gib)
            cards = [exits.enter_context(emulated_cards(gpus, size)) for size in sizes]
            own = [{name: node.env[name] for name in ("NOGPU_STATE", "NOGPU_MEMORY_GIB")} for node in cards]
            # A trial's writes are real only in /dev/shm.
            signals = Path(exits.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            project = OnCluster(tmp_path / "my project", exits.enter_context(two_nodes(gpus, own)), cards, signals)
            exits.callback(project.assert_nothing_left, within=10)
            return project

        yield make
