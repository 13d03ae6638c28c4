"""Tells a side that holds other weights from one that computes something else."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from bisect_nn.core.results import Failure, Mismatch
from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import Tolerance, compare, is_float
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.stages import Culprit
from bisect_nn.search.twins import fitted


def other_weights(
    gap: Gap,
    search: GapSearch,
    mismatch: Mismatch,
    holder: str,
    advice: str,
    folded: Callable[[], list[np.ndarray]] = list,
) -> Culprit | None:
    """Finds that side b's own ops are right once they are given side a's weights: as they are, turned, or `folded`."""
    a = search.a
    read = dict.fromkeys(name for op in gap.ops_a for name in a.reads[op])
    named = {name: fetch_tensor(a.values[name]) for name in read if a.weights.get(name)}
    held = {name: array for name, array in search.side.weights(search.b, gap.ops_b).items() if is_float(array.dtype)}
    for own in _forms(list(named.values()), folded) if named else ():
        spare = [array for array in own if not _is_among(array, held.values())]
        put = {}
        for name, array in held.items():
            fitting = [k for k, each in enumerate(spare) if (each.shape, each.dtype) == (array.shape, array.dtype)]
            if fitting and not _is_among(array, own):
                put[name] = spare.pop(fitting[0])
        got = search.side.rerun(search.sample, search.b, gap.ops_b, gap.values, put).get(gap.wrong) if put else None
        right = a.values[gap.right]
        if got is not None and not isinstance(got, Failure) and not compare("", right, fitted(got, right), Tolerance()):
            missing = [
                name
                for name, array in named.items()
                if not any(_is_among(form, held.values()) for form in (array, array.T))
            ] or [*named]
            which = ("among " if missing[1:] else "") + ", ".join(a.weights[name] for name in missing)
            reader = next(op for op in gap.ops_a if missing[0] in a.reads[op])
            return Culprit.at(
                "weights", a.line(reader), f"{holder} other weights than the module: {which}", mismatch, advice
            )
    return None


def _forms(raw: list[np.ndarray], folded: Callable[[], list[np.ndarray]]) -> Iterator[list[np.ndarray]]:
    yield raw
    yield [array.T for array in raw]
    yield [array for array in folded() if array.ndim and is_float(array.dtype)]


def _is_among(array: np.ndarray, others: Iterable[np.ndarray]) -> bool:
    return any(compare("", array, each, Tolerance(factor=0.01)) is None for each in others)
