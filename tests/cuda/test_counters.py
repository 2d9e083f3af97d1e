"""Jobs that reset the allocator's counters for their own logs, as Axolotl does in every step."""

import json
import re

import pytest

from tests.cuda.test_todays_cards import LINEAR, tune
from tests.project import GiB, MiB

SPIKE = "torch.empty({mib} * 2**20, dtype=torch.uint8, device='cuda'); torch.cuda.empty_cache()"
RESETS = f"""
    {SPIKE.format(mib=1024)}
    torch.cuda.reset_peak_memory_stats()
    {SPIKE.format(mib=512)}
    torch.accelerator.reset_peak_memory_stats()
    print("own peak:", torch.cuda.max_memory_allocated())
"""
# Neither block fits in the other's place, nor both on the GPU.
RETRIES = """
    torch.empty(1500 * 2**20, dtype=torch.uint8, device="cuda")
    with torch.cuda.stream(stream):
        torch.empty(1500 * 2**20, dtype=torch.uint8, device="cuda")
    torch.cuda.reset_accumulated_memory_stats()
"""


def peaks_by_phase(project):
    records = (json.loads(line) for path in project.path.glob("result/trials/1/records/*") for line in path.open())
    return {record["phase"]: record["allocated_bytes"] for record in records if record["kind"] == "memory"}


def test_a_peak_counts_although_the_job_resets_it(project_on):
    project = project_on(1, 8)
    result = tune(project, f"{LINEAR}\n{SPIKE.format(mib=2048)}\ntorch.accelerator.reset_peak_memory_stats()", RESETS)
    peaks = peaks_by_phase(project)
    assert (peaks["load"], peaks["step"]) == pytest.approx((2 * GiB, 1 * GiB), abs=80 * MiB)
    assert result["peak_device_bytes"] > 2 * GiB + 200 * MiB  # any context is larger
    own_peaks = re.findall(r"own peak: (\d+)", project.read("result/trials/1/log.txt"))
    assert max(map(int, own_peaks)) < 80 * MiB


def test_the_allocators_retries_count_although_the_job_resets_them(project_on):
    setup = f"{LINEAR}\nstream = torch.cuda.Stream()"
    result = tune(project_on(1, 3), setup, RETRIES, expect=3)
    assert result["as_given"]["verdict"] == "too_tight"
    assert "retry in every step" in result["as_given"]["reason"]
