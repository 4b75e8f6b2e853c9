"""A seeded minute of `make fuzz`: the same generated kernels and programs each time, on every tier."""

import math

import pytest

from tests.fuzzing.campaign import Campaign
from tests.fuzzing.comparison import available_tiers
from tests.fuzzing.families import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_code_means_what_python_means(family, tmp_path):
    programs = math.ceil(FAMILIES[family].weight / 2)
    campaign = Campaign(
        {family: FAMILIES[family]}, available_tiers(), tmp_path, programs=programs, shrink_seconds=10
    )
    campaign.run()
    assert not campaign.reproducers, campaign.reproducers[0].read_text(encoding="utf-8")
    assert campaign.counts[family]["cpu"] > programs / 2, campaign.report()
    if family in ("indices", "folds"):
        # A loop that the oracle takes to run in order is not searched for races.
        assert any(cover.endswith("the proof accepts") for cover in campaign.covers), campaign.report()
