"""Replaces the user's inputs, weights and attributes with a few small round numbers, and strings with stand-ins."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from bisect_nn.core.tolerance import is_float
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.shrink import private
from bisect_nn.onnx_search.shrink.holdings import Holding, holdings, with_values
from bisect_nn.onnx_search.shrink.problem import Problem

Pattern = Callable[[int], np.ndarray]


def _seeded(size: int) -> np.ndarray:
    return np.random.default_rng(size).uniform(-1, 1, size)


# Plainest first. None of them depends on the values that it replaces.
PATTERNS: list[Pattern] = [
    lambda size: np.arange(size) % 10 + (size == 1),
    lambda size: (np.arange(size) % 9 + 1) * (-1) ** (np.arange(size) + 1),
    np.ones,
    lambda size: np.round(_seeded(size), 1),
    lambda size: np.round(np.abs(_seeded(size)), 1) + 0.1,
    lambda size: np.round(_seeded(size) * 100),
    np.zeros,
]
# For a single tensor that none of those suits: keys that must differ, a divisor of -1, and numbers past 32 bits.
INTEGER_PATTERNS: list[Pattern] = [
    np.arange,
    lambda size: np.full(size, -1),
    lambda size: np.arange(1, size + 1) * 10**10,
]
# A shape that is fed stays small, since the outputs grow with it.
SIZE_PATTERNS: list[Pattern] = [lambda size: np.full(size, 2), np.ones]
# Equal strings stay equal. The second kind keeps faults that need capitals, spaces or more than ASCII.
STRING_STEMS = ("s", "Ça va ")
MOST_ROUNDED_ELEMENTS = 4096
# Of a tensor whose values the fault needs, each half, each quarter and each eighth is tried alone.
PARTS = (2, 4, 8)


def replace_values(problem: Problem) -> None:
    steering, found = private.steering_tensors(problem.case), _by_key(problem.case)
    settings = {key for key, same in found.items() if key in steering or all(map(_is_part_of_the_formula, same))}
    data = [key for key in found if key not in settings and key not in problem.replaced]
    problem.replaced.update(key for key in data if all(map(_is_blank, found[key])))
    _replace_in_halves(problem, [key for key in data if key not in problem.replaced])
    for key, same in found.items():
        if key not in problem.replaced and same[0].read().dtype.kind in "iu" and (key in data or same[0].is_fed):
            _replace(problem, [key], INTEGER_PATTERNS if key in data else SIZE_PATTERNS)
        if key not in problem.replaced and key in data:
            _replace_in_parts(problem, key, max(holding.size for holding in same))
        if key not in problem.replaced and all(holding.size <= MOST_ROUNDED_ELEMENTS for holding in same):
            _round(problem, key, same)


def _by_key(case: Case) -> dict[str, list[Holding]]:
    found = defaultdict(list)
    for holding in holdings(case):
        if holding.size and not private.is_tree_form(holding):
            found[holding.key].append(holding)
    return found


def _is_part_of_the_formula(holding: Holding) -> bool:
    if holding.is_fed or holding.node is not None:
        return private.is_setting_attribute(holding)
    return holding.size == 1 and not holding.read().ndim and private.is_round(holding.read())


def _is_blank(holding: Holding) -> bool:
    """All 0, all 1 or all -1, which is what it would be replaced with."""
    values = holding.read()
    if holding.is_sparse or values.dtype.kind not in "fiub":
        return False
    plain = values[~private.special_elements(values)]
    return not plain.size or (plain[0].item() in (-1, 0, 1) and bool((plain == plain[0]).all()))


def _replace_in_halves(problem: Problem, keys: Sequence[str]) -> None:
    if keys and not _replace(problem, keys, PATTERNS) and len(keys) > 1:
        _replace_in_halves(problem, keys[: len(keys) // 2])
        _replace_in_halves(problem, keys[len(keys) // 2 :])


def _replace(problem: Problem, keys: Collection[str], patterns: Sequence[Pattern]) -> bool:
    base = problem.case
    filled = (_filled(base, keys, pattern, STRING_STEMS[k % len(STRING_STEMS)]) for k, pattern in enumerate(patterns))
    # New inputs need no compile on the worker that has the model, so testing ahead would only add one.
    at_once = 1 if set(keys) <= set(base.feeds) else None
    if is_replaced := problem.attempt(filled, at_once) is not None:
        problem.replaced.update(keys)
    return is_replaced


def _replace_in_parts(problem: Problem, key: str, size: int) -> None:
    """The fault may need only a few of the elements. The rest become ones, and the tensor is still the user's."""

    def blanked(part: int, parts: int, case: Case) -> list[Case | None]:
        def blank(holding: Holding) -> np.ndarray | None:
            if holding.key != key or holding.is_sparse:
                return None
            array, place = holding.read(), np.arange(holding.size) * parts // max(holding.size, 1)
            ones = np.full(array.shape, STRING_STEMS[0], object) if array.dtype.kind in "OUS" else None
            ones = _numbers(array, np.ones) if ones is None else ones
            return np.where(place.reshape(array.shape) == part, ones, array)

        return [each for each in [with_values(case, blank)] if each and each.key != case.key]

    problem.attempt_each(partial(blanked, part, parts) for parts in PARTS if parts < 2 * size for part in range(parts))


def _filled(case: Case, keys: Collection[str], pattern: Pattern, stem: str) -> Case | None:
    stand_ins = {"": ""}

    def fill(holding: Holding) -> np.ndarray | None:
        if holding.key not in keys:
            return None
        array = holding.read()
        if array.dtype.kind not in "OUS":
            return _numbers(array, pattern)
        strings = [stand_ins.setdefault(string, f"{stem}{len(stand_ins)}") for string in array.flat]
        return np.array(strings, object).reshape(array.shape)

    return with_values(case, fill)


def _numbers(array: np.ndarray, pattern: Pattern) -> np.ndarray:
    values = pattern(array.size).reshape(array.shape)
    values = values % 2 if array.dtype.kind == "b" else np.abs(values) if array.dtype.kind == "u" else values
    filled = np.array(values + 0).astype(array.dtype)
    special = private.special_elements(array)
    filled[special] = array[special]
    return filled


def _round(problem: Problem, key: str, same: Sequence[Holding]) -> None:
    """What the fault needs loses its further digits. It still counts as the user's."""
    arrays, base = [holding.read() for holding in same], problem.case
    if all(is_float(array.dtype) for array in arrays) and not all(map(private.is_round, arrays)):
        problem.attempt(_rounded(base, key, digits) for digits in (1, 2))


def _rounded(case: Case, key: str, digits: int) -> Case | None:
    def round_off(holding: Holding) -> np.ndarray | None:
        if holding.key != key:
            return None
        array = holding.read()
        return np.array([float(f"{float(x):.{digits}g}") for x in array.flat]).astype(array.dtype).reshape(array.shape)

    return with_values(case, round_off)
