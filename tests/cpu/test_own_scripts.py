"""Scripts that are not the usual Trainer job on text."""

import re

from tests.project import QUIET, MiB

LOOP = """
import os, accelerate, torch, transformers
def train(size, steps):
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=steps)
    shape = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, use_cache=False, **shape))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(128, (64, 64))]
    loader = torch.utils.data.DataLoader(rows, batch_size=size)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    model.train()
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    print("trained at", size, steps)
"""
HYDRA = """
import hydra
@hydra.main("conf", "job", version_base=None)
def main(config):
    train(config.data.bsz, config.optim.accumulate)
main()
"""


def test_a_hydra_script_is_tuned_by_overrides_and_its_logs_stay_out(project):
    project.write("job.py", LOOP + HYDRA)
    project.write("conf/job.yaml", "data:\n  bsz: 8\noptim:\n  accumulate: 1\n")
    before = project.files()
    result = project.autofit("tune --memory-limit 5MiB --pin micro_batch=2 -- python job.py").result
    assert result["command"][-2:] == ["data.bsz=2", "optim.accumulate=4"]
    assert "contents of conf/job.yaml" in result["fingerprint"]
    assert project.files() == before
    assert "trained at 2 4" in project.run_counting_tensors(["result/run.sh"], 5 * MiB)[0].out


def test_a_knob_fixed_in_code_is_freed_by_the_line_that_is_given(project):
    project.write("job.py", LOOP + "BATCH_SIZE = 8\nGRAD_ACCUM = 1\ntrain(BATCH_SIZE, GRAD_ACCUM)\n")
    ran = project.autofit("tune --memory-limit 5MiB -- python job.py", expect=3)
    fixed = {entry["knob"]: entry for entry in ran.result["fixed_in_code"]}
    assert re.fullmatch(
        r".* MiB less memory, with accumulation freed too, which is enough to fit", fixed["micro_batch"]["gain"]
    )
    assert fixed["micro_batch"]["change"] in ran.err

    lines = project.read("job.py").splitlines()
    for knob in ("micro_batch", "accumulation"):
        name, value = re.fullmatch(r"set (\w+) there to (.*)", fixed[knob]["change"]).groups()
        lines[int(fixed[knob]["where"].removeprefix("job.py:")) - 1] = f"{name} = {value}"
    project.write("job.py", "\n".join(lines))
    assert "trained at 2 4" in project.autofit("launch --memory-limit 5MiB --pin micro_batch=2 -- python job.py").out


def test_a_loop_that_generates_for_its_loss_is_never_vetted(project):
    sampling = "model.generate(batch['input_ids'][:, :2], max_new_tokens=1)\n            accelerator.backward"
    project.write("job.py", LOOP.replace("accelerator.backward", sampling) + "train(8, 1)")
    result = project.autofit("tune -- python job.py", expect=2).result
    assert (result["status"], result["reason"]) == ("unvetted", "it generates while it trains, which cannot be vetted")


CLASSIFIER = """
import torch, transformers as t
args = t.HfArgumentParser(t.TrainingArguments).parse_args_into_dataclasses()[0]
shape = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
model = t.ViTForImageClassification(t.ViTConfig(image_size=32, patch_size=4, num_labels=3, **shape))
rows = [{"pixel_values": image, "labels": number % 3} for number, image in enumerate(torch.rand(64, 3, 32, 32))]
t.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:8]).train()
"""


def test_an_image_classifier_gets_the_knobs_that_need_no_text(project):
    project.write("vit.py", CLASSIFIER)
    job = f"python vit.py {QUIET} --max_steps 2 --per_device_train_batch_size 32"
    result = project.autofit(f"tune --memory-limit 6MiB -- {job}").result
    assert (result["as_given"]["verdict"], result["global_batch"]) == ("over_limit", 32)
    assert (result["knobs"]["cutoff"], result["tokens_per_second"]) == (None, None)
    assert "gradients" in result["checked"]
    project.run_counting_tensors(["result/run.sh"], 6 * MiB)
