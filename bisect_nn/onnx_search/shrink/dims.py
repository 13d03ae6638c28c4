"""Crops tensors, and the lists of data in attributes. Axes that must match shrink together, and sizes follow."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx

from bisect_nn.graph import edit, walk
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.shrink.holdings import Holding, attributes_of, holdings, with_values
from bisect_nn.onnx_search.shrink.private import is_setting_attribute, special_elements
from bisect_nn.onnx_search.shrink.problem import Problem

Axis = tuple[str, int]

SIZE_ATTRIBUTES = {"kernel_shape", "output_shape", "group", "num_groups", "hidden_size", "split", "shape"}
INDEXING_OPS = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
# Bounds the work on one axis when many tensors share its size.
MOST_GROUPS = 24
# Elements. Past this point more compiles buy little.
SMALL_ENOUGH = 64
# Each factor that leaves a working model can cost a slow compile.
MOST_FACTORS = 5
# A bound this large means "to the end".
LEAST_SENTINEL = 2**31 - 1
# Attributes that say how long a list is.
COUNTS = ("n_supports", "targets")


def long_axes(case: Case) -> list[Axis]:
    """The data's axes that could be shorter, from the largest tensor down."""
    arrays, settings = edit.arrays_of(case), edit.settings_of(case)
    names = sorted((name for name in arrays if name not in settings), key=lambda name: -arrays[name].size)
    return [(name, k) for name in names for k, size in enumerate(arrays[name].shape) if size > 1]


def small_groups(axes: Sequence[Axis]) -> Iterator[tuple[Axis, ...]]:
    """None of the axes, then each alone, then pairs."""
    return itertools.islice((g for count in (0, 1, 2) for g in itertools.combinations(axes, count)), MOST_GROUPS)


def cropped_arrays(arrays: dict[str, np.ndarray], windows: dict[Axis, slice]) -> dict[str, np.ndarray]:
    changed: dict[str, np.ndarray] = {}
    for (name, k), window in windows.items():
        changed[name] = changed.get(name, arrays[name])[(slice(None),) * k + (window,)]
    return {name: array.copy() for name, array in changed.items()}


def shrink_dims(problem: Problem) -> None:
    arrays, axes = edit.arrays_of(problem.case), long_axes(problem.case)
    # Most faults need one axis at most, so first flatten all that can be, and then shorten the rest.
    leading = [axis for axis in axes if axis[1] < arrays[axis[0]].ndim - 1]
    flatten = [lambda case: [_cropped(case, dict.fromkeys(leading, slice(1)))]] if len(leading) > 1 else []
    problem.attempt_each([*flatten, *(partial(_shortened, problem, axis, True) for axis in axes)])
    for _ in range(3):  # a shorter axis can free another
        before = problem.case.elements
        problem.attempt_each(partial(_shortened, problem, axis, False) for axis in axes)
        if problem.case.elements > SMALL_ENOUGH:
            problem.attempt_each(partial(_shortened_alike, axis) for axis in axes)
        if problem.case.elements == before or problem.case.elements <= SMALL_ENOUGH:
            break


def _shortened_alike(axis: Axis, case: Case) -> Iterator[Case | None]:
    """Every axis of this one's size at once, for a fault that needs them equal though ONNX does not."""
    arrays, settings = edit.arrays_of(case), edit.settings_of(case)
    size = arrays[axis[0]].shape[axis[1]]
    equal = [
        (name, k) for name in arrays if name not in settings for k, n in enumerate(arrays[name].shape) if n == size
    ]
    for new in (n for n in (2, 3, 4) if n < size and len(equal) > 1):
        yield _cropped(case, dict.fromkeys(equal, slice(new)), (axis, size, new, False))


def _shortened(problem: Problem, axis: Axis, to_one: bool, case: Case) -> Iterator[Case]:
    arrays = edit.arrays_of(case)
    size = arrays[axis[0]].shape[axis[1]]
    ladder = sorted({2, 3, 4, 8, 32, 128, 512, 2048, size // 2} - {0, 1})
    for new in [n for n in ([1] if to_one else ladder) if n < size]:
        start = min(max(_focus(problem, arrays[axis[0]], axis[1]) - new // 2, 0), size - new)
        # Without a differing element to aim at, the fault may sit in the other half.
        blind = problem.best.differing is None and not to_one and new == size // 2
        for offset in dict.fromkeys([start, size - new] if blind else [start]):
            yield from _consistent_crops(problem, case, axis, slice(offset, offset + new))


def _focus(problem: Problem, array: np.ndarray, axis: int) -> int:
    """The position along an axis that the fault most likely needs."""
    difference = problem.best.mismatch and problem.best.mismatch.difference
    if difference and difference.index and problem.best.differing:
        shape, from_end = getattr(problem.best.differing[0][difference.tensor], "shape", ()), axis - array.ndim
        if -from_end <= len(shape) == len(difference.index) and shape[from_end] == array.shape[axis]:
            return difference.index[from_end]
    special = np.argwhere(special_elements(array))
    return int(special[0][axis]) if len(special) else 0


def _consistent_crops(problem: Problem, case: Case, axis: Axis, window: slice) -> Iterator[Case]:
    """The crops of the smallest group of equal axes, with this one among them, that leaves a working model."""
    arrays, settings = edit.arrays_of(case), edit.settings_of(case)
    size = arrays[axis[0]].shape[axis[1]]
    equal = [(name, k) for name, array in arrays.items() for k, n in enumerate(array.shape) if n == size]
    others = [other for other in equal if other != axis and other[0] not in settings]
    elsewhere = tuple(other for other in others if other[0] != axis[0])
    everything = tuple(other for other in equal if other != axis)
    for group in dict.fromkeys([*small_groups(others), elsewhere, tuple(others), everything]):
        windows = dict.fromkeys([axis, *group], window)
        following = (_cropped(case, windows, (axis, size, window.stop - window.start, way)) for way in (True, False))
        variants = {c.key: c for c in (_cropped(case, windows), *following) if c is not None and problem.runs(c)}
        if variants:
            yield from list(variants.values())[:2]
            return


def _cropped(case: Case, windows: dict[Axis, slice], follow: tuple[Axis, int, int, bool] | None = None) -> Case | None:
    """`follow` turns an old size into a new one in operands and attributes: at the axis's own place, or anywhere."""
    arrays, model = edit.arrays_of(case), walk.copy_of(case.model)
    changed = cropped_arrays(arrays, windows)
    if follow is not None:
        (name, k), old, new, aligned = follow
        place = k - arrays[name].ndim if aligned else None
        settings = edit.settings_of(case)
        for operand, array in arrays.items():
            readers = {node.op_type for node, slot in edit.nested_uses(case, operand) if slot == 1}
            if array.dtype.kind == "i" and readers & INDEXING_OPS:
                changed[operand] = np.asarray(changed.get(operand, array) % new)
            elif array.dtype == np.int64 and operand in settings and operand not in changed:
                sizes = _followed(array.reshape(-1).tolist(), old, new, place, products="Reshape" in readers)
                changed[operand] = np.array(sizes, np.int64).reshape(array.shape)
        _follow_in_model(model, old, new, place)
    else:  # ONNX does not check what a loop's body declares, so a size that may have changed is left open
        cropped = {arrays[name].shape[k] for name, k in windows}
        for dim in (dim for dims in _dims_in_bodies(model) for dim in dims if dim.dim_value in cropped):
            dim.ClearField("dim_value")
    return edit.with_arrays(case, changed, model)


def _follow_in_model(model: onnx.ModelProto, old: int, new: int, place: int | None) -> None:
    for node in walk.nested_nodes(model.graph.node):
        for attribute in (a for a in node.attribute if a.name in SIZE_ATTRIBUTES):
            attribute.ints[:] = _followed(attribute.ints, old, new, place)
            if attribute.i == old:
                attribute.i = new
        if node.domain == "ai.onnx.ml":  # these ops keep their weights for each feature in attributes
            scale_lists(node, old, new, multiples=True)
    for dims in _dims_in_bodies(model):
        for dim, size in zip(dims, _followed([dim.dim_value for dim in dims], old, new, place), strict=True):
            if size != dim.dim_value:
                dim.dim_value = size


def _dims_in_bodies(model: onnx.ModelProto) -> list[Sequence[onnx.TensorShapeProto.Dimension]]:
    ends = (entry for body in edit.graphs(model)[1:] for entry in (*body.input, *body.output))
    return [entry.type.tensor_type.shape.dim for entry in ends]


def _followed(sizes: Sequence[int], old: int, new: int, place: int | None, products: bool = False) -> list[int]:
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


def divide_dims(problem: Problem) -> None:
    problem.attempt_each(partial(_divided, problem, axis) for axis in long_axes(problem.case))


def _divided(problem: Problem, axis: Axis, case: Case) -> Iterator[Case]:
    if case.elements <= SMALL_ENOUGH:
        return
    arrays, axes = edit.arrays_of(case), long_axes(case)
    size = arrays[axis[0]].shape[axis[1]]
    factors = [size // n for n in range(1, min(size, SMALL_ENOUGH)) if size % n == 0]
    for factor in factors[:MOST_FACTORS]:
        others = [o for o in axes if o != axis and arrays[o[0]].shape[o[1]] % factor == 0]
        for group in dict.fromkeys([tuple(others), *small_groups(others)]):
            versions = (_scaled(case, [axis, *group], factor, follows) for follows in (False, True))
            if working := {c.key: c for c in versions if c is not None and problem.runs(c)}:
                yield from working.values()
                break


def _scaled(case: Case, axes: Sequence[Axis], factor: int, follows: bool) -> Case | None:
    """With `follows`, the sizes and bounds in operands and attributes are divided too."""
    arrays, model = edit.arrays_of(case), walk.copy_of(case.model)
    changed = cropped_arrays(arrays, {(name, k): slice(arrays[name].shape[k] // factor) for name, k in axes})

    def divided(n: int) -> int:
        return n // factor if factor <= abs(n) < LEAST_SENTINEL else n

    if follows:
        for name in (name for name in edit.settings_of(case) if arrays[name].dtype == np.int64):
            values = [*map(divided, arrays[name].ravel().tolist())]
            changed[name] = np.array(values, np.int64).reshape(arrays[name].shape)
        for attribute in (a for node in edit.all_nodes(model) for a in node.attribute if a.name in SIZE_ATTRIBUTES):
            attribute.ints[:] = [*map(divided, attribute.ints)]
            if attribute.HasField("i"):
                attribute.i = divided(attribute.i)
    return edit.with_arrays(case, changed, model)


def shorten_lists(problem: Problem) -> None:
    nodes = enumerate(edit.all_nodes(problem.case.model))
    lists = {(index, holding.attribute): holding.size for index, node in nodes for holding in _data_lists(node)}
    problem.attempt_each(partial(_with_shorter_list, *place) for place in sorted(lists, key=lists.__getitem__))
    if any(holding.is_sparse and holding.size > 2 for holding in holdings(problem.case)):
        problem.attempt([with_values(problem.case, lambda held: held.read()[:2] if held.is_sparse else None)])


def scale_lists(node: onnx.NodeProto, old: int, new: int, multiples: bool) -> None:
    """Crop the lists of `old` items to `new`. With `multiples`, those with several for each item keep their ratio."""
    for holding in _data_lists(node):
        if holding.size == old or (multiples and holding.size % old == 0):
            holding.write(holding.read()[: holding.size // old * new])
    for count in (a for a in node.attribute if a.name in COUNTS and a.i == old):
        count.i = new


def _data_lists(node: onnx.NodeProto) -> list[Holding]:
    """A tree's lists refer to each other by position, and have a pass of their own."""
    found = () if node.op_type.startswith("TreeEnsemble") else attributes_of(node)
    return [h for h in found if h.node and h.size > 1 and h.read().ndim == 1 and not is_setting_attribute(h)]


def _with_shorter_list(index: int, attribute: str, case: Case) -> Iterator[Case | None]:
    node = list(edit.all_nodes(case.model))[index]
    old = next((holding.size for holding in _data_lists(node) if holding.attribute == attribute), 0)
    for new in sorted(n for n in {2, 4, 16, old // 2} if 2 <= n < old):
        for multiples in True, False:
            model = walk.copy_of(case.model)
            scale_lists(list(edit.all_nodes(model))[index], old, new, multiples)
            yield edit.rebuilt(model, case.feeds, case, keeps_dynamic=True)
