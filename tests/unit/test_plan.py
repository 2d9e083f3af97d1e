"""The predictor and the plan. The tracer runs for real, on configs of real sizes."""

import dataclasses
import json
import random
import subprocess
import sys

import pytest

from autofit.cli.main import main
from autofit.core.errors import UsageError
from autofit.core.knobs import Candidate
from autofit.core.units import GiB
from autofit.core.workload import Workload
from autofit.hardware import catalog
from autofit.predict import model
from autofit.predict.predictor import Predictor
from autofit.predict.sizes import Hardware
from benchmarks.reference_plans import prepare
from tests.emulator.models import SHAPES

A100 = catalog.named("A100-80GB")


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    path = tmp_path_factory.mktemp("mistral") / "config.json"
    path.write_text(json.dumps({**SHAPES["mistral-7b"], "torch_dtype": "bfloat16"}))
    workload = Workload(model=str(path))
    with model.opened(workload, sys.executable, {}) as traced:
        yield Predictor(traced, workload, Candidate(micro_batch=1, accumulation=1))


def predicted(predictor, gpus=1, **knobs):
    usual = {"micro_batch": 1, "accumulation": 1, "cutoff": 4096, "checkpointing": "on", "attention": "flash"}
    return predictor.predict(Candidate(**usual | knobs), Hardware(card=A100, gpus=gpus, per_node=8))


def test_mistrals_weights_are_counted_and_a_short_step_holds_five_copies_of_them(mistral):
    assert mistral.model.shape.parameters == 7_241_732_096
    own = predicted(mistral, cutoff=128)
    assert (own.moment, own.allocated_bytes) == ("the optimizer step", pytest.approx(10 * 7_241_732_096, rel=0.001))
    assert sum(own.breakdown.values()) == own.allocated_bytes < own.needed_bytes <= own.device_bytes


def test_eager_attention_grows_with_the_square_and_no_number_of_gpus_shrinks_it(mistral):
    scores = [
        predicted(mistral, gpus, cutoff=cutoff, attention="eager", sharding="zero3").breakdown["attention"]
        for gpus, cutoff in ((8, 16384), (8, 32768), (128, 32768))
    ]
    assert scores[2] == scores[1] == 4 * scores[0] > 32 * 32768**2 * 4


@pytest.mark.parametrize("seed", range(12))
def test_more_work_never_needs_less_and_more_gpus_never_more(mistral, seed):
    dice = random.Random(seed)
    knobs = {
        "micro_batch": dice.randint(1, 8),
        "accumulation": dice.randint(1, 3),
        "cutoff": dice.randint(64, 9000),
        "sharding": dice.choice(["zero1", "zero2", "zero3", "fsdp_grad", "fsdp_full"]),
    }
    gpus = dice.choice([2, 4, 8])
    own = predicted(mistral, gpus, **knobs).allocated_bytes
    for knob in ("micro_batch", "accumulation", "cutoff"):
        assert predicted(mistral, gpus, **knobs | {knob: knobs[knob] + 1}).allocated_bytes >= own
    assert predicted(mistral, 2 * gpus, **knobs).allocated_bytes < own


@pytest.mark.parametrize(
    ("text", "count", "gib"),
    [
        ("8xA100-80GB", 8, 80),
        ("3 × a100 40gb", 3, 40),
        ("8x48GiB", 8, 48),
        ("2x24GB", 2, 24),
        ("RTX 4090", None, 24),
        ("2x3090 Ti", 2, 24),
        ("gpu:a100:4", 4, 80),
        ("H100 NVL x 8", 8, 94),
    ],
)
def test_cards_by_name_or_size(text, count, gib):
    assert (catalog.parse(text)[0], catalog.parse(text)[1].gib) == (count, gib)


@pytest.mark.parametrize("text", ["0xA100", "8x", "8xA101", "99999999x80GiB", "", "8 A100", "8xA100 40"])
def test_other_cards_are_refused(text):
    with pytest.raises(UsageError):
        catalog.parse(text)


def planned(letter, folder, *words, command="plan"):
    words = ["sh", "job.sh", sys.executable, "-m", "autofit", command, *words, "--json", *prepare(letter, folder), "--"]
    return json.loads(subprocess.check_output(words, cwd=folder))


def test_the_vision_job_cannot_fit_without_offload_and_is_told_which_lines_to_change(tmp_path):
    plan = planned("c", tmp_path)
    own, first = plan["as_given"], plan["options"][0]
    assert not own["fits"] and own["breakdown"]["optimizer"] == pytest.approx(88.6e9, rel=0.01)
    assert first["fits"] and first["knobs"]["offload"] != "none" and first["edits"]
    assert first["knobs"]["micro_batch"] * first["knobs"]["accumulation"] == 8
    assert plan["fewest_gpus_without_offload"] > 8


def test_explain_names_the_tensor_and_owns_up_to_a_prediction_that_the_log_refutes(tmp_path):
    (tmp_path / "log").write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 128.00 GiB. GPU ")
    told = planned("d", tmp_path, "log", command="explain")
    assert "attention scores: 8 × 64 heads × 8,192² tokens × 4 bytes" in told["readings"]["tensor"]
    assert "the log shows otherwise" in told["readings"]["prediction"]
    assert "flash" in told["cures"][0]["lines"][0] and told["cures"][-1]["predicted"]


def test_a_description_needs_no_command(mistral, capsys):
    words = "--method qlora --gpus 1x24GiB --pin cutoff=32768 --pin checkpointing=off --host-memory 64GiB --json"
    assert main(["plan", "--model", mistral.workload.model, *words.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert not plan["as_given"]["fits"] and plan["as_given"]["breakdown"]["weights"] < 5 * GiB
    assert plan["options"][0]["knobs"]["checkpointing"] != "off" and not plan["options"][0]["changes_training"]
    assert 0 < plan["longest_cutoff_as_given"] < plan["longest_cutoff"]


def test_a_model_that_cannot_be_read_is_named(mistral, tmp_path):
    (tmp_path / "config.json").write_text("{")
    broken = dataclasses.replace(mistral.workload, model=str(tmp_path))
    with pytest.raises(UsageError, match="cannot read the config"), model.opened(broken, sys.executable, {}):
        pass


def test_a_tracer_behind_a_banner_answers_and_one_that_dies_leaves_a_rule_of_thumb(mistral, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('{welcome', end='', flush=True)")
    with model.opened(mistral.workload, sys.executable, {"PYTHONPATH": str(tmp_path)}) as traced:
        traced._process.kill()
        rough = predicted(Predictor(traced, mistral.workload, Candidate(micro_batch=1, accumulation=1)), micro_batch=8)
    assert "killed" in traced.failure
    assert rough.allocated_bytes == pytest.approx(predicted(mistral, micro_batch=8).allocated_bytes, rel=0.1)
