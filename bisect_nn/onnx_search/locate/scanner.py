"""The scan: the inner tensors of one run of a slow side give each node's error on its own inputs."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from bisect_nn.backends.abilities import Unseen, Watch, Watchable
from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Difference
from bisect_nn.core.scope import Scope
from bisect_nn.core.store import LazyValue, tensors_in
from bisect_nn.core.tolerance import compare_all, error_of
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.graph.slicing import cut
from bisect_nn.onnx_search.probe.noise import NoiseSite, explains
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.onnx_search.probe.recording import Recording, expose
from bisect_nn.onnx_search.probe.replay import replay
from bisect_nn.workers.runner import Runner

# Larger tensors that follow from weights alone are not shown. A fault in one shows at its reader.
MOST_SHOWN_WEIGHT = 4096
# A watched run is scanned in parts while it goes on. They follow from the graph, so timing changes no result.
MOST_PARTS, LEAST_NODES_IN_A_PART = 10, 16


@dataclass(frozen=True)
class Batch:
    nodes: Sequence[int]
    values: Mapping[str, LazyValue]  # what they write; the first batch also has the inputs
    missed: frozenset[str] = frozenset()  # what the backend could not show


def watch_for(graph: Graph, nodes: Sequence[int], spec: Spec) -> Watch | None:
    """A watch for a run of these nodes. None when this side cannot be watched."""
    op_types = {node.op_type for node in graph.unfolded(graph.nodes[i] for i in nodes)}
    if not isinstance(spec.backend, Watchable) or not spec.backend.can_watch(op_types):
        return None
    hidden = _heavy_tensors(graph, nodes) - graph.output_names
    return Watch([[n for i in part for n in graph.used_writes(i) if n not in hidden] for part in _parts(nodes)])


def watched(nodes: Sequence[int], boundary: Mapping[str, LazyValue], watch: Watch) -> Iterator[Batch]:
    """The batches of a watched run, each as it arrives. Raises Unseen."""
    for k, (part, names, values) in enumerate(zip(_parts(nodes), watch.groups, watch, strict=True)):
        yield Batch(part, values if k else {**boundary, **values}, frozenset(names) - values.keys())


def exposed(
    graph: Graph, nodes: Sequence[int], boundary: Mapping[str, LazyValue], runner: Runner, spec: Spec
) -> Batch | None:
    """The tensors of a run that has them all as outputs. None when the side cannot run that way."""
    heavy = _heavy_tensors(graph, nodes)
    try:
        values, _ = expose(graph, nodes, boundary, runner, [spec], lambda name: name not in heavy, split_on_error=False)
    except Stuck:
        return None
    return Batch(nodes, values)


def _parts(nodes: Sequence[int]) -> list[Sequence[int]]:
    size = max(LEAST_NODES_IN_A_PART, math.ceil(len(nodes) / MOST_PARTS))
    return [nodes[start : start + size] for start in range(0, len(nodes), size)]


def _heavy_tensors(graph: Graph, nodes: Sequence[int]) -> set[str]:
    heavy = {name for name, tensor in graph.initializers.items() if math.prod(tensor.dims) > MOST_SHOWN_WEIGHT}
    for node in nodes:
        if graph.constant.issuperset(graph.writes[node]) and not heavy.isdisjoint(graph.reads[node]):
            heavy.update(graph.writes[node])
    return heavy


@dataclass
class Scan:
    spec: Spec
    own: dict[str, LazyValue] = field(default_factory=dict)  # the side's tensors
    local: dict[int, float] = field(default_factory=dict)  # each node's error on its own inputs
    accumulated: dict[int, float] = field(default_factory=dict)  # and against the recording
    suspects: dict[int, Difference] = field(default_factory=dict)
    ties: list[int] = field(default_factory=list)  # over tolerance, by rounding
    unjudged: list[int] = field(default_factory=list)
    has_lone_infinity: bool = False  # or NaN: in a tensor of the side or of the recording, and not in the other


def scan(
    graph: Graph,
    spec: Spec,
    batches: Iterable[Batch],
    recording: Recording,
    pair: Pair,
    on_suspect: Callable[[int], None],
) -> Scan:
    found = Scan(spec)
    own, recorded = found.own, recording.values
    # A tensor of the wrong shape or dtype is a suspect itself, and its readers cannot be replayed on it.
    misfits: dict[str, LazyValue] = {}
    given, computed = ChainMap(misfits, own), dict[str, LazyValue]()
    for batch in batches:
        own |= batch.values
        misfits |= {n: recorded[n] for n, value in batch.values.items() if _layout(value) != _layout(recorded[n])}
        for node, replayed in replay(graph, batch.nodes, given, pair.runner, recording.runner, computed):
            found.accumulated[node] = max(error_of(recorded[name], own[name]) for name in replayed)
            if found.accumulated[node] == math.inf and not found.has_lone_infinity:
                apart = compare_all({name: recorded[name] for name in replayed}, own, pair.tolerance)
                found.has_lone_infinity = apart is not None and apart.kind == "nonfinite"
            if not misfits.keys().isdisjoint(graph.reads[node]):
                continue
            found.local[node] = max(error_of(value, own[name]) for name, value in replayed.items())
            if found.local[node] and (difference := _over_tolerance(replayed, own, found.local[node], pair)):
                alone = cut(graph, [node], ChainMap(given, recorded), list(replayed))
                if not pair.tolerance.is_users and explains(alone, replayed, own, recording, pair):
                    found.ties.append(node)
                else:
                    found.suspects[node] = difference
                    on_suspect(node)
        for node in batch.nodes:
            writes = graph.used_writes(node)
            if not batch.missed.isdisjoint(writes) or (node not in found.local and not own.keys().isdisjoint(writes)):
                found.unjudged.append(node)
    return found


def _over_tolerance(a: dict[str, LazyValue], b: dict[str, LazyValue], error: float, pair: Pair) -> Difference | None:
    dtypes = [tensor.dtype for value in a.values() for tensor in tensors_in(value)]
    return None if pair.tolerance.surely_allows(error, dtypes) else compare_all(a, b, pair.tolerance)


def _layout(value: LazyValue) -> list[object]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors_in(value)]


def noise_site(graph: Graph, found: Scan, recording: Recording, pair: Pair) -> NoiseSite | None:
    """The first node whose accumulated error is over tolerance, and the first rounding that led to it."""
    for node, error in found.accumulated.items():
        recorded = {name: recording.values[name] for name in graph.used_writes(node) if name in found.own}
        if error and _over_tolerance(recorded, found.own, error, pair):
            first = min((i for i in (node, *graph.ancestors(node, found.local)) if found.local.get(i)), default=node)
            incoming = max((found.accumulated.get(i, 0) for i in graph.parents(node)), default=0)
            return NoiseSite(first, node if error > 4 * incoming else None)
    return None


@dataclass
class Scanner:
    """Watches one run of a set of nodes, and starts the scan of each slow side once, for whoever asks first."""

    graph: Graph
    nodes: Nodes
    boundary: Mapping[str, LazyValue]  # what they read from the inputs and from pinned nodes
    pair: Pair
    specs: Sequence[Spec]  # the sides to scan
    watches: Mapping[Spec, Watch]
    _scans: list[Future[Scan | None]] = field(default_factory=list, init=False)

    @classmethod
    def of(
        cls, graph: Graph, nodes: Nodes, boundary: Mapping[str, LazyValue], pair: Pair, specs: Sequence[Spec]
    ) -> "Scanner":
        watches = {spec: watch for spec in specs if (watch := watch_for(graph, nodes, spec))}
        return cls(graph, nodes, boundary, pair, specs, watches)

    def start(
        self, scope: Scope, recording: Callable[[], Recording], on_suspect: Callable[[int], None] = lambda _: None
    ) -> list[Future[Scan | None]]:
        """Start each side's scan, which gives None if it cannot show its tensors. `recording` may have to wait."""
        if not self._scans:
            self._scans = [scope.start(self._scan, spec, recording, on_suspect) for spec in self.specs]
        return self._scans

    def where_it_ended(self, spec: Spec) -> Sequence[int]:
        """The first nodes that a failed run did not get through. Empty when it was not watched."""
        left = _parts(self.nodes)[self.watches[spec].delivered :] if spec in self.watches else []
        return left[0] if left else ()

    def _scan(self, spec: Spec, recording: Callable[[], Recording], on_suspect: Callable[[int], None]) -> Scan | None:
        if watch := self.watches.get(spec):
            with suppress(Unseen):
                batches = watched(self.nodes, self.boundary, watch)
                return scan(self.graph, spec, batches, recording(), self.pair, on_suspect)
            if watch.failed_at():
                return None
        batch = exposed(self.graph, self.nodes, self.boundary, self.pair.runner, spec)
        return None if batch is None else scan(self.graph, spec, [batch], recording(), self.pair, on_suspect)
