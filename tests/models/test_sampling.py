"""Random keys from a hash, and the sample that they choose."""

import pytest
import torch
from scipy.stats import chisquare

from steadydet.models.rcnn.sampling import random_keys, sample

SEEDS = {
    "small": torch.arange(4000),
    "drawn": torch.randint(2**63 - 1, (4000,), generator=torch.Generator().manual_seed(0)),
}


def test_keys_never_tie_and_depend_on_seed_and_counter_alone():
    seeds, counters = SEEDS["drawn"][:3], torch.arange(300_000)
    keys = random_keys(seeds, counters)
    assert [len(row.unique()) for row in keys] == [300_000] * 3
    assert keys.min() >= 0
    assert random_keys(seeds[2:], counters[None, 7::9]).equal(keys[2:, 7::9])


@pytest.mark.parametrize("seeds", SEEDS)
def test_every_candidate_is_as_likely_and_neighbours_are_independent(seeds):
    keys = random_keys(SEEDS[seeds], torch.arange(200))
    rows, _ = sample(torch.full(keys.shape, -1), keys, 50, 1)
    chosen = torch.zeros(keys.shape).scatter_(1, rows, 1)
    assert chisquare(chosen.sum(dim=0).double()).pvalue > 0.001
    between_candidates = torch.corrcoef(chosen.T) - torch.eye(200)
    assert between_candidates.abs().max() < 0.09  # Chance alone gives up to about 0.07.
    assert (chosen[1:] * chosen[:-1]).mean() == pytest.approx(1 / 16, rel=0.05)


def test_sampling_caps_positives_and_never_takes_ignored_rows():
    matches = torch.tensor([[0] * 30 + [-1] * 10 + [-2] * 60, [3] * 2 + [-1] * 98])
    rows, sampled = sample(matches, random_keys(torch.arange(2), torch.arange(100)), 32, 8)
    assert sampled.tolist() == [[0] * 8 + [-1] * 10 + [-2] * 14, [3] * 2 + [-1] * 30]
    assert len(rows[0, :18].unique()) == 18
    assert matches.gather(1, rows)[:, :18].equal(sampled[:, :18])
