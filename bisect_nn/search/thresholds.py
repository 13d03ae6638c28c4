"""Finds the sizes at which a module takes another path: from its tests of sizes, from the exporter, and by growing."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from bisect_nn.core.results import CodeLine
from bisect_nn.core.sample import Dim, Sample
from bisect_nn.core.side import Side
from bisect_nn.core.watch import Bound, Forced, Reading, WatchedRun
from bisect_nn.search.read_values import makes_no_difference
from bisect_nn.search.sizes import Sizer

log = logging.getLogger(__name__)

# The elements of all results of one run: for a size that something points to, and for one that is only large.
MOST_ELEMENTS, MOST_BLIND_ELEMENTS = 1 << 30, 1 << 24
LARGE = 4096
# No model runs at this length. Such bounds come from the width of integers.
BEYOND_USE = 1 << 24


class SizeBreaker:
    """Changes one dim at a time. `takes` says whether a sample is valid."""

    def __init__(self, a: Side, base: Sample, dims: Sequence[Dim], takes: Callable[[Sample], bool]) -> None:
        self._a, self._base, self._dims, self._takes, self._usual = a, base, dims, takes, a.watch(base)
        self._turned: set[tuple[str, int]] = set()
        self.too_large: list[tuple[Dim, int, CodeLine]] = []  # something changes there, but it cannot be run

    def samples(self, bounds: Sequence[Bound], grows: bool) -> Iterator[Sample]:
        """With `grows`, each dim is also made large, for the tests that cannot be seen, such as those of `len()`."""
        for dim in self._dims if self._usual.ops else ():
            self._sizer = Sizer(self._base, self._dims, lambda sample: not self._a.watch(sample).fails)
            if dim in self._sizer.totals:
                continue
            tried = list[object]()
            for sample in self._of(dim, bounds, grows):
                if sample.dims not in tried and self._takes(sample):
                    tried.append(sample.dims)
                    self._turned |= self._turns(self._a.watch(sample))
                    yield sample

    def _of(self, dim: Dim, bounds: Sequence[Bound], grows: bool) -> Iterator[Sample]:
        for key, reading, root in self._roots(dim):
            if key in self._turned:
                continue
            if root > dim.size and not self._can_reach(dim, root + 1, MOST_ELEMENTS):
                if not makes_no_difference(self._a, self._base, Forced(reading.place)):
                    self.too_large.append((dim, math.ceil(root), reading.where))
            elif other := next(
                (each for each in self._past(dim, root) if key in self._turns(self._a.watch(each))), None
            ):
                log.info("%s turns the test at %s", other.source, reading.where)
                yield other
        for size, where in dict(self._bounded(dim, bounds)).items():
            if self._can_reach(dim, size, MOST_ELEMENTS):
                log.info("the exporter assumed that %s is less than %d", dim.label, size)
                yield from filter(None, [next(self._past(dim, size - 0.5), None)])
            elif where:
                self.too_large.append((dim, size, where))
        if grows and (ladder := self._ladder(dim, max(LARGE, 4 * dim.size), MOST_BLIND_ELEMENTS)[0])[1:]:
            yield ladder[-1]

    def _roots(self, dim: Dim) -> Iterator[tuple[tuple[str, int], Reading, float]]:
        """Yields each test that this dim bears on, with the size at which it should turn."""
        tests = {
            (place, k): each
            for place, readings in self._usual.places.items()
            for k, each in enumerate(readings)
            if each.goals and not each.inputs
        }
        can_grow = 4 * self._usual.elements < MOST_ELEMENTS
        sizes = [2 * max(dim.size, 1)] * can_grow + [dim.size // 2, dim.size + 1, dim.size - 1]
        if not tests or (near := next(filter(None, (self._at(dim, size) for size in sizes)), None)) is None:
            return
        step, places = (near.dims or {})[dim.label] - dim.size, self._a.watch(near).places
        for (place, k), own in tests.items():
            other = places[place][k] if k < len(places.get(place, ())) else own
            if own.value is not None and other.value is not None and other.value != own.value:
                root = dim.size + (own.goals[0] - own.value) * step / (other.value - own.value)
                if max(dim.least, 0) <= root <= min(dim.most or math.inf, BEYOND_USE):
                    yield (place, k), own, root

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
        found = self._sizer.at({dim: size})
        # Sums grow with a dim, and so does their rounding.
        return found and replace(found, is_made_up=found.is_made_up or size > 2 * dim.size)

    def _turns(self, watch: WatchedRun) -> set[tuple[str, int]]:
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
        ladder, size, costs = list[Sample](), dim.size, [self._usual.elements // 4, self._usual.elements]
        while size < min(top, dim.most or math.inf):
            size = min(2 * max(size, 1), dim.most or BEYOND_USE)
            if costs[-1] ** 2 > most * max(costs[-2], 1) or not self._sizer.fits(self._sizer.completed({dim: size})):
                return ladder, True
            if (sample := self._at(dim, size)) is None:
                break
            ladder.append(sample)
            costs.append(self._a.watch(sample).elements)
        return ladder, False
