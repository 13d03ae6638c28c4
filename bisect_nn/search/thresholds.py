"""Finds the sizes at which a module takes another path: from its tests of sizes, from the exporter, and by growing."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from bisect_nn.core.results import CodeLine
from bisect_nn.core.sample import Dim, Sample
from bisect_nn.core.side import Side
from bisect_nn.core.watch import Bound, Forced, Reading, WatchedRun
from bisect_nn.search.edge_values import with_new_integers
from bisect_nn.search.read_values import makes_no_difference
from bisect_nn.search.sizes import Sizer, Sizes

log = logging.getLogger(__name__)

# The elements of all results of one run: for a size that something points to, and for one that is only large.
MOST_ELEMENTS, MOST_BLIND_ELEMENTS = 1 << 30, 1 << 24
LARGE, SMALL = 4096, (2, 3)
# No model runs at this length. Such bounds come from the width of integers.
BEYOND_USE = 1 << 24


Test = tuple[str, int]  # a place, and how often it was passed before
MOST_AIMS = 5


class SizeBreaker:
    """Changes one dim at a time, and then all lengths together. `takes` says whether a sample is valid."""

    def __init__(self, a: Side, base: Sample, dims: Sequence[Dim], takes: Callable[[Sample], bool]) -> None:
        self._a, self._base, self._dims, self._takes, self._usual = a, base, dims, takes, a.watch(base)
        self._turned, self._missed = set[Test](), set[Test]()
        self._is_together, self._followers = False, set[Dim]()
        self._too_large: dict[object, tuple[Dim, int, CodeLine]] = {}

    @property
    def too_large(self) -> list[tuple[Dim, int, CodeLine]]:
        """Something changes at each of these sizes, but it cannot be run."""
        return [each for test, each in self._too_large.items() if test not in self._turned]

    def samples(self, bounds: Sequence[Bound], grows: bool) -> Iterator[Sample]:
        """With `grows`, each dim is also made large, for the tests that cannot be seen, such as those of `len()`."""
        for dim in self._dims if self._usual.ops else ():
            yield from self._valid(dim, chain(self._turning(dim), self._beyond(dim, bounds, grows)))
        self._is_together = True  # a test of an area may turn only so, and a batch of one may still fit
        for dim in self._sizer.lengths if self._missed and self._dims[1:] else ():
            yield from self._valid(dim, self._turning(dim)) if self._missed - self._turned else ()

    def smallest(self) -> Iterator[Sample]:
        """A shift, a window or a padding may go wrong only where it is longer than the dim."""
        for dim in self._dims:
            yield from self._valid(dim, filter(None, (self._at(dim, size) for size in SMALL if size < dim.size)))

    def _valid(self, dim: Dim, samples: Iterator[Sample]) -> Iterator[Sample]:
        self._sizer = Sizer(self._base, self._dims, lambda sample: not self._a.watch(sample).fails)
        if dim in self._sizer.totals or (dim in self._followers and not self._is_together):
            return
        self._tied, tried = self._tied_to(dim), list[object]()
        self._followers |= set(self._tied)
        for sample in samples:
            if sample.dims not in tried and self._takes(sample):
                tried.append(sample.dims)
                self._turned |= self._turns(self._a.watch(sample))
                yield sample

    def _tied_to(self, dim: Dim) -> list[Dim]:
        """The dims that must be as long as this one, though they have other names, as keys and values may."""
        equal = [
            each for each in self._dims if each.size == dim.size and each != dim and each not in self._sizer.totals
        ]
        alike = [each for each in equal if {k for _, k in each.axes} == {k for _, k in dim.axes}]
        groups = [[], alike, equal] if equal and not self._is_together else []
        sizes = (2 * max(dim.size, 1), dim.size + 1, dim.size - 1)
        return next((each for n in sizes for each in groups if self._sizer.at(dict.fromkeys([dim, *each], n))), [])

    def _turning(self, dim: Dim) -> Iterator[Sample]:
        for test, reading, root in self._roots(dim):
            if test in self._turned:
                continue
            if root > dim.size and not self._can_reach(dim, root + 1, MOST_ELEMENTS):
                if not makes_no_difference(self._a, self._base, Forced(reading.place)):
                    self._too_large.setdefault(test, (dim, math.ceil(root), reading.where))
                    self._missed.add(test)
                continue
            past = self._past(dim, root)
            others = chain(islice(past, 0 if self._is_together else 1), self._aimed(dim, test, root), past)
            if other := next((each for each in others if test in self._turns(self._a.watch(each))), None):
                log.info("%s turns the test at %s", other.source, reading.where)
                yield other
            else:
                self._missed.add(test)

    def _aimed(self, dim: Dim, test: Test, root: float) -> Iterator[Sample]:
        """Closes in on the root of a number that does not grow evenly."""
        last, sample = self._base, self._at(dim, round(root))
        for _ in range(MOST_AIMS):
            if sample is None:
                return
            yield sample
            size = self._root(dim, test, last, sample)
            last, sample = sample, self._at(dim, round(size)) if size and size <= 1.5 * max(root, dim.size) else None

    def _beyond(self, dim: Dim, bounds: Sequence[Bound], grows: bool) -> Iterator[Sample]:
        for size, where in dict(self._bounded(dim, bounds)).items():
            if self._can_reach(dim, size, MOST_ELEMENTS):
                log.info("the exporter assumed that %s is less than %d", dim.label, size)
                yield from filter(None, [next(self._past(dim, size - 0.5), None)])
            elif where:
                self._too_large[where] = dim, size, where
        if grows and (ladder := self._ladder(dim, max(LARGE, 4 * dim.size), MOST_BLIND_ELEMENTS)[0])[1:]:
            yield with_new_integers(ladder[-1], self._takes)

    def _roots(self, dim: Dim) -> Iterator[tuple[Test, Reading, float]]:
        """Yields each test that this dim bears on, with the size at which it should turn."""
        tests = {
            (place, k): each
            for place, readings in self._usual.places.items()
            for k, each in enumerate(readings)
            if each.goals and not each.inputs and (not self._is_together or (place, k) in self._missed)
        }
        can_grow = 4 * self._usual.elements < MOST_ELEMENTS
        sizes = [2 * max(dim.size, 1)] * can_grow + [dim.size // 2, dim.size + 1, dim.size - 1]
        if tests and (near := next(filter(None, (self._at(dim, size) for size in sizes)), None)):
            roots = ((test, own, self._root(dim, test, self._base, near)) for test, own in tests.items())
            yield from ((test, own, root) for test, own, root in roots if root is not None)

    def _root(self, dim: Dim, test: Test, *samples: Sample) -> float | None:
        """Where a line through the tested numbers of two samples meets the goal, if the dim may have that size."""
        x0, x1 = ((each.dims or {}).get(dim.label, dim.size) for each in samples)
        readings = [self._a.watch(each).places.get(test[0], [])[test[1] :] for each in samples]
        y0, y1 = (each[0].value if each else None for each in readings)
        if y0 is None or y1 is None or y0 == y1 or not readings[0][0].goals:
            return None
        root = x0 + (readings[0][0].goals[0] - y0) * (x1 - x0) / (y1 - y0)
        return root if max(dim.least, 0) <= root <= min(dim.most or math.inf, BEYOND_USE) else None

    def _bounded(self, dim: Dim, bounds: Sequence[Bound]) -> Iterator[tuple[int, CodeLine | None]]:
        for bound in bounds:
            gain, offset = dim.derived.get(bound.axis, (1, 0))
            size = math.ceil((bound.length - offset) / gain)
            if bound.axis in dim.lengths(0) and dim.size < size <= min(dim.most or math.inf, BEYOND_USE):
                yield size, bound.where

    def _past(self, dim: Dim, root: float) -> Iterator[Sample]:
        """Well past it first, where the other path does most. A model with strides may take only some sizes."""
        unit, above, below = max(dim.size, 1), math.floor(root) + 1, math.ceil(root) - 1
        up = [math.ceil(root * 1.125) + 2, above, round(root), math.ceil(above / unit) * unit, 2 * round(root)]
        down = [below, round(root), below // 8 * 8, below // 32 * 32]
        sizes = up if root > dim.size else down if root < dim.size else [above, below, *up, *down]
        return filter(None, (self._at(dim, size) for size in dict.fromkeys(sizes)))

    def _at(self, dim: Dim, size: int) -> Sample | None:
        found = self._sizer.at(self._sizes(dim, size))
        # Sums grow with a dim, and so does their rounding.
        return found and replace(found, is_made_up=found.is_made_up or size > 2 * dim.size)

    def _sizes(self, dim: Dim, size: int) -> Sizes:
        if not self._is_together:
            return dict.fromkeys([dim, *self._tied], size)
        lengths = {each: round(each.size * size / max(dim.size, 1)) for each in self._sizer.lengths}
        return dict.fromkeys(self._sizer.batches, 1) | lengths | {dim: size}

    def _turns(self, watch: WatchedRun) -> set[Test]:
        return {
            (place, k)
            for place in self._usual.places
            for k, (own, other) in enumerate(zip(self._usual.outcomes(place), watch.outcomes(place), strict=False))
            if own != other
        }

    def _can_reach(self, dim: Dim, size: float, most: int) -> bool:
        return not self._ladder(dim, size / 2, most // 3)[1]

    def _ladder(self, dim: Dim, top: float, most: int) -> tuple[list[Sample], bool]:
        """Doubles the dim until it passes `top` or the module refuses. The flag says that it grew too costly first."""
        first = self._a.watch(self._at(dim, dim.size) or self._base).elements
        ladder, size, costs = list[Sample](), dim.size, [first // 4, first]
        while size < min(top, dim.most or math.inf):
            size = min(2 * max(size, 1), dim.most or BEYOND_USE)
            sizes = self._sizer.completed(self._sizes(dim, size))
            if costs[-1] ** 2 > most * max(costs[-2], 1) or not self._sizer.fits(sizes):
                return ladder, True
            if (sample := self._at(dim, size)) is None:
                break
            ladder.append(sample)
            costs.append(self._a.watch(sample).elements)
        return ladder, False
