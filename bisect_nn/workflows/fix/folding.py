"""Folds all shape arithmetic at once, for a model in which each cure only uncovers the next error."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.results import Side
from bisect_nn.tensors.store import TENSOR
from bisect_nn.workflows.fix.dims import Dim
from bisect_nn.workflows.fix.known import Knowledge, Pins
from bisect_nn.workflows.fix.patch import Plan, patched
from bisect_nn.workflows.fix.results import Change
from bisect_nn.workflows.fix.rewrites.neutral import fold
from bisect_nn.workflows.fix.site import NotApplicable, Site
from bisect_nn.workflows.fix.trial import growth

# A larger value, such as a mask, is still worked out at run time, from folded operands.
MOST_FOLDED_BYTES = 16 << 10


def fold_all(
    plan: Plan, knowledge: Knowledge, pinnable: Iterable[Dim], kept: Side, cures: str, works: Callable[[Plan], bool]
) -> Plan | None:
    """With the fewest further dims pinned that make it work. `knowledge` is of the plan's graph."""

    def attempt(pins: Pins) -> Plan | None:
        folded = _folded(plan, knowledge, pins, kept, cures)
        return folded if folded and works(folded) else None

    if best := attempt(plan.pins):
        return best
    free = [dim for dim in pinnable if dim not in plan.pins]
    if not free or not (best := attempt(plan.pins | set(free))):
        return None
    for dim in free if len(free) > 1 else ():
        best = attempt(best.pins - {dim}) or best
    return best


def _folded(plan: Plan, knowledge: Knowledge, pins: Pins, kept: Side, cures: str) -> Plan | None:
    graph, patches, nodes = plan.graph, [], []
    earlier = [
        name for change in plan.changes if change.rewrite == fold.name for n in change.nodes for name in n.outputs
    ]
    for index in _last_known(knowledge, pins, earlier):
        with suppress(NotApplicable):
            site = Site(knowledge, index)
            patches.append(site.patch(fold.build(site)))
            nodes.append(index)
    if not patches:
        return None
    result = Graph(patched(graph.model, patches), graph.folder)
    cost, labels = growth(graph.model, result.model, {}), tuple(sorted(dim.label for dim in pins))
    change = Change(fold.name, fold.summary, graph.describe(nodes), cures, None, kept, cost, labels)
    return replace(plan, graph=result, pins=pins, changes=(*plan.changes, change))


def _last_known(knowledge: Knowledge, pins: Pins, earlier: Iterable[str]) -> Nodes:
    """The nodes that work out a small, known value, and hand it to a node that has to stay."""
    graph, known = knowledge.graph, knowledge.under(pins).values

    def is_foldable(name: str) -> bool:
        value = knowledge.values.get(name)
        return name in known and isinstance(value, TENSOR) and value.nbytes <= MOST_FOLDED_BYTES

    foldable = {i for i in graph.operators if all(map(is_foldable, graph.used_writes(i)))}
    # Work on the weights alone is no shape arithmetic, but work on what an earlier change folded is.
    folded = {graph.producer[key] for key in earlier if key in graph.producer}
    from_folded = set(graph.descendants(folded, foldable))
    foldable = {i for i in foldable if i in from_folded or not graph.constant.issuperset(graph.writes[i])}
    return tuple(i for i in sorted(foldable) if not foldable.issuperset(graph.children(i) or [-1]))
