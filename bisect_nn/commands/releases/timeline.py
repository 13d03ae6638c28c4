"""Chooses the next release to try, and reads the answer off those tried. It sees only positions, oldest first."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

# "too old" is a skip that holds for all before it too.
Mark = Literal["good", "bad", "skipped", "too old"]
# Bisecting takes what it needs. Looking for a bad release or into a gap ends here, and checking an answer earlier.
MOST_LOOKS, MOST_CHECKS = 13, 11


@dataclass(frozen=True)
class BadRun:
    """Releases with no good one among them. `before` and `after` are good, or lie just outside the list."""

    before: int
    bad: tuple[int, ...]
    after: int


@dataclass(frozen=True)
class Timeline:
    series: Sequence[Hashable]  # of each release: 1.20.0 and 1.20.1 share one
    marks: Mapping[int, Mark]
    own_bad: float | None = None  # where the user's build lies between two positions, if it has the fault

    @property
    def own_run(self) -> BadRun | None:
        return None if self.own_bad is None else self._around(self.own_bad)

    @property
    def run(self) -> BadRun | None:
        """The bad run that holds the user's build, or else the latest."""
        if self.own_run and self.own_run.bad:
            return self.own_run
        return self._around(max(self._marked("bad"))) if self._marked("bad") else None

    def next(self, tries: int) -> int | None:
        """The release to try after `tries` others, or None when the answer stands."""
        newest, run = len(self.series) - 1, self.run
        first = [*([] if self.own_bad is None else [int(self.own_bad - 0.5)]), newest]
        if untried := [k for k in first if k >= 0 and self._stretches(k - 1, k + 1)]:
            return untried[0]
        edges = self._edges()
        # Beside a skip, only the ends of an edge can move the answer without luck.
        if ends := [stretch for edge in edges for stretch in self._stretches(*edge) if _touches(stretch, *edge)]:
            return _middle(ends[-1])
        if tries >= MOST_LOOKS:
            return None
        if run is None:
            return self._widest(self._stretches(-1, newest + 1))
        if gaps := [stretch for edge in edges for stretch in self._stretches(*edge)]:
            return self._widest(gaps)
        # A fault can go and come back, so what the answer takes for granted is sampled.
        end = run.after if run == self.own_run else newest + 1
        return self._widest(self._stretches(run.before, end)) if tries < MOST_CHECKS else None

    def _marked(self, *marks: Mark) -> list[int]:
        return sorted(k for k, mark in self.marks.items() if mark in marks)

    def _around(self, position: float) -> BadRun:
        before = max((k for k in self._marked("good") if k < position), default=-1)
        after = min((k for k in self._marked("good") if k > position), default=len(self.series))
        return BadRun(before, tuple(k for k in self._marked("bad") if before < k < after), after)

    def _edges(self) -> list[tuple[float, float]]:
        """The open ranges in which the fault comes or goes."""
        own = self.own_run
        if own and not own.bad and self._stretches(own.before, own.after) and self.own_bad is not None:
            return [(own.before, self.own_bad), (self.own_bad, own.after)]
        run = self.run
        return [(run.before, run.bad[0]), (run.bad[-1], run.after)] if run else []

    def _stretches(self, low: float, high: float) -> list[list[int]]:
        """Neighbouring untried releases in an open range."""
        oldest_that_runs = min(self._marked("good", "bad"), default=len(self.series))
        floor = max((k for k in self._marked("too old") if k < oldest_that_runs), default=-1)
        inside = [k for k in range(floor + 1, len(self.series)) if low < k < high]
        return [list(stretch) for is_tried, stretch in groupby(inside, self.marks.__contains__) if not is_tried]

    def _widest(self, stretches: list[list[int]]) -> int | None:
        """Faults mostly come with a new series, so the first release of an unseen one is the best to try."""
        seen = {self.series[k] for k in self.marks}

        def openers(stretch: list[int]) -> list[int]:
            return [next(ks) for series, ks in groupby(stretch, self.series.__getitem__) if series not in seen]

        widest = max(stretches, key=lambda stretch: (len(openers(stretch)), len(stretch), stretch), default=None)
        return None if widest is None else _middle(openers(widest) or widest)


def _touches(stretch: list[int], low: float, high: float) -> bool:
    return stretch[0] - low <= 1 or high - stretch[-1] <= 1


def _middle(positions: list[int]) -> int:
    return positions[len(positions) // 2]
