"""Gives a sample the ordinary values that examples tend to lack: zeros, repeats, padded ids, and larger numbers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bisect_nn.core.sample import Sample
from bisect_nn.core.store import TENSOR, content_of, fetch_tensor
from bisect_nn.core.tolerance import HUGE, is_float, widened
from bisect_nn.search.values import changed, floats_among, has_fractions, is_mask

LARGER, MOST_SINGLE_INPUTS = 6, 3


def at_the_edges(sample: Sample) -> Iterator[Iterator[Sample]]:
    """For each kind of values, proposes them for all inputs and then for fewer. The model may refuse some."""
    names = [
        name for name, value in sample.feeds.items() if isinstance(value, TENSOR) and _is_data(fetch_tensor(value))
    ]
    floats, seen = floats_among(sample.feeds, names), {content_of(sample.feeds)}
    groups = [names, floats, [name for name in names if name not in floats], *([n] for n in names[:MOST_SINGLE_INPUTS])]

    def proposals(how: str) -> Iterator[Sample]:
        for group in filter(None, groups):
            other = changed(sample, group, how, _KINDS[how])
            if (content := content_of(other.feeds)) not in seen:
                seen.add(content)
                yield replace(other, source=f"{sample.source}, {how}", has_ties=True)

    return map(proposals, _KINDS)


def _is_data(value: np.ndarray) -> bool:
    """A mask stays as it is, since a query that may attend to nothing has no right answer."""
    if value.size < 2 or value.dtype.kind in "OUSc" or is_mask(value):
        return False
    return not is_float(value.dtype) or (has_fractions(value) and len(np.unique(widened(value))) > 2)


def _with_zeros(value: np.ndarray) -> np.ndarray:
    """The last row of a float is 0. Integers end in zeros, as padded ids do."""
    value = value.copy()
    if has_fractions(value):
        value[(-1,) * max(1, value.ndim - 1)] = 0
    else:
        _tail(value)[...] = 0
    return value


def _larger_and_padded(value: np.ndarray) -> np.ndarray:
    """Ids end in ones, and lengths are all short of the longest."""
    if has_fractions(value):
        return np.where(np.abs(widened(value)) < HUGE, widened(value) * LARGER, value)
    if value.ndim == 1 and not is_float(value.dtype):
        return np.maximum(value, 2) - 1
    _tail(value := value.copy())[...] = 1
    return value


def _tail(value: np.ndarray) -> np.ndarray:
    """The last third of the last row, as a view."""
    return value[(-1,) * (value.ndim - 1)][-max(1, value.shape[-1] // 3) :]


_KINDS = {"with zeros": _with_zeros, "with larger values and other padding": _larger_and_padded}
