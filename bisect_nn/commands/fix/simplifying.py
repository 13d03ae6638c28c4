"""Redoes all of a model's shape arithmetic at once. In such a model, each cure would only uncover the next error."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx

from bisect_nn.commands.fix.building import NotApplicable
from bisect_nn.commands.fix.known import Knowledge, Known
from bisect_nn.commands.fix.patch import Patch, Plan, patched
from bisect_nn.commands.fix.rewrites.neutral import fold
from bisect_nn.commands.fix.rewrites.sizes import SIZE_REWRITES
from bisect_nn.commands.fix.site import Site
from bisect_nn.core.store import TENSOR
from bisect_nn.graph.index import Graph, Nodes

NAME = "work_out_sizes"
SUMMARY = "their shape arithmetic is folded, or worked out straight from the open dims"
# A larger value, such as a mask, is still worked out at run time, from folded operands.
MOST_FOLDED_BYTES = 16 << 10


def simplified(plan: Plan, knowledge: Knowledge) -> tuple[Graph, Nodes]:
    """The plan's graph, which `knowledge` is of, with no further dim pinned. Also the nodes that were replaced."""
    graph, known = plan.graph, knowledge.under(plan.pins)
    folded = (n for change in plan.changes if change.rewrite in (fold.name, NAME) for n in change.nodes)
    last_known = set(_last_known(knowledge, known, [name for node in folded for name in node.outputs]))
    patches: dict[int, Patch] = {}
    for index in graph.operators:
        for rewrite in [fold] if index in last_known else SIZE_REWRITES if _stays(graph, known, index) else ():
            if index not in patches and rewrite.suits(graph.nodes[index]):
                with suppress(NotApplicable):
                    patches[index] = rewrite.apply(Site(knowledge, index, plan.pins))
    return Graph(patched(graph.model, list(_without_repeats(graph, patches.values()))), graph.folder), tuple(patches)


def _stays(graph: Graph, known: Known, index: int) -> bool:
    """A node that only works out a size goes away once its readers have been changed."""
    names = graph.used_writes(index)
    return not known.values.issuperset(names) and any(n not in known.formulas or n in graph.output_names for n in names)


def _last_known(knowledge: Knowledge, known: Known, earlier: Sequence[str]) -> Nodes:
    """The nodes that work out a small, known value, and hand it to a node that has to stay."""
    graph = knowledge.graph

    def is_foldable(name: str) -> bool:
        value = knowledge.values.get(name)
        return name in known.values and isinstance(value, TENSOR) and value.nbytes <= MOST_FOLDED_BYTES

    foldable = {i for i in graph.operators if all(map(is_foldable, graph.used_writes(i)))}
    # Work on the weights alone is no shape arithmetic, but work on what an earlier change folded is.
    folded = {graph.producer[key] for key in earlier if key in graph.producer}
    from_folded = set(graph.descendants(folded, foldable))
    foldable = {i for i in foldable if i in from_folded or not graph.constant.issuperset(graph.writes[i])}
    return tuple(i for i in sorted(foldable) if not foldable.issuperset(graph.children(i) or [-1]))


def _without_repeats(graph: Graph, patches: Iterable[Patch]) -> Iterator[Patch]:
    """Each patch works out its sizes for itself. In graph order, a later one can read those of an earlier one."""
    first: dict[bytes, str] = {}
    names: dict[str, str] = {}

    def is_new(name: str, content: onnx.TensorProto | onnx.NodeProto) -> bool:
        names[name] = first.setdefault(type(content).__name__.encode() + content.SerializeToString(), name)
        return names[name] == name

    for patch in patches:
        constants, nodes = [], []
        for tensor in patch.constants:
            unnamed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=tensor.raw_data)
            if is_new(tensor.name, unnamed):
                constants.append(tensor)
        for node in patch.nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            content = onnx.NodeProto(op_type=node.op_type, input=node.input, attribute=node.attribute)
            if node.output[0] in graph.producer or node.output[1:] or is_new(node.output[0], content):
                nodes.append(node)
        yield replace(patch, nodes=tuple(nodes), constants=tuple(constants))
