"""Pairs the tensors of a model with those of another form of it, whose names say nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.core.tolerance import is_float
from bisect_nn.graph.index import Graph

# Runs these nodes on those values and returns what they write, or nothing if it cannot.
Run = Callable[[Sequence[int], Mapping[str, LazyValue]], Mapping[str, LazyValue]]

# Distances, as a share of the two tensors' length. NEAR leaves room for a copy with fewer bits.
EQUAL, NEAR = 2e-5, 0.15
CLEARLY = 2.0  # how many times further the second nearest tensor must be
SAMPLED, MOST_RIVALS = 256, 16
# A guess is one of the first tensors without a pair on each side, and is tested on the nodes that follow it.
MOST_GUESSED, MOST_GUESSES, TESTED_NODES = 24, 60, 24


@dataclass(frozen=True)
class Flow:
    """One run of a model, without its weights."""

    values: Mapping[str, LazyValue]  # in the order in which they are computed
    reads: Mapping[str, Sequence[str]]  # for each tensor, those that it is computed from

    @classmethod
    def of(cls, graph: Graph, values: Mapping[str, LazyValue]) -> "Flow":
        reads = {name: graph.reads[i] for i in graph.operators for name in graph.writes[i] if name not in graph.static}
        return cls({name: values[name] for name in reads if name in values}, reads)

    def upstream(self, names: Iterable[str]) -> set[str]:
        """With `names` themselves."""
        found, pending = set[str](), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self.reads.get(name, ())
        return found


class LookAlikes:
    """Finds the tensors that hold about the same values as a given one, from the same few elements of each."""

    def __init__(self, values: Mapping[str, LazyValue]) -> None:
        kinds: dict[tuple[bool, int], dict[str, np.ndarray]] = defaultdict(dict)
        for name, value in values.items():
            if kind := _kind(value):
                kinds[kind][name] = _sample(value)
        self._kinds = {kind: (list(found), np.stack(list(found.values()))) for kind, found in kinds.items()}

    def of(self, value: LazyValue, limit: float) -> list[str]:
        """Those within the distance `limit`, nearest first. Only the number of elements must fit, not the shape."""
        kind = _kind(value)
        if kind is None or kind not in self._kinds:
            return []
        names, samples = self._kinds[kind]
        gaps = _distances(samples, _sample(value))
        return [names[k] for k in np.argsort(gaps, kind="stable")[: np.count_nonzero(gaps <= limit)]]


def match_tensors(
    graph: Graph, values: Mapping[str, LazyValue], other: Flow, known: Mapping[str, str], run: Run
) -> dict[str, str]:
    """For each tensor of `graph` that has one, its twin in `other`. Both ran on the same inputs.

    Twins are found by their values. Past an op that differs no values are alike, so a tensor of `other` is put in
    the place of one of ours. They are twins if our next nodes then give tensors that `other` has too.
    """
    return _Matching(graph, values, other, known, run).complete()


class _Matching:
    def __init__(
        self, graph: Graph, values: Mapping[str, LazyValue], other: Flow, known: Mapping[str, str], run: Run
    ) -> None:
        self.graph, self.other, self.run = graph, other, run
        self.own, self.theirs = Flow.of(graph, values), LookAlikes(other.values)
        self.order = {name: k for k, name in enumerate(other.values)}
        self.values = dict(values)  # ours, as they are once each proven guess is put in
        self.pairs = dict(known)
        self.alike: dict[str, str] = {}  # the pairs that values have shown

    def complete(self) -> dict[str, str]:
        self._pair_by_values(self.own.values, EQUAL)
        differing = _after(self.own, self.alike)  # what leads to equal tensors is no worse for having no twin
        for limit in EQUAL, NEAR:
            self._pair_by_values(differing, limit)
            while self._pass_a_difference(limit):
                self._pair_by_values(_after(self.own, self.alike), limit)
        return self.pairs

    def _pair_by_values(self, names: Iterable[str], limit: float) -> None:
        found = self._twins({name: self.values[name] for name in names if name not in self.alike}, limit)
        self.pairs |= found
        self.alike |= found

    def _twins(self, values: Mapping[str, LazyValue], limit: float) -> dict[str, str]:
        owners, taken = {b: a for a, b in self.pairs.items()}, set(self.alike.values())
        gaps = {}
        for a, value in values.items():
            rivals = (b for b in self.theirs.of(value, CLEARLY * limit) if b not in taken and self._may_pair(a, b))
            for b in sorted(islice(rivals, MOST_RIVALS), key=self.order.__getitem__):
                # Zeros are like any other zeros.
                if owners.get(b, a) == a and (flat := _flat(value)).any():
                    gaps[a, b] = float(_distances(_flat(self.other.values[b]), flat))
        return _clear_pairs(gaps, limit)

    def _may_pair(self, ours: str, theirs: str) -> bool:
        a, b = self.values[ours], self.other.values[theirs]
        if not (isinstance(a, TENSOR) and isinstance(b, TENSOR) and _kind(a) and _kind(a) == _kind(b)):
            return False
        return self.pairs.get(ours, theirs) == theirs and [n for n in a.shape if n > 1] == [n for n in b.shape if n > 1]

    def _guesses(self) -> Iterator[tuple[str, str]]:
        """The earliest first."""
        ours, theirs = _after(self.own, self.alike), _after(self.other, self.alike.values())
        owners = {b: a for a, b in self.pairs.items()}
        both = product(enumerate(ours[:MOST_GUESSED]), enumerate(theirs[:MOST_GUESSED]))
        for _, _, a, b in sorted((i + k, k, a, b) for (i, a), (k, b) in both):
            if self._may_pair(a, b) and owners.get(b, a) == a:
                yield a, b

    def _pass_a_difference(self, limit: float) -> bool:
        for ours, theirs in islice(self._guesses(), MOST_GUESSES):
            after = sorted(self.graph.descendants([self.graph.producer[ours]], self.graph.operators))
            own = fetch_tensor(self.values[ours])
            put = {ours: fetch_tensor(self.other.values[theirs]).reshape(own.shape).astype(own.dtype)}
            results = self._rerun(after[:TESTED_NODES], put)
            twins = self._twins(results, limit)
            # Through an op that changes nothing, such as a second Relu, the guess meets itself.
            if theirs not in twins.values() and any(self._is_nearer(results[a], a, b) for a, b in twins.items()):
                self.pairs[ours] = self.alike[ours] = theirs
                self.values |= put | results
                self.values |= self._rerun(after[TESTED_NODES:], {})
                return True
        return False

    def _rerun(self, nodes: Sequence[int], put: Mapping[str, LazyValue]) -> dict[str, LazyValue]:
        results = self.run(nodes, self.values | dict(put)) if nodes else {}
        written = (name for node in nodes for name in self.graph.writes[node])
        return {name: results[name] for name in written if name in results and name in self.own.values}

    def _is_nearer(self, value: LazyValue, ours: str, theirs: str) -> bool:
        """Whether `value` is clearly nearer to their tensor than ours was."""
        twin, now, before = (_flat(each) for each in (self.other.values[theirs], value, self.values[ours]))
        return now.shape == before.shape and bool(CLEARLY * _distances(now, twin) < _distances(before, twin))


def _after(flow: Flow, alike: Iterable[str]) -> list[str]:
    """The tensors that lead to none of these."""
    settled = flow.upstream(alike)
    return [name for name in flow.values if name not in settled]


def _clear_pairs(gaps: Mapping[tuple[str, str], float], limit: float) -> dict[str, str]:
    """Those within `limit`, where nothing else is nearly as close to either. Among equal tensors the order decides."""
    for_ours, for_theirs = defaultdict(list), defaultdict(list)
    for (a, b), gap in gaps.items():
        for_ours[a].append(gap)
        for_theirs[b].append(gap)
    pairs, taken = dict[str, str](), set[str]()
    for (a, b), gap in gaps.items():
        rivals = (*for_ours[a], *for_theirs[b])
        is_clear = all(abs(rival - gap) <= EQUAL or rival > CLEARLY * gap for rival in rivals)
        if gap <= limit and is_clear and a not in pairs and b not in taken:
            pairs[a] = b
            taken.add(b)
    return pairs


def _kind(value: LazyValue) -> tuple[bool, int] | None:
    """None for what has no numbers to compare."""
    if not isinstance(value, TENSOR) or not value.size or value.dtype.kind in "OUSc":
        return None
    return is_float(value.dtype), value.size


def _flat(value: LazyValue) -> np.ndarray:
    """The huge values of a mask would hide all the others, so large values are brought down."""
    numbers = fetch_tensor(value).reshape(-1).astype(np.float64)
    return np.arcsinh(np.nan_to_num(numbers, nan=1e6, posinf=1e9, neginf=-1e9))


def _sample(value: LazyValue) -> np.ndarray:
    flat = fetch_tensor(value).reshape(-1)
    return _flat(flat[np.random.default_rng(0).choice(flat.size, min(SAMPLED, flat.size), replace=False)])


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    lengths = np.hypot(np.linalg.norm(a, axis=-1), np.linalg.norm(b, axis=-1))
    return np.linalg.norm(a - b, axis=-1) / np.maximum(lengths, np.finfo(np.float64).tiny)
