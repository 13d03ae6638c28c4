"""Sorts located faults into causes and harmless differences, by what each does to the model's outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import helper

from bisect_nn.core.bisection import minimise
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Effect, Noise
from bisect_nn.core.scope import Scope, result_of
from bisect_nn.core.side import Outputs
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.core.tolerance import is_float, magnitude
from bisect_nn.graph.index import Nodes
from bisect_nn.onnx_search.locate.ledger import Doubt, Fault, Ledger, Settled
from bisect_nn.onnx_search.locate.search import Search
from bisect_nn.onnx_search.probe.cut_effects import needs_a_new_output
from bisect_nn.onnx_search.probe.injection import Injector, finish_from
from bisect_nn.onnx_search.probe.jitter import narrows
from bisect_nn.onnx_search.probe.noise import NoiseSite, draws_of
from bisect_nn.onnx_search.probe.pair import Outcome
from bisect_nn.onnx_search.probe.prober import Prober
from bisect_nn.search.effect import effect_between, is_borne_out
from bisect_nn.search.rounding import amplifies, noise_between
from bisect_nn.workers.runner import Result

MOST_NODES_AFTER_A_CAST = 4
_NOT_IN_THE_MODEL = Effect(False, "It differs once it is cut out, but the whole model does not show that.")


def settle(search: Search, ledger: Ledger) -> None:
    if not ledger.unsettled:
        return
    search.progress.update("settle", sum(len(fault.places[0]) for fault in ledger.unsettled))
    with Scope() as scope:
        for future in [scope.start(_settle, search.prober, fault, ledger.symptom) for fault in ledger.unsettled]:
            for place, settled in result_of(future):
                if settled is None:
                    reason = "an op differs, but the nodes after it run from neither side's result"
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
    """Says whether a place that mismatches is a cause. None when its effect cannot be measured."""
    outcome, nodes, pair = prober.probe(place), prober.graph.describe(place), replace(prober.pair, repeats=1)
    stops = Effect(True, "It stops the model from running on that side."), None
    measured = effect_of(prober, place, *outcome.differing, in_model) if outcome.differing else stops
    if measured is None:
        return None
    effect, finished = measured
    if effect.is_cause and outcome.differs and needs_a_new_output(outcome, prober.graph, prober.pair):
        effect = Effect(False, "That needs an inner tensor to be an output, and in the model it is none.")
        finished = None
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
    """Probes each Cast to fewer bits. The scan cannot see a skipped one where the believed side skips it too."""
    tensors = ((name, value) for name, value in search.recording.values.items() if isinstance(value, TENSOR))
    types = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in tensors}
    graph, unpinned, is_real = search.graph, ledger.unpinned, search.prober.differs(beyond_rounding=True)
    casts = (i for i in sorted(unpinned) if narrows(graph.nodes[i], types))
    windows = [[i, *graph.descendants([i], unpinned)[:MOST_NODES_AFTER_A_CAST]] for i in casts]
    if not windows or search.prober.probe({node for window in windows for node in window}).agrees:
        return []
    return [Fault((minimise(window, is_real),)) for window in windows if is_real(window)]


def measure_noise(search: Search, sites: Sequence[NoiseSite], nodes: Nodes, outcome: Outcome) -> Noise | None:
    """Shows that rounding explains `outcome`, which is how `nodes` differ. None when it does not."""
    assert outcome.mismatch is not None
    if not sites or outcome.mismatch.kind == "nondeterministic" or outcome.differing is None:
        return None
    search.progress.update("measure noise")
    recording, observed = search.recording, magnitude(outcome.mismatch.difference)
    draws = draws_of(search.prober.slice(nodes), recording, search.pair.runner)
    if (own := amplifies(*outcome.differing, draws, search.pair.tolerance)) is None:
        return None
    site = min(sites, key=lambda site: site.first if site.amplifier is None else site.amplifier)
    (first,) = search.graph.describe([site.first])
    amplifier = None if site.amplifier is None else search.graph.describe([site.amplifier])[0]
    return noise_between(first, amplifier, observed, own, recording.runner.public)


def effect_of(
    prober: Prober, nodes: Iterable[int], a: Outputs, b: Outputs, in_model: Outcome | None = None
) -> tuple[Effect, tuple[Outputs, Outputs] | None] | None:
    """Measures what a difference of these nodes does to the outputs, and returns those too.

    None when the rest of the model runs from neither side's result. An effect that the run of the whole model,
    `in_model`, does not bear out came from the cut.
    """
    graph, inside = prober.graph, set(nodes)

    def finish(start: Outputs) -> Result:
        return finish_from(graph, inside, start, prober.recording.values, prober.pair.runner, prober.recording.runner)

    finished = [finish(a), finish(b)]
    for k, start in enumerate((a, b)):
        # The side itself went on from here, so a rank or dtype may be just how it shows an exposed tensor.
        if finished[k].failure and (fitted := _fitted(start, prober.recording.values)):
            finished[k] = finish(fitted)
    from_a, from_b = finished
    if from_a.failure and from_b.failure:
        return None
    if failure := from_a.failure or from_b.failure:
        if in_model and not in_model.mismatch:  # the side's own later nodes take that result, and come out right
            return _NOT_IN_THE_MODEL, None
        return Effect(True, f"The nodes after it cannot run on one side's result: {failure.message[:200]}"), None
    ends_of = from_a.outputs, from_b.outputs
    effect = effect_between(*ends_of, prober.pair.tolerance, "Alone, it")
    moved = effect.difference if effect.is_cause and not graph.random else None
    # A side that failed, or is unsteady, bears out any effect.
    if moved and in_model and not (in_model.mismatch and in_model.mismatch.side):
        whole_a, whole_b = (result.outputs for result in in_model.results.values())
        if not is_borne_out(moved, ends_of, (whole_a, whole_b), prober.pair.tolerance.closer):
            return _NOT_IN_THE_MODEL, None
    return effect, ends_of


def joint_effect(prober: Prober, differences: list[tuple[Outputs, Outputs]]) -> Effect:
    """Adds differences that are too small alone to one run of the model, and none to another."""
    deltas, recording = {}, prober.recording
    for a, b in differences:
        for name, value in a.items():
            if isinstance(value, TENSOR) and is_float(value.dtype):
                x, y = fetch_tensor(value), fetch_tensor(b[name])
                if (x.shape, x.dtype) == (y.shape, y.dtype):
                    deltas[name] = np.asarray(np.nan_to_num(y - x, posinf=0, neginf=0), x.dtype)
    injector = Injector(prober.graph, recording.values, deltas, prober.pair.runner, recording.runner, adds=True)
    without, with_all = injector.baseline, injector.run(deltas)
    if without.failure or with_all.failure:
        return Effect(False, "Their joint effect could not be measured.")
    # Half the tolerance: the sides' own rounding makes up the rest of a mismatch this close to it.
    tolerance = prober.pair.tolerance.times(0.5)
    return effect_between(without.outputs, with_all.outputs, tolerance, "With the other small faults, it")


def _fitted(outputs: Outputs, recorded: Mapping[str, LazyValue]) -> Outputs:
    fitted = dict(outputs)
    for name, value in outputs.items():
        like = recorded[name]
        if isinstance(value, TENSOR) and isinstance(like, TENSOR) and value.size == like.size:
            fitted[name] = fetch_tensor(value).astype(like.dtype).reshape(like.shape)
    return fitted
