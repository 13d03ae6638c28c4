"""Watches one run of a set of nodes, and starts the scan of each slow side once, for whoever asks first."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from bisect_nn.backends.watching import Unseen, Watch
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.locate.scan import Scan, exposed, scan, watch_for, watched, where_it_ended
from bisect_nn.probe.pair import Pair
from bisect_nn.probe.recording import Recording
from bisect_nn.runtimes.spec import Spec
from bisect_nn.scope import Scope
from bisect_nn.tensors.store import Held


@dataclass
class Scanner:
    graph: Graph
    nodes: Nodes
    boundary: Mapping[str, Held]  # what they read from the inputs and from pinned nodes
    pair: Pair
    specs: Sequence[Spec]  # the sides to scan
    watches: Mapping[Spec, Watch]
    _scans: list[Future[Scan | None]] = field(default_factory=list, init=False)

    @classmethod
    def of(
        cls, graph: Graph, nodes: Nodes, boundary: Mapping[str, Held], pair: Pair, specs: Sequence[Spec]
    ) -> "Scanner":
        watches = {spec: watch for spec in specs if (watch := watch_for(graph, nodes, spec))}
        return cls(graph, nodes, boundary, pair, specs, watches)

    def start(
        self, scope: Scope, recording: Callable[[], Recording], on_suspect: Callable[[int], None] = lambda _: None
    ) -> list[Future[Scan | None]]:
        """A scan is None when its side cannot show its tensors. `recording` may wait until there is one."""
        if not self._scans:
            self._scans = [scope.start(self._scan, spec, recording, on_suspect) for spec in self.specs]
        return self._scans

    def where_it_ended(self, spec: Spec) -> Sequence[int]:
        """A guess at where a run failed. Empty when it was not watched."""
        return where_it_ended(self.nodes, self.watches[spec]) if spec in self.watches else ()

    def _scan(self, spec: Spec, recording: Callable[[], Recording], on_suspect: Callable[[int], None]) -> Scan | None:
        if watch := self.watches.get(spec):
            with suppress(Unseen):
                batches = watched(self.nodes, self.boundary, watch)
                return scan(self.graph, spec, batches, recording(), self.pair, on_suspect)
            if watch.failed_at():
                return None
        batch = exposed(self.graph, self.nodes, self.boundary, self.pair.runner, spec)
        return None if batch is None else scan(self.graph, spec, [batch], recording(), self.pair, on_suspect)
