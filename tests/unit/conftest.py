import shlex
import sys

import pytest

from autofit.core.facts import DeviceFacts, Facts, ModelFacts, TrainerFacts
from autofit.core.problem import Problem
from autofit.job.job import Job
from autofit.store.config_copies import put_on_disk

TRAINER_FIELDS = (
    *("output_dir", "learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "optim"),
    *("gradient_checkpointing", "deepspeed", "fsdp", "fsdp_config", "use_liger_kernel"),
)
MODEL = ModelFacts(parameters=10**8, trainable=10**8, hidden=1024, layers=8, layer_classes=("Block",))


class Desk:
    """A working folder in which jobs are read and written, and never run."""

    def __init__(self, path):
        self.path = path
        self.env = {"HF_HOME": str(path / "no-home")}

    def file(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def job(self, line, **mapped):
        words = shlex.split(line)
        return Job([sys.executable if words[0] == "python" else words[0], *words[1:]], self.env, mapped)

    def reread(self, written):
        return Job(written.command, written.environment, {})

    def write(self, job, *, own=None, flags=(), ranks=2, trainer=True, more=None, out="out", **knobs):
        """The job with these knobs, after a launch that found `own` in force."""
        own = {"micro_batch": 8, "accumulation": 1, **(own or {})}
        asked = TrainerFacts(
            fields=TRAINER_FIELDS,
            per_device_train_batch_size=own["micro_batch"],
            gradient_accumulation_steps=own["accumulation"],
            max_grad_norm=0.3,
        )
        device = DeviceFacts(device="cuda", world_size=ranks)
        facts = Facts(
            knobs=own, flags=flags, trainer=asked if trainer else None, device=device, model=MODEL, **more or {}
        )
        given = job.given(facts)
        packages = {"torch": "2.14.1", "accelerate": "1.16.0"}
        self.problem = Problem(given=given, facts=facts, constraints=job.constraints(facts, given), packages=packages)
        written = job.write(given.replace(**knobs), self.problem, self.path / out)
        put_on_disk(written)
        return written


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Desk(tmp_path)
    made.file("t.py", "")
    return made
