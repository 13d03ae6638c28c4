"""Tells rounding from a fault, by how far a side moves when each of its ops is made to round differently.

There are two questions. Ops that differ on identical inputs are excused only if `covers` every element. Outputs that
differ although no op does are `noise` only if the model `amplifies` its own rounding about as far.
"""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from bisect_nn.core.results import Node, Noise
from bisect_nn.core.store import LazyValue, Values, fetch, fetch_tensor, tensors_in
from bisect_nn.core.tolerance import EXACT, Tolerance, compare, compare_all, errors_between, magnitude

log = logging.getLogger(__name__)

# Gives the results of up to this many runs that each round differently.
Draws = Callable[[int], Sequence[Values]]
# The relative error of one op. A long float32 sum was measured at up to 1.7e-6; narrow floats get half an ulp.
SWAY = {"float64": 1e-12, "float32": 4e-6, "float16": 5e-4, "bfloat16": 4e-3}
# A tie flips in about half of the draws, so a few settle most cases and the rest need many.
COUNTS = (6, 16, 48)
MARGIN = 1.5
# Outputs that agree as a whole are searched only for a part that differs by much more than rounding moves it.
MARGIN_IN_A_PART = 8
# A side must differ from itself by this share of a mismatch for rounding to explain it.
LEAST_SHARE = 0.25


def covers(a: Values, b: Values, draws: Draws, tolerance: Tolerance, margin: float = MARGIN) -> bool:
    """Whether every element that differs also moves that far from draw to draw."""
    if _has_nonfinite(a, b, tolerance):
        return False
    names = [name for name in a if compare(name, a[name], b[name], tolerance)]
    if tolerance.is_users:  # what the default rule lets pass is rounding too
        tolerance = Tolerance(factor=0.1)
        names = [name for name in names if compare(name, a[name], b[name], tolerance)]
    for count in COUNTS if names else ():
        if not (drawn := draws(count)):
            return False
        covered = min(_share_covered(a[name], b[name], [d[name] for d in drawn], tolerance, margin) for name in names)
        log.debug("%d draws of rounding cover %.0f%% of the elements that differ", len(drawn), 100 * covered)
        if covered == 1:
            return True
        if covered < 0.5 and any(_count_differing(a[name], b[name], tolerance) > 4 for name in names):
            return False
    return not names


def amplifies(a: Values, b: Values, draws: Draws, tolerance: Tolerance) -> float | None:
    """How far the side moves from draw to draw, if that is enough to explain the mismatch of `a` and `b`."""
    if _has_nonfinite(a, b, tolerance):
        return None
    difference = compare_all(a, b, tolerance) or compare_all(a, b, EXACT)
    if difference and difference.kind == "dtype":
        return None
    for count in COUNTS:
        first, *others = draws(count) or [{}]
        own = max((magnitude(compare_all(first, draw, EXACT)) for draw in others), default=0.0)
        log.debug("rounding moves it by %.2g, and the sides differ by %.2g", own, magnitude(difference))
        if own >= LEAST_SHARE * magnitude(difference):
            return own
        if len(others) + 1 < count:
            break
    return None


def noise_between(first: Node, amplifier: Node | None, observed: float, own: float, side: str) -> Noise:
    summary = (
        f"No op differs by more than rounding on identical inputs. {side} differs from itself {_by(own)} when each "
        f"op's rounding is varied, and the two sides differ {_by(observed)}."
    )
    return Noise(first, amplifier, observed, own, summary)


def _by(error: float) -> str:
    return "in shape" if error == float("inf") else f"by a relative error of {error:.2g}"


def _has_nonfinite(a: Values, b: Values, tolerance: Tolerance) -> bool:
    """However small the step that led there, no user can take that for noise."""
    return any((found := compare(name, a[name], b[name], tolerance)) and found.kind == "nonfinite" for name in a)


def _count_differing(a: LazyValue, b: LazyValue, tolerance: Tolerance) -> int:
    difference = compare("", a, b, tolerance)
    return difference.count if difference else 0


def _share_covered(
    held_a: LazyValue, held_b: LazyValue, draws: list[LazyValue], tolerance: Tolerance, margin: float
) -> float:
    """Of the elements over tolerance, the share that the draws move as far."""
    layouts = [[tensor.shape for tensor in tensors_in(held)] for held in (held_a, held_b, *draws)]
    if any(layout != layouts[0] for layout in layouts):  # a shape that hangs on a tie changes from draw to draw
        return float(any(layout != layouts[2] for layout in layouts[2:]))
    if isinstance(held_a, list):
        columns = zip(*map(tensors_in, (held_a, held_b, *draws)), strict=True)
        return min((_share_covered(a, b, rest, tolerance, margin) for a, b, *rest in columns), default=1.0)
    a, b, first = fetch(held_a), fetch(held_b), fetch(draws[0])
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and isinstance(first, np.ndarray)):
        return 0.0
    if a.dtype != b.dtype:
        return 0.0
    errors = errors_between(a, b, tolerance.by_parts)
    excess = errors.absolute - tolerance.allowed(errors, b)
    where = np.flatnonzero(excess > 0)
    if not where.size:
        return 1.0
    with np.errstate(all="ignore"):
        moved = np.array([fetch_tensor(draw).reshape(-1)[where] for draw in draws]).astype(np.float64)
        finite = np.isfinite(moved)
        spread = np.where(finite.all(0), np.ptp(moved, axis=0), np.where(finite.any(0), np.inf, 0))
    return float(np.mean(excess[where] <= margin * spread))
