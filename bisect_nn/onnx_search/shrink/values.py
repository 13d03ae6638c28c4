"""Replaces the user's inputs, weights and attributes with a few small round numbers, and strings with stand-ins."""

from collections import defaultdict
from functools import partial

import numpy as np

from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.shrink import private
from bisect_nn.onnx_search.shrink.holdings import Holding, holdings, with_values
from bisect_nn.onnx_search.shrink.problem import Problem
from bisect_nn.search.plain_values import (
    INTEGER_PATTERNS,
    STRING_STEMS,
    Pattern,
    is_round,
    numbers_like,
    replace_in_halves,
    replace_with,
    round_off,
    tells_nothing,
)

# A shape that is fed stays small, since the outputs grow with it.
SIZE_PATTERNS: list[Pattern] = [lambda size: np.full(size, 2), np.ones]
# Of a tensor whose values the fault needs, each half, each quarter and each eighth is tried alone.
PARTS = (2, 4, 8)


def replace_values(problem: Problem) -> None:
    steering, found = private.steering_tensors(problem.case), _by_key(problem.case)
    settings = {key for key, same in found.items() if key in steering or all(map(_is_part_of_the_formula, same))}
    data = [key for key in found if key not in settings and key not in problem.replaced]
    problem.replaced.update(
        key for key in data if all(not each.is_sparse and tells_nothing(each.read()) for each in found[key])
    )
    replace_in_halves(problem, [key for key in data if key not in problem.replaced])
    for key, same in found.items():
        if key not in problem.replaced and same[0].read().dtype.kind in "iu" and (key in data or same[0].is_fed):
            replace_with(problem, [key], INTEGER_PATTERNS if key in data else SIZE_PATTERNS)
        if key not in problem.replaced and key in data:
            _replace_in_parts(problem, key, max(holding.size for holding in same))
        if key not in problem.replaced:
            round_off(problem, key, [holding.read() for holding in same])


def _by_key(case: Case) -> dict[str, list[Holding]]:
    found = defaultdict(list)
    for holding in holdings(case):
        if holding.size and not private.is_tree_form(holding):
            found[holding.key].append(holding)
    return found


def _is_part_of_the_formula(holding: Holding) -> bool:
    if holding.is_fed or holding.node is not None:
        return private.is_setting_attribute(holding)
    return holding.size == 1 and not holding.read().ndim and is_round(holding.read())


def _replace_in_parts(problem: Problem, key: str, size: int) -> None:
    """The fault may need only a few of the elements. The rest become ones, and the tensor is still the user's."""

    def blanked(part: int, parts: int, case: Case) -> list[Case | None]:
        def blank(holding: Holding) -> np.ndarray | None:
            if holding.key != key or holding.is_sparse:
                return None
            array, place = holding.read(), np.arange(holding.size) * parts // max(holding.size, 1)
            ones = np.full(array.shape, STRING_STEMS[0], object) if array.dtype.kind in "OUS" else None
            ones = numbers_like(array, np.ones) if ones is None else ones
            return np.where(place.reshape(array.shape) == part, ones, array)

        return [each for each in [with_values(case, blank)] if each and each.key != case.key]

    problem.attempt_each(partial(blanked, part, parts) for parts in PARTS if parts < 2 * size for part in range(parts))
