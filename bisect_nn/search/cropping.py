"""The shrinking pass that crops tensors. Axes that must match shrink together, and sizes follow."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bisect_nn.core.sample import Axis
from bisect_nn.search.plain_values import special_elements
from bisect_nn.search.shrinking import C, Reducer

# Bounds the work on one axis when many tensors share its size.
MOST_GROUPS = 24
# Elements. Past this point more compiles buy little.
SMALL_ENOUGH = 64


def long_axes(reducer: Reducer[C, Any], case: C) -> list[Axis]:
    """The data's axes that could be shorter, from the largest tensor down."""
    arrays, settings = reducer.arrays(case), reducer.settings(case)
    names = sorted((name for name in arrays if name not in settings), key=lambda name: -arrays[name].size)
    return [(name, k) for name in names for k, size in enumerate(arrays[name].shape) if size > 1]


def small_groups(axes: Sequence[Axis]) -> Iterator[tuple[Axis, ...]]:
    """Yields none of the axes, then each alone, then pairs."""
    return itertools.islice((g for count in (0, 1, 2) for g in itertools.combinations(axes, count)), MOST_GROUPS)


def cropped_arrays(arrays: dict[str, np.ndarray], windows: Mapping[Axis, slice]) -> dict[str, np.ndarray]:
    changed: dict[str, np.ndarray] = {}
    for (name, k), window in windows.items():
        changed[name] = changed.get(name, arrays[name])[(slice(None),) * k + (window,)]
    return {name: array.copy() for name, array in changed.items()}


def shrink_dims(reducer: Reducer[C, Any]) -> None:
    arrays, axes = reducer.arrays(reducer.case), long_axes(reducer, reducer.case)
    # Most faults need one row of each tensor, or a corner of its last two axes. Both are tried before single axes.
    from_end = {(name, k): arrays[name].ndim - k for name, k in axes}
    if len(leading := [axis for axis in axes if from_end[axis] > 1]) > 1:
        row = reducer.cropped(reducer.case, dict.fromkeys(leading, slice(1)))
        corner = reducer.cropped(reducer.case, {axis: slice(2 if from_end[axis] <= 2 else 1) for axis in axes})
        kept = reducer.attempt([row, corner])
        if kept and corner and kept.key == corner.key:
            return
    reducer.attempt_each(partial(_shortened, reducer, axis, True) for axis in axes)
    for _ in range(3):  # a shorter axis can free another
        before = reducer.case.elements
        reducer.attempt_each(partial(_shortened, reducer, axis, False) for axis in axes)
        if reducer.case.elements > SMALL_ENOUGH:
            reducer.attempt_each(partial(_shortened_alike, reducer, axis) for axis in axes)
        if reducer.case.elements == before or reducer.case.elements <= SMALL_ENOUGH:
            break


def _shortened_alike(reducer: Reducer[C, Any], axis: Axis, case: C) -> Iterator[C | None]:
    """Every axis of this one's size at once, for a fault that needs them equal though ONNX does not."""
    arrays, settings = reducer.arrays(case), reducer.settings(case)
    size = arrays[axis[0]].shape[axis[1]]
    equal = [
        (name, k) for name in arrays if name not in settings for k, n in enumerate(arrays[name].shape) if n == size
    ]
    for new in (n for n in (2, 3, 4) if n < size and len(equal) > 1):
        yield reducer.cropped(case, dict.fromkeys(equal, slice(new)), (axis, size, new, False))


def _shortened(reducer: Reducer[C, Any], axis: Axis, to_one: bool, case: C) -> Iterator[C]:
    arrays = reducer.arrays(case)
    size = arrays[axis[0]].shape[axis[1]]
    ladder = sorted({2, 3, 4, 8, 32, 128, 512, 2048, size // 2} - {0, 1})
    for new in [n for n in ([1] if to_one else ladder) if n < size]:
        start = min(max(_focus(reducer, arrays[axis[0]], axis[1]) - new // 2, 0), size - new)
        # Without a differing element to aim at, the fault may sit in the other half.
        blind = reducer.worst_element() is None and not to_one and new == size // 2
        for offset in dict.fromkeys([start, size - new] if blind else [start]):
            yield from _consistent_crops(reducer, case, axis, slice(offset, offset + new))


def _focus(reducer: Reducer[C, Any], array: np.ndarray, axis: int) -> int:
    """The position along an axis that the fault most likely needs."""
    (index, shape), from_end = reducer.worst_element() or ((), ()), axis - array.ndim
    if -from_end <= len(shape) == len(index) and shape[from_end] == array.shape[axis]:
        return index[from_end]
    special = np.argwhere(special_elements(array))
    return int(special[0][axis]) if len(special) else 0


def _consistent_crops(reducer: Reducer[C, Any], case: C, axis: Axis, window: slice) -> Iterator[C]:
    """The crops of the smallest group of equal axes, with this one among them, that leaves a working model."""
    arrays, settings = reducer.arrays(case), reducer.settings(case)
    size = arrays[axis[0]].shape[axis[1]]
    equal = [(name, k) for name, array in arrays.items() for k, n in enumerate(array.shape) if n == size]
    others = [other for other in equal if other != axis and other[0] not in settings]
    elsewhere = tuple(other for other in others if other[0] != axis[0])
    everything = tuple(other for other in equal if other != axis)
    for group in dict.fromkeys([*small_groups(others), elsewhere, tuple(others), everything]):
        windows = dict.fromkeys([axis, *group], window)
        following = (
            reducer.cropped(case, windows, (axis, size, window.stop - window.start, way)) for way in (True, False)
        )
        variants = {c.key: c for c in (reducer.cropped(case, windows), *following) if c is not None and reducer.runs(c)}
        if variants:
            yield from list(variants.values())[:2]
            return


def followed(sizes: Sequence[int], old: int, new: int, place: int | None, products: bool = False) -> list[int]:
    """Turns an old size into a new one, at `place` from the end or anywhere. With `products`, also in a Reshape."""
    result = [new if n == old and place in (None, k - len(sizes)) else n for k, n in enumerate(sizes)]
    if not products or result != list(sizes):
        return result
    for end in range(len(sizes), 0, -1):  # a Reshape merges the axis with others, or splits it
        if sizes[end - 1] > 0 and sizes[end - 1] % old == 0:
            return [*sizes[: end - 1], sizes[end - 1] // old * new, *sizes[end:]]
        for start in range(end - 1):
            if math.prod(sizes[start:end]) == old:
                return [*sizes[:start], *[1] * (end - start - 1), new, *sizes[end:]]
    return result
