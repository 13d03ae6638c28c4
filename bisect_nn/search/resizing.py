"""Gives a sample other sizes. Its own values are cropped or continued, so that ids, masks and ranges stay valid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bisect_nn.core.sample import Axis, Dim, Sample
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.core.tolerance import is_float, widened
from bisect_nn.search.values import has_fractions, is_mask


def resized(sample: Sample, dims: Sequence[Dim], sizes: Mapping[Dim, int], is_careful: bool = False) -> Sample:
    """Gives `sizes` to some of the open `dims`. With `is_careful`, new rows of integers only repeat the old ones."""
    lengths = {axis: length for dim, size in sizes.items() for axis, length in dim.lengths(size).items()}
    open_axes = {axis for dim in dims for axis in dim.lengths(dim.size)}
    feeds = {}
    for name, held in sample.feeds.items():
        if isinstance(held, TENSOR) and any(own == name for own, _ in lengths):
            shape = [lengths.get((name, k), size) for k, size in enumerate(held.shape)]
            # Columns of integers may each have a range of their own, as those of an index do.
            may_mix = not is_careful or (name, len(shape) - 1) in open_axes or held.dtype.itemsize == 1
            held = in_shape(held, shape, may_mix)
        feeds[name] = _with_lengths_followed(name, held, sample.feeds[name], sizes)
    labelled = {dim.label: sizes.get(dim, dim.size) for dim in dims}
    shown = ", ".join(f"{dim.label}={size}" for dim, size in sizes.items() if size != dim.size)
    return replace(sample, feeds=feeds, source=f"{sample.source}, resized to {shown}", recipe=None, dims=labelled)


def in_shape(held: LazyValue, shape: Sequence[int], may_mix: bool = False) -> np.ndarray:
    value, rng = fetch_tensor(held), np.random.default_rng(0)
    if not value.size:
        return (rng.standard_normal(shape) if is_float(value.dtype) else np.ones(shape)).astype(value.dtype)
    for axis in reversed(range(value.ndim)):
        is_cropped = shape[axis] <= value.shape[axis]
        value = _cropped(value, axis, shape[axis]) if is_cropped else _grown(value, axis, shape[axis], may_mix, rng)
    return value


def _cropped(value: np.ndarray, axis: int, size: int) -> np.ndarray:
    head, tail = (value.take(np.arange(start, start + size), axis) for start in (0, value.shape[axis] - size))
    # Padding on the left would leave the first tokens nothing to attend to.
    is_padding = (
        size
        and is_mask(value)
        and axis == value.ndim - 1
        and np.sum(head.take(0, axis) != 0) < np.sum(tail.take(0, axis) != 0)
    )
    is_empty = is_mask(value) and head.any(axis).sum() < tail.any(axis).sum()
    return tail if is_padding or is_empty else head


def _grown(value: np.ndarray, axis: int, size: int, may_mix: bool, rng: np.random.Generator) -> np.ndarray:
    old = value.shape[axis]
    if value.dtype.kind in "iu" and old > 1 and not (is_mask(value) and old > 2):
        steps = np.diff(value.astype(np.int64), axis=axis)
        if (steps == 1).all():  # positions go on counting
            counted = np.arange(size).reshape([-1 if k == axis else 1 for k in range(value.ndim)])
            return (value.take([0], axis) + counted).astype(value.dtype)
        if value.ndim == 1 and (steps <= 0).all():  # packing needs lengths in this order
            return np.pad(value, (0, size - old), "edge")
    may_roll = axis < value.ndim - 1 and (may_mix or is_float(value.dtype))
    copies = [value, *(_varied(value, turn, may_roll, rng) for turn in range(1, -(-size // old)))]
    if may_mix and axis == value.ndim - 1 and not (has_fractions(value) or is_mask(value)):
        copies[1:] = (value[..., rng.integers(old, size=old)] for _ in copies[1:])  # a period could hide a wrong window
    return np.concatenate(copies, axis).take(np.arange(size), axis)


def _varied(value: np.ndarray, turn: int, may_roll: bool, rng: np.random.Generator) -> np.ndarray:
    """Equal rows would hide a fault that mixes them up. So would scaled ones, behind a norm."""
    if value.dtype.kind in "OUS" or is_mask(value):
        return value
    if has_fractions(value):
        return (widened(value) * rng.uniform(0.5, 1, value.shape)).astype(value.dtype)
    is_counting = value.shape[-1] > 1 and (np.diff(value) == 1).all()
    return np.roll(value, turn, -1) if may_roll and not is_counting else value


def _with_lengths_followed(name: str, held: LazyValue, before: LazyValue, sizes: Mapping[Dim, int]) -> LazyValue:
    """An input that holds the length of each row, or a shape, has to change with that dim."""
    if not isinstance(held, TENSOR) or held.dtype.kind not in "iu" or len(held.shape) > 1 or not held.size:
        return held
    value, old = fetch_tensor(held), fetch_tensor(before)
    lengths = {dim.size: size for dim, size in sizes.items() if any(_is_inner(axis, name) for axis in dim.axes)}
    holds_lengths = "len" in name.lower() or (old.size > 1 and old.min() > 0 and old.max() in lengths)
    if not lengths or not (holds_lengths or "size" in name.lower() or "shape" in name.lower()):
        return held
    longest = min((size for size in lengths if size >= value.max()), default=None)
    is_shape = "len" not in name.lower() and ("size" in name.lower() or "shape" in name.lower())
    limit = lengths[longest] if longest and not is_shape else value.max()
    return np.array([lengths.get(n, min(n, limit)) for n in value.ravel().tolist()], value.dtype).reshape(value.shape)


def _is_inner(axis: Axis, beside: str) -> bool:
    return axis[0] != beside and axis[1] > 0
