"""The knob that CONTRIBUTING.md adds, added to a copy of the source and tuned for real."""

import re
import subprocess
from pathlib import Path

from tests.project import QUIET, ROOT, Project, cpu_environment


def test_a_knob_needs_only_core_its_spelling_and_the_probes_reading(checkout, tmp_path):
    patch = re.search(r"```diff\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)[1]
    for name, edits in re.findall(r"^--- (\S+)\n((?:[ +].*\n)+)", patch, re.M):
        text = (checkout / name).read_text()
        for anchor, added in re.findall(r"^ (.*\n)((?:\+.*\n)+)", edits, re.M):
            assert text.count(anchor) == 1, anchor
            text = text.replace(anchor, anchor + re.sub(r"(?m)^\+", "", added))
        (checkout / name).write_text(text)
    changed = subprocess.check_output(["git", "diff", "--name-only"], cwd=checkout, text=True).split()
    assert [Path(name).parts[1] for name in changed] == ["core", "job", "probe"]

    project = Project(tmp_path / "project", cpu_environment() | {"PYTHONPATH": str(checkout)})
    job = f"tiny.py {QUIET} --max_steps 2 --per_device_train_batch_size 1"
    result = project.autofit(f"tune --pin pinning=off --pin checkpointing=off -- python {job}").result
    assert (result["as_given"]["candidate"]["pinning"], result["knobs"]["pinning"]) == ("on", "off")
    assert "--dataloader_pin_memory false" in " ".join(result["command"]).lower().replace("=", " ")
    assert project.trials()[-1]["facts"]["knobs"]["pinning"] == "off"
    assert "pinning" in project.run([*project.command("show")[:3], "doctor"]).out
