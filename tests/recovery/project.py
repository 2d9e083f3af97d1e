"""A user's project with a job that fails late."""

import collections
import hashlib
import json
import shutil
import subprocess

from tests.project import JOBS, MiB, Project, cpu_environment

FLAGS = "--report_to none --output_dir output --learning_rate 1e-3"
CPU_LIMIT_BYTES = 24 * MiB
# The lost updates are read from the progress bar, which otherwise skips some on a fast machine.
EVERY_UPDATE_IS_DRAWN = {"TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}


class LateProject(Project):
    def __init__(self, path, env, **more):
        super().__init__(path, env | EVERY_UPDATE_IS_DRAWN, **more)
        for name in ("late.py", "late_loop.py", "late_lightning.py"):
            shutil.copy(JOBS / name, path)

    def launch(self, job, options="--recover 3", expect=0):
        return self.autofit(f"launch {options} -- {job}", expect)

    def result(self):
        return json.loads(self.read("result/result.json"))

    def updates(self):
        """The samples of each update that the final weights rest on: those of the last start that made it."""
        by_rank = collections.defaultdict(dict)
        for path in self.path.glob("samples-*.jsonl"):
            for started, update, numbers, *_ in map(json.loads, path.read_text().splitlines()):
                if by_rank[update].get(path, [None])[0] != started:
                    by_rank[update][path] = (started, [])
                by_rank[update][path][1].extend(numbers)
        return [sorted(n for _, own in by_rank[update].values() for n in own) for update in sorted(by_rank)]

    def hashes(self, folder="output"):
        files = (path for path in (self.path / folder).rglob("*") if path.is_file())
        return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def limited_cpu(folder):
    """The environment of a machine whose C allocator refuses tensors beyond the limit."""
    library = folder / "tensor_bytes.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", JOBS / "tensor_bytes.c", "-o", library, "-ldl"], check=True)
    limit = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(folder), "TENSOR_LIMIT_BYTES": str(CPU_LIMIT_BYTES)}
    return cpu_environment() | limit
