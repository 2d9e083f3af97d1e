"""What scanning 1,000,000 tokenized samples adds to a search: `make bench`. docs/benchmarks.md has the figures.

The job clocks itself from the start of training to its first step, which is when the probe scans, and samples its own
resident memory meanwhile. The figures include the little that Trainer itself does in that time.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROWS = 1_000_000
JOB = f"""
import json, sys, threading, time, datasets, numpy, psutil, pyarrow, torch, transformers as t
args, (kind,) = t.HfArgumentParser(t.TrainingArguments).parse_args_into_dataclasses(return_remaining_strings=True)
lengths = numpy.random.default_rng(0).lognormal(4, 0.6, {ROWS}).clip(2, 512).astype("int32")
if kind == "arrow":
    offsets = numpy.concatenate([[0], lengths.cumsum()]).astype("int32")
    column = pyarrow.ListArray.from_arrays(offsets, numpy.ones(offsets[-1], "int32"))
    rows = datasets.Dataset(pyarrow.table({{"input_ids": column}}), fingerprint="0").shuffle(0, keep_in_memory=True)
else:
    texts = [[1] * length for length in range(513)]
    rows = [{{"input_ids": texts[length]}} for length in lengths.tolist()]

def collate(samples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(s["input_ids"]) for s in samples], batch_first=True)
    return {{"input_ids": ids, "labels": ids}}

class Clock(t.TrainerCallback):
    sizes, stepped = [], False
    def sample(self):
        while not self.stepped:
            self.sizes.append(psutil.Process().memory_info().rss)
            time.sleep(0.01)
    def on_train_begin(self, *_, **__):
        self.start = time.perf_counter()
        self.sizes.append(psutil.Process().memory_info().rss)
        threading.Thread(target=self.sample, daemon=True).start()
    def on_step_begin(self, *_, **__):
        if not self.stepped:
            self.stepped = True
            print("clock:", json.dumps([time.perf_counter() - self.start, max(self.sizes) - self.sizes[0]]))

shape = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
model = t.LlamaForCausalLM(t.LlamaConfig(**shape))
t.Trainer(model, args, train_dataset=rows, data_collator=collate, callbacks=[Clock()]).train()
"""


def clock(log: str) -> list[float]:
    return json.loads(re.findall(r"clock: (\[.*\])", log)[0])


def measure(kind: str, folder: Path) -> None:
    (folder / "job.py").write_text(JOB)
    job = [sys.executable, "job.py", kind, "--max_steps", "1", "--report_to", "none", "--output_dir", "output"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    def run(command: list[str]) -> str:
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True).stdout

    result = json.loads(run([sys.executable, "-m", "autofit", "tune", "--json", "--out", "result", "--", *job]))
    assert "worst_batch" in result["checked"], "the scan did not reach every row"
    trials = [clock(path.read_text()) for path in sorted(folder.glob("result/trials/*/log.txt"))]
    seconds = " + ".join(f"{taken:.1f}" for taken, _ in trials)
    most = max(size for _, size in trials)
    print(f"{kind}: {seconds} s in {len(trials)} launches, and at most {most / 2**20:.0f} MiB")


if __name__ == "__main__":
    for kind in ("arrow", "list"):
        with tempfile.TemporaryDirectory() as folder:
            measure(kind, Path(folder))
