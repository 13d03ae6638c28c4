"""Finds inputs on which Python reads other values from the tensors, or shows that what it reads makes no difference."""

import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bisect_nn.core.results import CodeLine
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Side
from bisect_nn.core.watch import Forced, Reading, WatchedRun
from bisect_nn.search.values import turned

log = logging.getLogger(__name__)

MOST_PLACES, MOST_TURNS = 40, 80
_FAR = 1000


class ValueBreaker:
    """`takes` says whether a sample is valid."""

    def __init__(self, a: Side, takes: Callable[[Sample], bool], rng: np.random.Generator) -> None:
        self._a, self._takes, self._rng = a, takes, rng
        self.unbroken: list[tuple[Sample, Reading]] = []  # each matters, and no input changed it

    def samples(self, base: Sample, resized: Sequence[Sample] = ()) -> Iterator[Sample]:
        """An arm that a new sample takes may hold further readings, and those get their turn too.

        A value that no other values change may be a size in disguise. Then the `resized` samples have tested it.
        """
        found, seen = [base], set[str]()
        for sample in found:
            watch = self._a.watch(sample)
            for place, (reading, *_) in watch.places.items():
                if not reading.inputs or place in seen:
                    continue
                seen.add(place)
                if any(self._breaks(other, watch, reading) for other in found) or self._is_harmless(sample, reading):
                    continue
                if len(found) <= MOST_PLACES and (other := self._breaking(sample, reading)):
                    log.info("%s changes what Python reads at %s", other.source, reading.where)
                    found.append(other)
                    yield other
                elif not any(self._breaks(other, watch, reading) for other in resized):
                    self.unbroken.append((sample, reading))

    def _breaking(self, sample: Sample, reading: Reading) -> Sample | None:
        watch = self._a.watch(sample)
        others = turned(sample, sorted(reading.inputs), self._rng, reading.value, reading.goals)
        tried = (other for other, _ in zip(others, range(MOST_TURNS), strict=False))
        return next((other for other in tried if self._breaks(other, watch, reading) and self._takes(other)), None)

    def _breaks(self, sample: Sample, usual: WatchedRun, reading: Reading) -> bool:
        """Another number tests nothing until the module does something else with it."""
        watch, place = self._a.watch(sample), reading.place
        is_other = any(a != b for a, b in zip(usual.outcomes(place), watch.outcomes(place), strict=False))
        return not watch.fails and is_other and (isinstance(reading.outcome, bool) or watch.path != usual.path)

    def _is_harmless(self, sample: Sample, reading: Reading) -> bool:
        numbers: list[float | None] = [None]
        if not isinstance(reading.outcome, bool):
            near = [] if reading.value is None else [reading.value + 1, reading.value - 1]
            numbers = [*dict.fromkeys([*near, 0, 1, *reading.goals, _FAR * max(map(abs, [1, *near, *reading.goals]))])]
        is_harmless = all(makes_no_difference(self._a, sample, Forced(reading.place, each)) for each in numbers)
        log.info("what Python reads at %s %s", reading.where, "is harmless" if is_harmless else "matters")
        return is_harmless


def makes_no_difference(a: Side, sample: Sample, forced: Forced) -> bool:
    """Whether the module then refuses to go on, or runs the same ops with no further test that might change them."""
    usual, watch = a.watch(sample), a.watch(sample, forced)
    if watch.fails:
        return watch.refuses
    tests = (each for each in watch.readings if each.inputs and isinstance(each.outcome, bool))
    return watch.path == usual.path and all(each.place in usual.places for each in tests)


def lines_in_words(lines: list[CodeLine]) -> str:
    shown = sorted({str(line) for line in lines})
    return ", ".join(shown[:4]) + (f" and {len(shown) - 4} more" if shown[4:] else "")
