"""The main job on the oldest torch, transformers and accelerate that autofit supports."""

import json
import os
import re

import pytest

from autofit.core.workload import Workload
from autofit.predict import model
from autofit.predict.tracer.messages import StepSettings
from tests.cuda.jobs import pins
from tests.project import QUIET, ROOT, GiB, MiB

COMPILED = """
import accelerate, torch

def backend(graph, inputs):
    kind = "static" if all(isinstance(item, torch.Tensor) for item in inputs) else "dynamic"
    return lambda *args: print("kernels:", kind, flush=True) or graph(*args)

loss_of = torch.compile(lambda logits: logits.square().mean(), backend=backend)
accelerator = accelerate.Accelerator()
model = torch.nn.Sequential(torch.nn.Embedding(128, 32), torch.nn.Linear(32, 128))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(128, (1024, 512))]
loader = torch.utils.data.DataLoader(rows, batch_size=8)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for batch in loader:
    accelerator.backward(loss_of(model(batch["input_ids"])))
    optimizer.step()
    optimizer.zero_grad()
"""
TINY = f"tiny.py {QUIET} --max_steps 2 --use_cpu true --per_device_train_batch_size 16"


def test_the_example_goes_from_not_fitting_to_trained_on_the_oldest_torch(project_in):
    project = project_in("oldest", gib=None)
    job = "train.py --config config.yaml --max_length 64 --max_steps 2 --eval_steps 2"
    limit = 60 * MiB
    result = project.autofit(f"tune --memory-limit 60MiB --pin checkpointing=off --pin micro_batch=8 {job}").result
    versions = [result["fingerprint"][name] for name in ("torch", "transformers", "accelerate")]
    assert versions == ["2.4.0", "4.46.0", "1.0.0"]
    assert (result["status"], result["as_given"]["verdict"], result["global_batch"]) == ("vetted", "over_limit", 32)
    assert {"worst_batch", "eval", "save", "gradients"} <= set(result["checked"])

    _, peak = project.run_counting_tensors([project.path / "result/run.sh"], limit)
    assert peak == pytest.approx(result["peak_device_bytes"], rel=0.1)
    assert json.loads(project.read("output/trainer_state.json"))["global_step"] == 2


@pytest.mark.slow
def test_a_compiled_job_is_timed_with_its_own_static_kernels(project_in):
    project = project_in("oldest", gib=None)
    project.write("compiled.py", COMPILED)
    trial = project.autofit("tune compiled.py").result["confirmed_in_trial"]
    kinds = re.findall(r"kernels: (\w+)", project.read(f"result/trials/{trial}/log.txt"))
    assert kinds[-1] == "static"


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        "-- torchrun --standalone --nproc-per-node 2 loop.py --by-hand --per-gpu 9",
        f"-- torchrun --standalone --nproc-per-node 2 {TINY}",
        f"{TINY} --lora_rank 4",
    ],
    ids=["plain loop", "two ranks", "lora"],
)
def test_other_jobs_are_made_to_fit_on_the_oldest_torch(project_in, job):
    result = project_in("oldest", gib=None).autofit(f"tune --memory-limit 7MiB {job}").result
    assert (result["status"], result["as_given"]["verdict"]) == ("vetted", "over_limit")
    assert "gradients" in result["checked"]


@pytest.mark.slow
def test_a_model_is_traced_alike_on_the_oldest_torch_and_the_newest(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    switches = dict.fromkeys(("checkpointing", "reentrant", "chunked_loss", "fused_norms", "widened"), False)
    way = StepSettings(attention="masked", autocast=True, quantized=False, weight_bits=32, adapter_bits=32, **switches)
    traces = []
    for stack in ("oldest", "oldest-cuda"):
        with model.opened(Workload(model=str(tmp_path)), f"{ROOT}/.venv-{stack}/bin/python", os.environ) as traced:
            traces.append(traced.trace(way))
            assert traced.failure is None
    assert traces[0].kept == pytest.approx(traces[1].kept, rel=0.01)


def test_the_example_goes_from_out_of_memory_to_trained_on_two_cards(project_in):
    project = project_in("oldest-cuda")
    job = "train.py --config config.yaml --max_steps 2 --eval_steps 2"
    options = f"--memory-limit 0.8GiB {pins(checkpointing=None, micro_batch='4,8')}"
    with project.cards.watch() as peaks:
        ran = project.autofit(f"launch {options} {job}")
    assert (ran.result["as_given"]["verdict"], ran.result["global_batch"]) == ("device_oom", 64)
    assert {"worst_batch", "eval", "save"} <= set(ran.result["checked"])
    assert ran.result["fingerprint"]["transformers"].startswith("4.46")
    assert 'finished: {"steps": 2' in ran.err
    assert max(peaks.cards) <= 0.8 * GiB
