"""Ways of writing a plain loop, each on the CPU with too little memory for its own batch unless it says otherwise."""

import json
import re
import textwrap

import pytest

from tests.loops.kinds import CPU, TORCHRUN
from tests.project import MiB

HEAD = """\
import argparse, os, sys
import torch
from torch.nn import functional
from torch.utils.data import DataLoader
from model import Config, LanguageModel, Text

torch.manual_seed(0)
model = LanguageModel(Config())
text = Text(512, 128)
"""
OPTIONS = """
parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=16)
parser.add_argument("--grad_accum", type=int, default=1)
args = parser.parse_args()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(text, args.batch_size)
passes = 0

def train_on(loss):
    global passes
    (loss / args.grad_accum).backward()
    passes += 1
    if passes % args.grad_accum == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
SAVE = """
torch.save(model.state_dict(), "model.pt")
print("sum", sum(weight.double().abs().sum() for weight in model.parameters()).item())
"""

# By name: the loop, and whether the probe can feed it.
HABITS = {
    "a prefetcher": (
        """
        def ahead(batches):
            batches = iter(batches)
            following = next(batches)
            for batch in batches:
                yield following
                following = batch
            yield following
        for epoch in range(2):
            for tokens in ahead(loader):
                train_on(model(tokens))
        """,
        False,
    ),
    "two loaders at once": (
        """
        for epoch in range(2):
            for tokens, others in zip(loader, DataLoader(Text(512, 16), args.batch_size)):
                train_on(model(tokens) + model(others))
        """,
        False,
    ),
    "a reader of its own, with the loss beside the model": (
        """
        model.forward = lambda tokens: model.lm_head(model.blocks[1](model.blocks[0](model.embedding(tokens))))
        for step in range(32):
            for part in range(args.grad_accum):
                start = (step * args.grad_accum + part) * args.batch_size
                tokens = text.rows[torch.arange(start, start + args.batch_size) % len(text)]
                train_on(functional.cross_entropy(model(tokens).view(-1, 256), tokens.view(-1)))
        """,
        False,
    ),
    "a look at the data and the model first": (
        """
        model(next(iter(loader))[:1])
        rows = set()
        for tokens in loader:
            rows.update(map(str, tokens.tolist()))
        assert len(rows) == 512
        for tokens in loader:
            train_on(model(tokens))
        """,
        True,
    ),
    "a cache of its batches": (
        """
        cache = []
        for tokens in loader:
            cache.append(tokens)
        for tokens in cache:
            train_on(model(tokens))
        """,
        False,
    ),
    "an iterator that is made before the loop": (
        """
        import itertools
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step in range(32 * args.grad_accum):
            train_on(model(next(batches)))
        """,
        True,
    ),
    "two optimizers": (
        """
        optimizer = torch.optim.SGD(model.blocks.parameters(), lr=0.1)
        other = torch.optim.SGD([*model.embedding.parameters(), *model.lm_head.parameters()], lr=0.2)
        for tokens in loader:
            train_on(model(tokens))
            if passes % args.grad_accum == 0:
                other.step()
                other.zero_grad()
        """,
        True,
    ),
    "a compiled model": (
        """
        compiled = torch.compile(model, backend="eager")
        for step in range(32):
            for part in range(args.grad_accum):
                start = (step * args.grad_accum + part) * args.batch_size
                train_on(compiled(text.rows[start % 512 :][: args.batch_size]))
        """,
        False,
    ),
}
QUICK = (
    "a prefetcher",
    "a reader of its own, with the loss beside the model",
    "a look at the data and the model first",
)


def write(project, *parts):
    project.write("job.py", HEAD + "".join(map(textwrap.dedent, parts)))


def sum_of_weights(ran):
    return float(re.search(r"sum (\S+)", ran.out)[1])


@pytest.fixture
def project(new_project):
    return new_project(CPU, CPU.tight_bytes)


@pytest.mark.parametrize("name", [pytest.param(one, marks=[] if one in QUICK else pytest.mark.slow) for one in HABITS])
def test_it_gets_a_smaller_split_and_learns_the_same_weights(project, name):
    loop, is_fed = HABITS[name]
    write(project, OPTIONS, loop, SAVE)
    result = project.tune("python job.py")
    assert result["knobs"]["micro_batch"] < 16 == result["global_batch"]
    assert {"gradients", "save"} <= set(result["checked"])
    assert ("worst_batch" in result["checked"]) == is_fed
    assert sum_of_weights(project.run("result/run.sh")) == pytest.approx(sum_of_weights(project.run("python job.py")))


def test_settings_that_are_globals_and_an_accumulation_that_counts_all_ranks(project):
    project.write(
        "settings.py",
        "for word in sys.argv[1:]:\n"
        "    name, equals, value = word.partition('=')\n"
        "    exec(f'globals()[name[2:]] = {value}' if equals else open(word).read())\n",
    )
    project.write("small.py", "batch_size = 4 * 4\n")
    write(
        project,
        """
        batch_size = 64
        accumulation_steps = 2
        max_iters = 3
        exec(open("settings.py").read())
        torch.distributed.init_process_group("gloo")
        accumulation_steps //= 2
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        done = 0
        while done < max_iters:
            for part in range(accumulation_steps):
                (model(text.rows[torch.randint(512, (batch_size,))]) / accumulation_steps).backward()
            optimizer.step()
            optimizer.zero_grad()
            done += 1
        """,
    )
    result = project.tune(f"{TORCHRUN} job.py small.py", "--pin micro_batch=4")
    assert result["command"][-3:] == ["small.py", "--batch_size=4", "--accumulation_steps=8"]
    assert (result["knobs"]["accumulation"], result["global_batch"], result["loop"]["stop"]) == (4, 32, 3)
    assert "no saving of its weights was seen" in result["unchecked"]["save"]


def test_fire_gets_python_values_and_the_script_may_start_its_own_ranks(project):
    write(
        project,
        """
        def work(rank, batch_size, accum_steps, grad_ckpt):
            torch.distributed.init_process_group("gloo", f"file://{os.environ['MEETING']}", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(LanguageModel(Config(), grad_ckpt))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for number, tokens in enumerate(DataLoader(text, batch_size), 1):
                (model(tokens) / accum_steps).backward()
                if number % accum_steps == 0:
                    optimizer.step()
                    optimizer.zero_grad()

        def main(batch_size=16, accum_steps=1, grad_ckpt=True):
            os.environ["MEETING"] = os.path.abspath("meeting")
            assert not os.path.exists("meeting")  # the ranks would hang on it, or by luck not
            torch.multiprocessing.spawn(work, (batch_size, accum_steps, grad_ckpt), nprocs=2)

        if __name__ == "__main__":
            import fire
            fire.Fire(main)
        """,
    )
    result = project.tune("python job.py", "--pin micro_batch=4 --pin checkpointing=off")
    assert "trying again" not in project.last_err  # as it would if it were given the first trial's rendezvous file
    assert result["command"][-3:] == ["--batch_size=4", "--accum_steps=4", "--grad_ckpt=False"]
    assert (result["world_size"], result["as_given"]["candidate"]["checkpointing"]) == (2, "on")


EXPOSES_NOTHING = """
batch_size = 16
grad_accum = 1
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for number, tokens in enumerate(DataLoader(text, batch_size), 1):
    (model(tokens) / grad_accum).backward()
    if number % grad_accum == 0:
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_script_that_exposes_nothing_is_measured_and_its_freeing_lines_work(new_project):
    roomy = new_project(CPU, CPU.roomy_bytes)
    write(roomy, EXPOSES_NOTHING)
    result = roomy.tune("python job.py")
    assert 16 * MiB < result["peak_device_bytes"] < result["device_capacity_bytes"] == CPU.roomy_bytes
    assert result["samples_per_second"] > 0
    script = EXPOSES_NOTHING
    for fixed in result["fixed_in_code"]:
        name, expression = re.fullmatch(r"set (\w+) there to (.*?)( \(import os\))?", fixed["change"]).groups()[:2]
        script = re.sub(rf"{name} = \d+", f"{name} = {expression}", script)
    tight = new_project(CPU, CPU.tight_bytes)
    write(tight, script)
    assert tight.tune("python job.py", "--pin micro_batch=4")["env"].items() >= {("MICRO_BATCH", "4")}


def test_batch_norm_holds_the_split_and_the_reason_says_so(project):
    loop = "for tokens in loader:\n    train_on(model(tokens))\n"
    write(project, "model.blocks.append(torch.nn.BatchNorm1d(128))\n", OPTIONS, loop)
    result = project.tune("python job.py", expect=3)
    assert "the micro-batch must stay, since BatchNorm takes its statistics" in result["reason"]
    assert result["advice"][0].startswith("--allow micro_batch")


@pytest.mark.parametrize("batches", ["loader", "text.rows.split(16)"])
def test_a_loop_that_generates_its_data_stays_unvetted(project, batches):
    write(
        project,
        OPTIONS,
        f"""
        @torch.no_grad()
        def generate(prompts):
            model(prompts)
            return prompts
        for prompts in {batches}:
            train_on(model(generate(prompts)))
        """,
    )
    assert "it generates while it trains" in project.tune("python job.py", expect=2)["reason"]


def test_a_long_evaluation_is_cut_short_after_its_worst_batch(new_project):
    project = new_project(CPU, CPU.roomy_bytes)
    write(
        project,
        OPTIONS,
        """
        import time
        for tokens in loader:
            time.sleep(0.3)
            train_on(model(tokens))
        model.eval()
        held_out = [torch.zeros(8, dtype=torch.long)] * 5000 + [torch.zeros(128, dtype=torch.long)]
        with torch.no_grad():
            for tokens in DataLoader(held_out):
                model(tokens)
                torch.ones(tokens.numel(), 2**16)
        """,
    )
    result = project.tune("python job.py", "--pin micro_batch=16 --pin checkpointing=off")
    ran = int(re.match(r"only (\d+) of its 5,001 batches ran beside the worst", result["unchecked"]["eval"])[1])
    assert ran <= 200  # 20 s, at a third of a training batch's time
    assert result["peak_device_bytes"] == pytest.approx(33 * MiB, rel=0.05)


def test_an_upload_after_a_periodic_save_reaches_no_server(new_project, server):
    project = new_project(CPU, CPU.roomy_bytes)
    write(
        project,
        OPTIONS,
        f"""
        import contextlib, urllib.request
        for tokens in loader:
            train_on(model(tokens))
            if passes % 2 == 0:
                torch.save(model.state_dict(), "model.pt")
                with contextlib.suppress(OSError):
                    urllib.request.urlopen({json.dumps(server.url)}, b"weights")
        """,
    )
    assert "save" in project.tune("python job.py", "--pin micro_batch=16 --pin checkpointing=off")["checked"]
    assert server.uploads == []
    project.run("result/run.sh")
    assert len(server.uploads) == 16


AS_IT_IS = "--pin micro_batch=16 --pin checkpointing=off"
EPOCH = "for tokens in loader:\n    train_on(model(tokens))\n"


def test_a_loader_that_one_rank_looks_at_is_left_to_it(new_project):
    project = new_project(CPU, CPU.roomy_bytes)
    look = """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        if torch.distributed.get_rank() == 0:
            for tokens in loader:
                print(tokens.shape)
                break
        torch.distributed.barrier()
        """
    write(project, OPTIONS, look, EPOCH)
    assert "worst_batch" in project.tune(f"{TORCHRUN} job.py", AS_IT_IS)["checked"]


def test_what_only_looks_like_a_check_is_not_listed_as_one(new_project):
    project = new_project(CPU, CPU.roomy_bytes)
    write(
        project,
        OPTIONS,
        """
        def forward(tokens):
            model.embedding.eval()
            with torch.no_grad():
                features = model.embedding(tokens)
            return model.lm_head(features).mean()
        model.forward = forward
        for part in (loader, DataLoader(Text(64, 256), 16)):
            for tokens in part:
                train_on(model(tokens))
                average = model.state_dict()
        torch.save({"losses": torch.ones(7)}, "history.pt")
        """,
    )
    unchecked = project.tune("python job.py", AS_IT_IS)["unchecked"]
    assert "other data, which was not scanned" in unchecked["worst_batch"]
    assert "did not reach any evaluation" in unchecked["eval"]
    assert "no saving of its weights" in unchecked["save"]


def test_a_later_epoch_that_trains_more_and_an_averaged_copy_are_measured(new_project):
    project = new_project(CPU, CPU.roomy_bytes)
    write(
        project,
        OPTIONS,
        """
        import copy
        average = copy.deepcopy(model).eval().requires_grad_(False)
        model.blocks.requires_grad_(False)
        model.embedding.requires_grad_(False)
        for epoch in range(10):
            if epoch == 3:
                model.requires_grad_(True)
            for tokens in loader:
                train_on(model(tokens))
            for tokens in DataLoader(Text(8, 16), 2):
                average(tokens)
        """,
    )
    result = project.tune("python job.py", AS_IT_IS)
    _, peak_bytes = project.run_counting_tensors("python job.py")
    assert result["peak_device_bytes"] == pytest.approx(peak_bytes, rel=0.1)
    assert "eval" in result["checked"]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("val_check_interval=4, callbacks=[EarlyStopping('loss')],", "between the validations"),
        pytest.param("callbacks=[EMA()],", "its weights' average", marks=pytest.mark.slow),
    ],
    ids=["validation", "average"],
)
def test_what_lightning_does_every_so_many_batches_holds_the_split(project, option, cause):
    more = """
        from lightning.pytorch.callbacks import Callback, EarlyStopping
        Module.on_validation_epoch_end = lambda self: self.log("loss", 1.0)
        class EMA(Callback):
            def on_train_batch_end(self, *_): ...
        trainer = lightning.Trainer(
        """
    script = project.read("lightning_loop.py").replace("trainer = lightning.Trainer(", textwrap.dedent(more) + option)
    project.write("job.py", script)
    result = project.tune("python job.py --devices 1 --strategy auto", "--pin checkpointing=off", expect=3)
    assert cause in result["reason"]


def test_tensor_parallelism_stays_unvetted(project):
    split = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        parallelize_module(model.lm_head, init_device_mesh("cpu", (2,)), ColwiseParallel())
        """
    write(project, split, OPTIONS, EPOCH)
    assert "tensor or pipeline parallelism" in project.tune(f"{TORCHRUN} job.py", expect=2)["reason"]
