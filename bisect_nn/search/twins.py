"""Finds twins: tensors of two traces that hold the same values. Names say nothing, and even the ops may differ."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import permutations

import numpy as np

from bisect_nn.core.store import TENSOR, LazyValue, Values, fetch_tensor
from bisect_nn.core.tolerance import is_float, widened

# Distances, as a share of the two tensors' length. NEAR leaves room for a copy with fewer bits.
EQUAL, NEAR = 2e-5, 0.15
CLEARLY = 2.0  # how many times further the second nearest tensor must be
RESEMBLING = 0.5  # a correlation
SAMPLED, MOST_AXES = 256, 5


class LookAlikes:
    """Finds the tensors that hold about the same values as a given one, from the same few elements of each."""

    def __init__(self, values: Values, in_any_order: bool = False) -> None:
        self._sketch = _moments if in_any_order else _sample
        kinds: dict[tuple[bool, int], dict[str, np.ndarray]] = defaultdict(dict)
        for name, value in values.items():
            if kind := _kind(value):
                kinds[kind][name] = self._sketch(value)
        self._kinds = {kind: (list(found), np.stack(list(found.values()))) for kind, found in kinds.items()}

    def of(self, value: LazyValue, limit: float) -> list[str]:
        """Lists those within the distance `limit`, nearest first. The number of elements must fit, not the shape."""
        kind = _kind(value)
        if kind is None or kind not in self._kinds:
            return []
        names, samples = self._kinds[kind]
        gaps = _distances(samples, self._sketch(value))
        return [names[k] for k in np.argsort(gaps, kind="stable")[: np.count_nonzero(gaps <= limit)]]


def distance(a: LazyValue, b: LazyValue) -> float:
    return float(_distances(_flat(a), _flat(b)))


def resembles(a: LazyValue, b: LazyValue) -> bool:
    """Whether two tensors of one layout rise and fall together, whatever their scale."""
    x, y = (each - each.mean() for each in (_sample(a), _sample(b)))
    return bool(x @ y > RESEMBLING * np.linalg.norm(x) * np.linalg.norm(y))


def is_reordered(a: LazyValue, b: LazyValue) -> bool:
    """Whether two tensors of one size seem to hold the same values, in any order."""
    return bool(_distances(_moments(a), _moments(b)) < EQUAL)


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


def arranged(value: LazyValue, like: LazyValue) -> LazyValue:
    """As `fitted`, but its axes may also change places. Of the ways that give the shape, the nearest is taken."""
    if not is_same_kind(value, like) or not isinstance(like, TENSOR):
        return value
    own, theirs = fetch_tensor(value).squeeze(), fetch_tensor(like).squeeze()
    orders = permutations(range(own.ndim)) if own.ndim == theirs.ndim <= MOST_AXES else ()
    ways = [turned for order in orders if (turned := own.transpose(order)).shape == theirs.shape]
    if own.shape != theirs.shape or not ways:
        ways.append(own.reshape(theirs.shape))
    if ways[1:]:
        places, wanted = _places(own.size), _sample(theirs)
        gaps = [float(_distances(_flat(way.flat[places]), wanted)) for way in ways]
        ways = ways if min(gaps) > gaps[0] / CLEARLY else [ways[int(np.argmin(gaps))]]
    return fitted(np.ascontiguousarray(ways[0]), like)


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


@lru_cache(maxsize=256)
def _places(size: int) -> np.ndarray:
    return np.random.default_rng(0).choice(size, min(SAMPLED, size), replace=False)


def _sample(value: LazyValue) -> np.ndarray:
    flat = fetch_tensor(value).reshape(-1)
    return _flat(flat[_places(flat.size)])


def _moments(value: LazyValue) -> np.ndarray:
    """What no other order of the elements changes."""
    flat = widened(fetch_tensor(value))
    with np.errstate(all="ignore"):
        return _flat(np.array([flat.min(), flat.max(), flat.mean(), np.abs(flat).mean()]))


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    lengths = np.hypot(np.linalg.norm(a, axis=-1), np.linalg.norm(b, axis=-1))
    return np.linalg.norm(a - b, axis=-1) / np.maximum(lengths, np.finfo(np.float64).tiny)
