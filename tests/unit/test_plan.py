"""The predictor and the plan. The tracer runs for real, on configs of real sizes."""

import contextlib
import dataclasses
import json
import random
import subprocess
import sys

import pytest

import autofit
from autofit.cli.main import main
from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.facts import DataFacts, DeviceFacts, Facts, ModelFacts, TrainerFacts
from autofit.core.options import Options
from autofit.core.plan import NodeObstacle
from autofit.core.problem import Problem
from autofit.core.units import GiB
from autofit.core.versions import Versions
from autofit.core.workload import Workload
from autofit.engines.cost import Hardware
from autofit.hardware import catalog
from autofit.planning import length, nodes, plan_input
from autofit.predict import model
from autofit.predict.activations import attention_kind
from autofit.predict.predictor import Predictor
from autofit.predict.prior import Prior
from autofit.report.plan import render
from benchmarks.reference_plans import prepare
from tests.emulator.models import SHAPES

A100 = catalog.named("A100-80GB")


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    path = tmp_path_factory.mktemp("mistral") / "config.json"
    path.write_text(json.dumps({**SHAPES["mistral-7b"], "torch_dtype": "bfloat16"}))
    workload = Workload(model=str(path))
    with model.opened(workload, sys.executable, {}) as traced:
        yield Predictor(traced.shape, workload, Candidate(), traced)


def predicted(predictor, gpus=1, **knobs):
    usual = {"micro_batch": 1, "accumulation": 1, "cutoff": 4096, "checkpointing": "on", "attention": "flash"}
    return predictor.predict(Candidate(**usual | knobs), Hardware(card=A100, gpus=gpus, per_node=8))


def test_mistrals_weights_are_counted_and_a_short_step_holds_five_copies_of_them(mistral):
    assert mistral.shape.parameters == 7_241_732_096
    own = predicted(mistral, cutoff=128)
    assert (own.peak_at, own.peak_allocated_bytes) == (
        "the optimizer step",
        pytest.approx(10 * 7_241_732_096, rel=0.001),
    )
    assert sum(own.breakdown.values()) == own.peak_allocated_bytes < own.needed_device_bytes <= own.peak_device_bytes


def test_eager_attention_grows_with_the_square_and_no_number_of_gpus_shrinks_it(mistral):
    scores = [
        predicted(mistral, gpus, cutoff=cutoff, attention="eager", sharding="zero3").breakdown["attention"]
        for gpus, cutoff in ((8, 16384), (8, 32768), (128, 32768))
    ]
    assert scores[2] == scores[1] == 4 * scores[0] >= 32 * 32768**2 * 16  # the softmax and three like it


def under(predictor, **versions):
    workload = dataclasses.replace(predictor.workload, versions=Versions.of(versions), keeps_logits=False)
    return dataclasses.replace(predictor, workload=workload)


@pytest.mark.parametrize(("release", "more_for_each_logit"), [("4.45", 0), ("4.46", 2), ("4.48", 2), ("4.49", 0)])
def test_some_releases_hold_the_narrow_logits_beside_three_wide_copies(mistral, release, more_for_each_logit):
    def at_loss(release):
        hardware = Hardware(card=A100, gpus=1, per_node=8)
        return under(mistral, transformers=release).breakdowns(Candidate(cutoff=4096), hardware)[0][1]["logits"]

    assert at_loss(release) - at_loss("5.27") == more_for_each_logit * 4096 * 32000


@pytest.mark.parametrize(
    ("torch", "card", "makes_scores"), [("2.13", "T4", True), ("2.14", "T4", False), ("2.13", "A100", False)]
)
def test_sdpa_makes_the_scores_of_grouped_heads_without_a_flash_kernel(mistral, torch, card, makes_scores):
    hardware = Hardware(card=catalog.named(card), gpus=1, per_node=8)
    cost = under(mistral, transformers="5.6", torch=torch).cost(Candidate(cutoff=2048, attention="sdpa"), hardware)
    assert (attention_kind(cost) == "eager") is makes_scores


def test_fsdp_wraps_with_two_copies_of_its_root_and_some_accelerates_widen_frozen_weights(mistral):
    shape = dataclasses.replace(mistral.shape, frozen=mistral.shape.parameters, adapters=10**6)
    lora = dataclasses.replace(mistral, shape=shape)
    loading = predicted(lora, 16, sharding="fsdp_full").allocated_by_phase["load"]
    assert loading == pytest.approx(2 * shape.parameters / 16 + 2 * 2 * shape.outside_layers, rel=0.01)
    lora = dataclasses.replace(
        lora, workload=dataclasses.replace(lora.workload, fsdp_version=2, mixed_precision="bf16")
    )
    old, new = (predicted(under(lora, accelerate=release), 2, sharding="fsdp_full") for release in ("1.12", "1.13"))
    assert old.breakdown["weights"] == pytest.approx(2 * new.breakdown["weights"], rel=0.001)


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
    own = predicted(mistral, gpus, **knobs).peak_allocated_bytes
    for knob in ("micro_batch", "accumulation", "cutoff"):
        assert predicted(mistral, gpus, **knobs | {knob: knobs[knob] + 1}).peak_allocated_bytes >= own
    assert predicted(mistral, 2 * gpus, **knobs).peak_allocated_bytes < own


@pytest.mark.parametrize("sharding", ["none", "zero1", "zero2", "zero3", "fsdp_grad", "fsdp_full"])
def test_the_traced_and_the_untraced_prior_agree_on_the_state_and_roughly_on_activations(mistral, sharding):
    shape = mistral.shape
    sizes = {name: vars(shape)[name] for name in ("parameters", "hidden", "layers", "intermediate", "largest_tensor")}
    facts = Facts(
        model=ModelFacts(trainable=shape.parameters, frozen_bits=16, logits=shape.vocabulary, **sizes),
        device=DeviceFacts(device="cuda", world_size=8),
        data=DataFacts(rows=8, scanned=8, whole=True, longest=4096),
        trainer=TrainerFacts(),
    )
    problem = Problem(given=Candidate(attention="flash", accumulation=2), facts=facts)
    for checkpointing in ("off", "on"):
        candidate = problem.given.replace(sharding=sharding, checkpointing=checkpointing)
        priors = (Prior(problem), Prior(problem, mistral.model, mistral.workload))
        untraced, traced = (prior._cost(candidate).memory() for prior in priors)
        assert (untraced.weights, untraced.optimizer) == (traced.weights, traced.optimizer)
        for moment in ("at_loss", "backward_start", "backward_end", "at_update"):
            assert vars(untraced)[moment].gradients == vars(traced)[moment].gradients
        held = [max(activations for _, activations in prior.moments(candidate)) for prior in priors]
        assert mistral.model.failure is None and held[0] != held[1]
        assert held[0] == pytest.approx(held[1], rel=0.2)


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


@pytest.mark.parametrize(
    ("reported", "name"),
    {
        "NVIDIA A100-SXM4-80GB": "A100-80GB",
        "NVIDIA A100 80GB PCIe": "A100PCIe-80GB",
        "NVIDIA A100-PCIE-40GB": "A100PCIe-40GB",
        "NVIDIA A800 40GB Active": "A800PCIe-40GB",
        "NVIDIA H100 80GB HBM3": "H100-80GB",
        "NVIDIA H100 PCIe": "H100PCIe-80GB",
        "NVIDIA H100 NVL": "H100NVL-94GB",
        "NVIDIA H800 PCIe": "H800PCIe-80GB",
        "NVIDIA H200 NVL": "H200NVL-141GB",
        "Tesla V100-SXM2-16GB": "V100-16GB",
        "Tesla V100-PCIE-32GB": "V100PCIe-32GB",
        "Tesla V100S-PCIE-32GB": "V100S-32GB",
        "NVIDIA H20": "H20-96GB",
        "NVIDIA H20-3e": "H20-141GB",
        "NVIDIA GH200 120GB": "GH200-96GB",
        "NVIDIA GH200 480GB": "GH200-96GB",
        "NVIDIA GH200 144G HBM3e": "GH200-144GB",
        "NVIDIA GB200": "GB200-186GB",
        "NVIDIA B300 SXM6 AC": "B300-288GB",
        "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": "PRO6000-96GB",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition": "PRO6000Server-96GB",
        "NVIDIA RTX 6000 Ada Generation": "6000Ada-48GB",
        "NVIDIA RTX A6000": "A6000-48GB",
        "NVIDIA A30": "A30-24GB",
        "NVIDIA L20": "L20-48GB",
        "nvidia_a100-pcie-40gb": "A100PCIe-40GB",
        "H100 NVL PCIe": "H100NVL-94GB",
        "A40 PCIe": "A40-48GB",
    }.items(),
)
def test_cards_by_the_names_that_nvml_and_slurm_give(reported, name):
    assert catalog.parse(f"4x{reported}")[1].name == name


def test_each_card_is_found_by_its_own_name():
    assert [catalog.parse(card.name)[1] for card in catalog.CARDS] == list(catalog.CARDS)


def test_a_pcie_card_is_slower_than_its_sxm_twin_and_a_slice_smaller_than_its_card():
    pcie, sxm = catalog.named("NVIDIA H100 PCIe"), catalog.named("NVIDIA H100 80GB HBM3")
    assert pcie.teraflops < sxm.teraflops and pcie.link_gb_per_second < sxm.link_gb_per_second / 10
    assert catalog.named("NVIDIA A100-SXM4-40GB MIG 3g.20gb").gib == 20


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
    assert told["cures"][0]["lines"] == ["pip install flash-attn"] and len(told["cures"]) == 3


def test_a_description_needs_no_command(mistral, capsys):
    words = "--method qlora --gpus 1x24GiB --pin cutoff=32768 --pin checkpointing=off --host-memory 64GiB --json"
    assert main(["plan", "--model", mistral.workload.model, *words.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert not plan["as_given"]["fits"] and plan["as_given"]["breakdown"]["weights"] < 5 * GiB
    assert plan["options"][0]["knobs"]["checkpointing"] != "off" and not plan["options"][0]["changes_training"]
    assert 0 < plan["longest_cutoff_as_given"] < plan["longest_cutoff"]


def test_numbers_of_nodes_are_compared_at_the_same_global_batch(mistral):
    pins = {"micro_batch": 2, "accumulation": 4, "checkpointing": "on", "attention": "sdpa", "fused_loss": "off"}
    plan = autofit.plan(
        model=mistral.workload.model, gpus="2x24GiB", pin=pins, host_memory="40GiB", nodes=[8, 1, 3, 4], network=100
    )
    compared = plan.by_nodes
    assert (compared.gpus_per_node, compared.updates, compared.updates_from) == (2, 1000, None)
    assert [(row.nodes, row.gpus, row.obstacle) for row in compared.rows] == [
        (1, 2, NodeObstacle.MEMORY),
        (3, 6, NodeObstacle.GLOBAL_BATCH),
        (4, 8, None),
        (8, 16, None),
    ]
    for row in compared.rows[2:]:
        assert row.fastest.fits and not row.fastest.changes_training
        assert Candidate(row.fastest.knobs).samples_per_rank * row.gpus == plan.global_batch == 16
        assert row.seconds == pytest.approx(1000 * 16 / row.fastest.samples_per_second)
        assert row.gpu_hours == pytest.approx(row.seconds * row.gpus / 3600)
    text = render(plan)
    assert "predicted on nodes of 2 × 24GiB, for each 1,000 updates of 16 samples" in text
    assert "6 GPUs cannot divide the global batch of 16 (--global-batch 12 or 18 would do)" in text
    assert "the job's length is not known" in text and "sends and receives 100 Gbit/s" in text


def test_a_slow_network_adds_the_time_of_the_gradients_between_nodes_and_nothing_within_one(mistral):
    def seconds(gpus, bytes_per_second):
        predictor = dataclasses.replace(mistral, network_bytes_per_second=bytes_per_second)
        return gpus / predicted(predictor, gpus).samples_per_second

    assert seconds(8, 1e9) == seconds(8, 2e9)
    ring_bytes = 2 * 15 / 16 * 2 * 7_241_732_096
    assert seconds(16, 1e9) - seconds(16, 2e9) == pytest.approx(ring_bytes / 1e9 - ring_bytes / 2e9)


@pytest.fixture
def inputs_of(mistral, desk, monkeypatch):
    """For a Trainer script with these settings, on 2 GPUs. All share the one tracer, which takes seconds to start."""
    monkeypatch.setattr(model, "opened", lambda *_: contextlib.nullcontext(mistral.model))
    desk.file(
        "t.py", "from transformers import Trainer, TrainingArguments\nTrainer(model, TrainingArguments(**config))"
    )

    def gather(settings, **pins):
        split = "per_device_train_batch_size: 2\ngradient_accumulation_steps: 4\n"
        desk.file("x.yaml", f"model_name_or_path: mistral\nmax_length: 128\n{split}{settings}")
        job = desk.job("torchrun --nproc_per_node 2 t.py --config x.yaml")
        asked = plan_input.Asked(card=catalog.named("B200"))
        with plan_input.gathered(job, asked, Options(pins=pins), {}) as inputs:
            return inputs

    return gather


@pytest.mark.parametrize(
    ("settings", "steps", "samples", "updates"),
    [
        ("max_steps: 300\nnum_train_epochs: 2", None, 1000, 300),
        ("max_steps: 300", 50, None, 50),
        ("max_steps: -1\nnum_train_epochs: 2.5", None, 1000, 158),  # 63 in an epoch
        ("", None, 1000, 189),
        ("num_train_epochs: 2", None, None, None),
    ],
)
def test_the_jobs_length_is_from_its_steps_or_its_epochs(inputs_of, settings, steps, samples, updates):
    found = length.of_job(inputs_of(settings), steps, samples)
    assert (found and found.updates) == updates


def test_a_number_of_nodes_has_its_lines_to_change_and_keeps_to_the_pins(inputs_of):
    inputs = inputs_of("max_steps: 300", micro_batch=(2,), sharding=("none",))
    compared = nodes.compare(inputs, nodes.Wanted(counts=(2, 8)))
    two, eight = compared.rows
    assert "x.yaml: gradient_accumulation_steps: 2" in two.fastest.edits
    assert two.seconds == pytest.approx(300 * 16 / two.fastest.samples_per_second)
    assert eight.obstacle is NodeObstacle.PINS


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("--nodes 0", "each of --nodes cannot be '0'"),
        ("--nodes 1-4", "each of --nodes cannot be '1-4'"),
        ("--nodes ,", "each of --nodes cannot be ''"),
        ("--steps 100", "--steps is only for a comparison of nodes"),
        ("--nodes 2 --network 25GB/s", "--network cannot be '25GB/s'"),
        ("--nodes 2 --network 0", "--network cannot be '0'"),
    ],
)
def test_a_comparison_that_makes_no_sense_is_refused(capsys, words, told):
    assert main(["plan", "--model", "any", *words.split()]) == 2
    assert told in capsys.readouterr().err


def test_a_model_that_cannot_be_read_is_named(mistral, tmp_path):
    (tmp_path / "config.json").write_text("{")
    broken = dataclasses.replace(mistral.workload, model=str(tmp_path))
    with pytest.raises(UsageError, match="cannot read the config"), model.opened(broken, sys.executable, {}):
        pass


def test_a_tracer_behind_a_banner_answers_and_one_that_dies_leaves_a_rule_of_thumb(mistral, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('{welcome', end='', flush=True)")
    with model.opened(mistral.workload, sys.executable, {"PYTHONPATH": str(tmp_path)}) as traced:
        traced._process.kill()
        rough = predicted(dataclasses.replace(mistral, model=traced), micro_batch=8).peak_allocated_bytes
    assert "killed" in traced.failure
    assert rough == pytest.approx(predicted(mistral, micro_batch=8).peak_allocated_bytes, rel=0.1)
