import dataclasses

import pytest

from autofit.core.facts import DataFacts, Facts
from autofit.knobs import KNOBS


def cutoff_cost(cutoff, own, lowered):
    return KNOBS["cutoff"].harm.describe(cutoff, Facts(data=own), Facts(data=lowered))


OWN = DataFacts(rows=100, scanned=100, whole=True, longest=1000, lengths=((100, 90), (600, 5), (1000, 5)))


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        (100, "cutoff 512 truncates 10.0% of samples, 16.9% of tokens"),  # (88 + 488) × 5 of 17,000
        (90, "cutoff 512 drops 10.0% of samples, 47.1% of tokens"),
        (195, "cutoff 512 packs the data into 195 rows, not 100; an update has 51% of its tokens"),
    ],
)
def test_a_cutoffs_cost_follows_what_the_job_did_with_its_rows(rows, told):
    assert cutoff_cost(512, OWN, dataclasses.replace(OWN, rows=rows)) == told
