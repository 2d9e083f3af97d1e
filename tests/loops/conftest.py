"""Jobs with loops of their own, on the CPU and on two emulated GPUs."""

import contextlib
import http.server
import shutil
import threading
from pathlib import Path

import pytest

from tests.emulator.cards import emulated_cards
from tests.loops import kinds
from tests.project import ROOT, GiB, MiB, Project, cpu_environment


class LoopProject(Project):
    def __init__(self, path, env, machine, memory_bytes):
        super().__init__(path, env)
        self.machine = machine
        self._limit = f"--memory-limit {memory_bytes // MiB}MiB" if machine is kinds.CPU else ""
        shutil.copytree(ROOT / "examples/loops", path, dirs_exist_ok=True)
        shutil.copytree(Path(__file__).with_name("jobs"), path, dirs_exist_ok=True)
        self.write("ds.json", kinds.deepspeed_json(machine))

    def tune(self, command, options="", expect=0):
        """Gives the result, and checks that the user's files are as they were."""
        before = self.files()
        self.last_line = f"tune {self._limit} {options} -- {command}"
        ran = self.autofit(self.last_line, expect)
        self.last_err = ran.err
        assert self.files() == before
        return ran.result

    def command_of(self, kind):
        return f"{kinds.COMMANDS[kind]} {self.machine.model}"


@pytest.fixture
def new_project(tmp_path):
    """new_project(machine, memory_bytes) has the examples and the contract's jobs in it."""
    projects = []
    with contextlib.ExitStack() as exits:

        def make(machine, memory_bytes):
            env = cpu_environment() | {"DS_ACCELERATOR": "cpu"}
            if machine is kinds.GPUS:
                env = exits.enter_context(emulated_cards(2, memory_bytes / GiB)).env
            projects.append(LoopProject(tmp_path / f"{len(projects)}/my project", env, machine, memory_bytes))
            return projects[-1]

        yield make
        for project in projects:
            project.assert_nothing_left(within=5)


@pytest.fixture
def server():
    """Stands for a bucket. It has its `url`, and the `uploads` that it has had."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bucket.uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as bucket:
        bucket.url = f"http://127.0.0.1:{bucket.server_port}"
        bucket.uploads = []
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        yield bucket
        bucket.shutdown()
