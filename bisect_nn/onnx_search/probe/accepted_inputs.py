"""Looks for generated inputs that a model accepts, once it has refused the default ones."""

import heapq
import itertools
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bisect_nn.backends.spec import REFERENCE, Spec
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Failure
from bisect_nn.core.sample import Recipe, Sample
from bisect_nn.graph import walk
from bisect_nn.graph.case import AtAnyShape
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import regenerated
from bisect_nn.graph.other_inputs import Refusal
from bisect_nn.graph.slicing import cut, whole
from bisect_nn.onnx_search.probe.recording import Believed, expose
from bisect_nn.workers.runner import Runner

MOST_TRIALS, MOST_SECONDS = 1000, 60.0
_NODE_NAME = "bisect_nn_node_"
# Not the digits of a name, of a type or of a source line.
_NUMBER = re.compile(r"(?<![\w.])(?<!\.h:)(?<!\.cc:)\d+(?!\w|\.\d)")


class _Said(NamedTuple):
    """What an error says."""

    node: int | None
    step: int  # among the nodes in its bodies
    numbers: list[int]


def accepted_sample(graph: Graph, sample: Sample, runner: Runner, sides: Sequence[Spec]) -> Sample | None:
    """`sample` with other generated sizes or values, which the believed side takes. What the user gave stays.

    None when the runner takes `sample` as it is, is wrong to refuse it, or refuses all that is tried.
    """
    if sample.recipe is None:
        return None
    numbered, believed = walk.copy_of(whole(graph, sample.feeds).model), Believed.beside(sides).spec
    for index, node in enumerate(numbered.graph.node):
        for step, inner in enumerate(walk.nested_nodes([node])):
            inner.name = f"{_NODE_NAME}{index}_{step}"  # so that an error says how far the run got

    def failure_on(recipe: Recipe) -> Failure | None:
        feeds = regenerated(graph, sample, recipe).feeds
        return runner.run(believed, AtAnyShape(numbered, feeds, graph.folder)).failure

    first = failure_on(sample.recipe)
    if first is None or (first.kind, first.stage) != ("error", "run"):
        return None
    if sides and _is_valid_after_all(graph, sample, _read(first.message).node, runner, sides):
        return None
    found = _search(graph, sample.recipe, first, failure_on)
    return None if found is None else regenerated(graph, sample, found)


def _is_valid_after_all(graph: Graph, sample: Sample, node: int | None, runner: Runner, sides: Sequence[Spec]) -> bool:
    """Other inputs must not hide a fault of the believed side. One side proves little: it may read past a table."""
    if node is None or node not in graph.operators:
        return False
    before, believed = sorted(graph.ancestors(node, graph.operators)), [Believed.beside(sides).spec]
    try:
        values = expose(graph, before, sample.feeds, runner, believed, lambda _: False, split_on_error=False)[0]
    except Stuck:
        return False
    if runner.run(REFERENCE, cut(graph, [node], values, typed_outputs=False)).failure:
        return False
    return any(runner.run(spec, whole(graph, sample.feeds)).failure is None for spec in sides)


def _search(
    graph: Graph, start: Recipe, failure: Failure, failure_on: Callable[[Recipe], Failure | None]
) -> Recipe | None:
    """One change at a time. It goes on from a recipe that met a new node, and from the furthest of those first."""
    pending: list[tuple[int, int, int, int, Iterator[Recipe]]] = []
    met: Counter[tuple[int | None, int]] = Counter()
    order, tried, limit = itertools.count(), {repr(start)}, time.monotonic() + MOST_SECONDS

    def go_on_from(recipe: Recipe, failure: Failure) -> None:
        node, step, numbers = _read(failure.message)
        refusal = Refusal(graph, recipe, node, step, numbers)
        for doubt, changes in enumerate((refusal.likely(), refusal.usual(), refusal.with_ones())):
            heapq.heappush(pending, (met[node, step] + doubt, -(node or 0), -step, next(order), changes))
        met[node, step] += 1

    go_on_from(start, failure)
    while pending:
        for recipe in heapq.heappop(pending)[-1]:
            if len(tried) > MOST_TRIALS or time.monotonic() > limit:
                return None
            if repr(recipe) not in tried:
                tried.add(repr(recipe))
                if (refused := failure_on(recipe)) is None:
                    return recipe
                go_on_from(recipe, refused)
    return None


def _read(message: str) -> _Said:
    """The last node that it names is the innermost."""
    named = [*re.finditer(rf"{_NODE_NAME}(\d+)_(\d+)", message)]
    numbers = list(map(int, _NUMBER.findall(message, named[-1].end() if named else 0)))
    return _Said(int(named[-1][1]), int(named[-1][2]), numbers) if named else _Said(None, 0, numbers)
