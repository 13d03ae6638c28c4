"""Measures of how far tensor b is from tensor a, in float64. docs/compare.md gives the formulas."""

from dataclasses import dataclass

import numpy as np

# Keeps the KL divergence finite where one side is zero, as a share of the mean magnitude.
KL_FLOOR = 1e-12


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
    x, y = a.reshape(-1).astype(np.float64), b.reshape(-1).astype(np.float64)
    finite = np.isfinite(x) & np.isfinite(y)
    mismatches = int((~(finite | (x == y) | (np.isnan(x) & np.isnan(y)))).sum())
    x, y = x[finite], y[finite]
    if np.array_equal(x, y):
        return Metrics(nonfinite_mismatches=mismatches)
    unit = float(2.0 ** (np.frexp(max(np.abs(x).max(), np.abs(y).max()))[1] - 1))  # so that squares cannot overflow
    x, y = x / unit, y / unit
    error = np.abs(y - x)
    with np.errstate(all="ignore"):
        relative = error[x != 0] / np.abs(x[x != 0])
        norm_x, norm_y, norm_error = (np.sqrt(_dot(v, v)) for v in (x, y, error))
        p, q = _distribution(x), _distribution(y)
        return Metrics(
            cosine_similarity=float(np.clip(_dot(x, y) / (norm_x * norm_y), -1, 1)) if norm_x * norm_y else 0.0,
            relative_euclidean_distance=float(norm_error / norm_x),
            max_absolute_error=float(error.max()) * unit,
            mean_absolute_error=float(error.mean()) * unit,
            rmse=float(norm_error / np.sqrt(x.size)) * unit,
            max_relative_error=float(relative.max(initial=0)),
            mean_relative_error=float(relative.mean()) if relative.size else 0.0,
            accumulated_relative_error=float(relative.sum()),
            error_standard_deviation=float(np.std(y - x)) * unit,
            kl_divergence=max(0.0, float(_dot(p, np.log(p / q)))),
            sqnr_db=float(20 * np.log10(norm_x / norm_error)),
            nonfinite_mismatches=mismatches,
        )


def _dot(x: np.ndarray, y: np.ndarray) -> np.float64:
    """Without BLAS, whose threads wait long for a core while the backends run."""
    return np.einsum("i,i->", x, y)


def _distribution(values: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(values)
    magnitudes += KL_FLOOR * (magnitudes.mean() or 1)
    return magnitudes / magnitudes.sum()
