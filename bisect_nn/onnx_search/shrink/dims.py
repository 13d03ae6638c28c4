"""The passes that divide sizes which keep a ratio, and that crop the lists of data in attributes."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bisect_nn.core.sample import Axis
from bisect_nn.graph import edit, walk
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.shrink.crops import SIZE_ATTRIBUTES, data_lists, scale_lists
from bisect_nn.onnx_search.shrink.holdings import holdings, with_values
from bisect_nn.onnx_search.shrink.problem import Problem
from bisect_nn.search.cropping import SMALL_ENOUGH, cropped_arrays, long_axes, small_groups

# Each factor that leaves a working model can cost a slow compile.
MOST_FACTORS = 5
# A bound this large means "to the end".
LEAST_SENTINEL = 2**31 - 1


def divide_dims(problem: Problem) -> None:
    problem.attempt_each(partial(_divided, problem, axis) for axis in long_axes(problem, problem.case))


def _divided(problem: Problem, axis: Axis, case: Case) -> Iterator[Case]:
    if case.elements <= SMALL_ENOUGH:
        return
    arrays, axes = edit.arrays_of(case), long_axes(problem, case)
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
    lists = {(index, holding.attribute): holding.size for index, node in nodes for holding in data_lists(node)}
    problem.attempt_each(partial(_with_shorter_list, *place) for place in sorted(lists, key=lists.__getitem__))
    if any(holding.is_sparse and holding.size > 2 for holding in holdings(problem.case)):
        problem.attempt([with_values(problem.case, lambda held: held.read()[:2] if held.is_sparse else None)])


def _with_shorter_list(index: int, attribute: str, case: Case) -> Iterator[Case | None]:
    node = list(edit.all_nodes(case.model))[index]
    old = next((holding.size for holding in data_lists(node) if holding.attribute == attribute), 0)
    for new in sorted(n for n in {2, 4, 16, old // 2} if 2 <= n < old):
        for multiples in True, False:
            model = walk.copy_of(case.model)
            scale_lists(list(edit.all_nodes(model))[index], old, new, multiples)
            yield edit.rebuilt(model, case.feeds, case, keeps_dynamic=True)
