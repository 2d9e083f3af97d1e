"""The rig itself: its cards, and what it computes. test_emulator_jobs.py holds it to whole training jobs."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.emulator.cards import GIB, HERE

MIB = 2**20
ROOT = HERE.parents[1]
PROCESSES = """
    import pynvml
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(sys.argv[1])
        result = [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
    except pynvml.NVMLError as error:
        result = type(error).__name__
"""


def start(machine, code, *arguments):
    source = f"import json, sys\n{textwrap.dedent(code)}\nprint(json.dumps(result))"
    command = [sys.executable, "-c", source, *map(str, arguments)]
    return subprocess.Popen(command, env=machine.env, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def finish(process):
    with process:
        try:
            output = process.communicate(timeout=300)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def evaluate(machine, code, *arguments):
    """Runs `code` on the cards, and gives what it leaves in `result`."""
    return finish(start(machine, code, *arguments))


def test_a_stranger_holds_memory_on_one_card_until_it_ends(cards):
    machine = cards(2, gib=7.5)
    with machine.watch() as before:
        pass
    with machine.watch() as during, machine.hold(1, gib=3) as pid:
        assert pid in evaluate(machine, PROCESSES, machine.uuids[1])
    with machine.watch() as after:
        pass
    taken = [used - idle for used, idle in zip(during.cards, before.cards, strict=True)]
    assert taken == pytest.approx([0, 3 * GIB], abs=32 * MIB)
    assert during.pids[1][pid] == pytest.approx(3 * GIB, abs=32 * MIB)
    assert after.cards == pytest.approx(before.cards, abs=32 * MIB)


def test_nvml_can_report_pids_from_outside_a_container(cards):
    machine = cards(1, gib=4, nvml="foreign-pids")
    with machine.hold(0, gib=1) as pid:
        pids = evaluate(machine, PROCESSES, machine.uuids[0])
    assert pids and pid not in pids


@pytest.mark.parametrize(("state", "error"), [("missing", "LibraryNotFound"), ("failing", "Unknown")])
def test_torch_works_and_runs_out_of_memory_without_nvml(cards, state, error):
    machine = cards(1, gib=4, nvml=state)
    code = """
    import torch
    assert torch.ones(3, device="cuda").sum().item() == 3
    try:
        torch.empty(2**30, device="cuda")
    except torch.OutOfMemoryError:
        result = [result, "out of memory"]
    """
    assert evaluate(machine, PROCESSES + code, machine.uuids[0]) == [f"NVMLError_{error}", "out of memory"]


@pytest.mark.emulator_only
def test_a_job_ends_cleanly_while_a_thread_is_still_inside_torch(cards):
    """Autograd's thread is there by chance after a last backward pass. This one is there for certain."""
    code = """
        import threading, time, torch
        started = threading.Event()

        def drop_tensors():
            while True:
                torch.empty(1, device="cuda")
                started.set()

        class SlowExit:  # lets the thread ask for the GIL while Python shuts down
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        sys.modules["slow_exit"] = SlowExit()
        threading.Thread(target=drop_tensors, daemon=True).start()
        result = started.wait()
    """
    assert evaluate(cards(1, gib=4), code)


def test_usable_capacity_and_context_are_a_real_cards(cards, record_property):
    """Measured: runs of fms-acceleration that filled an A100-80GB showed at most 81,214 MiB in nvidia-smi."""
    machine = cards(1)
    code = """
        import os, time, torch
        held = []
        for size in (2**30, 2**21 * 10):
            try:
                while True:
                    held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            except torch.OutOfMemoryError:
                pass
        result = os.getpid(), torch.cuda.memory_reserved()
        time.sleep(0.5)  # for the watcher
    """
    with machine.watch() as peaks:
        pid, reserved = evaluate(machine, code)
    context_mib = (peaks.pids[0][pid] - reserved) / MIB
    record_property("usable_mib", peaks.cards[0] // MIB)
    record_property("context_mib", context_mib)
    assert peaks.cards[0] / MIB == pytest.approx(81214, abs=30 if machine.emulated else 800)
    assert 300 < context_mib < 800


def test_convolutions_give_the_cpus_values(cards):
    code = """
        import copy, torch
        from torch import nn
        torch.manual_seed(0)
        torch.backends.cudnn.allow_tf32 = False
        for layer, shape in [
            (nn.Conv1d(4, 8, 3, padding=1, groups=2), (2, 4, 9)),
            (nn.Conv2d(3, 8, 4, stride=2, dilation=2), (2, 3, 16, 17)),
            (nn.Conv3d(3, 8, (2, 4, 4), stride=(2, 4, 4), bias=False), (5, 3, 2, 4, 4)),
            (nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1, groups=2), (2, 4, 5, 5)),
        ]:
            def run(device, sample=torch.randn(shape)):
                moved, x = copy.deepcopy(layer).to(device), sample.to(device).requires_grad_()
                y = moved(x)
                return [t.cpu() for t in (y, *torch.autograd.grad(y.square().sum(), [x, *moved.parameters()]))]
            torch.testing.assert_close(run("cuda"), run("cpu"), rtol=1e-3, atol=1e-3)
        result = True
    """
    assert evaluate(cards(1, gib=4), code)


def test_a_full_size_vision_tower_trains(cards):
    code = """
        import torch, transformers
        shape = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16)
        with torch.device("cuda"):  # CLIP ViT-L/14
            tower = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=336, patch_size=14, **shape))
            output = tower.bfloat16()(torch.zeros(8, 3, 336, 336))
        output.pooler_output.sum().backward()
        result = output.last_hidden_state.shape, [p.grad.shape for p in tower.parameters() if p.ndim == 4]
    """
    assert evaluate(cards(1, gib=10), code) == [[8, 577, 1024], [[1024, 3, 14, 14]]]


@pytest.mark.emulator_only
def test_work_takes_about_as_long_as_on_an_a100(cards, tmp_path):
    """No kernel beats NVIDIA's data sheet, and a large one reaches a good share of it."""
    code = """
        import torch, torch.distributed as dist, torch.nn.functional as F
        from tests.emulator.clock import busy_seconds
        rank = int(sys.argv[1])
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", init_method="file://" + sys.argv[2], rank=rank, world_size=2)

        def rate(amount, work):
            started = busy_seconds()
            work()
            return amount / (busy_seconds() - started)

        n = 8192
        x = torch.empty(n, n, dtype=torch.bfloat16, device="cuda")
        wide, pinned = x.float(), torch.empty_like(x, device="cpu", pin_memory=True)
        q = x.view(2, 32, n, 128).requires_grad_()
        attended = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        images, filters = x.view(64, 256, 64, 64), x.new_empty(256, 256, 3, 3)
        result = {
            "gemm": rate(2 * n**3, lambda: x @ x) / 312e12,
            "gemm with bias": rate(2 * n**3, lambda: F.linear(x, x, x[0])) / 312e12,
            "fp32 gemm": rate(2 * n**3, lambda: wide @ wide) / 19.5e12,
            "attention": rate(2 * q.numel() * n, lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True))
            / 312e12,
            "attention backward": rate(5 * q.numel() * n, lambda: attended.backward(attended)) / 312e12,
            "convolution": rate(2 * x.numel() * 256 * 9, lambda: F.conv2d(images, filters, padding=1)) / 312e12,
            "elementwise": rate(2 * x.nbytes, x.sin) / 2039e9,
            "optimizer": rate(2 * x.nbytes, lambda: torch._foreach_mul_([x.detach()], 0.9)) / 2039e9,
            "to host": rate(x.nbytes, lambda: pinned.copy_(x)) / 32e9,
            "from host": rate(x.nbytes, lambda: x.copy_(pinned)) / 32e9,
            "all-reduce": rate(x.nbytes, lambda: dist.all_reduce(x)) / 300e9,
            "all-gather": rate(x.nbytes / 2, lambda: dist.all_gather_into_tensor(x, x[: n // 2])) / 300e9,
        }
        dist.destroy_process_group()
    """
    machine = cards(2)
    ranks = [start(machine, code, rank, tmp_path / "store") for rank in range(2)]
    shares, _ = map(finish, ranks)
    assert {work: share for work, share in shares.items() if not 0.4 < share < 1} == {}


@pytest.mark.emulator_only
def test_speedup_keeps_the_card_busy_while_the_host_runs_ahead(cards):
    code = """
        import time, torch
        from tests.emulator.clock import busy_seconds
        x = torch.empty(2**16, 2**16, dtype=torch.bfloat16, device="cuda")
        started = time.monotonic()
        for _ in range(10):
            x @ x
        torch.cuda.synchronize()
        waited, work = time.monotonic() - started, busy_seconds()
        for _ in range(2000):  # over an hour on an A100
            x @ x
        result = waited, work, torch.cuda.current_stream().query()
    """
    waited, work, idle = evaluate(cards(1, speedup=20), code)
    assert waited >= work / 20 > 0.5  # a slow machine only waits longer
    assert not idle


@pytest.mark.emulator_only
def test_files_with_holes_read_back_the_same(cards, tmp_path):
    code = """
        import os, safetensors.torch, torch
        torch.cuda.init()
        os.chdir(sys.argv[1])
        weight = torch.zeros(2**24)
        weight[[5, 2**23 + 77, -1]] = 1
        torch.save(weight.clone(), "a.pt")
        safetensors.torch.save_file({"weight": weight}, "a.safetensors")
        mapped = safetensors.torch.load_file("a.safetensors")["weight"]
        assert mapped.double().sum() == 3 and mapped.equal(weight) and torch.load("a.pt").equal(weight)
        assert not weight.zero_().any() and weight.copy_(mapped).sum() == 3

        with open("old", "wb", buffering=0) as file:
            file.write(b"x" * 2**22)
            file.seek(1)
            file.write(bytes(2**23))
        assert open("old", "rb").read() == b"x" + bytes(2**23)
        result = [os.stat(name).st_blocks * 512 / weight.nbytes for name in ("a.pt", "a.safetensors")]
    """
    assert max(evaluate(cards(1), code, tmp_path)) < 0.05


@pytest.mark.emulator_only
def test_weights_on_the_host_are_cast_and_cloned_without_taking_ram(cards, full_size_model):
    code = """
        import resource, safetensors.torch, torch
        torch.cuda.init()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        (weight,) = safetensors.torch.load_file(sys.argv[1]).values()
        held = [weight.float(), weight.cuda().cpu().clone(), torch.zeros_like(weight)]
        result = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / weight.nbytes
    """
    assert evaluate(cards(1), code, full_size_model("llama-3.2-3b") / "model.embed_tokens.weight.safetensors") < 0.2


@pytest.mark.emulator_only
def test_real_gpus_option_shrinks_cards_skips_and_reports(cards, tmp_path):
    """The emulator plays the real machine here."""
    (tmp_path / "test_inner.py").write_text(
        textwrap.dedent("""
        import time, pytest
        from tests.emulator.cards import installed_cards

        def test_shrunk(cards, record_property):
            machine = cards(1, gib=10)
            with machine.watch() as peaks, machine.hold(0, gib=2):
                record_property("free_gib", round(installed_cards()[0]["free"] / 2**30, 1))
                time.sleep(0.5)  # for the watcher
            assert peaks.cards == [2**31] and len(peaks.pids[0]) == 1 and not machine.emulated

        def test_too_few(cards): cards(3, gib=10)
        def test_too_small(cards): cards(1, gib=40)
        @pytest.mark.emulator_only
        def test_emulated(): pass
        @pytest.mark.gpu_only
        def test_real(): assert False
        """)
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.cuda.conftest", "--real-gpus"]
    subprocess.run(command, env=cards(2, gib=24).env | {"PYTHONPATH": str(ROOT)}, cwd=tmp_path)
    report = (tmp_path / "gpu-check-report.md").read_text()
    assert "- Card 1: NVIDIA A100-SXM4-80GB, 24.0 GiB" in report
    assert report.splitlines()[-5:] == [
        "| test_inner.py::test_shrunk | passed | free_gib = 7.9 |",
        "| test_inner.py::test_too_few | skipped |  |",
        "| test_inner.py::test_too_small | skipped |  |",
        "| test_inner.py::test_emulated | skipped |  |",
        "| test_inner.py::test_real | failed |  |",
    ]


@pytest.mark.emulator_only
def test_attention_gives_its_logsumexp_and_the_stand_in_for_flash_attn_agrees_with_it(cards):
    machine = cards(1)
    machine.env["PYTHONPATH"] = str(HERE / "flash")
    errors = evaluate(
        machine,
        """
        import flash_attn, torch
        q, k, v = (torch.randn(1, 2, 24, 16, dtype=torch.bfloat16) for _ in range(3))
        scores = (q.float() @ k.float().mT / 4).masked_fill(torch.ones(24, 24).triu(1).bool(), -torch.inf)
        logsumexp = torch.ops.aten._scaled_dot_product_flash_attention(q.cuda(), k.cuda(), v.cuda(), 0.0, True)[1]
        result = [float((logsumexp.cpu() - scores.logsumexp(-1)).abs().max())]

        def figures(attend, device):
            inputs = [tensor[0].transpose(0, 1).to(device).requires_grad_() for tensor in (q, k, v)]
            out = attend(*inputs)
            return [one.float().cpu() for one in (out, *torch.autograd.grad(out.square().sum(), inputs))]

        def apart(*inputs):
            parts = zip(*(tensor.transpose(0, 1).split([7, 17], 1) for tensor in inputs))
            attend = torch.nn.functional.scaled_dot_product_attention
            return torch.cat([attend(*part, is_causal=True) for part in parts], 1).transpose(0, 1)

        bounds = torch.tensor([0, 7, 24], dtype=torch.int32).cuda()
        joined = lambda *inputs: flash_attn.flash_attn_varlen_func(*inputs, bounds, bounds, 17, 17, causal=True)
        pairs = zip(figures(joined, "cuda"), figures(apart, "cpu"))
        result += [float((one - other).norm() / other.norm()) for one, other in pairs]
        """,
    )
    assert len(errors) == 5 and max(errors) < 0.02
