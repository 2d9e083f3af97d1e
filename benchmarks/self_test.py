"""Runs `autofit doctor --self-test` on emulated A100s, at their own pace:  python -m benchmarks.self_test [CASE...]

It ends with status 1 unless each case fails exactly the checks that it should. The reports go to build/self-test.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# A sitecustomize that makes the probe's meter, and nothing else, read 10% high.
WRONG_METER = """
import dataclasses, os
if "AUTOFIT_PROBE_PLAN" in os.environ:
    from _autofit_probe.patching import after_import, around

    def skew(module):
        @around(module, "CudaMeter.seconds")
        def seconds(original, *arguments):
            return original(*arguments) * 1.1

        @around(module, "CudaMeter.peak")
        def peak(original, *arguments):
            usage = original(*arguments)
            return dataclasses.replace(usage, held_bytes=int(usage.held_bytes * 1.1))

    after_import("_autofit_probe.measure.cuda_meter", skew)
"""


@dataclass(frozen=True)
class Case:
    cards: int
    is_bare: bool = False
    startup: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    must_fail: tuple[str, ...] = ()


CASES = {
    "one": Case(1),
    "two": Case(2),
    "bare": Case(2, is_bare=True, variables={"NOGPU_NEW_SHAPE_SECONDS": "1"}),
    "wrong-meter": Case(1, startup=WRONG_METER, must_fail=("trial_peak", "trial_speed")),
}


def run(name: str, case: Case) -> bool:
    python = ROOT / (".venv-bare" if case.is_bare else ".venv-cuda") / "bin" / "python"
    build = ROOT / "build" / ("emulator-bare" if case.is_bare else "emulator")
    env = {**os.environ, **case.variables, "PYTHON": str(python), "NOGPU_BUILD": str(build)}
    env |= {"NOGPU_DEVICES": str(case.cards), "NOGPU_SPEEDUP": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([ROOT / "tests/emulator/build.sh"], env=env, check=True)
    out = ROOT / "build" / "self-test" / name
    with tempfile.TemporaryDirectory() as folder:
        if case.startup:
            Path(folder, "sitecustomize.py").write_text(case.startup)
            env["PYTHONPATH"] = folder
        command = [ROOT / "tests/emulator/run", python, "-m", "autofit", "doctor", "--self-test", "--out", out]
        status = subprocess.run(command, env=env, cwd=folder).returncode
    checks = json.loads((out / "report.json").read_text())["checks"]
    failed = tuple(name for name, check in checks.items() if check["state"] not in ("passed", "skipped"))
    return (status, failed) == (int(bool(case.must_fail)), case.must_fail)


if __name__ == "__main__":
    outcomes = {name: run(name, CASES[name]) for name in sys.argv[1:] or CASES}
    for name, is_right in outcomes.items():
        print(f"{name}: {'as it should be' if is_right else 'WRONG'}")
    sys.exit(not all(outcomes.values()))
