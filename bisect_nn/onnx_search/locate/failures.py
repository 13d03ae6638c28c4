"""Locates errors, crashes and hangs. Only the failing side runs, and only up to the stage that failed."""

from collections.abc import Sequence
from dataclasses import replace

from bisect_nn.core.bisection import gallop, halve, minimise, shortest_prefix
from bisect_nn.core.errors import Stuck
from bisect_nn.core.interface import setting
from bisect_nn.core.results import SideName, other
from bisect_nn.graph.index import Nodes
from bisect_nn.onnx_search.locate.by_bisection import nearest_first
from bisect_nn.onnx_search.locate.by_import import (
    hides_an_error,
    import_errors,
    is_refused_in_the_model,
    needed_node,
    paths_from_roots,
)
from bisect_nn.onnx_search.locate.ledger import Doubt, Fault, Ledger, State
from bisect_nn.onnx_search.locate.same_pattern import failing_places
from bisect_nn.onnx_search.locate.search import Search
from bisect_nn.onnx_search.probe.cut_effects import needs_a_new_output
from bisect_nn.onnx_search.probe.steadiness import require_steady
from bisect_nn.onnx_search.probe.symptom import Symptom

# A timeout that needs more nodes than this is a slow model, not a hang.
MOST_NODES_IN_A_HANG = 32


def locate(search: Search, ledger: Ledger) -> None:
    rest, prober = ledger.rest, search.prober
    assert rest is not None and rest.mismatch is not None and rest.mismatch.side is not None
    side, symptom = rest.mismatch.side, Symptom.of(rest.mismatch, prober.names)
    search.progress.update("locate a failure")
    if search.strategy == "auto" and symptom.last_stage == "import":
        found = import_errors(search, ledger, side)
        if any([_record(search, ledger, side, fault, needed) for fault, needed in found]):  # noqa: C419
            return
    nodes = _unfused(search, side, _bisect(search, ledger, side, symptom))
    outcome = prober.probe(nodes)
    failure = outcome.results[side].failure
    own = replace(symptom, kind=failure.kind, failure=failure) if failure else symptom
    require_steady(search.pair, outcome.case, own)
    places = failing_places(prober, nodes, ledger.having(State.OPEN, State.ROUNDS), prober.fails_like(own))
    offset = nodes.index(needed_node(search, side, nodes))
    if not _record(search, ledger, side, Fault(places), [place[offset] for place in places]):
        said = f" {search.pair.spec(side).public} said: {own.failure.message[:300]}" if own.failure else ""
        untested = [node for place in places for node in place]
        ledger.give_up(untested, Doubt(f"{len(untested)} of the nodes could not be tested once cut out.{said}"))


def _record(search: Search, ledger: Ledger, side: SideName, fault: Fault, needed: Sequence[int]) -> bool:
    """False for a failure that comes from the cut, and that no other cut avoids."""
    nodes = fault.places[0]
    results = search.prober.probe(nodes).results
    if results[side].failure is None or results[other(side)].failure:
        return False
    if _fails_in_the_model(search, ledger, side, fault):
        ledger.add_failure(fault, needed)
    elif len(nodes) > 1:
        ledger.set_apart(fault, needed)
        if hides_an_error(search, ledger, side, needed):
            ledger.add_doubt(Doubt("an import error of the model comes back only at other nodes once it is cut"))
    else:
        return False
    return True


def _fails_in_the_model(search: Search, ledger: Ledger, side: SideName, fault: Fault) -> bool:
    outcome = search.prober.probe(fault.places[0])
    failure = outcome.results[side].failure
    assert failure is not None and ledger.symptom is not None
    if ledger.symptom.results[side].failure is None:
        return False
    if failure.stage == "import":
        return is_refused_in_the_model(search, ledger, side, fault)
    return not needs_a_new_output(outcome, search.graph, search.pair)


def _bisect(search: Search, ledger: Ledger, side: SideName, symptom: Symptom) -> Nodes:
    spec, fails = search.pair.spec(side), search.prober.fails_like(symptom)
    likely = search.scanner.where_it_ended(spec) if search.scanner and symptom.last_stage == "run" else ()
    window = halve(likely if likely and ledger.unpinned.issuperset(likely) and fails(likely) else ledger.region, fails)
    if symptom.kind == "timeout" and len(window) > MOST_NODES_IN_A_HANG:
        raise Stuck(f"{spec.public} is slow on the model as a whole. Raise {setting('timeout')}")
    prefix = shortest_prefix(window, fails)
    guesses = paths_from_roots(search, side, prefix) if search.strategy == "auto" else []
    near = next(filter(fails, guesses), None) or gallop(nearest_first(search.graph, prefix), fails)
    if near is None:
        said = symptom.failure.message[:300] if symptom.failure else ""
        raise Stuck(f"the {symptom.kind} on {spec.public} does not come back when the model is cut. It said: {said}")
    nodes = minimise(near, fails)
    search.prober.stop_looking_ahead()
    return nodes


def _unfused(search: Search, side: SideName, nodes: Nodes) -> Nodes:
    """A fused kernel may reword the error of one op. Without the optimiser, that op fails in its own words."""
    pair, spec = search.pair, search.pair.spec(side)
    if len(nodes) == 1 or spec.unoptimised == spec:
        return nodes
    failure = pair.runner.run(spec.unoptimised, search.prober.slice(nodes)).failure
    if failure is None:
        return nodes
    plain = replace(search, pair=replace(pair, a=spec.unoptimised, b=spec.unoptimised)).prober
    fewer = minimise(nodes, plain.fails_like(Symptom(failure.kind, side, failure, plain.names)))
    plain.stop_looking_ahead()
    return fewer if search.prober.probe(fewer).results[side].failure else nodes
