import gc

import pytest
import torch
from safetensors.torch import load_file, save_file

from autofit.probe.measure.cpu_meter import CpuMeter


def test_mapped_weights_count_once_and_temporaries_count(tmp_path):
    save_file({name: torch.ones(2**20) for name in "ab"}, tmp_path / "weights.safetensors")
    gc.collect()
    meter = CpuMeter(torch.device("cpu"), None)
    try:
        before = meter.peak("step", 0).held_bytes
        weights = load_file(tmp_path / "weights.safetensors")
        meter.peak("step", 0)
        (weights["a"] + 1).sum()
        assert meter.peak("step", 0).held_bytes - before == pytest.approx(12 * 2**20, rel=0.05)
    finally:
        meter.close()
