"""`--strategy auto`: one followed import names every node that the importer refuses, and the root above each.

That is a guess. Each place is confirmed by a probe, and what is not is left to bisection.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

from bisect_nn.core.bisection import Fails, minimise
from bisect_nn.core.results import SideName
from bisect_nn.core.scope import in_parallel
from bisect_nn.graph.index import Nodes
from bisect_nn.onnx_search.locate.ledger import Fault, Ledger
from bisect_nn.onnx_search.locate.same_pattern import failing_places
from bisect_nn.onnx_search.locate.search import Search
from bisect_nn.onnx_search.probe.cut_effects import with_new_outputs_copied
from bisect_nn.onnx_search.probe.roots import ImportTrace, Root, follow_import
from bisect_nn.onnx_search.probe.steadiness import require_steady
from bisect_nn.onnx_search.probe.symptom import Symptom

MOST_ROOTS = 4


@dataclass(frozen=True)
class _Error:
    node: int
    root: Root | None  # the first, when there are several
    symptom: Symptom


def import_errors(search: Search, ledger: Ledger, side: SideName) -> list[tuple[Fault, list[int]]]:
    """The faults that a followed import names, each with a node that each of its places needs."""
    trace = _follow(search, side, region := ledger.region)
    if trace is None:
        return []
    groups, at_once = _groups(search, trace, side), search.pair.runner.pool.jobs + 1
    found = in_parallel(partial(_confirm, search, trace, side, region), groups, at_once)
    return [(Fault(tuple(needed)), list(needed.values())) for needed in found if needed]


def needed_node(search: Search, side: SideName, nodes: Nodes) -> int:
    """The node of a 1-minimal set to pin: the root, which cures its other failures too, or else the last."""
    trace = _follow(search, side, nodes) if len(nodes) > 1 else None
    roots = trace.roots(trace.raising) if trace else []
    return roots[0].node if roots else trace.raising if trace else nodes[-1]


def paths_from_roots(search: Search, side: SideName, prefix: Sequence[int]) -> list[Nodes]:
    """Guesses for an error of a later stage at the last of these nodes: the importer may have lost what it needs."""
    trace = _follow(search, side, tuple(prefix)) if len(prefix) > 1 else None
    return [trace.path(root.node, prefix[-1]) for root in trace.roots(prefix[-1])[:MOST_ROOTS]] if trace else []


def is_refused_in_the_model(search: Search, ledger: Ledger, side: SideName, fault: Fault) -> bool:
    """Whether the uncut model has this import error too. A cut can lead an importer to a new one.

    An importer that cannot be followed gets the nodes with all that lies above them, as far as the located failures.
    """
    graph, nodes = search.graph, {node for place in fault.places for node in place}
    if trace := _follow_whole_model(search, side):
        return not nodes.isdisjoint(trace.errors)
    nodes.update(graph.all_ancestors(nodes, without=ledger.failing))
    uncut = with_new_outputs_copied(search.prober.slice(nodes), graph)
    return search.pair.runner.run(search.pair.spec(side), uncut, until="import").failure is not None


def hides_an_error(search: Search, ledger: Ledger, side: SideName, pinned: Sequence[int]) -> bool:
    """Whether pinning these nodes would cure an error of the whole model that no located failure stands for."""
    trace = _follow_whole_model(search, side)
    if trace is None:
        return False
    involved = ({node, *(root.node for root in trace.roots(node))} for node in trace.errors)
    return any(not nodes.isdisjoint(pinned) and nodes.isdisjoint(ledger.failing) for nodes in involved)


def _follow_whole_model(search: Search, side: SideName) -> ImportTrace | None:
    """None for a model with functions, whose nodes cannot be told apart once they are inlined."""
    return None if search.graph.functions else _follow(search, side, search.graph.operators)


def _follow(search: Search, side: SideName, nodes: Nodes) -> ImportTrace | None:
    return follow_import(search.graph, nodes, search.recording, search.pair.runner, search.pair.spec(side))


def _groups(search: Search, trace: ImportTrace, side: SideName) -> list[list[_Error]]:
    """The errors that look like one bug. A root stands for everything that fails below it."""
    groups: dict[Hashable, list[_Error]] = {}
    taken: set[int] = set()
    for node, failure in trace.errors.items():
        roots = [] if failure.kind == "unsupported" else trace.roots(node)
        if taken.isdisjoint(root.node for root in roots):
            taken.update(root.node for root in roots[:1])
            symptom = Symptom(failure.kind, side, failure, search.prober.names)
            op_type = search.graph.nodes[node].op_type
            bug = roots[0].bug if roots else (op_type, trace.unusual_inputs(node))
            groups.setdefault((bug, op_type, symptom.words), []).append(_Error(node, next(iter(roots), None), symptom))
    return list(groups.values())


def _guesses(trace: ImportTrace, error: _Error) -> Iterator[Nodes]:
    """From the fewest nodes up."""
    yield (error.node,)
    yield trace.path(error.root.node if error.root else error.node, error.node)
    yield trace.chain(error.node)


def _raises_at(search: Search, side: SideName, error: _Error, nodes: Nodes) -> bool:
    """At the same node and line. Once cut, an op further up may fail in the same words."""
    trace = _follow(search, side, nodes)
    found = trace.errors.get(error.node) if trace and trace.raising == error.node else None
    in_model = error.symptom.failure
    return bool(found and in_model and error.symptom.matches_failure(found) and found.traceback == in_model.traceback)


def _fewest(search: Search, error: _Error, nodes: Nodes, raises: Callable[[Nodes], bool]) -> Nodes:
    """A node goes with all that only it reads. A root that the error needs stays, and so does a way down from it."""

    def without(node: int) -> Nodes:
        return tuple(sorted([error.node, *search.graph.ancestors(error.node, set(nodes) - {node})]))

    root = error.root.node if error.root else None
    top = root if root is not None and root in nodes and not raises(without(root)) else error.node
    look_ahead, turn = search.guesser.look_ahead(), error.node
    needed = {error.node}  # as the nodes now stand: once others are gone, one of these may go too
    while True:
        untried = sorted(set(nodes) - needed, key=lambda node: (node >= turn, -node))
        options = ((node, fewer) for node in untried if top in (fewer := without(node)))
        turns = [*islice(options, search.pair.runner.pool.jobs)]
        if not turns:
            return nodes
        (turn, fewer), *likely = turns
        look_ahead(fewer, {later: partial(raises, later) for _, later in likely})
        nodes, needed = (fewer, {error.node}) if raises(fewer) else (nodes, needed | {turn})


def _first_place(search: Search, side: SideName, trace: ImportTrace, error: _Error, fails: Fails) -> Nodes | None:
    raises = cache(partial(_raises_at, search, side, error))
    if guess := next(filter(raises, _guesses(trace, error)), None):
        nodes = _fewest(search, error, guess, raises)
        if fails(nodes):
            return nodes
    guess = next(filter(fails, _guesses(trace, error)), None)
    return guess and minimise(guess, fails)


def _confirm(
    search: Search, trace: ImportTrace, side: SideName, region: Nodes, errors: list[_Error]
) -> dict[Nodes, int]:
    """Each place, with a node without which it does not fail."""
    prober = search.new_prober("confirm")
    first, *others = errors
    fails = prober.fails_like(first.symptom)
    nodes = _first_place(search, side, trace, first, fails)
    prober.stop_looking_ahead()
    if nodes is None:
        return {}
    require_steady(search.pair, prober.slice(nodes), first.symptom, attempts=1)
    is_chain = len(nodes) > 1
    needed = needed_node(search, side, nodes)
    is_at_root = first.root is not None and first.root.node == needed
    if first.root and not is_at_root and is_chain:
        # The guessed root has no part in it, and may stand for more of these.
        return {place: place[nodes.index(needed)] for place in failing_places(prober, nodes, region, fails)}
    confirmed = {nodes: needed}
    for error in others:
        if place := next((guess for guess in list(_guesses(trace, error))[is_chain:] if fails(guess)), None):
            confirmed[place] = error.root.node if is_at_root and error.root else error.node
    return confirmed
