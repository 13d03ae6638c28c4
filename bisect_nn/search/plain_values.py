"""The shrinking pass that puts small round numbers in the place of the user's values, and stand-ins for strings."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from bisect_nn.core.tolerance import is_float, widened
from bisect_nn.search.shrinking import Fill, Reducer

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
# Equal strings stay equal. The second kind keeps faults that need capitals, spaces or more than ASCII.
STRING_STEMS = ("s", "Ça va ")
MOST_ROUNDED_ELEMENTS = 4096


def special_elements(array: np.ndarray) -> np.ndarray:
    """Marks NaN, infinity and the ends of an integer's range: faults hang on them, and they reveal nothing."""
    if is_float(array.dtype):
        return ~np.isfinite(widened(array))
    if array.dtype.kind == "i":
        return (array == np.iinfo(array.dtype).min) | (array == np.iinfo(array.dtype).max)
    return np.zeros(array.shape, bool)


def is_round(array: np.ndarray) -> bool:
    """Whether all have two digits, or are powers of two or the end of a range, as exponents, epsilons and masks do."""
    if array.dtype.kind not in "fiub":
        return False
    largest = np.finfo(array.dtype).max if array.dtype in (np.float16, np.float32, np.float64) else 0
    return array.dtype.kind == "b" or all(
        float(f"{x.item():.1e}") == float(str(x)) or np.frexp(abs(x.item()))[0] == 0.5 or abs(x) == largest
        for x in array[~special_elements(array)]
    )


def tells_nothing(values: np.ndarray) -> bool:
    """Whether it is all 0, all 1 or all -1, which is what it would be replaced with."""
    if values.dtype.kind not in "fiub":
        return False
    plain = values[~special_elements(values)]
    return not plain.size or (plain[0].item() in (-1, 0, 1) and bool((plain == plain[0]).all()))


def replace_in_halves(reducer: Reducer[Any, Any], keys: Sequence[str]) -> None:
    if keys and not replace_with(reducer, keys, PATTERNS) and len(keys) > 1:
        replace_in_halves(reducer, keys[: len(keys) // 2])
        replace_in_halves(reducer, keys[len(keys) // 2 :])


def replace_with(reducer: Reducer[Any, Any], keys: Collection[str], patterns: Sequence[Pattern]) -> bool:
    base, fills = reducer.case, (_fill(each, STRING_STEMS[k % len(STRING_STEMS)]) for k, each in enumerate(patterns))
    # New inputs need no compile on the worker that has the model, so testing ahead would only add one.
    at_once = 1 if reducer.are_fed(keys) else None
    if is_replaced := reducer.attempt((reducer.filled(base, keys, fill) for fill in fills), at_once) is not None:
        reducer.replaced.update(keys)
    return is_replaced


def round_off(reducer: Reducer[Any, Any], key: str, arrays: Sequence[np.ndarray]) -> None:
    """Takes the further digits from values that the fault needs. They still count as the user's."""
    base, can_round = reducer.case, all(is_float(each.dtype) and each.size <= MOST_ROUNDED_ELEMENTS for each in arrays)
    if can_round and not all(map(is_round, arrays)):
        reducer.attempt(reducer.filled(base, [key], partial(_rounded, digits)) for digits in (1, 2))


def _rounded(digits: int, array: np.ndarray) -> np.ndarray:
    return np.array([float(f"{float(x):.{digits}g}") for x in array.flat]).astype(array.dtype).reshape(array.shape)


def _fill(pattern: Pattern, stem: str) -> Fill:
    stand_ins = {"": ""}

    def fill(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "OUS":
            return numbers_like(array, pattern)
        strings = [stand_ins.setdefault(string, f"{stem}{len(stand_ins)}") for string in array.flat]
        return np.array(strings, object).reshape(array.shape)

    return fill


def numbers_like(array: np.ndarray, pattern: Pattern) -> np.ndarray:
    values = pattern(array.size).reshape(array.shape)
    values = values % 2 if array.dtype.kind == "b" else np.abs(values) if array.dtype.kind == "u" else values
    filled = np.array(values + 0).astype(array.dtype)
    special = special_elements(array)
    filled[special] = array[special]
    return filled
