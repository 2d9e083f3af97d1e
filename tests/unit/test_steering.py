"""Scripts of many shapes are taken to their end in a few rounds. Python's jumps differ between its versions."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.project import ROOT

# Stands for a trial. As a library's module, it is not steered itself.
DRIVER = """
import json, os, sys
from autofit.probe.ending.steering import Stage, Steering

log = []
fetches = 0

def finish(how):
    print(json.dumps({"end": how, "log": log, "fetches": fetches}), flush=True)
    os._exit(0)

steering = Steering(int(sys.argv[1]), 10**8, lambda: finish("ended"))

def fetch():
    global fetches
    fetches += 1
    if fetches == 3:
        steering.start()
    steering.stage = Stage(min(max((fetches - 1) // 6, 0) + 1, 3))
    if fetches == 30:
        finish("went on")

def epoch():
    for _ in range(100):
        fetch()
        if steering.stage > Stage.PERIODIC:
            yield
            return
        yield
"""

SCRIPTS = {
    "epochs at the end of a function": (
        """
        def train(epochs):
            for number in range(1, epochs + 1):
                for batch in epoch():
                    pass
                log.append(f"eval {number}")
        train(90)
        log.append(list(range(2)))
        """,
        ["eval 1", "eval 90", [0, 1]],
    ),
    "steps, with a branch for the last": (
        """
        for step in range(10**9):
            fetch()
            if step > 0 and (step + 1) % 5000 == 0 and step < 10**6:
                log.append("eval")
            if step == 10**9 - 1:
                log.append("last")
        """,
        ["eval", "last"],
    ),
    "while True": (
        """
        step = 0
        while True:
            if step % 2000 == 0 and step:
                if not step % 4000:
                    state = {
                        "step": step,
                    }
                    log.append("save")
            fetch()
            step += 1
            if step > 600000:
                break
        log.append("after")
        """,
        ["save", "after"],
    ),
    "a branch of another rank": (
        """
        rank = 1
        for step in range(1, 10**6):
            fetch()
            if step % 1000 == 0 and rank == 0:
                log.append("wrong")
            elif step % 997 == 0: log.append("on one line")
            if step > 10**7 and rank == 0:
                log.append("wrong")
                break
        """,
        ["on one line"],
    ),
    "a while at the end of a method": (
        """
        class Trainer:
            step, limit = 0, 10**6
            def maybe_save(self):
                if self.step % 500 == 0:
                    log.append("save")
            def train(self):
                while self.step < self.limit:
                    fetch()
                    self.step += 1
                    self.maybe_save()
        Trainer().train()
        log.append("after")
        """,
        ["save", "after"],
    ),
    "a local counter and a flag": (
        """
        def train():
            done, step = False, 0
            while not done:
                fetch()
                step += 1
                done = step >= 10**6
            log.append("after the flag")
        train()
        """,
        ["after the flag"],
    ),
    "a local counter at the end of a function": (
        """
        def train():
            step = 0
            while step < 10**6:
                fetch()
                step += 1
        train()
        log.append("after")
        """,
        ["after"],
    ),
    "an endless iterator within a with": (
        """
        import contextlib
        @contextlib.contextmanager
        def writer():
            yield
            log.append("closed")
        def train():
            with writer():
                for step, batch in enumerate(iter(fetch, 1)):
                    pass
        train()
        """,
        ["closed"],
    ),
    "a range in a variable": (
        """
        def train():
            steps = range(10**6)
            for step in steps:
                fetch()
            log.append([step, len(steps)])
        train()
        """,
        [[999999, 1000000]],
    ),
    "an evaluation's own break, and an exit": (
        """
        import sys
        def main():
            for number in range(50):
                for batch in epoch():
                    pass
                for count in range(9):
                    if count >= 3:
                        break
                log.append(count)
            return 0
        sys.exit(main())
        """,
        [3, 3],
    ),
    "periods that are longer than the training": (
        """
        step = 0
        for number in range(1, 10):
            for batch in epoch():
                step += 1
                if step % 10**9 == 0:
                    log.append("wrong")
            if number % 100 == 0:
                log.append("wrong")
        """,
        [],
    ),
    "a branch for one epoch": (
        """
        for number in range(10):
            if number == 3:
                log.append("thaw")
            if number + 1 == 50:
                log.append("wrong")
            for batch in epoch():
                pass
        """,
        ["thaw"],
    ),
    "a remainder that is not about steps": (
        """
        def pad(length):
            if length % 8 == 0:
                log.append("wrong")
        for step in range(10**6):
            fetch()
            pad(3)
        """,
        [],
    ),
}


def run(folder, script, window=1):
    (folder / "fire.py").write_text(DRIVER)
    (folder / "train.py").write_text("from fire import epoch, fetch, log\n" + textwrap.dedent(script))
    command = [os.environ.get("STEERED_PYTHON", sys.executable), "train.py", str(window)]
    return subprocess.run(command, cwd=folder, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_script_runs_its_rare_branches_and_ends(tmp_path, name):
    script, log = SCRIPTS[name]
    done = run(tmp_path, script)
    assert done.stderr == ""
    seen = json.loads(done.stdout)
    assert (seen["end"], seen["log"]) == ("ended", log)


def test_the_branch_that_makes_the_update_is_left_to_come_by_itself(tmp_path):
    script = """
        def step(): log.append(number)
        for number, batch in enumerate(iter(fetch, 1), 1):
            if number % 4 == 0:
                step()
    """
    assert json.loads(run(tmp_path, script, window=4).stdout)["log"] == [4, 8, 12]


@pytest.mark.parametrize("last_line", ["raise KeyError", "raise SystemExit(3)", "try: 1 / 0\nfinally: pass"])
def test_a_script_that_fails_has_not_ended(tmp_path, last_line):
    done = run(tmp_path, f"for step in range(10**6):\n    fetch()\n{last_line}\n")
    assert (done.stdout, done.returncode > 0) == ("", True)
