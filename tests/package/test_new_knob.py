"""The knobs that CONTRIBUTING.md adds, added to a copy of the source and tuned for real."""

import re
import subprocess

from tests.project import QUIET, ROOT, Project, cpu_environment


def apply(patch, checkout):
    for name, edits in re.findall(r"^--- (\S+)\n((?:[ +].*\n)+)", patch, re.M):
        path = checkout / name
        anchor, added = re.fullmatch(r"(?: (.*\n))?((?:\+.*\n)+)", edits).groups()
        added = re.sub(r"(?m)^\+", "", added)
        if anchor:
            assert path.read_text().count(anchor) == 1, anchor
            added = path.read_text().replace(anchor, anchor + added)
        path.write_text(added)


def test_a_knob_needs_only_new_files_and_one_line(checkout, tmp_path):
    patches = re.findall(r"```diff\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)
    for patch in patches:
        apply(patch, checkout)
    changed = subprocess.check_output(["git", "diff", "--numstat"], cwd=checkout, text=True).split()
    assert changed == ["2", "0", "autofit/knobs/__init__.py"]

    # At rank 512 the adapters take 80 MiB with their gradients and Adam's state, and at 128 they take 20.
    project = Project(tmp_path / "project", cpu_environment() | {"PYTHONPATH": str(checkout)})
    job = f"python train.py {QUIET} --lora_rank 512 --max_length 16 --max_steps 2 --per_device_train_batch_size 1"
    job += " --dataloader_num_workers 1"
    options = "--memory-limit 48MiB --pin prefetch=4 --pin checkpointing=off"
    refused = project.autofit(f"tune {options} -- {job}", expect=3).result
    assert (refused["as_given"]["candidate"]["prefetch"], refused["as_given"]["candidate"]["lora_rank"]) == (2, 512)
    (proposal,) = refused["proposals"]
    assert (proposal["changes_training"], proposal["accept"]) == (["lora_rank"], ["--pin", "lora_rank=128"])
    assert proposal["costs"] == ["adapters of rank 128 can learn less"]
    in_force = project.trials()[-1]["facts"]["knobs"]
    assert (in_force["prefetch"], in_force["lora_rank"]) == (4, 128)

    accepted = project.autofit(f"tune {options} --allow lora_rank -- {job}").result
    assert (accepted["status"], accepted["launches"]) == ("vetted", refused["launches"])
    command = " ".join(accepted["command"]).replace("=", " ")
    assert "--dataloader_prefetch_factor 4" in command and "--lora_rank 128" in command
