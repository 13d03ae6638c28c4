"""Bisects for one differing set of nodes after another, until the rest agrees or differs by rounding alone."""

from collections.abc import Collection, Sequence
from functools import partial

from bisect_nn.backends.spec import Spec
from bisect_nn.core.bisection import gallop, halve, minimise, shortest_prefix
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import SIDES, SideName
from bisect_nn.core.tolerance import compare_all
from bisect_nn.graph import ops
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.onnx_search.locate.ledger import Fault, Ledger, State
from bisect_nn.onnx_search.locate.same_pattern import failing_places
from bisect_nn.onnx_search.locate.search import Search, dequantises, with_dequantisers
from bisect_nn.onnx_search.probe.noise import NoiseSite
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.onnx_search.probe.prober import Prober

# Rounding that needs more nodes than this to pass the tolerance has drifted, not jumped.
LEAST_NODES_IN_A_DRIFT = 16
# How far behind a flipped tie a fused group with a real fault is still looked for.
LEAST_REACH = 24


def locate(search: Search, ledger: Ledger) -> None:
    assert ledger.rest is not None
    search.progress.update("bisect")
    rest, pair = ledger.rest, search.pair
    side = (rest.mismatch and rest.mismatch.side) or unsteady_side(rest.case, pair, [pair.a, pair.b])
    if side and pair != pair.following(side):
        search.switch_to(pair.following(side))
    search.prober.remember(ledger.region, rest)
    bisect_region(search, ledger)


def unsteady_side(case: Case, pair: Pair, specs: Collection[Spec]) -> SideName | None:
    """A side with one of these specs that gives other outputs when it runs again."""
    again = pair.repeating(case, usual=2)
    for side in (side for side in SIDES if pair.spec(side) in specs):
        runs = [*pair.run(side, case).runs, *again.run(side, case).runs]
        if any(compare_all(runs[0], run, pair.tolerance) for run in runs[1:]):
            return side
    return None


def bisect_region(search: Search, ledger: Ledger) -> None:
    """Bisect until the region is empty, agrees or fails."""
    is_past_a_tie = False
    while region := ledger.region:
        differs = search.prober.differs(partial(with_dequantisers, search.graph, ledger.unpinned))
        # Past one tie everything downstream differs, so from then on only short prefixes can tell.
        prefix = gallop(region, differs, start=8) if is_past_a_tie else None
        if prefix is None:
            if ledger.rest is None:
                search.probe_rest(ledger)
            if ledger.rest is None or not ledger.rest.differs:
                return
            prefix = shortest_prefix(region if is_past_a_tie else halve(region, differs), differs)
        order = nearest_first(search.graph, prefix)
        if nodes := locate_around(search.prober, ledger.unpinned, order):
            is_real = search.prober.differs(beyond_rounding=True)
            places = failing_places(search.prober, nodes, ledger.having(State.OPEN, State.ROUNDS), is_real)
            ledger.add_fault(Fault(places))
            continue
        window = gallop(order, differs)
        if window is None:
            raise Stuck("the difference goes away when the model is cut")
        ledger.noise_sites.append(_noise_site(search.graph, window))
        if is_past_a_tie:
            searched = search.graph.ancestors(prefix[-1], prefix) or [prefix[-1]]
            ledger.mark(searched, State.ROUNDS)  # the shortest prefix that differs holds it, and differs by rounding
        else:  # halving found this one, and halving skips nodes, so nothing before it counts as searched
            ledger.mark(_weight_dequantisers(search.graph, region), State.ROUNDS)  # each is probed with its readers
        is_past_a_tie = True


def nearest_first(graph: Graph, prefix: Sequence[int]) -> list[int]:
    """The last node, then its ancestors by distance, then the others. Partners can be far apart in graph order."""
    return list(dict.fromkeys([prefix[-1], *graph.ancestors(prefix[-1], prefix), *reversed(prefix)]))


def locate_around(prober: Prober, unpinned: set[int], order: Sequence[int]) -> Nodes | None:
    """The fault that needs the fewest of `order`, which starts with the node where it shows."""
    widen = partial(with_dequantisers, prober.graph, unpinned)
    shortest = gallop(order, prober.differs(widen)) or ()
    # Much longer windows would only add amplified rounding, which is slow to rule out and hides faults.
    reach = order[: max(LEAST_REACH, 4 * len(shortest))] if shortest else ()
    near = gallop(reach, prober.differs(widen, beyond_rounding=True))
    found = _minimal(prober, widen(near)) if near else None
    prober.stop_looking_ahead()
    return found


def _minimal(prober: Prober, nodes: Sequence[int]) -> Nodes:
    """Folding a weight's DequantizeLinear can swap one fault for another: a backend may requantise the weight.

    So it stays with its reader, and goes only when neither side's result changes.
    """
    graph = prober.graph
    weights = _weight_dequantisers(graph, nodes)

    def with_weights(some: Sequence[int]) -> list[int]:
        return [*some, *(i for i in weights if not set(some).isdisjoint(graph.children(i)))]

    others = [i for i in nodes if i not in weights]
    kept = with_weights(minimise(others, prober.differs(with_weights, beyond_rounding=True)))
    for weight in (i for i in weights if i in kept):
        before, after = prober.probe(kept), prober.probe(i for i in kept if i != weight)
        pairs = zip(after.differing or (), before.differing or (), strict=False)
        if after.differs and not any(compare_all(new, old, prober.pair.tolerance) for new, old in pairs):
            kept.remove(weight)
    return tuple(sorted(kept))


def _noise_site(graph: Graph, window: Sequence[int]) -> NoiseSite:
    last, rounding = window[0], [i for i in window if graph.nodes[i].op_type in ops.ROUNDING]
    computing = [i for i in rounding if not dequantises(graph, i)]
    drifts = len(window) >= LEAST_NODES_IN_A_DRIFT and last in rounding
    return NoiseSite(min(computing or [last]), None if drifts else last)


def _weight_dequantisers(graph: Graph, nodes: Sequence[int]) -> list[int]:
    """Those of `nodes` that dequantise a weight for another of them."""
    of_weights = (i for i in nodes if dequantises(graph, i) and graph.constant.issuperset(graph.reads[i]))
    return [i for i in of_weights if not set(nodes).isdisjoint(graph.children(i))]
