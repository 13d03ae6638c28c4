"""Sorts located faults into causes and harmless differences, and says whether a difference is explained."""

from dataclasses import replace

from bisect_nn.errors import Stuck
from bisect_nn.graph.index import Nodes
from bisect_nn.locate.effects import effect_of, joint_effect
from bisect_nn.locate.ledger import Doubt, Fault, Ledger, Settled
from bisect_nn.locate.rounding import measure_noise, skipped_roundings
from bisect_nn.locate.search import Search
from bisect_nn.probe.new_outputs import needs_a_new_output
from bisect_nn.probe.pair import Outcome
from bisect_nn.probe.prober import Prober
from bisect_nn.results import Effect
from bisect_nn.workers.scope import Scope, result_of


def settle(search: Search, ledger: Ledger) -> None:
    if not ledger.unsettled:
        return
    search.progress.update("settle", sum(len(fault.places[0]) for fault in ledger.unsettled))
    with Scope() as scope:
        for future in [scope.start(_settle, search.prober, fault, ledger.symptom) for fault in ledger.unsettled]:
            for place, settled in result_of(future):
                if settled is None:
                    reason = "an op differs, but the rest of the model runs from neither side's result"
                    ledger.give_up(place, Doubt(reason))
                elif not settled.effect.is_cause:
                    ledger.harmless.append(settled)
                else:
                    _add_cause(ledger, settled)
            del ledger.unsettled[0]


def _add_cause(ledger: Ledger, cause: Settled) -> None:
    ledger.add_cause(cause)
    if len(cause.position) == 1 and ledger.graph.has_body(cause.position[0]):
        ledger.unopened.append((cause.position[0], cause))


def _settle(prober: Prober, fault: Fault, in_model: Outcome | None) -> list[tuple[Nodes, Settled | None]]:
    """The places that turn out harmless, then the first that is a cause, which stands for the others."""
    results, places = list[tuple[Nodes, Settled | None]](), list(fault.places)
    for place in fault.places:
        outcome = prober.probe(place)
        if outcome.agrees or not outcome.testable:  # the scan saw it on the side's own inputs only
            continue
        settled = settle_place(prober, place, in_model)
        if settled and settled.effect.is_cause:
            return [*results, (place, replace(settled, places=tuple(map(prober.graph.describe, places))))]
        results.append((place, settled))
        places.remove(place)
    return results


def settle_place(prober: Prober, place: Nodes, in_model: Outcome | None) -> Settled | None:
    """For a place that mismatches. None when its effect cannot be measured."""
    outcome, nodes, pair = prober.probe(place), prober.graph.describe(place), replace(prober.pair, repeats=1)
    stops = Effect(True, "It stops the model from running on that side."), None
    measured = effect_of(prober, place, *outcome.differing, in_model) if outcome.differing else stops
    if measured is None:
        return None
    effect, finished = measured
    if effect.is_cause and outcome.differs and needs_a_new_output(outcome, prober.graph, prober.pair):
        effect, finished = (
            Effect(False, "That needs an inner tensor to be an output, and in the model it is none."),
            None,
        )
    return Settled(prober.graph, place, nodes, (nodes,), outcome, effect, prober.recording, pair, in_model, finished)


def explain(search: Search, ledger: Ledger) -> bool:
    """Whether the difference that was seen now has a cause, or is shown to be rounding."""
    if ledger.unexplained and ledger.harmless:
        _promote_together(search, ledger)
    if ledger.unexplained and not ledger.is_within_tolerance:
        for fault in skipped_roundings(search, ledger):
            ledger.add_fault(fault)
        settle(search, ledger)
    # Beside a failure, the outputs that differed may be no more than what the cut exposed.
    if ledger.is_within_tolerance or (ledger.causes and ledger.harmless):
        ledger.unexplained = None
    if ledger.unexplained and (noise := measure_noise(search, ledger.noise_sites, *ledger.unexplained)):
        ledger.noise, ledger.unexplained = noise, None
    return ledger.unexplained is None


def require_explanation(search: Search, ledger: Ledger) -> None:
    if not explain(search, ledger):
        assert ledger.unexplained is not None
        nodes, outcome = ledger.unexplained
        search.prober.smallest = search.prober.smallest or (nodes, outcome.case)
        raise Stuck("no op that differs on identical inputs explains the mismatch, and neither does rounding")


def _promote_together(search: Search, ledger: Ledger) -> None:
    reaching = [small for small in ledger.harmless if small.effect.difference]
    differences = [small.outcome.differing for small in reaching if small.outcome.differing]
    if differences and (effect := joint_effect(search.prober, differences)).is_cause:
        for small in reaching:
            ledger.harmless.remove(small)
            _add_cause(ledger, replace(small, effect=effect))
