"""Gives a sample the ordinary values that examples tend to lack: zeros, repeats, padded ids, and other scales."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from bisect_nn.core.sample import Sample
from bisect_nn.core.store import TENSOR, LazyValue, content_of, fetch_tensor
from bisect_nn.core.tolerance import HUGE, is_float, widened
from bisect_nn.search.values import Change, changed, floats_among, has_fractions, is_mask, redrawn

LARGER, SMALLER, MOST_SINGLE_INPUTS = 6, 0.003, 3
# A sample, and a function that clears an output where nobody reads it.
Padded = tuple[Sample, Callable[[LazyValue], LazyValue]]


def at_the_edges(sample: Sample, keeps_scale: bool = False) -> Iterator[Iterator[Sample]]:
    """For each kind of values, proposes them for all inputs and then for fewer. The model may refuse some."""
    names = [
        name for name, value in sample.feeds.items() if isinstance(value, TENSOR) and _is_data(fetch_tensor(value))
    ]
    floats, seen = floats_among(sample.feeds, names), {content_of(sample.feeds)}
    groups = [names, floats, [name for name in names if name not in floats], *([n] for n in names[:MOST_SINGLE_INPUTS])]

    kinds: dict[str, list[Change]] = {
        "with zeros": [_with_zeros],
        "with larger values and other padding": [_larger_and_padded],
        "with small values": [partial(_smaller, np.random.default_rng(0), share) for share in (1 / 3, 0)],
    }

    def proposals(how: str) -> Iterator[Sample]:
        for group, change in product(filter(None, groups), kinds[how]):
            other = changed(sample, group, how, change)
            if (content := content_of(other.feeds)) not in seen:
                seen.add(content)
                yield replace(other, source=f"{sample.source}, {how}", has_ties=True)

    return map(proposals, ["with zeros"] if keeps_scale else kinds)


def padded_on_the_left(sample: Sample) -> Padded | None:
    """Hides the start of the last row of each mask."""
    if not (masks := _masks(sample)):
        return None

    def padded(mask: np.ndarray) -> np.ndarray:
        mask = mask.copy()
        mask[-1] = np.where(np.arange(mask.shape[1]) < mask.shape[1] // 3, not mask[0, 0], mask[0, 0])
        return mask

    def cleared(output: LazyValue) -> LazyValue:
        array = fetch_tensor(output).copy()
        for axis, size in enumerate(array.shape):
            if any(size == mask.shape[1] for mask in masks.values()):
                np.moveaxis(array, axis, 0)[: size // 3] = 0
        return array

    other = changed(sample, list(masks), "", padded)
    return replace(other, source=f"{sample.source}, padded on the left"), cleared


def with_an_empty_row(sample: Sample) -> Padded | None:
    """Hides all of the last row of each mask, as a batch that was filled up has it."""
    if not (masks := {name: each for name, each in _masks(sample).items() if len(each) > 1}):
        return None

    def emptied(mask: np.ndarray) -> np.ndarray:
        return np.concatenate([mask[:-1], np.full_like(mask[-1:], not mask[0, 0])])

    def cleared(output: LazyValue) -> LazyValue:
        array = fetch_tensor(output).copy()
        rows = (axis for axis, size in enumerate(array.shape) if any(size == len(mask) for mask in masks.values()))
        if (axis := next(rows, None)) is None:  # such as a loss, which takes that row in
            return np.zeros_like(array)
        np.moveaxis(array, axis, 0)[-1] = 0
        return array

    other = changed(sample, list(masks), "", emptied)
    return replace(other, source=f"{sample.source}, with a row that is all padding"), cleared


def _masks(sample: Sample) -> dict[str, np.ndarray]:
    arrays = {name: fetch_tensor(value) for name, value in sample.feeds.items() if isinstance(value, TENSOR)}
    return {name: each for name, each in arrays.items() if each.ndim == 2 and each.shape[1] > 2 and is_mask(each)}


def with_new_integers(sample: Sample, takes: Callable[[Sample], bool]) -> Sample:
    """A grown sample only repeats its few ids or times. This draws them from their whole range, if the model allows."""
    arrays = {name: fetch_tensor(value) for name, value in sample.feeds.items() if isinstance(value, TENSOR)}
    integers = {name: each for name, each in arrays.items() if each.dtype.kind in "iu" and each.size}
    sparse = [name for name, each in integers.items() if np.ptp(each) > 4 * len(np.unique(each))]
    other = changed(sample, sparse, "drawn anew", partial(redrawn, rng=np.random.default_rng(0))) if sparse else sample
    return other if takes(other) else sample


def with_special_ids(sample: Sample, ids: Sequence[int]) -> Iterator[Sample]:
    """Lets each input of integers end in each of these."""

    def ending_in(number: int, value: np.ndarray) -> np.ndarray:
        _tail(value := value.astype(np.int64))[...] = number
        return value

    arrays = {name: fetch_tensor(value) for name, value in sample.feeds.items() if isinstance(value, TENSOR)}
    names = [name for name, each in arrays.items() if each.dtype.kind in "iu" and _is_data(each)][:MOST_SINGLE_INPUTS]
    return (changed(sample, [name], f"ending in {n}", partial(ending_in, n)) for n in ids for name in names)


def _is_data(value: np.ndarray) -> bool:
    """Masks have padding of their own."""
    if value.size < 2 or value.dtype.kind in "OUSc" or is_mask(value):
        return False
    return not is_float(value.dtype) or len(np.unique(widened(value))) > 2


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
    if is_float(value.dtype):
        return np.where(np.abs(widened(value)) < HUGE, widened(value) * LARGER, value)
    if value.ndim == 1:
        return np.maximum(value, 2) - 1
    _tail(value := value.copy())[...] = 1
    return value


def _smaller(rng: np.random.Generator, share: float, value: np.ndarray) -> np.ndarray:
    """A quiet signal, of which this share is 0."""
    if not has_fractions(value):
        return value
    return np.where(np.abs(widened(value)) < HUGE, widened(value) * SMALLER * (rng.random(value.shape) >= share), value)


def _tail(value: np.ndarray) -> np.ndarray:
    """The last third of the last row, as a view."""
    return value[(-1,) * (value.ndim - 1)][-max(1, value.shape[-1] // 3) :]
