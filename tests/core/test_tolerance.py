import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import spatial, special, stats

from bisect_nn.core.metrics import Metrics, measure
from bisect_nn.core.tolerance import EXACT, Tolerance, compare, error_of, magnitude


def kind(a, b, dtype=np.float32, **tolerance):
    difference = compare("t", np.array(a, dtype), np.array(b, dtype), Tolerance(**tolerance))
    return difference and difference.kind


@pytest.mark.parametrize(
    ("a", "b", "dtype", "expected"),
    [
        ([100, 0], [100, 0.009], np.float32, None),
        ([100, 0], [100, 0.011], np.float32, "values"),
        ([1e-20, 0], [1.1e-20, 0], np.float32, "values"),
        ([1, 0], [1.001, 0], np.float16, None),
        ([1, 0], [1.004, 0], np.float16, "values"),
        ([1, 0], [1.008, 0], ml_dtypes.bfloat16, None),
        ([-1e9, -1e9, -1e9, 1], [-1e9, -1e9, -1e9, 1.01], np.float32, "values"),
        ([-1e9, 1], [-1.00001e9, 1], np.float32, None),
        ([3e38, -3e38], [-3e38, 3e38], np.float32, "values"),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], np.float32, None),
        ([np.nan, 1], [0, 1], np.float32, "nonfinite"),
        ([np.inf], [-np.inf], np.float32, "nonfinite"),
        ([np.nan, 1], [np.nan, 2], np.float32, "values"),
        ([2**62], [2**62 + 1], np.int64, "values"),
        ([0], [255], np.uint8, "values"),
        ([True], [False], bool, "values"),
        (["a"], ["b"], object, "values"),
        ([], [], np.float32, None),
        (1, 2, np.float32, "values"),
        ([1], [[1]], np.float32, "shape"),
    ],
)
def test_the_default_rule(a, b, dtype, expected):
    assert kind(a, b, dtype) == expected


def test_it_catches_a_tanh_gelu_that_allclose_misses():
    x = np.linspace(-3, 3, 200)
    exact, approximate = x * special.ndtr(x), x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    assert kind(exact, approximate) == "values"
    assert kind(exact, approximate, rtol=1e-3, atol=1e-3) is None


def five(low, high):
    return st.lists(st.floats(low, high), min_size=5, max_size=5).map(np.array)


@given(five(-999, 999), five(-3e-3, 3e-3), st.floats(1e-4, 0.1), st.floats(1e-4, 0.1))
def test_a_users_tolerance_is_numpys_allclose(a, gaps, rtol, atol):
    b = a + gaps
    assert (kind(a, b, np.float64, rtol=rtol, atol=atol) is None) == np.allclose(a, b, rtol, atol)
    x, y = a.astype(np.float32), b.astype(np.float32)
    assert error_of(x, y) == pytest.approx(magnitude(compare("t", x, y, EXACT)))


def test_dtypes_and_sequences():
    one = np.ones(2, np.int32)
    assert compare("t", one, one.astype(np.int64), Tolerance()).kind == "dtype"
    assert compare("t", [one], [one, one], Tolerance()).kind == "shape"
    assert compare("t", [one, one], [one, one * 2], Tolerance()).kind == "values"


@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_metrics_match_scipy(seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=50) * 100
    b = a + rng.normal(size=50)
    found = measure(a, b)
    assert found.cosine_similarity == pytest.approx(1 - spatial.distance.cosine(a, b))
    assert found.relative_euclidean_distance == pytest.approx(spatial.distance.euclidean(a, b) / np.linalg.norm(a))
    assert found.max_absolute_error == pytest.approx(spatial.distance.chebyshev(a, b))
    assert found.mean_absolute_error == pytest.approx(spatial.distance.cityblock(a, b) / 50)
    assert found.kl_divergence == pytest.approx(stats.entropy(abs(a), abs(b)))
    assert found.error_standard_deviation == pytest.approx(stats.tstd(b - a, ddof=0))


def test_metrics_on_worked_values():
    found = measure(np.array([0, 2, -4, np.nan, np.inf]), np.array([1, 3, -4, np.nan, 0]))
    assert (found.max_relative_error, found.mean_relative_error, found.accumulated_relative_error) == (0.5, 0.25, 0.5)
    assert (found.rmse, found.sqnr_db) == pytest.approx((np.sqrt(2 / 3), 10))
    assert found.nonfinite_mismatches == 1


def test_metrics_are_defined_at_the_edges():
    assert measure(np.zeros(0), np.zeros(0)) == measure(np.zeros(3), np.zeros(3)) == Metrics()
    from_zero = measure(np.zeros(2), np.ones(2))
    assert (from_zero.cosine_similarity, from_zero.relative_euclidean_distance) == (0, np.inf)
    assert measure(np.array([1e308, 1]), np.array([-1e308, 1])).cosine_similarity == -1
    assert np.isfinite(measure(np.array([1.0, 1]), np.array([0.0, 1])).kl_divergence)


@pytest.mark.parametrize(
    "join",
    [
        lambda big, small: np.stack([big, small]),
        lambda big, small: np.stack([big, big, big, big, small], -1),
        lambda big, small: np.concatenate([big.ravel(), small.ravel()]),
        lambda big, small: np.array([*big.flat[:4], small.flat[0]]),
    ],
)
def test_by_parts_large_values_hide_no_error_in_small_ones(join):
    rng = np.random.default_rng(0)
    big, small = rng.uniform(200, 1280, (8, 8)).astype(np.float32), rng.uniform(0.02, 0.06, (8, 8)).astype(np.float32)
    right, wrong, rounded = join(big, small), join(big, small * 1.1), join(big * 1.000002, small + 4e-7)
    assert compare("t", right, wrong, Tolerance()) is None
    assert compare("t", right, wrong, Tolerance().closer).kind == "values"
    assert compare("t", right, rounded, Tolerance().closer) is None


def test_by_parts_values_that_are_small_by_chance_keep_the_tensors_scale():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(1, 30_000)).astype(np.float32)
    assert compare("t", logits, logits + np.float32(1e-4), Tolerance().closer) is None
