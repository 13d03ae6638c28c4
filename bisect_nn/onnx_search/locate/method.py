"""The search: take the step that the ledger calls for, until nothing in it is open."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial

from bisect_nn.core.errors import Stuck
from bisect_nn.graph import ops
from bisect_nn.onnx_search.locate import agreement, bodies, by_bisection, by_scan, causes, consequences, failures
from bisect_nn.onnx_search.locate.ledger import Doubt, Fault, Ledger, State
from bisect_nn.onnx_search.locate.search import Search

log = logging.getLogger(__name__)
Step = Callable[[Search, Ledger], None]
MOST_VISITS = 3  # to one state of the ledger. More mean that the steps go round in a circle.


def locate_faults(search: Search, ledger: Ledger) -> None:
    """Take steps until none is left, as pinning a fault can uncover another. A stuck one costs only its own nodes."""
    visits: Counter[int] = Counter()
    while chosen := next_step(ledger):
        step, why = chosen
        log.info("%s (%d nodes are open)", why, len(ledger.region))
        visits[state := hash((ledger.state, search.pair))] += 1
        if visits[state] > MOST_VISITS:
            ledger.give_up(ledger.left_open, search.doubt("the fault comes back although its nodes were left out"))
            break
        try:
            step(search, ledger)
        except Stuck as reason:
            log.info("these nodes are given up: %s", reason)
            ledger.give_up(ledger.region, search.doubt(reason))
            ledger.unsettled, ledger.unexplained = [], None
        if search.pair.is_symbolic and ledger.failing and not ledger.unsettled and (ledger.region or ledger.deferred):
            # Recorded values have fixed sizes, so below a pinned node the model is no longer the symbolic one.
            ledger.mark(ledger.failing, State.PINNED)
            if untested := ledger.left_open:
                ledger.give_up(untested, Doubt("with symbolic dims, they cannot be tested until that error is gone"))
        search.guesser.step_ends(search, ledger)
    consequences.merge(search, ledger)


def next_step(ledger: Ledger) -> tuple[Step, str] | None:
    """Chooses a step, and says why."""
    if ledger.unsettled:
        return causes.settle, "some nodes differ on identical inputs, so their effect on the outputs is measured"
    if region := ledger.region:
        if (rest := ledger.rest) is None:
            return Search.probe_rest, "the other nodes are run with the right values behind those that are pinned"
        if rest.agrees:
            return agreement.accept, "the outputs agree, which clears the nodes whose faults they could have shown"
        if not rest.differs:
            return failures.locate, "a side gives no outputs, so the nodes that it fails on are looked for"
        if not ledger.graph.random.isdisjoint(region):
            return _pin_random_nodes, "the outputs differ and some nodes are random, so both sides get one draw"
        if ledger.scanned.issuperset(region):
            return by_bisection.locate, "the outputs differ although no single node does, so the graph is bisected"
        return by_scan.locate, "the outputs differ, so each node is checked on its own inputs"
    if ledger.unexplained:
        return causes.require_explanation, "no cause explains the mismatch yet, so rounding is measured"
    if ledger.deferred:
        return lambda _, ledger: ledger.resume_deferred(), "the nodes that were put off have their turn"
    return (
        (partial(bodies.search_next, locate_faults), "a pinned node has a body to search") if ledger.unopened else None
    )


def _pin_random_nodes(search: Search, ledger: Ledger) -> None:
    graph = search.graph
    for node in sorted(graph.random.intersection(ledger.region)):
        ledger.mark([node], State.PINNED)
        if graph.has_body(node):
            ledger.unopened.append((node, None))
        elif graph.nodes[node].op_type in ops.RANDOM:  # its values are chance, but its shape and dtype are not
            mismatch = search.prober.probe([node]).mismatch
            if mismatch and mismatch.kind in ("shape", "dtype"):
                ledger.add_fault(Fault(((node,),)))
