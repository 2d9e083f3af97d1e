import itertools
import random
import statistics

import pytest
import torch
from accelerate.data_loader import DataLoaderShard

from autofit.probe.config import CONFIG_VARIABLE, ProbeConfig, SweepPoint
from autofit.probe.loops.accelerate import AccelerateLoop, PreparedLoader
from autofit.probe.measure.feed import Feed
from autofit.probe.session import Session

DICE = random.Random(0)
LENGTHS = [DICE.choice([10, 10, 40, 70, 100, 250]) for _ in range(1200)]


def pad(samples):
    return {"input_ids": torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)}


def pad_to_64(samples):
    ids = pad(samples)["input_ids"]
    return {"input_ids": torch.nn.functional.pad(ids, (0, -ids.shape[1] % 64))}


@pytest.fixture
def feed(tmp_path, monkeypatch, request):
    lengths, collate = getattr(request, "param", (LENGTHS, pad))
    folder = str(tmp_path)
    monkeypatch.setenv(CONFIG_VARIABLE, folder)
    config = ProbeConfig(
        records=folder, scratch=folder, scan_cache=f"{folder}/sizes", owner_pid=0, settings=[SweepPoint()] * 2
    )
    rows = [{"input_ids": torch.ones(length, dtype=torch.long)} for length in lengths]
    loader = PreparedLoader(DataLoaderShard(rows, batch_size=8, collate_fn=collate))
    return Feed(AccelerateLoop(Session(config)), loader, config.scan_cache)


@pytest.mark.parametrize("feed", [(range(1, 401), pad)], indirect=True)
def test_every_batch_of_a_sweep_is_near_the_mean_padded_size(feed):
    batches, loads = feed.typical(2, window=3, steps=4)
    widths = [batch["input_ids"].shape[1] for batch in itertools.islice(batches, 12)]
    assert (widths, loads) == (pytest.approx([199] * 12, rel=0.02), None)  # of the 66 whole updates


def test_where_no_batch_is_near_the_mean_a_sweep_takes_updates_from_either_side(feed):
    mean = statistics.fmean(max(LENGTHS[at : at + 2]) for at in range(0, len(LENGTHS), 2))
    batches, loads = feed.typical(2, window=3, steps=4)
    widths = [batch["input_ids"].shape[1] for batch in itertools.islice(batches, 12)]
    assert widths == ([100] * 3 + [250] * 3) * 2
    assert loads == pytest.approx((100 / mean, 250 / mean), rel=0.05)


def test_the_worst_batch_is_as_long_as_any_and_has_padding(feed):
    batch = next(feed.worst(4))["input_ids"]
    assert batch.count_nonzero(dim=1).tolist() == [250, 250, 250, 100]


@pytest.mark.parametrize(
    ("feed", "shapes"), [((range(1, 641), pad), 640), ((range(1, 641), pad_to_64), 10)], indirect=["feed"]
)
def test_timed_batches_have_few_shapes_and_the_epochs_are_counted_as_the_collator_pads(feed, shapes):
    batches, _ = feed.typical(1, window=1, steps=60)
    assert len({batch["input_ids"].shape for batch in itertools.islice(batches, 60)}) <= 3
    assert feed.shapes_in_epoch(1) == shapes
