"""The means of searching one graph on one sample. What is learned goes into a `Ledger`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from bisect_nn.backends.abilities import Watch
from bisect_nn.backends.spec import Spec
from bisect_nn.core.progress import ProgressLog
from bisect_nn.core.store import LazyValue
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.locate.ledger import Doubt, Ledger
from bisect_nn.onnx_search.locate.scanner import Scanner
from bisect_nn.onnx_search.probe.open_axes import find_open_axes
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.prober import LookAhead, Prober
from bisect_nn.onnx_search.probe.recording import Believed, Recording

Judge = Callable[[Mapping[Spec, Watch]], Outcome]


class Guesser:
    """Is told what the search does, and may use idle cores on what it will ask next. This one does nothing."""

    def look_ahead(self) -> LookAhead:
        return lambda *_: None

    def run_begins(self, search: "Search", scanner: Scanner) -> None:
        pass

    def run_ends(self, search: "Search", outcome: Outcome) -> None:
        pass

    def step_ends(self, search: "Search", ledger: Ledger) -> None:
        pass


@dataclass
class Search:
    graph: Graph
    feeds: Mapping[str, LazyValue]
    pair: Pair
    strategy: str = "auto"
    progress: ProgressLog = field(default_factory=ProgressLog)
    guesser: Guesser = field(default_factory=Guesser)
    stage: str = "bisect"
    recorded: Recording | None = None
    looks_inside: bool = False  # when the outputs agree, for a fault that a later op hides
    scanner: Scanner | None = field(default=None, init=False)  # of the last run of the region

    @property
    def recording(self) -> Recording:
        if self.recorded is None:
            self.progress.update("record", len(self.graph.operators))
            self.recorded = self.record(self.pair.believed)
        return self.recorded

    def record(self, believed: Believed) -> Recording:
        recording = believed.record(self.graph, self.feeds, self.pair.runner)
        if not self.pair.keeps_dims_open:
            return recording
        axes = find_open_axes(self.graph, recording.values, self.pair.runner, recording.runner)
        return replace(recording, open_axes=replace(axes, is_strict=self.pair.is_symbolic))

    @cached_property
    def prober(self) -> Prober:
        return self.new_prober(self.stage)

    def new_prober(self, stage: str) -> Prober:
        """A new prober, since each thread needs its own."""
        return Prober(self.graph, self.recording, self.pair, self.progress, stage, self.guesser.look_ahead())

    def switch_to(self, pair: Pair) -> None:
        self.pair = pair
        vars(self).pop("prober", None)
        self.scanner = self.scanner and replace(self.scanner, pair=pair)

    def confirm(self, ledger: Ledger, judge: Judge | None = None) -> Outcome:
        """Run the untouched graph on both sides. A slow side is watched, which spares the scan a compile."""
        nodes, case = self.graph.operators, whole(self.graph, self.feeds)
        outcome = self._run_watched(nodes, self.feeds, judge or partial(self.pair.judge, case))
        ledger.record_rest(outcome)
        if nodes and not outcome.agrees:
            self.progress.log_probe(self.stage, nodes, "fails")
        return outcome

    def probe_rest(self, ledger: Ledger) -> None:
        prober, nodes = self.prober, tuple(sorted(with_dequantisers(self.graph, ledger.unpinned, ledger.region)))
        self.progress.update("test the other nodes", len(nodes))
        case, inside, values = prober.slice(nodes), set(nodes), self.recording.values
        reads = (name for node in nodes for name in self.graph.reads[node])
        boundary = {
            name: values[name] for name in reads if name in values and self.graph.producer.get(name) not in inside
        }
        if ledger.scanned.issuperset(nodes):
            outcome = prober.probe(nodes)
        else:
            outcome = self._run_watched(nodes, boundary, partial(self.pair.judge, case))
        prober.remember(nodes, outcome)
        prober.smallest = None
        prober.log(nodes, case, not outcome.agrees and outcome.testable, outcome.agrees, outcome.testable)
        ledger.record_rest(outcome)

    def _run_watched(self, nodes: Nodes, boundary: Mapping[str, LazyValue], judge: Judge) -> Outcome:
        scans = self.strategy == "auto" and self.graph.random.isdisjoint(nodes)
        self.scanner = Scanner.of(self.graph, nodes, boundary, self.pair, self.pair.slow if scans else ())
        self.guesser.run_begins(self, self.scanner)
        outcome = judge(self.scanner.watches)
        self.guesser.run_ends(self, outcome)
        return outcome

    def doubt(self, reason: object) -> Doubt:
        """A doubt for this reason, with the smallest slice that has failed since the region was last probed."""
        smallest = self.prober.smallest if "prober" in vars(self) else None
        return Doubt(str(reason), smallest and (self.graph.describe(smallest[0]), smallest[1]))


def dequantises(graph: Graph, node: int) -> bool:
    return graph.nodes[node].op_type == "DequantizeLinear" and bool(graph.children(node))


def with_dequantisers(graph: Graph, among: set[int], nodes: Sequence[int]) -> list[int]:
    """The nodes with the DequantizeLinear nodes that they read: a backend fuses those into the op."""
    parents = (p for i in nodes for p in graph.parents(i)) if len(nodes) > 1 else ()
    return list(dict.fromkeys([*nodes, *(p for p in parents if p in among and dequantises(graph, p))]))
