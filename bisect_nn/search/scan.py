"""The scan: one compile of a slow side with every tensor exposed gives every node's local error."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bisect_nn.backends.runner import Runner
from bisect_nn.backends.spec import Spec
from bisect_nn.errors import Stuck
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import cut
from bisect_nn.results import Difference
from bisect_nn.search.noise import NoiseSite, explains
from bisect_nn.search.pair import Pair
from bisect_nn.search.recording import Recording, expose
from bisect_nn.search.replay import replay
from bisect_nn.tensors.compare import compare_all, error_of
from bisect_nn.tensors.store import Held, tensors_in

# Larger tensors that follow from weights alone are not exposed. A fault in one shows at its reader.
MOST_EXPOSED_WEIGHT = 4096


@dataclass
class Scan:
    spec: Spec
    own: dict[str, Held]  # the side's tensors
    local: dict[int, float] = field(default_factory=dict)  # each node's error on its own inputs
    accumulated: dict[int, float] = field(default_factory=dict)  # and against the recording
    suspects: dict[int, Difference] = field(default_factory=dict)
    ties: list[int] = field(default_factory=list)  # over tolerance, by rounding
    unjudged: list[int] = field(default_factory=list)


def expose_side(
    graph: Graph, nodes: Sequence[int], boundary: Mapping[str, Held], runner: Runner, spec: Spec
) -> dict[str, Held] | None:
    """None when the side cannot run that way."""
    heavy = {name for name, tensor in graph.initializers.items() if math.prod(tensor.dims) > MOST_EXPOSED_WEIGHT}
    for node in nodes:
        if graph.constant.issuperset(graph.writes[node]) and not heavy.isdisjoint(graph.reads[node]):
            heavy.update(graph.writes[node])
    try:
        return expose(graph, nodes, boundary, runner, [spec], lambda name: name not in heavy, split_on_error=False)[0]
    except Stuck:
        return None


def scan(
    graph: Graph, nodes: Sequence[int], spec: Spec, own: dict[str, Held], recording: Recording, pair: Pair
) -> Scan:
    found, recorded = Scan(spec, own), recording.values
    # A tensor of the wrong shape or dtype is a suspect itself, and its readers cannot be replayed on it.
    misfits = {name for name, value in own.items() if _layout(value) != _layout(recorded[name])}
    given = {**own, **{name: recorded[name] for name in misfits}}
    for node, replayed in replay(graph, nodes, given, pair.runner, recording.runner):
        found.accumulated[node] = max(error_of(recorded[name], own[name]) for name in replayed)
        if not misfits.isdisjoint(graph.reads[node]):
            continue
        found.local[node] = max(error_of(value, own[name]) for name, value in replayed.items())
        if found.local[node] and (difference := _over_tolerance(replayed, own, found.local[node], pair)):
            alone = cut(graph, [node], ChainMap(given, recorded), list(replayed))
            if not pair.tolerance.is_users and explains(alone, replayed, own, recording, pair):
                found.ties.append(node)
            else:
                found.suspects[node] = difference
    found.unjudged = [i for i in nodes if i not in found.local and any(name in own for name in graph.used_writes(i))]
    return found


def _over_tolerance(a: dict[str, Held], b: dict[str, Held], error: float, pair: Pair) -> Difference | None:
    dtypes = [tensor.dtype for value in a.values() for tensor in tensors_in(value)]
    return None if pair.tolerance.surely_allows(error, dtypes) else compare_all(a, b, pair.tolerance)


def _layout(value: Held) -> list[object]:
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
