"""Measures of how far tensor b is from tensor a, in float64. docs/compare.md gives the formulas."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# Keeps the KL divergence finite where one side is zero, as a share of the mean magnitude.
KL_FLOOR = 1e-12
PIECE = 32_000  # elements, whose temporaries stay in the CPU's cache


@dataclass(frozen=True)
class Metrics:
    """The defaults are those of equal tensors."""

    cosine_similarity: float = 1.0
    relative_euclidean_distance: float = 0.0
    max_absolute_error: float = 0.0
    mean_absolute_error: float = 0.0
    rmse: float = 0.0
    max_relative_error: float = 0.0
    mean_relative_error: float = 0.0
    accumulated_relative_error: float = 0.0
    error_standard_deviation: float = 0.0
    kl_divergence: float = 0.0
    sqnr_db: float = float("inf")
    nonfinite_mismatches: int = 0


def measure(a: np.ndarray, b: np.ndarray) -> Metrics:
    """Over the elements that are finite on both sides. The others are counted where they differ."""
    a, b = (each.reshape(-1) if each.dtype.kind == "f" else each.reshape(-1).astype(np.float64) for each in (a, b))
    finite, mismatches = np.isfinite(a) & np.isfinite(b), 0
    if not finite.all():
        mismatches = int((~(finite | (a == b) | (np.isnan(a) & np.isnan(b)))).sum())
        a, b = a[finite], b[finite]
    if np.array_equal(a, b):
        return Metrics(nonfinite_mismatches=mismatches)
    unit = 1.0
    if max(a.itemsize, b.itemsize) > 4:  # so that squares cannot overflow
        largest = max(abs(float(end)) for each in (a, b) for end in (each.min(), each.max()))
        unit = float(2.0 ** (np.frexp(largest)[1] - 1))

    def pieces() -> Iterator[list[np.ndarray]]:
        for start in range(0, a.size, PIECE):
            both = (each[start : start + PIECE].astype(np.float64) for each in (a, b))
            yield [each if unit == 1 else each / unit for each in both]

    with np.errstate(all="ignore"):
        means = np.sum([(np.abs(x).sum(), np.abs(y).sum(), (y - x).sum()) for x, y in pieces()], 0) / a.size
        sums, maxima = zip(*(_terms(x, y, means, a.size) for x, y in pieces()), strict=True)
        xx, yy, xy, squares, absolute, relative, nonzero, deviations, divergence = np.sum(sums, 0)
        largest_error, largest_relative = np.max(maxima, 0)
        norm_x, norm_y, norm_error = np.sqrt([xx, yy, squares])
        return Metrics(
            cosine_similarity=float(np.clip(xy / (norm_x * norm_y), -1, 1)) if norm_x * norm_y else 0.0,
            relative_euclidean_distance=float(norm_error / norm_x),
            max_absolute_error=float(largest_error) * unit,
            mean_absolute_error=float(absolute / a.size) * unit,
            rmse=float(norm_error / np.sqrt(a.size)) * unit,
            max_relative_error=float(largest_relative),
            mean_relative_error=float(relative / nonzero) if nonzero else 0.0,
            accumulated_relative_error=float(relative),
            error_standard_deviation=float(np.sqrt(deviations / a.size)) * unit,
            kl_divergence=max(0.0, float(divergence)),
            sqnr_db=float(20 * np.log10(norm_x / norm_error)),
            nonfinite_mismatches=mismatches,
        )


def _terms(x: np.ndarray, y: np.ndarray, means: np.ndarray, count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """One piece's sums, and its maxima. `means` are those of |x|, |y| and y - x over all `count` elements."""
    signed, size, is_zero = y - x, np.abs(x), x == 0
    error = np.abs(signed)
    relative = error / (size + is_zero) * ~is_zero
    signed -= means[2]
    p, q = _shares(size, means[0], count), _shares(np.abs(y), means[1], count)
    squares = _dot(x, x), _dot(y, y), _dot(x, y), _dot(error, error)
    sums = (
        *squares,
        error.sum(),
        relative.sum(),
        float(x.size - np.count_nonzero(is_zero)),
        _dot(signed, signed),
        _dot(p, np.log(p / q)),
    )
    return sums, (error.max(), relative.max())


def _dot(x: np.ndarray, y: np.ndarray) -> float:
    """Without BLAS, whose threads wait long for a core while the backends run."""
    return np.einsum("i,i->", x, y)


def _shares(magnitudes: np.ndarray, mean: float, count: int) -> np.ndarray:
    floor = KL_FLOOR * (mean or 1)
    return (magnitudes + floor) * (1 / ((mean + floor) * count))
