"""Replays each node on the believed side from one side's own inputs, which shows its local error."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

from bisect_nn.backends.spec import Spec
from bisect_nn.core.store import LazyValue
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import boundary_outputs, cut, declare
from bisect_nn.onnx_search.probe.recording import chunks
from bisect_nn.workers.runner import Runner

_REPLAYED = "/bisect_nn/replayed"


def replay(
    graph: Graph,
    nodes: Sequence[int],
    given: Mapping[str, LazyValue],
    runner: Runner,
    believed: Spec,
    computed: dict[str, LazyValue] | None = None,
) -> Iterator[tuple[int, dict[str, LazyValue]]]:
    """Yields each node that has given outputs, with those outputs computed anew.

    A tensor that is not given is computed from the nearest given ones upstream, and kept in
    `computed` for a later call on later nodes. A node that cannot be replayed is left out.
    """
    computed = {} if computed is None else computed
    values = ChainMap(given, computed)  # type: ignore[arg-type]
    pending = chunks(graph, nodes)[::-1]
    while pending:
        part = _feedable(graph, pending.pop(), values)
        if not part:
            continue
        result = runner.run(believed, _severed(graph, part, given, values))
        if result.failure is None:
            outputs = result.outputs
            computed |= outputs
            for node in part:
                if own := {name: outputs[name + _REPLAYED] for name in graph.used_writes(node) if name in given}:
                    yield node, own
        elif len(part) > 1:
            pending += [part[len(part) // 2 :], part[: len(part) // 2]]


def _feedable(graph: Graph, nodes: Sequence[int], values: Mapping[str, LazyValue]) -> list[int]:
    kept: dict[int, None] = {}
    for node in nodes:
        sources = [graph.producer.get(name) for name in graph.reads[node] if name not in values]
        if all(source is None or source in kept or source in graph.literals for source in sources):
            kept[node] = None
    return list(kept)


def _severed(
    graph: Graph, nodes: Sequence[int], given: Mapping[str, LazyValue], values: Mapping[str, LazyValue]
) -> Case:
    """One model in which every given tensor is an input to its readers and an output of its producer."""
    severed = {name: None for i in nodes for name in graph.used_writes(i) if name in given}
    carried = [name for name in boundary_outputs(graph, nodes) if name not in given]
    fed = {name for i in nodes for name in graph.reads[i] if name in values}
    case = cut(graph, nodes, values, [*(name + _REPLAYED for name in severed), *carried], fed, typed_outputs=False)
    body, feeds = case.model.graph, dict(case.feeds)
    for node in body.node:
        node.output[:] = [name + _REPLAYED if name in severed else name for name in node.output]
    for name in severed:
        if name in fed:
            body.input.append(declare(name, given[name], graph.declared.get(name)))
            feeds[name] = given[name]
    return Case(case.model, feeds, case.folder)
