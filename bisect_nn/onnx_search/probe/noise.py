"""Tells rounding from a fault, by how far the believed side moves under rounding-sized changes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bisect_nn.core.errors import Stuck
from bisect_nn.core.store import LazyValue, fetch, fetch_tensor, tensors_in
from bisect_nn.core.tolerance import EXACT, Tolerance, compare, compare_all, errors_between, magnitude
from bisect_nn.graph import ops
from bisect_nn.graph.case import Case
from bisect_nn.graph.jitter import jittered
from bisect_nn.onnx_search.probe.pair import Outcome, Outputs, Pair
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.workers.runner import Runner

# A tie flips in about half of the draws, so a few settle most cases and the rest need many.
DRAWS = (6, 16, 48)
MARGIN = 1.5
# Outputs that agree as a whole are searched only for a part that differs by much more than rounding moves it.
MARGIN_IN_A_PART = 8


@dataclass(frozen=True)
class NoiseSite:
    """Where a difference arose that rounding explains."""

    first: int
    amplifier: int | None  # None when it built up slowly


def _draws(case: Case, recording: Recording, runner: Runner, count: int) -> list[Outputs]:
    shaken = jittered(case, recording.values) if recording.is_believed else None
    if shaken is None:
        return []
    result = runner.run(recording.runner, shaken, repeats=count, reuse=False)
    if result.failure and result.failure.kind in ("timeout", "crash"):
        fix = " Raise --timeout" * (result.failure.kind == "timeout")
        raise Stuck(f"the effect of rounding could not be measured ({result.failure.message}).{fix}")
    return result.runs


def is_rounding(outcome: Outcome, recording: Recording, pair: Pair) -> bool:
    if outcome.mismatch is None or outcome.differing is None or outcome.mismatch.kind == "nondeterministic":
        return False
    return explains(outcome.case, *outcome.differing, recording, pair)


def explains(
    case: Case,
    a: Mapping[str, LazyValue],
    b: Mapping[str, LazyValue],
    recording: Recording,
    pair: Pair,
    margin: float = MARGIN,
) -> bool:
    """Whether every element that differs also moves that far when the case's rounding is shaken."""
    tolerance = pair.tolerance
    kinds = {name: found.kind for name in a if (found := compare(name, a[name], b[name], tolerance))}
    if "nonfinite" in kinds.values():  # however small the step that led there, no user can take it for noise
        return False
    names = list(kinds)
    if tolerance.is_users:  # what the default rule lets pass is rounding too
        tolerance = Tolerance(factor=0.1)
        names = [name for name in names if compare(name, a[name], b[name], tolerance)]
    for count in DRAWS if names else ():
        draws = _draws(case, recording, pair.runner, count)
        if not draws:
            return False
        covered = min(_share_covered(a[name], b[name], [d[name] for d in draws], tolerance, margin) for name in names)
        if covered == 1:
            return True
        if covered < 0.5 and any(_count_differing(a[name], b[name], tolerance) > 4 for name in names):
            return False
    return not names


def matches(case: Case, a: Mapping[str, LazyValue], b: Mapping[str, LazyValue], pair: Pair) -> bool:
    """Whether two results of a small case agree, one-step flips at quantising ties aside."""
    if not compare_all(a, b, pair.tolerance):
        return True
    quantises = any(ops.tie_operand(node) is not None for node in case.model.graph.node)
    return quantises and explains(case, a, b, pair.believed.unrecorded, pair)


def look_closer(outcome: Outcome, pair: Pair) -> Outcome | None:
    """For an outcome that agrees: the difference in a part of an output that larger values beside it hid, if any."""
    close = pair.closer
    if close == pair or (seen := close.compare(outcome.case, outcome.results)).differing is None:
        return None
    return None if explains(outcome.case, *seen.differing, pair.believed.unrecorded, close, MARGIN_IN_A_PART) else seen


def is_cured(outcome: Outcome, pair: Pair) -> bool:
    return outcome.agrees or (outcome.differing is not None and matches(outcome.case, *outcome.differing, pair))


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


def self_difference(case: Case, recording: Recording, runner: Runner, enough: float) -> float:
    """How far the believed side's outputs move from draw to draw, over their scale."""
    largest = 0.0
    for count in DRAWS:
        first, *others = _draws(case, recording, runner, count) or [{}]
        largest = max((magnitude(compare_all(first, draw, EXACT)) for draw in others), default=0.0)
        if largest >= enough:
            break
    return largest
