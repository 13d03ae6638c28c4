"""Puts new nodes in the place of old ones, and keeps the changes so far. The rest of the model is copied as it is."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx

from bisect_nn.commands.fix.known import Pins
from bisect_nn.commands.fix.results import Change
from bisect_nn.core.results import SideName
from bisect_nn.core.sample import Dim
from bisect_nn.graph import walk
from bisect_nn.graph.index import Graph
from bisect_nn.graph.sizes import declaring
from bisect_nn.graph.slicing import add_weight


def key_of(outputs: Iterable[str]) -> str:
    """A node's key: its first output, which is unique and outlives slicing and other changes."""
    return next(filter(None, outputs), "")


@dataclass(frozen=True, eq=False)
class Patch:
    key: str  # of the node to replace
    nodes: tuple[onnx.NodeProto, ...]
    constants: tuple[onnx.TensorProto, ...]

    @property
    def bytes(self) -> int:
        return sum(node.ByteSize() for node in self.nodes) + sum(tensor.ByteSize() for tensor in self.constants)


def patched(model: onnx.ModelProto, patches: Sequence[Patch]) -> onnx.ModelProto:
    """A copy of a sorted model with the patches that it has a node for, less what only the old nodes used."""
    result, by_key = walk.copy_of(model), {patch.key: patch for patch in patches}
    graph, found = result.graph, [by_key.get(key_of(node.output)) for node in model.graph.node]
    applied = [patch for patch in found if patch]
    replacements = (patch.nodes if patch else [node] for node, patch in zip(model.graph.node, found, strict=True))
    walk.refill(graph.node, [node for nodes in replacements for node in nodes])
    for tensor in (tensor for patch in applied for tensor in patch.constants):
        add_weight(result, tensor)
    uses = _uses(model.graph)
    defined = [*(name for node in model.graph.node for name in node.output), *(t.name for t in model.graph.initializer)]
    _drop_orphans(result, {name for name in defined if not uses[name]})
    return result


def _uses(graph: onnx.GraphProto) -> Counter[str]:
    return Counter([*(name for node in graph.node for name in walk.reads(node)), *(e.name for e in graph.output)])


def _drop_orphans(model: onnx.ModelProto, unused_before: set[str]) -> None:
    """What the user's model left unused stays."""
    graph = model.graph
    uses, kept = _uses(graph), []
    for node in reversed(graph.node):
        if any(uses[name] for name in node.output) or unused_before.issuperset(node.output):
            kept.append(node)
        else:
            uses.subtract(walk.reads(node))
    walk.refill(graph.node, kept[::-1])
    listed = {entry.name for entry in graph.input}
    weights = [t for t in graph.initializer if uses[t.name] or t.name in unused_before or t.name in listed]
    walk.refill(graph.initializer, weights)
    defined = listed | {tensor.name for tensor in weights} | {name for node in kept for name in node.output}
    walk.refill(graph.value_info, [entry for entry in graph.value_info if entry.name in defined])


def with_plain_dim_names(graph: Graph, dims: Sequence[Dim]) -> Graph:
    """Give these dims plain names. Compilers take all unnamed dims for one, and "past + 1" for a promise."""
    model, names = walk.copy_of(graph.model), {dim.label for dim in dims}
    shapes = {entry.name: entry.type.tensor_type.shape for entry in model.graph.input}
    for dim in (dim for dim in dims if re.search(r"[-+*/\[?]", dim.label)):
        name = re.sub(r"\W+", "_", dim.label).strip("_")
        while name in names or not name or name.isdecimal():
            name += "_"
        names.add(name)
        for tensor, axis in dim.axes:
            shapes[tensor].dim.extend([onnx.TensorShapeProto.Dimension()] * (axis + 1 - len(shapes[tensor].dim)))
            shapes[tensor].dim[axis].dim_param = name
    return graph if model == graph.model else Graph(model, graph.folder)


@dataclass(frozen=True)
class WrongNodes:
    """Nodes of the original that one side gets wrong."""

    side: SideName
    keys: frozenset[str]
    in_optimiser: bool


@dataclass(frozen=True)
class Plan:
    graph: Graph  # with the rewrites, and its dims as the user declared them
    pins: Pins = frozenset()
    tied: Mapping[str, SideName] = field(default_factory=dict)  # by a node's key, the side that must run it
    changes: tuple[Change, ...] = ()
    faults: tuple[WrongNodes, ...] = ()
    notes: tuple[str, ...] = ()

    @cached_property
    def result(self) -> Graph:
        return Graph(declaring(self.graph.model, self.pins), self.graph.folder) if self.pins else self.graph
