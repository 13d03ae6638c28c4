"""Uses idle cores on what the search is likely to ask next. The runner remembers the answers.

Nothing here writes to a ledger, so a wrong guess costs time only, and without it every result is the same.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module

from bisect_nn.backends.spec import REFERENCE, Spec
from bisect_nn.core.errors import Stuck, UsageError
from bisect_nn.core.progress import ProgressLog
from bisect_nn.core.scope import NOT_NEEDED, Scope, result_of
from bisect_nn.graph.index import Nodes
from bisect_nn.graph.slicing import cut, whole
from bisect_nn.onnx_search.locate import by_scan
from bisect_nn.onnx_search.locate.by_bisection import unsteady_side
from bisect_nn.onnx_search.locate.causes import settle_place
from bisect_nn.onnx_search.locate.ledger import Ledger, Settled
from bisect_nn.onnx_search.locate.same_pattern import signature
from bisect_nn.onnx_search.locate.scanner import Scanner
from bisect_nn.onnx_search.locate.search import Guesser, Search
from bisect_nn.onnx_search.probe.pair import Outcome
from bisect_nn.onnx_search.probe.prober import LookAhead
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.onnx_search.probe.roots import follow_import
from bisect_nn.onnx_search.session import Session
from bisect_nn.report.templating import precompile_for_findings


@contextmanager
def prefetch(session: Session, known: Collection[str] = ()) -> Iterator[Guesser]:
    """A compile that is under way at the end may finish, since the findings are likely to need it."""
    if session.runner.pool.jobs == 1:
        yield Guesser()
        return
    prefetcher = _Prefetcher(session, known)
    try:
        yield prefetcher
    finally:
        prefetcher.scope.stop(NOT_NEEDED)


def _prepare_for_findings() -> None:
    import_module("bisect_nn.onnx_search.findings")
    precompile_for_findings()


class _WatchKeeper(Guesser):
    """The runner passes on what a run showed only while its watch is kept."""

    def __init__(self) -> None:
        self._scanners: list[Scanner] = []

    def run_begins(self, search: Search, scanner: Scanner) -> None:
        self._scanners.append(scanner)


class _Prefetcher(Guesser):
    def __init__(self, session: Session, known: Collection[str]) -> None:
        self.session, self.known = session, known
        self.scope = Scope(lets_finish=True)
        self._recording, self._scanning = self.scope.child(), self.scope.child()
        self._deferred = self.scope.child()
        self._keeper = _WatchKeeper()
        self._begun: set[Hashable] = set()
        self._early = self.scope.child()
        if session.pair.slow:
            self.scope.start(_prepare_for_findings)
            self._early.start(self._run_quick_sides)

    def _is_new(self, guess: Hashable) -> bool:
        is_new = guess not in self._begun
        self._begun.add(guess)
        return is_new

    def _run_quick_sides(self) -> None:
        """While a slow side is still being imported."""
        graph, pair, feeds = self.session.graph, self.session.pair, result_of(self.session.chosen).feeds
        with suppress(UsageError, Stuck):  # the run itself reports it
            for side in pair.quick_sides:
                pair.runner.version(pair.spec(side))
                pair.run(side, whole(graph, feeds))
            if self.session.settings.strategy == "auto":
                replace(pair.believed, stand_ins=()).record(graph, feeds, pair.runner)

    def look_ahead(self) -> LookAhead:
        running: dict[Nodes, Scope] = {}

        def start_likely(needed: Nodes, likely: Mapping[Nodes, Callable[[], object]]) -> None:
            for nodes in running.keys() - {needed, *likely}:
                running.pop(nodes).cancel()
            for nodes in likely.keys() - running.keys():
                running[nodes] = self.scope.child()
                running[nodes].start(likely[nodes])

        return start_likely

    def run_begins(self, search: Search, scanner: Scanner) -> None:
        """Record, scan the run while it goes on, and take the first suspects as far as a shrunk repro."""
        if not search.pair.slow or search.strategy != "auto":
            return
        self._recording, self._scanning = self.scope.child(), self.scope.child()
        scope, own = self._scanning, replace(search, progress=ProgressLog(), guesser=Guesser())
        future = self._recording.start(self._record, own)

        def recording() -> Recording:
            return result_of(future)

        def on_suspect(node: int) -> None:
            if self._is_new(signature(own.graph, node, recording().values)):
                scope.start(self._rehearse, own, (node,))

        scanner.start(scope, recording, on_suspect)
        for spec in scanner.watches:
            self.scope.start(self._follow_if_refused, scanner, spec, recording)
        if scanner.specs:
            scope.start(self._bisect_quick_sides, own, scanner.nodes, recording)
        search.pair.runner.pool.warm([REFERENCE])

    def run_ends(self, search: Search, outcome: Outcome) -> None:
        if not search.pair.slow:
            return
        goes_on = outcome.agrees and search.looks_inside
        if not outcome.differs and not goes_on:
            self._scanning.cancel()
        if outcome.agrees and not goes_on:
            self._recording.cancel()
            self._early.cancel()
        if outcome.mismatch and outcome.mismatch.failure:  # more nodes will be set apart
            self._deferred.cancel()

    def step_ends(self, search: Search, ledger: Ledger) -> None:
        """While the rest is probed, search the nodes that were set apart, and finish the causes so far."""
        groups = ledger.deferred
        if ledger.region and not ledger.unsettled and groups and self._is_new(tuple(groups)):
            self._deferred = self.scope.child()
            self._deferred.start(self._search_apart, search, groups)
        for cause in ledger.causes if ledger.region or ledger.deferred else ():
            if not ledger.graph.has_body(cause.position[0]) and self._is_new(cause):
                self.scope.start(self._finish, cause)

    def _record(self, search: Search) -> Recording:
        """On the believed side alone: to fall back on a slow side is no guess to make."""
        alone = replace(search.pair.believed, stand_ins=())
        search.recorded = search.recorded or search.record(alone)
        return search.recorded

    def _follow_if_refused(self, scanner: Scanner, spec: Spec, recording: Callable[[], Recording]) -> None:
        if scanner.watches[spec].failed_at() == "import":
            follow_import(scanner.graph, scanner.nodes, recording(), self.session.runner, spec)

    def _search_apart(self, search: Search, groups: Sequence[Nodes]) -> None:
        own = replace(search, progress=ProgressLog(), guesser=self._keeper)
        for nodes in groups:
            ledger = Ledger.of_only(search.graph, nodes)
            own.probe_rest(ledger)
            if ledger.rest and ledger.rest.differs:
                by_scan.locate(own, ledger)

    def _bisect_quick_sides(self, search: Search, nodes: Nodes, recording: Callable[[], Recording]) -> None:
        is_whole = nodes == search.graph.operators
        case = whole(search.graph, search.feeds) if is_whole else cut(search.graph, nodes, recording().values)
        results = {side: search.pair.run(side, case) for side in search.pair.quick_sides}
        for spec in by_scan.suspect_quick_sides(search.pair, results, recording()):
            unsteady_side(case, search.pair, [spec])
            ledger = by_scan.bisect_against_believed(search, spec, nodes)
            for fault in ledger.unsettled if ledger else ():
                self._rehearse(search, fault.places[0])

    def _rehearse(self, search: Search, nodes: Nodes) -> None:
        prober = search.new_prober("guess")
        if prober.differs(beyond_rounding=True)(nodes):
            settled = settle_place(prober, nodes, None)
            if settled and settled.effect.is_cause:
                self._finish(settled)

    def _finish(self, cause: Settled) -> None:
        from bisect_nn.onnx_search.diagnose.diagnosis import diagnose
        from bisect_nn.onnx_search.findings import shrink_diagnosed

        with suppress(Stuck):
            diagnosis = diagnose(cause)
            is_wanted = self.session.settings.shrink and diagnosis.fingerprint not in self.known
            if is_wanted and self._is_new(diagnosis.fingerprint):
                shrink_diagnosed(diagnosis)
