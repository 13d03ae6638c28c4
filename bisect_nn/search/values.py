"""Gives a sample other values: new ones like its own, and ones from other ranges."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest

import numpy as np

from bisect_nn.core.errors import listing
from bisect_nn.core.sample import Sample
from bisect_nn.core.store import TENSOR, LazyValue, Values, content_of, fetch_tensor, tensors_in
from bisect_nn.core.tolerance import HUGE, is_float, is_uniform, widened

Change = Callable[[np.ndarray], np.ndarray]
Draw = Callable[[np.ndarray, np.random.Generator], np.ndarray]

FLOAT_CHANGES: dict[str, Change] = {
    "made positive": np.abs,
    "times 0.01": lambda x: x * 0.01,
    "times 10": lambda x: x * 10,
    "times 100": lambda x: x * 100,
    "made negative": lambda x: -np.abs(x),
    "between 0 and 1": lambda x: np.abs(x) % 1,
    "between 0 and 255": lambda x: np.abs(x) % 1 * 255,
}
# Further from any real input, so they only serve to turn a test of a value.
_FLOAT_TURNS: dict[str, Change] = {
    "negated": np.negative,
    "shifted up": lambda x: x + 2 * _largest(x),
    "shifted down": lambda x: x - 2 * _largest(x),
    "times 1000": lambda x: x * 1000,
    "times 0.001": lambda x: x * 0.001,
    "set to 0": np.zeros_like,
}
_BOOL_CHANGES: dict[str, Change] = {"inverted": np.logical_not, "all true": np.ones_like, "all false": np.zeros_like}
_INTEGER_CHANGES: dict[str, Change] = {"set to 0": np.zeros_like, "set to 1": np.ones_like, "negated": np.negative}
# At this size a square overflows in float16, and Exp does in float32.
EXTREME_FLOAT = 400
WIDER = 3
# Of the smallest inputs, which are the likeliest switches, and of the changes to them in all.
MOST_SWITCHES, MOST_TURNS = 4, 16


def time_limit(seconds_on_the_sample: float) -> float:
    """How long a model may take on changed inputs, which can keep a loop from ending."""
    return 10 + 30 * seconds_on_the_sample


def is_mask(value: np.ndarray) -> bool:
    return value.dtype.kind in "biuf" and bool(((value == 0) | (value == 1)).all())


def has_fractions(value: np.ndarray) -> bool:
    return is_float(value.dtype) and not np.array_equal(value, np.floor(value), equal_nan=True)


def is_finite(values: Values) -> bool:
    floats = (tensor for held in values.values() for tensor in tensors_in(held) if is_float(tensor.dtype))
    return all(np.isfinite(widened(fetch_tensor(tensor))).all() for tensor in floats)


def floats_among(feeds: Values, names: Iterable[str]) -> list[str]:
    return [name for name in names if any(is_float(tensor.dtype) for tensor in tensors_in(feeds[name]))]


def turns_for(value: LazyValue) -> dict[str, Change]:
    """The changes that may send a test of this input the other way."""
    if not isinstance(value, TENSOR):
        return {}
    if is_float(value.dtype):
        return FLOAT_CHANGES | _FLOAT_TURNS
    return {"b": _BOOL_CHANGES, "i": _INTEGER_CHANGES, "u": _INTEGER_CHANGES}.get(value.dtype.kind, {})


def turned(
    sample: Sample,
    names: Sequence[str],
    rng: np.random.Generator,
    value: float | None = None,
    goals: Sequence[float] = (),
) -> Iterator[Sample]:
    """Proposes inputs on which a number that follows from `names` may be other than `value`, or pass a goal.

    Those that are most like the sample come first, and each input is changed alone before all are.
    """
    tensors, seen = [name for name in names if isinstance(sample.feeds[name], TENSOR)], {content_of(sample.feeds)}
    floats = floats_among(sample.feeds, tensors)
    groups = [*([name] for name in tensors), *([floats] if floats[1:] else [])]
    tables = [_turns(fetch_tensor(sample.feeds[group[0]]), rng, value, goals).items() for group in groups]
    for row in zip_longest(*tables):
        for group, change in zip(groups, row, strict=True):
            if change and (content := content_of((other := changed(sample, group, *change)).feeds)) not in seen:
                seen.add(content)
                yield other


def with_switches_turned(sample: Sample) -> Iterator[Sample]:
    """Proposes inputs that may open a gate which is shut on the sample."""
    names = sorted(sample.feeds, key=lambda name: sum(each.size for each in tensors_in(sample.feeds[name])))
    return islice(turned(sample, names[:MOST_SWITCHES], np.random.default_rng(0)), MOST_TURNS)


def _turns(
    given: np.ndarray, rng: np.random.Generator, value: float | None, goals: Sequence[float]
) -> dict[str, Change]:
    if not given.size or given.dtype.kind in "OUSc":
        return {}
    turns: dict[str, Change] = {"with other values": lambda x: nudged(x, rng)}
    if is_mask(given) and (given.dtype.kind == "b" or given.size > 1):
        turns |= {"all true": np.ones_like, "with more padding": _with_more_padding}
        turns |= {"inverted": np.logical_not, "all false": np.zeros_like}
        if not is_float(given.dtype):
            return turns
    aimed: dict[str, Change] = {}
    for goal in (goal for goal in goals if value is not None and np.isfinite(goal - value)):
        gap, ratio = goal - (value or 0), goal / value if value else 1
        aimed |= {f"times {each:.3g}": partial(np.multiply, each) for each in (2 * ratio, ratio / 2) if ratio > 0}
        aimed |= {f"plus {each:.3g}": partial(np.add, each) for each in (gap, gap + 1, gap - 1)}
    if not is_float(given.dtype):
        near: dict[str, Change] = {"less 1": lambda x: np.maximum(x, 2) - 1, "plus 1": lambda x: x + 1}
        near |= {"reversed": np.flip, "halved": lambda x: (x + 1) // 2, "doubled": lambda x: 2 * x}
        ends = {f"with a last value of {n}": partial(_ending_in, n) for n in (0, 1, *goals)}
        return turns | near | aimed | ends | {f"set to {n}": partial(np.full_like, fill_value=n) for n in (0, 1, 999)}
    drawn = {f"drawn anew ({k})": lambda x: rng.standard_normal(x.shape) * _largest(x) for k in range(1, 4)}
    # A mean over rows or positions evens out what is drawn for each.
    offset = {f"moved ({k})": lambda x: x + rng.standard_normal(x.shape[-1:]) * 3 * _largest(x) for k in range(1, 6)}
    odd = {f"with a last value of {n}": partial(_ending_in, n) for n in (0, np.nan, np.inf)}
    return turns | drawn | aimed | FLOAT_CHANGES | offset | _FLOAT_TURNS | odd


def _ending_in(number: float, value: np.ndarray) -> np.ndarray:
    return np.append(value.ravel()[:-1], number).reshape(value.shape)


def _with_more_padding(mask: np.ndarray) -> np.ndarray:
    """Clears the last flag of each row that has several."""
    counts = np.cumsum(np.atleast_1d(mask) != 0, -1)
    return ((counts < np.maximum(counts[..., -1:], 2)) & (mask != 0)).reshape(mask.shape)


def changed(sample: Sample, names: Sequence[str], how: str, change: Change) -> Sample:
    """Changes these inputs, which then no longer count as generated."""

    def apply(held: LazyValue) -> LazyValue:
        if not isinstance(held, TENSOR):
            return held and [apply(item) for item in held]
        with np.errstate(all="ignore"):
            return np.asarray(change(fetch_tensor(held))).astype(held.dtype)

    feeds, recipe = sample.feeds | {name: apply(sample.feeds[name]) for name in names}, sample.recipe
    if recipe:
        left = tuple(name for name in recipe.names if name not in names)
        recipe = replace(recipe, names=left, free=tuple(axis for axis in recipe.free if axis[0] not in names))
    source = f"{sample.source}, {listing(names, most=3)} {how}"
    return replace(sample, feeds=feeds, source=source, recipe=recipe, is_made_up=True)


def in_other_ranges(sample: Sample) -> Iterator[Sample]:
    """Changes the sample's generated floats in each way."""
    sample = sample.instead_of or sample
    floats = floats_among(sample.feeds, sample.recipe.names if sample.recipe else ())
    return (changed(sample, floats, *change) for change in FLOAT_CHANGES.items() if floats)


def drawn_anew(sample: Sample, draw: Draw, rng: np.random.Generator) -> Iterator[Sample]:
    """Proposes new values for all inputs, for the floats alone, and for single inputs. The model may refuse some."""
    names, seen = list(sample.feeds), {content_of(sample.feeds)}
    for group in names, floats_among(sample.feeds, names), *([name] for name in names[:2]):
        other = changed(sample, group, "", lambda value: draw(value, rng))
        if (content := content_of(other.feeds)) not in seen:
            seen.add(content)
            yield replace(other, source=f"{sample.source}, with other values")


def nudged(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws values that are as valid as the given ones. Positions stay, and a mask that hides nothing gets padding."""
    if not value.size or value.dtype.kind in "OUSc":
        return value
    if not is_float(value.dtype):
        if value.ndim > 1 and value.shape[-1] > 1 and is_mask(value) and is_uniform(value):
            return _padded(value)
        is_ordered = not value.ndim or (np.diff(value.astype(np.int64)) >= 0).all() or len(np.unique(value)) <= 2
        return value if is_ordered else rng.permuted(value, axis=-1)
    wide = widened(value)
    if is_uniform(value) or not wide.any():  # zeros and ones are the usual examples
        return (wide.flat[0] or 1) * rng.uniform(0.1, 1, value.shape)
    if value.size > 2 and len(np.unique(wide)) == 2:
        return value
    return np.where(np.abs(wide) < HUGE, wide * rng.uniform(0.5, 0.9, value.shape), wide)


def redrawn(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws from the range of the given values. A mask, or a few flags, are shuffled."""
    finite = widened(value)[np.isfinite(widened(value))] if is_float(value.dtype) or value.dtype.kind in "iu" else []
    if len(np.unique(finite)) <= 2 or np.ptp(finite) > 2**31:
        return _shuffled(value, rng)
    drawn = rng.uniform(np.min(finite), np.max(finite), value.shape)
    return drawn if has_fractions(value) else np.round(drawn)


def wider(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffles the values, and takes fractions beyond their range."""
    return _shuffled(value, rng) * WIDER if has_fractions(value) else _shuffled(value, rng)


def _shuffled(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    value = rng.permutation(value.ravel()).reshape(value.shape)
    return value * rng.uniform(0.8, 1, value.shape) if has_fractions(value) else value


def _padded(mask: np.ndarray) -> np.ndarray:
    """At the end of the last row, so that every token still has one to attend to."""
    padded = mask.copy()
    padded[(-1,) * (mask.ndim - 1)][-max(1, mask.shape[-1] // 4) :] = not mask.flat[0]
    return padded


def _largest(value: np.ndarray) -> float:
    wide = widened(value)
    return float(np.abs(wide[np.isfinite(wide)]).max(initial=0)) or 1.0


def extreme(feeds: Values, names: Iterable[str]) -> Values:
    """Scales these inputs up: floats until naive formulas overflow, integers to half their dtype's range."""
    result = dict(feeds)
    for name in (name for name in names if isinstance(feeds[name], TENSOR)):
        value = fetch_tensor(feeds[name])
        if is_float(value.dtype) and value.itemsize > 1:
            result[name] = np.asarray(value * max(1, EXTREME_FLOAT / _largest(value))).astype(value.dtype)
        elif value.dtype.kind in "iu" and value.itemsize <= 4:
            largest = np.abs(value.astype(np.int64)).max(initial=1)
            result[name] = np.asarray(value * max(1, int(np.iinfo(value.dtype).max // 2 // largest)), value.dtype)
    return result
