"""Makes a failing case smaller. The reducer knows no format: a subclass says what a case holds and how to edit it."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar

import numpy as np

from bisect_nn.core.sample import Axis
from bisect_nn.core.scope import Scope

# An axis, its old and its new size, and whether only sizes at that axis's own place follow it.
Follow = tuple[Axis, int, int, bool]
Fill = Callable[[np.ndarray], np.ndarray]


class Shrinkable(Protocol):
    @property
    def key(self) -> str: ...

    @property
    def elements(self) -> int: ...


C = TypeVar("C", bound=Shrinkable)
R = TypeVar("R")


class Reducer(Generic[C, R]):
    """Holds `best`, which is always the result of a case that was seen to fail. So it can stop at any moment."""

    def __init__(self, best: R, still_fails: Callable[[C], R | None], jobs: int = 1) -> None:
        self.best, self._still_fails, self._jobs = best, still_fails, jobs
        self.replaced: set[str] = set()  # the keys of the values that no longer come from the user

    @property
    def case(self) -> C:
        raise NotImplementedError

    def arrays(self, case: C) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def settings(self, case: C) -> Collection[str]:
        """The arrays whose length has a meaning, such as shapes."""
        return ()

    def cropped(self, case: C, windows: Mapping[Axis, slice], follow: Follow | None = None) -> C | None:
        raise NotImplementedError

    def filled(self, case: C, keys: Collection[str], fill: Fill) -> C | None:
        raise NotImplementedError

    def are_fed(self, keys: Collection[str]) -> bool:
        """Whether other values for these need no new compile."""
        return False

    def runs(self, case: C) -> bool:
        """The cheap half of the test: a case that is no working model costs no slow compile."""
        raise NotImplementedError

    def worst_element(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The index at which the sides differ most, and the shape of that output."""
        return None

    def keep(self, result: R) -> None:
        self.best = result

    def attempt(self, candidates: Iterable[C | None], at_once: int | None = None) -> C | None:
        """Keeps and returns the first candidate that still fails. Later ones are tested ahead on idle cores."""
        usable = (case for case in candidates if case is not None and self.runs(case))
        testing: deque[Future[R | None]] = deque()
        with Scope() as scope:
            while True:
                while len(testing) < (at_once or self._jobs) and (case := next(usable, None)):
                    testing.append(scope.start(self._still_fails, case))
                if not testing:
                    return None
                if result := testing.popleft().result():
                    self.keep(result)
                    return self.case

    def attempt_each(self, edits: Iterable[Callable[[C], Iterable[C | None]]]) -> None:
        """Applies each edit once, by its first candidate that still fails."""
        pending = list(edits)
        while pending:
            pending = pending[self._first_to_work(pending) + 1 :]

    def _first_to_work(self, edits: list[Callable[[C], Iterable[C | None]]]) -> int:
        base, origin = self.case, {}

        def candidates() -> Iterator[C]:
            for position, change in enumerate(edits):
                for case in filter(None, change(base)):
                    origin[case.key] = position
                    yield case

        kept = self.attempt(candidates())
        return origin[kept.key] if kept else len(edits)
