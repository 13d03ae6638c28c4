"""Finds the few places that lose a model's answer, where every place errs a little, as in 16 bits.

A place is judged by what its own error does to the outputs, while all that run later compute exactly. So the place that
is found is where the answer is lost, and not where a NaN first shows.
"""

import logging
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cache

from bisect_nn.core.bisection import shortest_prefix
from bisect_nn.core.errors import Stuck

log = logging.getLogger(__name__)

# Places stand out if the error is this many times smaller without theirs.
STANDS_OUT = 4
# An error of this size leaves nothing of the answer, so a larger one is no worse.
RUINED = 0.25
# Each site on the way of a NaN is needed. Many sites with a finite error are rounding that is spread.
MOST_SITES, MOST_FINITE_SITES = 12, 6
MOST_STEPS_APART, SEEDS = 3, (1, 2)
_NO_NUMBER = 1e30
# From the places that err, and a seed that varies how they do: the error of the outputs.
Error = Callable[[frozenset[int], int | None], float]


@dataclass(frozen=True)
class Cause:
    """Places that lose the answer together, such as a square and the mean behind it."""

    origins: tuple[int, ...]  # for each site the first place that matters: the leading one, and then the rest in order
    before: frozenset[int]  # the places that erred when the leading one was found, with that one
    error: float  # with only these places and the ordinary ones


@dataclass(frozen=True)
class Ranked:
    error: float
    causes: tuple[Cause, ...] = ()
    mended: float = math.inf  # the error without the causes
    exact: frozenset[int] = frozenset()  # all places of the causes


class Ranking:
    """Places are numbered in the order in which they run. A site is one piece of code, which each layer runs anew."""

    def __init__(
        self, sites: Sequence[Hashable], feeders: Sequence[Collection[int]], error: Error, usual: float
    ) -> None:
        """An error up to `usual` needs no cause."""
        self._sites, self._feeders, self._error, self._usual = sites, feeders, cache(error), usual
        self._all = frozenset(range(len(sites)))

    def rank(self) -> Ranked:
        """Raises Stuck when the answer is lost, and neither a few places nor all together are shown to do that."""
        whole, found = self._without(()), dict[int, frozenset[int]]()
        while (left := self._without(found)) > self._usual:
            is_enough = len(found) >= (MOST_SITES if left > 2 * RUINED else MOST_FINITE_SITES)
            if is_enough or (origin := self._first_that_matters(found, left)) is None:
                break
            found[origin[0]] = origin[1]
        if left > max(min(whole, 1) / STANDS_OUT, self._usual if whole == math.inf else 0):
            if whole == math.inf or (left > 2 * RUINED and found):
                raise Stuck("the answer is lost in 16 bits, and no few places in float32 bring it back")
            return Ranked(whole)
        for spare in list(found)[::-1] if len(found) > 1 else ():
            if self._without(found.keys() - {spare}) <= max(self._usual / 2, 1.5 * left):
                del found[spare]
        left, causes = self._without(found), []
        for group in self._groups(sorted(found)):
            if (own := self._without(found.keys() - {*group})) > max(self._usual, 2 * left):
                lead = self._lead_of(group, found)
                causes.append(Cause((lead, *(k for k in group if k != lead)), found[lead], own))
        if whole < math.inf and not (causes and self._is_steady(found, whole)):
            return Ranked(whole)
        return Ranked(whole, tuple(causes), left, self._places_of(found))

    def _lead_of(self, group: Sequence[int], found: Collection[int]) -> int:
        """The first that does much of the harm. Beside it may lie one whose rounding only adds up over the layers."""
        harm = {k: min(self._without(set(found) - {k}), RUINED) for k in group}
        return next(k for k in group if harm[k] >= max(harm.values()) / 2)

    def _places_of(self, origins: Collection[int]) -> frozenset[int]:
        sites = {self._sites[k] for k in origins}
        return frozenset(k for k in self._all if self._sites[k] in sites)

    def _without(self, origins: Collection[int], seed: int | None = None) -> float:
        return self._error(self._all - self._places_of(origins), seed)

    def _first_that_matters(self, found: Collection[int], left: float) -> tuple[int, frozenset[int]] | None:
        """A NaN is followed first, since an error that is only large may come before it."""
        rest, limit = (
            sorted(self._all - self._places_of(found)),
            min(left / 2, RUINED) if left < math.inf else _NO_NUMBER,
        )
        before = shortest_prefix(rest, lambda some, *_: self._error(frozenset(some), None) > limit)
        own = self._error(self._places_of(before[-1:]), None)
        log.info("the error of %.2g begins at %s, which alone gives %.2g", left, self._sites[before[-1]], own)
        return (before[-1], frozenset(before)) if own > min(0.7 * limit, RUINED) else None

    def _is_steady(self, found: Collection[int], whole: float) -> bool:
        """A value at a threshold flips with any rounding, and then some place seems to mend it by chance."""
        limit = min(whole, 1) / (STANDS_OUT - 1)
        return all(self._without(found, seed) <= limit < self._without((), seed) for seed in SEEDS)

    def _groups(self, origins: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        for origin in origins:
            near = self._places_of([origin])
            for _ in range(MOST_STEPS_APART):
                near = near.union(*(self._feeders[k] for k in near))
            joined = [group for group in groups if not near.isdisjoint(self._places_of(group))]
            groups = [group for group in groups if group not in joined]
            groups.append(sorted([origin, *(k for group in joined for k in group)]))
        return sorted(groups)
