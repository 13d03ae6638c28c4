"""The shrinking passes, and the measure of size that they lower."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from bisect_nn.graph import edit
from bisect_nn.onnx_search.shrink.bodies import reduce_bodies, with_idle_branches_taken
from bisect_nn.onnx_search.shrink.dims import divide_dims, shorten_lists
from bisect_nn.onnx_search.shrink.holdings import holdings
from bisect_nn.onnx_search.shrink.names import rename, tidy
from bisect_nn.onnx_search.shrink.nodes import (
    drop_attributes,
    drop_optional_inputs,
    freeze_integer_inputs,
    needed_attributes,
    prefer_float32,
    without_each,
)
from bisect_nn.onnx_search.shrink.private import is_setting_attribute
from bisect_nn.onnx_search.shrink.problem import Problem
from bisect_nn.onnx_search.shrink.trees import prune_trees
from bisect_nn.onnx_search.shrink.values import replace_values
from bisect_nn.search.cropping import SMALL_ENOUGH, shrink_dims


class Size(NamedTuple):
    """Compared in this order."""

    operators: int  # at any depth. Constants and copies do not count.
    elements: int  # in inputs, constants and attributes that hold data
    private: int  # inputs and weights that still hold the user's values


class Pass(NamedTuple):
    run: Callable[[Problem], None]
    lowers: Literal["operators", "elements", "private"]
    changes_shapes: bool = False


# These leave what the fault needs, which is what the fingerprint is made of. They always run, and only once.
ESSENCE_PASSES = (tidy, drop_attributes, drop_optional_inputs, freeze_integer_inputs, prefer_float32)
PASSES = (
    Pass(reduce_bodies, "operators"),
    Pass(rename, "operators"),
    Pass(prune_trees, "elements"),
    Pass(shrink_dims, "elements", changes_shapes=True),
    Pass(divide_dims, "elements", changes_shapes=True),
    Pass(shorten_lists, "elements"),
    Pass(replace_values, "private"),
)
# A pass is not repeated once its part of the size is down to this: more compiles would buy little.
GOOD_ENOUGH = Size(operators=8, elements=SMALL_ENOUGH, private=0)


def size_of(problem: Problem) -> Size:
    kept = problem.retained
    return Size(
        sum(node.op_type not in ("Constant", "Identity") for node in edit.all_nodes(problem.case.model)),
        sum(holding.size for holding in holdings(problem.case) if not is_setting_attribute(holding)),
        len(kept.weights) + len(kept.inputs),
    )


def find_essence(problem: Problem) -> None:
    for shrink_pass in ESSENCE_PASSES:
        shrink_pass(problem)


def _run(shrink_pass: Pass, problem: Problem) -> None:
    if shrink_pass.changes_shapes:
        # ONNX's checks miss many sizes that do not fit, so a crop must leave every branch able to run.
        with problem.also_running(with_idle_branches_taken), problem.while_it_pays():
            shrink_pass.run(problem)
    else:
        shrink_pass.run(problem)


def shrink(problem: Problem, keep_shapes: bool) -> None:
    """At other sizes a case can fail by another bug. It shows in that an attribute is no longer needed."""
    essence, is_renamed = problem.best, problem.renamed
    controls = partial(without_each, needed_attributes(problem) if essence.differs else ())
    _run_passes(problem, keep_shapes)
    if problem.case.elements < essence.case.elements and problem.fails_as_one_of(controls, problem.case):
        problem.anew_from(essence, is_renamed, controls)
        _run_passes(problem, keep_shapes)


def _run_passes(problem: Problem, keep_shapes: bool) -> None:
    """Runs every pass, and again while the size falls: plainer values can make more of a tensor needless."""
    passes = [each for each in PASSES if not (keep_shapes and each.changes_shapes)]
    left_at: dict[Pass, Size] = {}
    size = size_of(problem)
    while True:
        before = size
        for each in passes:
            is_good = getattr(size, each.lowers) <= getattr(GOOD_ENOUGH, each.lowers)
            if each not in left_at or not (is_good or left_at[each] == size):
                _run(each, problem)
                size = left_at[each] = size_of(problem)
        if size >= before:
            return
