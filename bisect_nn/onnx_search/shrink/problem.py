"""The thing being shrunk, and the test that every candidate must pass."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from bisect_nn.core.errors import Stopped
from bisect_nn.core.scope import Scope, raise_if_stopped
from bisect_nn.graph import edit
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.probe.pair import Outcome
from bisect_nn.workers.runner import Result

Edit = Callable[[Case], Iterable[Case | None]]
# Other values can keep a loop from ending. Such a candidate is given up long before the probe's timeout.
MOST_LOOP_SECONDS = 10.0
# A pass gives up once its candidates since the last gain have had this many nodes in all.
MOST_FRUITLESS_NODES = 10_000


class _Fruitless(Exception):
    pass


class Problem:
    """`best` is always a case that was seen to fail, so shrinking can stop at any moment."""

    def __init__(
        self,
        best: Outcome,
        run_quickly: Callable[[Case], list[Result]],
        still_fails: Callable[[Case], Outcome | None],
        jobs: int,
    ) -> None:
        """`run_quickly` is the cheap half of the test: a candidate that no backend runs costs no slow compile."""
        self.best, self.run_quickly, self._still_fails, self._jobs = best, run_quickly, still_fails, jobs
        self.replaced: set[str] = set()  # keys of holdings whose values no longer come from the user
        self.renamed = False
        self._variants: Edit = lambda _: ()
        self._endless: set[str] = set()
        self._nodes_left = self._patience = math.inf

    @property
    def case(self) -> Case:
        return self.best.case

    def runs(self, case: Case) -> bool:
        self._nodes_left -= sum(1 for _ in edit.all_nodes(case.model))
        if self._nodes_left < 0:
            raise _Fruitless
        runs = (self.run_in_time(each) for each in (case, *filter(None, self._variants(case))))
        return all(results is not None and not any(result.failure for result in results) for results in runs)

    def run_in_time(self, case: Case) -> list[Result] | None:
        """None for a case whose loop seems not to end."""
        if not edit.open_loops(case):
            return self.run_quickly(case)
        if case.key not in self._endless:
            with suppress(Stopped), Scope(deadline=time.monotonic() + MOST_LOOP_SECONDS):
                return self.run_quickly(case)
            raise_if_stopped()
            self._endless.add(case.key)
        return None

    @contextmanager
    def also_running(self, variants: Edit) -> Iterator[None]:
        """Meanwhile, a candidate counts as running only if these variants of it do too."""
        before, self._variants = self._variants, variants
        try:
            yield
        finally:
            self._variants = before

    @contextmanager
    def while_it_pays(self) -> Iterator[None]:
        """Around a pass that tries combinations of axes. On a large case, that could take hours."""
        self._nodes_left = self._patience = MOST_FRUITLESS_NODES
        try:
            with suppress(_Fruitless):
                yield
        finally:
            self._nodes_left = self._patience = math.inf

    def attempt(self, candidates: Iterable[Case | None], at_once: int | None = None) -> Case | None:
        """Keep and return the first candidate that still fails. Later ones are tested ahead on idle cores."""
        usable = (case for case in candidates if case is not None and self.runs(case))
        testing: deque[Future[Outcome | None]] = deque()
        with Scope() as scope:
            while True:
                while len(testing) < (at_once or self._jobs) and (case := next(usable, None)):
                    testing.append(scope.start(self._still_fails, case))
                if not testing:
                    return None
                if outcome := testing.popleft().result():
                    self.best, self._nodes_left = outcome, self._patience
                    return outcome.case

    def attempt_each(self, edits: Iterable[Edit]) -> None:
        """Apply each edit once, by its first candidate that still fails."""
        pending = list(edits)
        while pending:
            pending = pending[self._first_to_work(pending) + 1 :]

    def _first_to_work(self, edits: list[Edit]) -> int:
        base, origin = self.case, {}

        def candidates() -> Iterator[Case]:
            for position, change in enumerate(edits):
                for case in filter(None, change(base)):
                    origin[case] = position
                    yield case

        kept = self.attempt(candidates())
        return origin[kept] if kept else len(edits)
