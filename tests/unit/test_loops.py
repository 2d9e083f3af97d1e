"""The contract of a TrainingLoop: one real launch of the same small job under each kind of loop."""

import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from autofit import probe
from autofit.probe import events, loops, patching
from autofit.probe.config import CONFIG_VARIABLE, Confinement, ProbeConfig, SweepPoint
from autofit.run.trial.records import EventReader
from tests.project import cpu_environment, wait_until

# Two epochs of 64 updates, each of two batches of 4.
JOB = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1, bias=False)
        torch.nn.init.ones_(self.layer.weight)

    def forward(self, inputs, labels):
        temporary = torch.ones(len(inputs), 2**18)  # 1 MiB for each sample
        return {"loss": (self.layer(inputs) - labels).square().mean() * temporary[0, 0]}

model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
rows = [{"inputs": torch.ones(4), "labels": torch.ones(1)}] * 512
loader = torch.utils.data.DataLoader(rows, batch_size=4)
held_out = torch.utils.data.DataLoader(rows, batch_size=3)
"""
SCRIPTS = {
    "accelerate.AccelerateLoop": """
import accelerate
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, loader, held_out)
for epoch in range(2):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
""",
    "trainer.TrainerLoop": """
import transformers
arguments = transformers.TrainingArguments(
    "output", per_device_train_batch_size=4, per_device_eval_batch_size=3, gradient_accumulation_steps=2,
    num_train_epochs=2, lr_scheduler_type="constant", max_grad_norm=0, use_cpu=True, disable_tqdm=True,
)
transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, optimizers=(optimizer, None)).train()
""",
    "plain.TorchLoop": """
for epoch in range(2):
    for number, batch in enumerate(loader, 1):
        (model(**batch)["loss"] / 2).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
""",
    "lightning.LightningLoop": """
import lightning
class Module(lightning.LightningModule):
    def training_step(self, batch): return self.model(**batch)["loss"]
    def validation_step(self, batch): self.model(**batch)
    def configure_optimizers(self): return optimizer
module = Module()
module.model = model
lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, logger=False).fit(module, loader, held_out)
""",
    "fabric.FabricLoop": """
import lightning
fabric = lightning.Fabric()
model, optimizer = fabric.setup(model, optimizer)
for epoch in range(2):
    for number, batch in enumerate(fabric.setup_dataloaders(loader), 1):
        fabric.backward(model(**batch)["loss"] / 2)
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
""",
}
# Trainer has methods for this, and so has Lightning.
EVALUATE_AND_SAVE = """
model.eval()
with torch.no_grad():
    for batch in held_out:
        model(**batch)
torch.save(model.state_dict(), "model.pt")
"""


@pytest.fixture
def probe_copy(tmp_path):
    """The probe as a trial gets it."""
    copy = shutil.copytree(Path(probe.__file__).parent, tmp_path / "probe/_autofit_probe")
    (copy / "boot.py").rename(tmp_path / "probe/sitecustomize.py")
    return copy


def launch(folder, script, **options):
    """Gives the events, by their class, and what the script printed."""
    paths = {name: str(folder / name) for name in ("records", "scratch", "job")}
    for path in (*paths.values(), folder / "home/layers/0/upper"):
        os.makedirs(path, exist_ok=True)
    config = ProbeConfig(
        records=paths["records"],
        scratch=paths["scratch"],
        scan_cache=f"{paths['scratch']}/sizes",
        owner_pid=os.getpid(),
        sandbox=Confinement(home=str(folder / "home"), protected=[paths["job"]], writable=["/tmp", str(folder)]),
        **options,
    )
    config.save(str(folder / "plan.json"))
    (folder / "job/train.py").write_text(script)
    variables = {**cpu_environment(), CONFIG_VARIABLE: str(folder / "plan.json"), "PYTHONPATH": str(folder / "probe")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    reader = EventReader(config.records)
    by_class = {}
    with open(folder / "log", "w+") as log:
        job = subprocess.Popen([sys.executable, "train.py"], cwd=paths["job"], env=variables, stdout=log, stderr=log)

        def is_over():
            has_exited = job.poll() is not None
            for event in reader.new():
                by_class.setdefault(type(event), []).append(event)
            return has_exited or events.Done in by_class

        try:
            wait_until(is_over, 120)
            status = job.poll()
        finally:
            job.kill()  # a script that has run to its end waits for that
            job.wait()
    printed = (folder / "log").read_text()
    assert not status, printed
    return by_class, printed


# DeepSpeed is not installed here. tests/loops has it.
@pytest.mark.parametrize("loop", [loop for loop in loops.LOOPS if "deepspeed" not in loop])
def test_every_loop_is_checked_measured_evaluated_and_saved(tmp_path, probe_copy, loop):
    (probe_copy / "knobs/workers.py").write_text("def read(loop): return loop.loader.num_workers\n")
    sweep = [SweepPoint(), SweepPoint(micro_batch=8, checkpointing=False)]
    script = JOB + SCRIPTS[loop] + EVALUATE_AND_SAVE
    seen, _ = launch(tmp_path, script, settings=sweep, checks_loop=True, whole_job=True)
    assert events.Done in seen, seen.get(events.Unsupported)
    knobs = {name: value for event in seen[events.KnobsInForce] for name, value in event.knobs.items()}
    assert knobs.items() >= {"micro_batch": 4, "accumulation": 2, "sharding": "none", "workers": 0}.items()

    # The model gives 4 where the label is 1, so the loss is 9, and each of its 4 weights has a gradient of 6.
    for gradient in (*seen[events.Gradient], *seen[events.SplitGradient]):
        assert (gradient.loss, gradient.norm) == pytest.approx((9, 12))
    (training,) = seen[events.Training]
    assert (training.optimizer.rule, training.learning_rate, training.clipping) == ("sgd", 1e-3, 0)
    course = seen[events.Loop][-1]
    assert (course.stop, course.stop_understood, course.batches) == (128, True, 2)

    peaks = [(event.phase, round(event.held_bytes / 2**20)) for event in seen[events.Memory]]
    assert peaks[:3] == [("load", 0), ("step", 4), ("step", 8)]
    assert {peak for peak in peaks[3:] if peak[0] != "step"} == {("eval", 3), ("save", 0)}
    assert {timing.micro_batch for timing in seen[events.Timing]} == {4, 8}
    assert all(step.batches == 2 and step.seconds > 0 for timing in seen[events.Timing] for step in timing.steps)

    evaluated = seen[events.Evaluated][-1]
    saved = seen[events.Saved][-1]
    assert (evaluated.micro_batch, evaluated.unchecked, evaluated.partial) == (3, None, None)
    assert (saved.fault, saved.unchecked, saved.partial) == (None, None, None)


@pytest.mark.usefixtures("probe_copy")
def test_a_hook_without_a_target_is_named_and_the_job_cannot_hide_it(tmp_path):
    (tmp_path / "job/hydra/core").mkdir(parents=True)
    (tmp_path / "job/hydra/__init__.py").write_text("__version__ = '9.0'")
    (tmp_path / "job/hydra/core/utils.py").write_text("def run_job_under_another_name(): ...")
    seen, printed = launch(tmp_path, "try:\n    import hydra.core.utils\nexcept Exception:\n    print('caught')")
    (unsupported,) = seen[events.Unsupported]
    assert unsupported.reason == "autofit's probe needs hydra.core.utils.run_job, which hydra 9.0 does not have"
    assert (printed, seen.get(events.Failure)) == ("", None)


def test_a_hook_on_an_object_that_lacks_its_target_is_named_too():
    class OwnEncoder(json.JSONEncoder): ...

    with pytest.raises(patching.MissingHookError, match=r"needs json\.encoder\.JSONEncoder\.train, which json "):
        patching.around(OwnEncoder(), "train")(print)


@pytest.mark.usefixtures("probe_copy")
def test_the_probe_imports_no_library_and_leaves_a_projects_namesake_of_one_alone(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/tokenizers.py").write_text("")
    script = "import sys, tokenizers\nprint({'torch', 'numpy', 'accelerate', 'transformers'} & set(sys.modules))"
    seen, printed = launch(tmp_path, script)
    assert (printed, seen.get(events.Unsupported)) == ("set()\n", None)


def test_a_namesake_in_a_folder_that_only_sounds_like_site_packages_is_left_alone():
    module = types.ModuleType("wandb")
    module.__file__ = "/home/me/ml-packages/project/wandb.py"
    patching.require(module, "init")
    module.__file__ = "/usr/lib/python3/dist-packages/wandb/__init__.py"
    with pytest.raises(patching.MissingHookError, match=r"wandb\.init"):
        patching.require(module, "init")
