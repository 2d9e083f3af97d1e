import gc
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file

from autofit.probe.measure import cpu_meter
from tests.project import MiB


@pytest.fixture
def added_mib():
    """Gives the peak since the last call, less what was there at the start."""
    gc.collect()
    meter = cpu_meter.CpuMeter(torch.device("cpu"), None)
    before = meter.peak("step", 0).held_bytes
    yield lambda: round((meter.peak("step", 0).held_bytes - before) / MiB, 1)
    meter.close()


@pytest.fixture
def older_tensors():
    return [four_mib()]


@pytest.fixture
def torch_without_the_flag(monkeypatch):
    monkeypatch.setattr(cpu_meter, "ALL_THREADS_FLAG", "FLAGS_absent")


def four_mib():
    return torch.ones(MiB)


def in_another_thread(function):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def test_mapped_weights_count_once_and_temporaries_count(tmp_path, added_mib):
    save_file({name: four_mib() for name in "ab"}, tmp_path / "weights.safetensors")
    added_mib()
    weights = load_file(tmp_path / "weights.safetensors")
    assert added_mib() == 8
    (weights["a"] + 1).sum()
    assert added_mib() == 12
    in_another_thread(weights.clear)
    assert added_mib() == 0


def test_a_tensor_that_another_thread_releases_stops_counting(added_mib):
    """Gloo's threads release the buffers of a collective, when they are the last to hold them."""
    held = [four_mib()]
    in_another_thread(held.clear)
    assert added_mib() == 4
    assert added_mib() == 0


def test_a_tensor_that_another_thread_makes_counts_for_as_long_as_it_lives(added_mib):
    held = [in_another_thread(four_mib)]
    assert added_mib() == 4
    four_mib()
    held.clear()
    assert added_mib() == 8
    assert added_mib() == 0


def test_loaded_and_borrowed_tensors_count_once(tmp_path, added_mib):
    torch.save(four_mib(), tmp_path / "one.pt")
    held = [torch.load(tmp_path / "one.pt"), torch.from_numpy(numpy.ones(MiB, dtype="float32")), four_mib()]
    held[-1].numpy()
    added_mib()
    assert added_mib() == 12


def test_a_tensor_older_than_the_meter_counts_until_it_is_released(older_tensors, added_mib):
    assert added_mib() == 0
    older_tensors.clear()
    assert added_mib() == -4


def test_without_torchs_flag_a_tensor_from_another_thread_still_counts(torch_without_the_flag, added_mib):
    held = [in_another_thread(four_mib)]
    assert added_mib() == 4
    held.clear()
    assert added_mib() == 0
