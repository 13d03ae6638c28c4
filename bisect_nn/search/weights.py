"""Tells a side that holds other weights from one that computes something else."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, product

import numpy as np

from bisect_nn.core.results import Failure, Mismatch
from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import Tolerance, compare, is_float
from bisect_nn.core.trace import Trace
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.stages import Culprit

# A fused weight holds at most this many of another side's.
MOST_BLOCKS = 4
Weights = dict[str, np.ndarray]


def other_weights(
    gap: Gap,
    search: GapSearch,
    mismatch: Mismatch,
    holder: str,
    advice: str,
    folded: Callable[[], list[np.ndarray]] = list,
) -> Culprit | None:
    if not mending_weights(gap, search, folded):
        return None
    a, named = search.a, named_weights(search.a, gap.ops_a)
    held = search.side.weights(search.b, gap.ops_b).values()
    missing = [name for name, array in named.items() if not any(is_among(form, held) for form in (array, array.T))]
    missing = missing or [*named]
    which = ("among " if missing[1:] else "") + ", ".join(a.weights[name] for name in missing)
    reader = next(op for op in gap.ops_a if missing[0] in a.reads[op])
    return Culprit.at("weights", a.line(reader), f"{holder} other weights than the module: {which}", mismatch, advice)


def named_weights(trace: Trace, ops: Iterable[int]) -> Weights:
    """Those of the user's that these ops read."""
    read = dict.fromkeys(name for op in ops for name in trace.reads[op])
    return {name: fetch_tensor(trace.values[name]) for name in read if trace.weights.get(name)}


def mending_weights(gap: Gap, search: GapSearch, folded: Callable[[], list[np.ndarray]] = list) -> Weights:
    """Side a's weights with which side b's own ops are right: as they are, turned, `folded`, fused or split."""
    own, right = list(named_weights(search.a, gap.ops_a).values()), search.a.values[gap.right]
    held = {name: array for name, array in search.side.weights(search.b, gap.ops_b).items() if is_float(array.dtype)}
    puts = (_in_place_of(held, form) for form in _forms(own, folded))
    blocks = (_as_blocks(held, own, k, is_turned) for is_turned in (False, True) for k in range(MOST_BLOCKS))
    for put in (
        filter(None, chain([_in_order(held, own)], puts, blocks) if search.side.has_own_code else puts) if own else ()
    ):
        got = search.side.try_out(search.sample, search.b, gap.ops_b, gap.values, put)
        result = got.get(gap.wrong)
        if not isinstance(result, Failure) and not compare("", right, search.fitted(result, right), Tolerance()):
            return put
    return {}


def _in_order(held: Weights, own: Sequence[np.ndarray]) -> Weights:
    """For the same ops on both sides. A fresh norm's statistics equal its weights, so values cannot pair them."""
    if [array.shape for array in held.values()] != [array.shape for array in own]:
        return {}
    return {name: ours for (name, theirs), ours in zip(held.items(), own, strict=True) if not is_among(ours, [theirs])}


def _in_place_of(held: Weights, own: Sequence[np.ndarray]) -> Weights:
    spare, put = [array for array in own if not is_among(array, held.values())], {}
    for name, array in held.items():
        fitting = [k for k, each in enumerate(spare) if (each.shape, each.dtype) == (array.shape, array.dtype)]
        if fitting and not is_among(array, own):
            put[name] = spare.pop(fitting[0])
    return put


def _as_blocks(held: Weights, own: Sequence[np.ndarray], k: int, is_turned: bool) -> Weights:
    """Where one side fuses what the other keeps apart: the k-th block of the larger weight is the smaller one."""
    put = {}
    for (name, theirs), ours in product(held.items(), own):
        ours = ours.T if is_turned else ours
        axes = [axis for axis, (n, m) in enumerate(zip(ours.shape, theirs.shape, strict=False)) if n != m]
        if ours.ndim != theirs.ndim or len(axes) != 1 or name in put:
            continue
        small, large = sorted((ours.shape[axes[0]], theirs.shape[axes[0]]))
        if (start := large - (k + 1) * small) >= 0:  # from the end, where grouped keys and values are
            block = (*[slice(None)] * axes[0], slice(start, start + small))
            put[name] = ours[block] if ours.size > theirs.size else theirs.copy()
            if ours.size < theirs.size:
                put[name][block] = ours
    return {name: array for name, array in put.items() if not is_among(array, [held[name]])}


def _forms(raw: list[np.ndarray], folded: Callable[[], list[np.ndarray]]) -> Iterator[list[np.ndarray]]:
    yield raw
    yield [array.T for array in raw]
    yield [array for array in folded() if array.ndim and is_float(array.dtype)]


def is_among(array: np.ndarray, others: Iterable[np.ndarray]) -> bool:
    return any(compare("", array, each, Tolerance(factor=0.01)) is None for each in others)
