"""Sorts located faults into causes and harmless differences, and says whether a difference is explained."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import helper

from bisect_nn.bisection import minimise
from bisect_nn.errors import Stuck
from bisect_nn.graph.index import Nodes
from bisect_nn.graph.jitter import narrows
from bisect_nn.locate.effects import effect_of, joint_effect
from bisect_nn.locate.ledger import Doubt, Fault, Ledger, Settled
from bisect_nn.locate.search import Search
from bisect_nn.probe.cut_effects import needs_a_new_output
from bisect_nn.probe.noise import NoiseSite, self_difference
from bisect_nn.probe.pair import Outcome
from bisect_nn.probe.prober import Prober
from bisect_nn.results import Effect, Noise
from bisect_nn.scope import Scope, result_of
from bisect_nn.tensors.compare import magnitude
from bisect_nn.tensors.store import TENSOR

# The trusted runner must differ from itself by this share of the mismatch for rounding to explain it.
LEAST_SELF_DIFFERENCE = 0.25
MOST_NODES_AFTER_A_CAST = 4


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


def skipped_roundings(search: Search, ledger: Ledger) -> list[Fault]:
    """The scan cannot see these where the trusted runner skips them too, so they are probed."""
    tensors = ((name, value) for name, value in search.recording.values.items() if isinstance(value, TENSOR))
    types = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in tensors}
    graph, unpinned, is_real = search.graph, ledger.unpinned, search.prober.differs(beyond_rounding=True)
    casts = (i for i in sorted(unpinned) if narrows(graph.nodes[i], types))
    windows = [[i, *graph.descendants([i], unpinned)[:MOST_NODES_AFTER_A_CAST]] for i in casts]
    if not windows or search.prober.probe({node for window in windows for node in window}).agrees:
        return []
    return [Fault((minimise(window, is_real),)) for window in windows if is_real(window)]


def measure_noise(search: Search, sites: Sequence[NoiseSite], nodes: Nodes, outcome: Outcome) -> Noise | None:
    """`outcome` is how `nodes` differ. None when rounding does not explain that."""
    assert outcome.mismatch is not None
    if not sites or outcome.mismatch.kind == "nondeterministic":
        return None
    search.progress.update("measure noise")
    recording, observed = search.recording, magnitude(outcome.mismatch.difference)
    own = self_difference(search.prober.slice(nodes), recording, search.pair.runner, LEAST_SELF_DIFFERENCE * observed)
    if own < LEAST_SELF_DIFFERENCE * observed:
        return None
    site = min(sites, key=lambda site: site.first if site.amplifier is None else site.amplifier)
    (first,) = search.graph.describe([site.first])
    amplifier = None if site.amplifier is None else search.graph.describe([site.amplifier])[0]
    summary = (
        f"No op differs by more than rounding on identical inputs. {recording.runner.public} differs from itself "
        f"{_by(own)} when each op's rounding is varied, and the two sides differ {_by(observed)}."
    )
    return Noise(first, amplifier, observed, own, summary)


def _by(error: float) -> str:
    return "in shape or in NaNs" if error == float("inf") else f"by {error:.2g} of the outputs' scale"
