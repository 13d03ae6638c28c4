"""Says whether a local difference is a cause, from the model's outputs with and without it."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from bisect_nn.core.results import Difference, Effect
from bisect_nn.core.store import TENSOR, Values, fetch_tensor
from bisect_nn.core.tolerance import (
    EXACT,
    Tolerance,
    compare,
    compare_all,
    errors_between,
    is_float,
    largest_error,
    widened,
)
from bisect_nn.core.topology import Topology

# An error is absorbed when at most this share of it is left. Other faults and rounding hardly ever cancel so much.
ABSORBED = 0.01


def effect_between(a: Values, b: Values, tolerance: Tolerance, subject: str) -> Effect:
    """Judges the outputs without a difference and with it. `subject` begins the sentence."""
    if difference := compare_all(a, b, tolerance):
        return Effect(True, f"{subject} {_moves(difference)}.", difference)
    if difference := compare_all(a, b, tolerance.closer):
        return Effect(True, f"{subject} {_moves(difference)}, in a part whose values are small.", difference)
    if difference := compare_all(a, b, EXACT):
        return Effect(False, f"{subject} {_moves(difference)}, within the tolerance.", replace(difference, count=0))
    return Effect(False, "On these inputs it reaches no output.")


def _moves(difference: Difference) -> str:
    if difference.error is not None:
        return f"moves the output {difference.tensor!r} by a relative error of {difference.error:.2g}"
    if difference.kind == "nonfinite":
        return f"puts NaN or infinity in the output {difference.tensor!r} on one side"
    return f"changes the {difference.kind} of the output {difference.tensor!r}: {difference.a} against {difference.b}"


def is_borne_out(
    moved: Difference, alone: tuple[Values, Values], whole: tuple[Values, Values], tolerance: Tolerance
) -> bool:
    """Whether the two sides' `whole` outputs differ where one difference `alone` is said to have `moved` them."""
    (a, b), (whole_a, whole_b) = ([outputs[moved.tensor] for outputs in pair] for pair in (alone, whole))
    seen = compare(moved.tensor, whole_a, whole_b, EXACT)
    if seen is None or (moved.kind, seen.kind) != ("values", "values"):
        return seen is not None
    if not (isinstance(whole_a, TENSOR) and isinstance(a, TENSOR) and whole_a.shape == a.shape):
        return True
    own = errors_between(fetch_tensor(a), fetch_tensor(b), tolerance.by_parts)
    together = errors_between(fetch_tensor(whole_a), fetch_tensor(whole_b)).absolute
    most = own.relative >= own.relative.max() / 2
    return bool((together[most] >= ABSORBED * own.absolute[most]).any())


def is_absorbed(local_error: float, a: Values, b: Values, tolerance: Tolerance) -> bool:
    """Whether next to nothing of an error reaches the outputs. One that only fades may matter on other inputs."""
    error = largest_error(a, b)
    return not error or (error <= ABSORBED * min(local_error, 1) and compare_all(a, b, tolerance) is None)


def telling_ends(graph: Topology, values: Values, fixed: Collection[str]) -> list[str]:
    """The outputs, and the floats that a label is picked from, since a label hides all but a large error."""
    ends = list(graph.outputs)
    for name in ends:
        value = values.get(name)
        if name in graph.producer and isinstance(value, TENSOR) and not is_float(value.dtype):
            ends += [each for each in graph.reads[graph.producer[name]] if each not in ends and each not in fixed]
    return ends


def with_error(recorded: np.ndarray, given: np.ndarray, replayed: np.ndarray) -> np.ndarray:
    """The recorded tensor, moved as far as `given` is from `replayed`."""
    if not recorded.shape == given.shape == replayed.shape:
        return given.astype(recorded.dtype)
    if not is_float(recorded.dtype):
        return np.where(given == replayed, recorded, given).astype(recorded.dtype)
    with np.errstate(all="ignore"):  # in this order, a mask's huge values cancel before they swallow the rest
        moved = widened(given) + np.nan_to_num(widened(recorded) - widened(replayed), posinf=0, neginf=0)
        return np.where((given == replayed) | np.isnan(replayed), recorded, moved).astype(recorded.dtype)
