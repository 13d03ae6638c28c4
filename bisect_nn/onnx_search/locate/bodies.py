"""Searches the body of a pinned If, Loop, Scan or function call: for the op at fault, and for faults that it hid."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from bisect_nn.core.errors import UsageError
from bisect_nn.core.progress import ProgressLog
from bisect_nn.core.results import Effect
from bisect_nn.core.store import Values
from bisect_nn.graph import walk
from bisect_nn.graph.bodies import bodies, inside_an_if
from bisect_nn.graph.case import names_in
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import declare
from bisect_nn.onnx_search.locate.causes import effect_of
from bisect_nn.onnx_search.locate.ledger import Doubt, Ledger, Settled
from bisect_nn.onnx_search.locate.search import Search
from bisect_nn.onnx_search.probe.pair import Outcome
from bisect_nn.onnx_search.probe.recording import run_body
from bisect_nn.onnx_search.probe.symptom import Symptom

Locate = Callable[[Search, Ledger], None]


def search_next(locate: Locate, search: Search, ledger: Ledger) -> None:
    """Search the next unopened body. Its node is random, or has a fault, which gives way to like ones inside."""
    node, outer = ledger.unopened.pop(0)
    search.progress.update("search a body")
    found = list(_searched_bodies(locate, search, node, outer))
    alike = [cause for inner in found for cause in inner.causes if outer and _is_alike(cause.outcome, outer)]
    if outer and alike:
        ledger.causes.remove(outer)
        # Other calls of the same body stay places of the bug.
        others = [place for place in outer.places if place != outer.nodes]
        ledger.causes += (replace(_seen_from(node, c, outer.effect), places=(*c.places, *others)) for c in alike)
    if outer and outer.outcome.differs:  # the body ran, and hid nothing
        ledger.add_doubts(inner.doubt for inner in found if alike)
        return
    for inner in found:
        for cause in (cause for cause in inner.causes if cause not in alike):
            if in_a_branch := _otherwise_in_a_branch(search, node, cause):
                if not in_a_branch.agrees and not (outer and _is_alike(in_a_branch, outer)):
                    reason = "an op in a branch fails in another way once it is taken out"
                    ledger.add_doubt(Doubt(reason, (cause.nodes, in_a_branch.case)))
                continue
            hidden = _seen_from(node, cause, _effect_outside(search, node, inner, cause))
            (ledger.causes if hidden.effect.is_cause else ledger.harmless).append(hidden)
    ledger.add_doubts(inner.doubt for inner in found)
    if not outer and not found:
        ledger.give_up([node], Doubt("a body with a random op could not be run on its own"))


def _searched_bodies(locate: Locate, search: Search, node: int, outer: Settled | None) -> Iterator[Ledger]:
    """The branch that ran, or the first iteration. Then others, until one fails as the node does."""
    op_type = search.graph.nodes[node].op_type
    failure = outer and outer.outcome.mismatch and outer.outcome.mismatch.failure
    step = partial(run_body, search.pair.runner, search.recording.runner)
    with suppress(UsageError):  # a body that cannot stand alone
        for k, body in enumerate(bodies(search.graph, node, search.recording.values, step)):
            if k and (outer is None or _is_refused_itself(outer) or (op_type == "If" and not failure)):
                return
            if (outputs := step(body)) is None:
                continue
            graph, feeds = _with_typed_outputs(body[0], outputs), body[1]
            inner, own = Ledger(graph), Search(graph, feeds, search.pair, search.strategy, ProgressLog())
            symptom = own.confirm(inner)
            if not symptom.testable or (k and not (outer and _is_alike(symptom, outer))):
                continue
            locate(own, inner)
            if k and op_type == "If":  # this branch did not run, so it made no value
                inner.causes = [cause for cause in inner.causes if not cause.outcome.differs]
            yield inner
            if outer and any(_is_alike(cause.outcome, outer) for cause in inner.causes):
                return


def _with_typed_outputs(graph: Graph, outputs: Values) -> Graph:
    model = walk.copy_of(graph.model)
    for entry in model.graph.output:
        entry.CopyFrom(declare(entry.name, outputs[entry.name], entry))
    return Graph(model, graph.folder, graph.inside)


def _otherwise_in_a_branch(search: Search, node: int, cause: Settled) -> Outcome | None:
    """An importer may have other code for a branch. None when the cause's error shows there too."""
    mismatch, case = cause.outcome.mismatch, cause.outcome.case
    if search.graph.nodes[node].op_type != "If" or not (mismatch and mismatch.failure) or mismatch.kind != "error":
        return None
    outcome = search.pair.judge(inside_an_if(case))
    return None if Symptom.of(mismatch, names_in(case)).matches(outcome.mismatch) else outcome


def _is_refused_itself(outer: Settled) -> bool:
    """Whether the side lacks the Loop or Scan, and not an op inside."""
    failure = outer.outcome.mismatch and outer.outcome.mismatch.failure
    named = rf"\b{re.escape(outer.nodes[0].op_type)}\b"
    return bool(failure and failure.kind == "unsupported" and re.search(named, failure.message))


def _is_alike(inner: Outcome, outer: Settled) -> bool:
    assert outer.outcome.mismatch is not None
    symptom = Symptom.of(outer.outcome.mismatch, names_in(outer.outcome.case))
    return not _is_refused_itself(outer) and symptom.matches(inner.mismatch, names_in(inner.case))


def _effect_outside(search: Search, node: int, inner: Ledger, cause: Settled) -> Effect:
    """The outputs of a branch or a function are the node's own, so the model can be finished from them."""
    if cause.finished is None:
        return cause.effect
    if search.graph.nodes[node].op_type not in ("Loop", "Scan"):
        outside = dict(zip((e.name for e in inner.graph.model.graph.output), search.graph.writes[node], strict=False))
        wanted = search.graph.used_writes(node)
        a, b = ({outside[n]: v for n, v in side.items() if outside.get(n) in wanted} for side in cause.finished)
        if measured := effect_of(search.prober, [node], a, b):
            return measured[0]
    return replace(cause.effect, summary=f"{cause.effect.summary} That is the body's output, not the model's.")


def _seen_from(node: int, inner: Settled, effect: Effect) -> Settled:
    return replace(inner, position=(node, *inner.position), effect=effect, in_model=None, finished=None)
