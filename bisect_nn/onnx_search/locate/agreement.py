"""Accepts outputs that match as evidence, but only for the nodes whose faults they could have shown."""

from collections.abc import Sequence
from math import inf

from bisect_nn.core.errors import Stuck
from bisect_nn.core.interface import setting
from bisect_nn.core.side import among
from bisect_nn.core.store import Values
from bisect_nn.core.tolerance import blank_among, error_of, has_numbers, is_blank, is_uniform
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.locate.by_scan import look_inside
from bisect_nn.onnx_search.locate.ledger import Ledger, Settled, State
from bisect_nn.onnx_search.locate.search import Search
from bisect_nn.onnx_search.probe.masked import showing
from bisect_nn.onnx_search.probe.noise import explains, look_closer
from bisect_nn.onnx_search.probe.pair import Pair

LEAST_HIDDEN_ERROR = 0.01
_PICK_AMONG_EQUALS = {"TopK", "ArgMax", "ArgMin", "NonMaxSuppression"}


def accept(search: Search, ledger: Ledger) -> None:
    outcome = ledger.rest
    assert outcome is not None
    ledger.is_within_tolerance |= not (ledger.unexplained or ledger.causes)
    if hidden := look_closer(outcome, search.pair):
        search.switch_to(search.pair.closer)
        ledger.record_rest(hidden)
        return
    unshown: set[int] = set()
    if outcome is ledger.symptom and not ledger.blank_outputs and not ledger.is_extra:
        ledger.blank_outputs = blank_among(outcome.results["a"].outputs, search.graph.computed_outputs)
        unshown = _judged_inside(search, ledger) if ledger.blank_outputs else set()
    if outcome is ledger.symptom and search.looks_inside and not ledger.blank_outputs:
        look_inside(search, ledger)
    ledger.mark(set(ledger.region) - unshown, State.AGREES)  # it ran on both sides, and what it leads to agrees


def hidden_faults(ledger: Ledger) -> list[Settled]:
    """The harmless differences that are large and lead to an output, so that other values may show them."""
    graph, found = ledger.graph, []
    leading = {name for i in graph.ops_leading_to(graph.outputs) for name in graph.reads[i]}
    for each in (each for each in ledger.harmless if each.finished and each.graph is graph):
        difference = each.outcome.mismatch and each.outcome.mismatch.difference
        is_large = difference and difference.tensor in leading and (difference.error or 0) >= LEAST_HIDDEN_ERROR
        if is_large and not any(node.op_type in _PICK_AMONG_EQUALS for node in each.nodes):
            found.append(each)
    return found


def masked_difference(graph: Graph, names: Sequence[str], feeds: Values, pair: Pair) -> str | None:
    """The first of these tensors that differs by much, and by more than rounding, once they are outputs."""
    outcome = pair.judge(whole(showing(graph, names), feeds))
    a, b = outcome.differing or ({}, {})
    large = (name for name in names if name in a and LEAST_HIDDEN_ERROR <= error_of(a[name], b[name]) < inf)
    recording = pair.believed.unrecorded
    return next((name for name in large if not explains(outcome.case, among(a, [name]), b, recording, pair)), None)


def _judged_inside(search: Search, ledger: Ledger) -> set[int]:
    """The nodes that lead to blank outputs alone, and have something to show themselves. They stay open."""
    graph, values = search.graph, search.recording.values
    blank = set(ledger.blank_outputs)
    shown = graph.ops_leading_to(graph.output_names - blank - graph.static) & ledger.known.keys()
    behind = (graph.ops_leading_to(blank) & ledger.known.keys()) - shown
    telling = {i for i in behind if any(not is_blank(values[name]) for name in graph.used_writes(i))}

    def was_put_to_work(node: int) -> bool:
        data = [values[name] for name in graph.reads[node] if name in values and name not in graph.static]
        is_fed = any(has_numbers(value) and not is_uniform(value) for value in data)
        return is_fed and any(has_numbers(values[name]) for name in graph.used_writes(node))

    tells_nothing = not shown and all(graph.static.issuperset(graph.writes[i]) for i in telling)
    if tells_nothing and not any(map(was_put_to_work, behind)):
        raise Stuck(
            "the outputs match, but every tensor is empty, NaN or one value throughout, so no fault could have shown. "
            f"Give {setting('inputs')} that the model responds to"
        )
    return telling
