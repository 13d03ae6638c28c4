"""Finds twins: tensors of two traces that hold the same values. Names say nothing, and even the ops may differ."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from bisect_nn.core.store import TENSOR, LazyValue, Values, fetch_tensor
from bisect_nn.core.tolerance import is_float

# Distances, as a share of the two tensors' length. NEAR leaves room for a copy with fewer bits.
EQUAL, NEAR = 2e-5, 0.15
CLEARLY = 2.0  # how many times further the second nearest tensor must be
SAMPLED = 256


class LookAlikes:
    """Finds the tensors that hold about the same values as a given one, from the same few elements of each."""

    def __init__(self, values: Values) -> None:
        kinds: dict[tuple[bool, int], dict[str, np.ndarray]] = defaultdict(dict)
        for name, value in values.items():
            if kind := _kind(value):
                kinds[kind][name] = _sample(value)
        self._kinds = {kind: (list(found), np.stack(list(found.values()))) for kind, found in kinds.items()}

    def of(self, value: LazyValue, limit: float) -> list[str]:
        """Lists those within the distance `limit`, nearest first. The number of elements must fit, not the shape."""
        kind = _kind(value)
        if kind is None or kind not in self._kinds:
            return []
        names, samples = self._kinds[kind]
        gaps = _distances(samples, _sample(value))
        return [names[k] for k in np.argsort(gaps, kind="stable")[: np.count_nonzero(gaps <= limit)]]


def distance(a: LazyValue, b: LazyValue) -> float:
    return float(_distances(_flat(a), _flat(b)))


def is_same_kind(a: object, b: object) -> bool:
    """Whether both have as many elements, and both or neither are floats."""
    return (
        isinstance(a, TENSOR) and isinstance(b, TENSOR) and (a.size, is_float(a.dtype)) == (b.size, is_float(b.dtype))
    )


def fitted(value: LazyValue, like: LazyValue) -> LazyValue:
    """Gives a tensor the shape and dtype of another, where that loses nothing but bits."""
    if not is_same_kind(value, like) or not isinstance(like, TENSOR):
        return value
    return fetch_tensor(value).reshape(like.shape).astype(like.dtype, copy=False)


def clear_pairs(gaps: Mapping[tuple[str, str], float], limit: float) -> dict[str, str]:
    """Picks the pairs within `limit` that have no rival nearly as close. Among equal tensors the order decides."""
    for_ours, for_theirs = defaultdict(list), defaultdict(list)
    for (a, b), gap in gaps.items():
        for_ours[a].append(gap)
        for_theirs[b].append(gap)
    pairs, taken = dict[str, str](), set[str]()
    for (a, b), gap in gaps.items():
        rivals = (*for_ours[a], *for_theirs[b])
        is_clear = all(abs(rival - gap) <= EQUAL or rival > CLEARLY * gap for rival in rivals)
        if gap <= limit and is_clear and a not in pairs and b not in taken:
            pairs[a] = b
            taken.add(b)
    return pairs


def _kind(value: LazyValue) -> tuple[bool, int] | None:
    """None for what has no numbers to compare."""
    if not isinstance(value, TENSOR) or not value.size or value.dtype.kind in "OUSc":
        return None
    return is_float(value.dtype), value.size


def _flat(value: LazyValue) -> np.ndarray:
    """The huge values of a mask would hide all the others, so large values are brought down."""
    numbers = fetch_tensor(value).reshape(-1).astype(np.float64)
    return np.arcsinh(np.nan_to_num(numbers, nan=1e6, posinf=1e9, neginf=-1e9))


def _sample(value: LazyValue) -> np.ndarray:
    flat = fetch_tensor(value).reshape(-1)
    return _flat(flat[np.random.default_rng(0).choice(flat.size, min(SAMPLED, flat.size), replace=False)])


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    lengths = np.hypot(np.linalg.norm(a, axis=-1), np.linalg.norm(b, axis=-1))
    return np.linalg.norm(a - b, axis=-1) / np.maximum(lengths, np.finfo(np.float64).tiny)
