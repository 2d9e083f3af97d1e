"""A case's project folder, and what a user can see of a training in it."""

import hashlib
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.outside.case import Case
from tests.project import ROOT, Project, Ran

PROGRAMS = ROOT / ".venv-outside" / "bin"
STARTUP = Path(__file__).with_name("startup")


@dataclass(frozen=True, kw_only=True)
class Training:
    ran: Ran
    losses: list[float]  # one for each update
    learning_rates: list[float]
    peak_tensor_bytes: int | None  # where they are counted


class Workspace(Project):
    def __init__(self, case: Case, folder: Path, inputs: Path, machine_env: dict[str, str]):
        env = {
            **machine_env,
            "PATH": os.pathsep.join([str(PROGRAMS), str(folder / "bin"), os.defpath]),
            # Some scripts end by uploading their model, so they get neither the Hub nor a stored token.
            "HF_HUB_OFFLINE": "1",
            "HF_HOME": str(folder / "cache"),
            "USE_HUB_KERNELS": "0",
            "TORCH_EXTENSIONS_DIR": str(ROOT / "build" / "extensions"),  # DeepSpeed compiles its ops once
            # ROOT makes it this checkout's autofit, whichever one the environment was made from.
            "PYTHONPATH": os.pathsep.join([str(STARTUP), str(ROOT)]),
        }
        env.pop("HF_TOKEN", None)
        if not case.cudnn:
            env["OUTSIDE_NO_CUDNN"] = case.script_name
        super().__init__(folder / "project", env, python=PROGRAMS / "python")
        self.case = case
        _write_deepspeed_launcher(folder / "bin" / "deepspeed")
        # Project begins with this repository's own jobs.
        shutil.rmtree(self.path)
        for name, source in {case.script_name: case.script, **case.beside}.items():
            self.write(name, source.read())
        for name, text in case.written.items():
            self.write(name, text)
        for name, made in case.inputs.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            # Unlike shutil, cp keeps the holes in a full-size model's files.
            subprocess.run(["cp", "-r", inputs / made, self.path / name], check=True)

    def hashes(self) -> dict[str, tuple[int, str | None]]:
        """The mode and sha256 of everything but the result folder."""
        found = {}
        for path in self.path.rglob("*"):
            name = path.relative_to(self.path)
            if name.parts[0] != "result":
                found[str(name)] = (path.lstat().st_mode, _sha256(path) if path.is_file() else None)
        return found

    def tune(self) -> Ran:
        limit = "" if self.case.gpus else f"--memory-limit {self.case.memory_bytes >> 20}MiB"
        pins = " ".join(f"--pin {knob}={value}" for knob, value in self.case.pins.items())
        return self.autofit(f"tune {limit} {pins} -- {self.case.command}", expect=None)

    def train(self, command: str, expect: int | None = 0) -> Training:
        log = self.path.parent / "updates.jsonl"
        log.write_text("")
        plain = self.env
        self.env = {**plain, "OUTSIDE_UPDATES": str(log)}
        try:
            if self.case.gpus or not self.case.counts_tensors:
                ran, peak = self.run(command, expect), None
            else:
                ran, peak = self.run_counting_tensors(command, expect=expect)
        finally:
            self.env = plain
        updates = [json.loads(line) for line in log.read_text().splitlines()]
        return Training(
            ran=ran,
            losses=[update["loss"] for update in updates],
            learning_rates=[update["learning_rate"] for update in updates],
            peak_tensor_bytes=peak,
        )


def _write_deepspeed_launcher(path: Path) -> None:
    """The environment borrows DeepSpeed's package, which comes without its programs."""
    path.parent.mkdir()
    path.write_text(f"#!{PROGRAMS / 'python'}\nfrom deepspeed.launcher.runner import main\n\nmain()\n")
    path.chmod(0o755)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
