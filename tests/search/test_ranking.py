"""The ranking of places that all err a little, on errors that are made up."""

import math

import numpy as np
import pytest

from bisect_nn.core.errors import Stuck
from bisect_nn.search.ranking import Ranking

SITES, LAYERS, USUAL = 20, 6, 0.005


def ranked(own, error=None):
    """`own` has the error of some places. The others have a small one, and each feeds the next."""
    count = SITES * LAYERS

    def summed(narrow, _seed):
        return math.hypot(*(own.get(k, 3e-4) for k in narrow))

    feeders = [[k - 1] if k else [] for k in range(count)]
    return Ranking([k % SITES for k in range(count)], feeders, error or summed, USUAL).rank()


@pytest.mark.parametrize("seed", range(20))
def test_each_place_that_loses_the_answer_is_a_cause(seed):
    rng = np.random.default_rng(seed)
    sites = rng.choice(range(0, SITES, 5), rng.integers(1, 4), replace=False)
    own = {int(site + SITES * rng.integers(LAYERS)): rng.choice([0.1, 0.5, math.inf]) for site in sites}
    found = ranked(own)
    assert sorted(k for cause in found.causes for k in cause.origins) == sorted(own)
    assert len(found.causes) == len(own) and found.mended < USUAL


def test_neighbours_are_one_cause():
    (cause,) = ranked({45: math.inf, 46: math.inf}).causes
    assert cause.origins == (45, 46)


def test_a_neighbour_whose_rounding_adds_up_does_not_lead():
    (cause,) = ranked({4 + 5 * SITES: 0.1} | {3 + SITES * k: 0.008 for k in range(LAYERS)}).causes
    assert [k % SITES for k in cause.origins] == [4, 3]


def test_a_site_that_errs_in_every_layer_is_one_cause():
    (cause,) = ranked({7 + SITES * k: 0.05 for k in range(LAYERS)}).causes
    assert [k % SITES for k in cause.origins] == [7]


def test_an_error_that_is_spread_has_no_cause():
    assert not ranked(dict.fromkeys(range(SITES * LAYERS), 0.01)).causes


def test_a_flip_that_other_rounding_undoes_is_no_cause():
    assert not ranked({}, lambda narrow, seed: 0.2 if 50 in narrow and seed != 2 else 0.001).causes


def test_nan_is_never_left_as_rounding():
    with pytest.raises(Stuck, match="no few places"):
        ranked(dict.fromkeys(range(SITES), math.inf))
