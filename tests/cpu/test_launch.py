"""The main job, end to end, with the real libraries on CPU."""

import json
import re
import shlex
import signal
import subprocess

import jsonschema
import pytest

from tests.project import QUIET, ROOT, MiB, wait_until

CONFIG = """\
# My settings.
data_file: texts/train.txt
max_length: 48
per_device_train_batch_size: 16   # as large as I dared
learning_rate: 1.0e-3
run_name: first
max_steps: 3
report_to: none
output_dir: runs/one
"""
PROFILED = """
import accelerate, torch
accelerator = accelerate.Accelerator()
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.zeros(12, 4))
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0), loader)
with torch.profiler.profile():
    for batch in loader:
        accelerator.backward(model(batch).mean())
        optimizer.step()
"""


def test_a_job_with_a_config_is_tuned_trained_and_reused(project):
    project.write("job.yaml", CONFIG)
    project.write("texts/train.txt", "\n\n".join(f"Sample {n} says" + " so" * (4 + n % 13) for n in range(64)))
    pins = "--pin padding=usual --pin checkpointing=off,on"  # of all the cures, the clock would pick any
    job, limit = f"--memory-limit 36MiB {pins} train.py --config job.yaml", 36 * MiB
    before = project.files()

    result = project.autofit(f"tune {job}").result
    assert project.files() == before
    jsonschema.validate(result, json.loads((ROOT / "autofit/result.schema.json").read_text()))
    assert (result["format"], result["status"], result["as_given"]["verdict"]) == (1, "vetted", "over_limit")
    size, count = result["knobs"]["micro_batch"], result["knobs"]["accumulation"]
    assert size * count == result["global_batch"] == 16
    assert {"load", "worst_batch", "optimizer_step", "save", "gradients"} == set(result["checked"])
    assert result["launches"] == len(project.trials()) <= 4
    # Samples have 25 to 48 tokens, so counting padding would give nearly 48.
    assert 36 < result["tokens_per_second"] / result["samples_per_second"] < 45
    expected = CONFIG.replace("size: 16", f"size: {size}") + f"gradient_accumulation_steps: {count}\n" * (count > 1)
    written = project.read("result/config/job.yaml")
    assert written.replace("activation_checkpointing: true\n", "") == expected
    assert "result/config/job.yaml" in project.read(f"result/trials/{result['confirmed_in_trial']}/command.sh")

    # From another folder, with autofit out of reach, and measured by something other than the probe.
    project.write("../blocked/autofit.py", "raise ImportError('uninstalled')")
    project.env["PYTHONPATH"] = str(project.path.parent / "blocked")
    _, peak = project.run_counting_tensors([project.path / "result/run.sh"], limit, cwd="/")
    del project.env["PYTHONPATH"]
    assert peak == pytest.approx(result["peak_device_bytes"], rel=0.1)
    state = json.loads(project.read("runs/one/trainer_state.json"))
    assert (state["global_step"], state["epoch"]) == (3, 3 * 16 / 64)

    project.write("job.yaml", CONFIG.replace("1.0e-3", "2.0e-3").replace("first", "second").replace("/one", "/two"))
    again = project.autofit(f"launch {job}")
    assert "reusing" in again.err
    assert len(project.trials()) == result["launches"]
    assert "2.0e-3" in project.read("result/config/job.yaml")
    assert (project.path / "runs/two/model.safetensors").exists()
    assert json.loads(project.autofit("show result --json").out) == again.result
    # Either cure fits, and the clock decides between them.
    cure = "checkpointing off → on" if size == 16 else f"micro_batch 16 → {size}"
    assert cure in project.autofit("show result").out

    project.write("job.yaml", CONFIG.replace("48", "40"))
    changed = project.autofit(f"tune --time-budget 1s {job}", expect=5)
    assert "max_length (48 → 40)" in changed.err
    assert changed.result["status"] == "out_of_time"
    assert json.loads(project.autofit("show result --json").out) == again.result
    assert "max_length: 48" in project.read("result/config/job.yaml")


def test_two_ddp_ranks_and_a_script_of_flags(project):
    launcher = "--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1"
    flags = f"--per-device-train-batch-size=8 --max_steps 2 --use_cpu {QUIET}"
    options = "--memory-limit 6MiB --pin micro_batch=2 --pin checkpointing=off"
    result = project.autofit(f"tune {options} {launcher} tiny.py {flags}").result
    assert (result["world_size"], result["global_batch"], result["as_given"]["verdict"]) == (2, 16, "over_limit")
    assert "--per-device-train-batch-size=2" in result["command"]
    assert "gradients" in result["checked"]
    ran, peak = project.run_counting_tensors(["result/run.sh"], 6 * MiB)
    assert '{"finished": 2, "global_batch": 16}' in ran.out
    assert peak == pytest.approx(result["peak_device_bytes"], rel=0.1)


def test_a_plain_loop_with_its_own_flag_names(project):
    before = project.files()
    result = project.autofit("tune --memory-limit 4MiB --map micro_batch=--per-gpu -- python loop.py --by-hand").result
    assert project.files() == before  # the loop saves in `finally`
    assert result["knobs"]["micro_batch"] * result["knobs"]["accumulation"] == 16
    assert f"--per-gpu {result['knobs']['micro_batch']}" in shlex.join(result["command"])
    assert result["peak_device_bytes"] < 4 * MiB < result["as_given"]["memory"]["device_bytes"]


def test_a_job_that_cannot_be_tuned_runs_as_given_with_its_own_stdin_status_and_signals(project):
    project.write("other.py", "import sys; print('read', sys.stdin.read()); sys.exit(7 * bool(sys.argv[1:]))")
    ran = project.autofit("launch -- python other.py", stdin="this")
    assert ran.result["status"] == "unvetted"
    assert "UNVETTED" in ran.err
    assert "read this" in ran.out
    project.autofit("tune -- python other.py", expect=2)
    project.autofit("launch -- sh -c 'exit 7'", expect=7)

    waiting = project.start("launch -- sleep 60")
    wait_until(lambda: [p.name() for p in project.processes() if p.pid == waiting.pid] == ["sleep"], 20)
    waiting.terminate()
    waiting.communicate()
    assert waiting.returncode == -signal.SIGTERM


def test_a_loop_without_a_model_is_not_trained_in_a_trial(project):
    steps = "w = torch.nn.Parameter(torch.ones(1)); sgd = torch.optim.SGD([w], lr=0.1)\nwhile True: sgd.step()"
    project.write("bare.py", f"import torch\n{steps}")
    assert (
        "no torch module with its weights is called"
        in project.autofit("tune -- python bare.py", expect=2).result["reason"]
    )


def test_the_users_own_sitecustomize_still_runs(project):
    project.write("site/sitecustomize.py", "import builtins; builtins.GREETING = 'from the site'")
    project.write("other.py", "print(GREETING)")
    project.autofit("tune -- python other.py", expect=2, PYTHONPATH=str(project.path / "site"))
    assert "from the site" in project.read("result/trials/1/log.txt")


def test_a_budget_that_ends_before_python_starts_is_out_of_time(project):
    project.write("slow/python", '#!/bin/sh\n[ "$1" = tiny.py ] && exec sleep 60\nexec python "$@"\n')
    (project.path / "slow/python").chmod(0o755)
    ran = project.autofit(f"tune --time-budget 2s -- slow/python tiny.py {QUIET}", expect=5)
    assert (ran.result["status"], ran.result["launches"]) == ("out_of_time", 1)


def test_a_terminal_gets_a_live_line(project):
    command = shlex.join(project.command(f"tune --time-budget 3s -- python tiny.py {QUIET}"))
    harness = "import pty, sys; pty.spawn(['sh', '-c', sys.argv[1]])"
    shown = subprocess.run(
        ["python", "-c", harness, command],
        cwd=project.path,
        env={**project.env, "TERM": "xterm", "COLUMNS": "120"},
        capture_output=True,
        stdin=subprocess.DEVNULL,
    ).stdout.decode()
    assert re.search(r"trial 1 · load · \d s left", shown)


@pytest.mark.slow
def test_a_pretrained_model_on_real_text(project):
    settings = "model_name_or_path: distilbert/distilgpt2\nmax_length: 128\nper_device_train_batch_size: 8\n"
    project.write("job.yaml", settings + "max_steps: 4\nreport_to: none\nsave_strategy: 'no'\noutput_dir: output\n")
    result = project.autofit("tune --memory-limit 1950MiB train.py --config job.yaml").result
    assert (result["as_given"]["verdict"], result["global_batch"]) == ("over_limit", 8)
    assert "gradients" in result["checked"]
    project.run_counting_tensors(["result/run.sh"], 1950 * MiB)
    assert json.loads(project.read("output/trainer_state.json"))["global_step"] == 4


ARROW = """
import datasets, json, sys, torch, transformers as t, pathlib
config_file = pathlib.Path(sys.argv[1])
config = json.loads(config_file.read_text())
config["output_dir"] = str(config_file.parent / config["output_dir"])
lengths = json.loads((config_file.parent / config.pop("lengths")).read_text())
rows = datasets.Dataset.from_dict({"input_ids": [[1] * n for n in lengths]})
rows = rows.filter(lambda row: len(row["input_ids"]) < 500).shuffle(seed=0)
def pad(samples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(s["input_ids"]) for s in samples], batch_first=True)
    return {"input_ids": ids, "labels": ids}
shape = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
model = t.LlamaForCausalLM(t.LlamaConfig(vocab_size=128, **shape))
trainer = t.Trainer(model, t.TrainingArguments(**config), train_dataset=rows, data_collator=pad)
trainer.train()
trainer.save_model()
"""


def test_an_arrow_data_set_with_workers_and_paths_taken_from_the_configs_folder(project):
    project.write("arrow.py", ARROW)
    project.write("configs/lengths.json", json.dumps([8] * 3000 + [900, 128]))
    settings = {"lengths": "lengths.json", "output_dir": "model", "max_steps": 2, "dataloader_num_workers": 1}
    project.write("configs/job.json", json.dumps({**settings, "report_to": "none"}))
    options = "--memory-limit 8MiB --pin micro_batch=1 --pin checkpointing=off"
    result = project.autofit(f"launch {options} -- python arrow.py configs/job.json").result
    assert (result["facts"]["data"]["longest"], result["as_given"]["verdict"]) == (128, "over_limit")
    assert (project.path / "configs/model/model.safetensors").exists()


def test_a_job_that_runs_torchs_profiler_is_not_vetted_on_the_cpu(project):
    project.write("profiled.py", PROFILED)
    result = project.autofit("tune -- python profiled.py", expect=2).result
    assert result["status"] == "unvetted"
    assert "it runs torch's profiler" in result["reason"]
