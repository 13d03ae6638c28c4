"""The thing being shrunk, and the test that every candidate must pass."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy

import numpy as np

from bisect_nn.core.errors import Stopped
from bisect_nn.core.results import Retained
from bisect_nn.core.sample import Axis
from bisect_nn.core.scope import Scope, in_parallel, raise_if_stopped
from bisect_nn.graph import edit
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.probe.pair import Outcome
from bisect_nn.onnx_search.shrink.crops import cropped
from bisect_nn.onnx_search.shrink.holdings import with_values
from bisect_nn.onnx_search.shrink.private import retained
from bisect_nn.search.shrinking import Fill, Follow, Reducer
from bisect_nn.workers.runner import Result

Edit = Callable[[Case], Iterable[Case | None]]
# Other values can keep a loop from ending. Such a candidate is given up long before the probe's timeout.
MOST_LOOP_SECONDS = 10.0
# A pass gives up once its candidates since the last gain have had this many nodes in all. Each counts for a
# good many at least, since ONNX's checks stop none whose op they do not know, and each then costs a compile.
MOST_FRUITLESS_NODES, LEAST_NODES_COUNTED = 10_000, 125


class _Fruitless(Exception):
    pass


class Problem(Reducer[Case, Outcome]):
    """Shrinks an ONNX case."""

    def __init__(
        self,
        best: Outcome,
        run_quickly: Callable[[Case], list[Result]],
        still_fails: Callable[[Case], Outcome | None],
        jobs: int,
    ) -> None:
        super().__init__(best, still_fails, jobs)
        self.run_quickly = run_quickly
        self.renamed = False
        self._variants: Edit = lambda _: ()
        self._endless, self._tried = set[str](), set[str]()
        self._nodes_left = self._patience = math.inf

    @property
    def case(self) -> Case:
        return self.best.case

    @property
    def retained(self) -> Retained:
        return retained(self.case, self.replaced, self.renamed)

    def arrays(self, case: Case) -> dict[str, np.ndarray]:
        return edit.arrays_of(case)

    def settings(self, case: Case) -> set[str]:
        return edit.settings_of(case)

    def cropped(self, case: Case, windows: Mapping[Axis, slice], follow: Follow | None = None) -> Case | None:
        return cropped(case, windows, follow)

    def filled(self, case: Case, keys: Collection[str], fill: Fill) -> Case | None:
        return with_values(case, lambda holding: fill(holding.read()) if holding.key in keys else None)

    def are_fed(self, keys: Collection[str]) -> bool:
        return self.case.feeds.keys() >= set(keys)

    def worst_element(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        difference = self.best.mismatch and self.best.mismatch.difference
        if not difference or not self.best.differing:
            return None
        return difference.index, getattr(self.best.differing[0][difference.tensor], "shape", ())

    def keep(self, result: Outcome) -> None:
        self.best, self._nodes_left = result, self._patience

    def runs(self, case: Case) -> bool:
        if case.key not in self._tried:
            self._tried.add(case.key)
            self._nodes_left -= max(LEAST_NODES_COUNTED, sum(1 for _ in edit.all_nodes(case.model)))
        if self._nodes_left < 0:
            raise _Fruitless
        runs = (self.run_in_time(each) for each in (case, *filter(None, self._variants(case))))
        return all(results is not None and not any(result.failure for result in results) for results in runs)

    def run_in_time(self, case: Case) -> list[Result] | None:
        """Runs the case on the quick sides. None for one whose loop seems not to end."""
        if not edit.open_loops(case):
            return self.run_quickly(case)
        if case.key not in self._endless:
            with suppress(Stopped), Scope(deadline=time.monotonic() + MOST_LOOP_SECONDS):
                return self.run_quickly(case)
            raise_if_stopped()
            self._endless.add(case.key)
        return None

    def fails_as_one_of(self, variants: Edit, case: Case) -> bool:
        return any(in_parallel(self._still_fails, (each for each in variants(case) if each and self.runs(each))))

    def anew_from(self, best: Outcome, is_renamed: bool, controls: Edit) -> None:
        """Starts again, and from now on keeps no case that still fails as one of its `controls`."""
        earlier = copy(self)

        def still_fails(case: Case) -> Outcome | None:
            outcome = earlier._still_fails(case)
            return None if outcome is None or earlier.fails_as_one_of(controls, case) else outcome

        self.best, self.renamed, self.replaced, self._still_fails = best, is_renamed, set(), still_fails

    @contextmanager
    def also_running(self, variants: Edit) -> Iterator[None]:
        """Makes a candidate count as running only if these variants of it do too."""
        before, self._variants = self._variants, variants
        try:
            yield
        finally:
            self._variants = before

    @contextmanager
    def while_it_pays(self) -> Iterator[None]:
        """Ends a pass that gains nothing. On a large case, trying combinations of axes could take hours."""
        self._nodes_left = self._patience = MOST_FRUITLESS_NODES
        try:
            with suppress(_Fruitless):
                yield
        finally:
            self._nodes_left = self._patience = math.inf
