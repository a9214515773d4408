import numpy as np
import pytest

from steadydet.core.sorting import best_first, distinct, stable_order


@pytest.mark.parametrize("count", [0, 1, 2, 17, 5000])
def test_orders_equal_numpys_stable_sort(count):
    rng = np.random.default_rng(count)
    scores = rng.choice([-1e300, -1.5, -0.0, 0.0, 5e-324, 0.25, np.nextafter(0.25, 1)], count)
    assert np.array_equal(best_first(scores), np.argsort(-scores, kind="stable"))
    keys = rng.choice([0, 1, 65_536, 2**31 - 1], count)
    assert np.array_equal(stable_order(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("pool", [[7], [-3, 0, 4], [-(2**63), 2**63 - 1], [2**63 - 2, 2**63 - 1]])
@pytest.mark.parametrize("count", [0, 1, 100])
def test_distinct_values_equal_numpys(pool, count):
    values = np.random.default_rng(0).choice(np.array(pool, np.int64), count)
    found, places = distinct(values)
    expected, expected_places = np.unique(values, return_inverse=True)
    assert found == expected.tolist() and np.array_equal(places, expected_places)
