"""Trials leave nothing behind, and "fits" covers more than a few typical steps."""

import json
import signal

import pytest

from tests.project import QUIET, MiB, wait_until

JOB = f"-- python tiny.py {QUIET} --max_steps 2"
AS_IT_IS = "--pin micro_batch=8 --pin checkpointing=off --pin padding=usual --pin cutoff=64 --pin optimizer=own"


def test_outputs_and_secrets_stay_out(project):
    for name in ("output/README", "old/step_100/weights", "diary.txt"):
        project.write(name, "kept")
    before = project.files()
    job = f"{JOB} --save_strategy steps --save_steps 1 --hf_token typed-secret --quirk writes_early,leaks_token"
    result = project.autofit(f"tune {AS_IT_IS} {job}", MY_API_KEY="exported-secret").result
    assert project.files() == before
    assert not any("notes.txt" in note for note in result["notes"])
    stored = "".join(path.read_text(errors="replace") for path in project.path.glob("result/**/*") if path.is_file())
    assert "logging in with ${AUTOFIT_SECRET_HF_TOKEN} ${MY_API_KEY}" in stored
    assert "-secret" not in stored


def test_a_long_last_sample_and_long_evaluation_samples_are_both_allowed_for(project):
    data = "--usual_length 16 --max_length 128 --rows 32 --eval_rows 16 --eval_length 512 --vocabulary 1024"
    job = f"-- python tiny.py {QUIET} {data} --num_train_epochs 1 --eval_strategy epoch"
    job += " --metric_for_best_model loss --quirk stops_early,makes_output"
    result = project.autofit(f"tune --memory-limit 14MiB --pin checkpointing=off {job}").result
    assert result["knobs"]["micro_batch"] < 8
    assert result["knobs"]["eval_batch"] < 8
    assert "eval" in result["checked"]
    project.run_counting_tensors(["result/run.sh"], 14 * MiB)


def test_a_stream_is_stretched_to_the_cutoff_and_the_result_says_so(project):
    job = f"{JOB} --usual_length 8 --max_length 64 --quirk streams"
    ran = project.autofit(f"tune --memory-limit 6MiB --pin micro_batch=2 --pin checkpointing=off {job}")
    assert ran.result["as_given"]["verdict"] == "over_limit"
    assert "stretched to the cutoff" in ran.result["unchecked"]["worst_batch"]


def test_a_job_with_checkpoints_keeps_its_split_and_they_are_not_touched(project):
    job = f"python tiny.py {QUIET} --save_strategy steps --save_steps 1 --save_total_limit 1"
    project.run(f"{job} --max_steps 1")
    before = project.files()
    resume = f"-- {job} --max_steps 2 --resume_from_checkpoint output/checkpoint-1"
    result = project.autofit(f"tune --memory-limit 6MiB {resume}").result
    assert project.files() == before
    assert (result["knobs"]["micro_batch"], result["knobs"]["checkpointing"]) == (8, "on")
    assert "checkpoints" in result["left_out"]["micro_batch"]


def test_after_sigkill_no_rank_lives_on_and_the_search_goes_on(project):
    """tests/soak/test_kills.py has the other signals, and SIGINT in its first case."""
    line = f"tune {AS_IT_IS} {JOB}"
    tuning = project.start(line)
    wait_until(lambda: len(list(project.path.glob("result/trials/2/records/*"))) > 0, 120)
    tuning.send_signal(signal.SIGKILL)
    tuning.communicate()
    project.assert_nothing_left(within=10)

    first, second = project.start(line), project.start(line)
    results = [json.loads(process.communicate()[0]) for process in (first, second)]
    assert [(result["status"], result["launches"]) for result in results] == [("vetted", 2)] * 2
    assert len(project.trials()) == 2


def test_what_evaluation_keeps_is_projected_to_the_whole_set(project):
    job = f"{JOB} --eval_rows 4000 --quirk keeps_logits"
    result = project.autofit(f"tune --memory-limit 100MiB {AS_IT_IS} --pin eval_batch=8 {job}", expect=3).result
    # Logits of 4,000 × 64 × 128 floats take 125 MiB, and twice that while Trainer joins them.
    assert result["as_given"]["memory"]["device_bytes"] == pytest.approx(255 * MiB, rel=0.05)
    assert "eval_accumulation_steps" in result["advice"][0]


SEQ2SEQ = """
import torch, transformers as t
args = t.HfArgumentParser(t.TrainingArguments).parse_args_into_dataclasses()[0]
shape = dict(vocab_size=8192, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=1)
model = t.T5ForConditionalGeneration(t.T5Config(**shape, decoder_start_token_id=0))
rows = [{"input_ids": [1] * 32, "labels": [1] * 4}] * 200 + [{"input_ids": [1] * 4, "labels": [1] * 256}]
def pad(samples):
    columns = {key: [torch.tensor(sample[key]) for sample in samples] for key in samples[0]}
    return {key: torch.nn.utils.rnn.pad_sequence(column, batch_first=True) for key, column in columns.items()}
t.Trainer(model, args, train_dataset=rows, data_collator=pad).train()
"""


def test_the_worst_batch_of_an_encoder_decoder_has_the_longest_target(project):
    project.write("t5.py", SEQ2SEQ)
    pins = "--pin micro_batch=8 --pin checkpointing=off --pin optimizer=own"
    result = project.autofit(f"tune --memory-limit 50MiB {pins} -- python t5.py {QUIET}", expect=3).result
    assert result["as_given"]["memory"]["device_bytes"] > 8 * 256 * 8192 * 4


TRACKED = """
import huggingface_hub, mlflow, wandb
from torch.utils.tensorboard import SummaryWriter
with SummaryWriter("board") as writer:
    writer.add_scalar("loss", 1)
wandb.init(project="mine", mode="offline", dir=".").log({"loss": 1})
mlflow.set_tracking_uri("sqlite:///mine.db")
mlflow.set_experiment("mine")
mlflow.log_metric("loss", 1)
name = huggingface_hub.create_repo("me/model").repo_id
huggingface_hub.HfApi().upload_folder(repo_id=name, folder_path=".")
print("reached the end with", name)
"""


def test_trackers_and_the_hub_that_the_script_calls_itself_get_nothing(project):
    project.write("tracked.py", TRACKED)
    before = project.files()
    quiet = {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    project.autofit("tune -- python tracked.py", expect=2, **quiet)  # offline, a real upload would raise
    assert "reached the end with me/model" in project.read("result/trials/1/log.txt")
    assert project.files() == before
