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
from tests.project import cpu_environment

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
    "plain_torch.PlainTorchLoop": """
model.train()
for epoch in range(2):
    for number, batch in enumerate(loader, 1):
        (model(**batch)["loss"] / 2).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
""",
}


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
    done = subprocess.run([sys.executable, "train.py"], cwd=paths["job"], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    by_class = {}
    for event in EventReader(config.records).new():
        by_class.setdefault(type(event), []).append(event)
    return by_class, done.stdout


@pytest.mark.parametrize("loop", [*loops.LOOPS, "plain_torch.PlainTorchLoop"])
def test_every_loop_is_checked_measured_evaluated_and_saved(tmp_path, probe_copy, loop):
    if loop not in loops.LOOPS:
        shutil.copy(Path(__file__).with_name("plain_torch_loop.py"), probe_copy / "loops/plain_torch.py")
        with open(probe_copy / "loops/__init__.py", "a") as registry:
            registry.write(f"LOOPS += ({loop!r},)\n")
    (probe_copy / "knobs/workers.py").write_text("def read(loop): return loop.loader.num_workers\n")
    sweep = [SweepPoint(), SweepPoint(micro_batch=8, checkpointing=False)]
    seen, _ = launch(tmp_path, JOB + SCRIPTS[loop], settings=sweep, checks_loop=True, whole_job=True)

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
    assert peaks == [("load", 0), ("step", 4), ("step", 8), ("eval", 3), ("save", 0)]
    assert {timing.micro_batch for timing in seen[events.Timing]} == {4, 8}
    assert all(step.batches == 2 and step.seconds > 0 for timing in seen[events.Timing] for step in timing.steps)

    (evaluated,) = seen[events.Evaluated]
    (saved,) = seen[events.Saved]
    assert (evaluated.micro_batch, evaluated.unchecked, saved.fault, saved.unchecked) == (3, None, None, None)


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
