"""A model's top-level graph, indexed. Nodes are known by their position in a topological order."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.results import CodeLine, Node
from bisect_nn.core.topology import Topology
from bisect_nn.core.trace import Op, Trace
from bisect_nn.graph import ops, walk
from bisect_nn.graph.weights import to_array

Nodes = tuple[int, ...]  # ascending
Literals = Callable[[str], onnx.TensorProto | None]
_OMITTED = onnx.helper.make_tensor("", onnx.TensorProto.BOOL, [], [False])


class Graph(Topology):
    """Its model is not changed once it has been run, since results are remembered by a hash that is taken once."""

    def __init__(self, model: onnx.ModelProto, folder: Path, inside: tuple[str, ...] = ()) -> None:
        self.model, self.folder, self.inside = model, folder, inside
        graph = model.graph
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse = {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        self.declared = {entry.name: entry for entry in (*graph.value_info, *graph.output, *graph.input)}
        weights = self.initializers.keys() | self.sparse.keys()
        self.inputs = {entry.name: entry for entry in graph.input if entry.name not in weights}
        self.listed_weights = {entry.name for entry in graph.input} & weights
        self.outputs = list(dict.fromkeys(entry.name for entry in graph.output))
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}

        nodes = list(graph.node)
        reads = [walk.reads(node) for node in nodes]
        order = _sort(nodes, reads, weights | self.inputs.keys(), self.outputs)
        self.was_sorted = order == sorted(order)
        self.nodes = [nodes[i] for i in order]
        self.reads = [reads[i] for i in order]
        self.writes: list[tuple[str, ...]] = [tuple(filter(None, node.output[:])) for node in self.nodes]
        # A Constant that is written as a number or a list is searched like any op, since an importer may refuse it.
        constants = (i for i, node in enumerate(self.nodes) if node.op_type == "Constant" and not node.input)
        self.literals = {i for i in constants if any(a.name == "value" for a in self.nodes[i].attribute)}

    @cached_property
    def random(self) -> frozenset[int]:
        """Nodes that are meant to give other values on each run."""
        return frozenset(i for i, node in enumerate(self.nodes) if self._is_random(node, self.literal))

    @cached_property
    def constant(self) -> set[str]:
        """Tensors that follow from the weights alone."""
        return self._derived(through=set())

    @cached_property
    def static(self) -> set[str]:
        """Tensors that follow from the weights and from shapes."""
        return self._derived(through=ops.READS_SHAPE_ONLY)

    @cached_property
    def open_conditions(self) -> set[str]:
        """Of If nodes that shapes decide, in a model with dynamic dims. As constants they would close a branch."""
        conditions = {node.input[0] for node in self.nodes if node.op_type == "If"}
        dims = (dim for entry in self.inputs.values() for dim in entry.type.tensor_type.shape.dim)
        is_open = conditions and any(dim.dim_value <= 0 for dim in dims)
        return conditions & (self.static - self.constant) if is_open else set()

    @property
    def computed_outputs(self) -> list[str]:
        """Those that nodes make from the values of the inputs."""
        return [name for name in self.outputs if name in self.producer and name not in self.static]

    def _derived(self, through: set[str]) -> set[str]:
        known = self.initializers.keys() | self.sparse.keys()
        for i, node in enumerate(self.nodes):
            if i not in self.random and (node.op_type in through or known.issuperset(self.reads[i])):
                known.update(self.writes[i])
        return known

    def _is_random(self, node: onnx.NodeProto, literal: Literals) -> bool:
        if node.op_type == "Dropout" and node.input[2:] and node.input[2]:
            training = literal(node.input[2])
            return training is None or bool(numpy_helper.to_array(training).any())
        scopes = [(body.node, _literals_in(body.node, body.initializer, literal)) for body in walk.subgraphs(node)]
        if (function := self.function_of(node)) is not None:
            actual = dict.fromkeys(function.input, "") | dict(zip(function.input, node.input, strict=False))

            def argument(name: str) -> onnx.TensorProto | None:
                return None if name not in actual else literal(actual[name]) if actual[name] else _OMITTED

            scopes.append((function.node, _literals_in(function.node, (), argument)))
        inner = (self._is_random(each, own) for nodes, own in scopes for each in nodes)
        return node.op_type in ops.RANDOM or any(inner)

    def literal(self, name: str) -> onnx.TensorProto | None:
        """The initializer or Constant tensor of this name."""
        if self.producer.get(name) in self.literals:
            return next((a.t for a in self.nodes[self.producer[name]].attribute if a.name == "value"), None)
        return self.initializers.get(name)

    def literal_value(self, name: str) -> np.ndarray | None:
        if (literal := self.literal(name)) is not None:
            return to_array(literal, self.folder)
        if name not in self.producer or self.nodes[self.producer[name]].op_type != "Constant":
            return None
        # A Constant that is written as a number or a list.
        array = np.array(onnx.helper.get_attribute_value(self.nodes[self.producer[name]].attribute[0]))
        return array.astype(np.float32) if array.dtype.kind == "f" else array

    def function_of(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload)) if self.functions else None

    def has_body(self, node: int) -> bool:
        return bool(walk.subgraphs(self.nodes[node])) or self.function_of(self.nodes[node]) is not None

    def unfolded(self, nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        """These nodes, those in their bodies, and those in the local functions that they call."""
        pending, seen = [nodes], set()
        while pending:
            for node in walk.nested_nodes(pending.pop()):
                yield node
                function = self.function_of(node)
                if function is not None and id(function) not in seen:
                    seen.add(id(function))
                    pending.append(function.node)

    def inputs_behind(self, names: Iterable[str]) -> set[str]:
        """The inputs whose values these tensors depend on."""
        queue, seen = list(names), set[str]()
        for name in queue:
            if name not in seen and name in self.producer and name not in self.static:
                queue += self.reads[self.producer[name]]
            seen.add(name)
        return seen & self.inputs.keys()

    def as_trace(self) -> Trace:
        """The graph for code that knows no ONNX. A Constant counts as a weight."""
        ops, carried = [], set(self.literals).difference(self.operators)
        for i, node in enumerate(self.nodes):
            writes = () if i in carried else self.writes[i]
            ops.append(Op(self.reads[i], writes, CodeLine(node.op_type, "", "", 0), is_random=i in self.random))
        weights = [*self.initializers, *self.sparse, *(name for i in carried for name in self.writes[i])]
        return Trace(tuple(ops), tuple(self.inputs), tuple(self.outputs), dict.fromkeys(weights, ""))

    def describe(self, nodes: Iterable[int]) -> tuple[Node, ...]:
        protos = (self.nodes[i] for i in nodes)
        return tuple(Node(n.name, n.op_type, tuple(n.output), n.domain, self.inside) for n in protos)


def _literals_in(
    nodes: Iterable[onnx.NodeProto], initializers: Iterable[onnx.TensorProto], outer: Literals
) -> Literals:
    constants = (node for node in nodes if node.op_type == "Constant")
    own = {node.output[0]: a.t for node in constants for a in node.attribute if a.HasField("t")}
    own |= {tensor.name: tensor for tensor in initializers}
    return lambda name: own[name] if name in own else outer(name)


def _sort(nodes: list[onnx.NodeProto], reads: list[tuple[str, ...]], given: set[str], outputs: list[str]) -> list[int]:
    """A topological order that leaves a sorted graph as it is."""
    producer: dict[str, int] = {}
    for i, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if name in producer or name in given:
                raise UsageError(f"The model defines the tensor {name!r} twice. Give each tensor its own name.")
            producer[name] = i
    used = dict.fromkeys([*(name for names in reads for name in names), *outputs])
    if missing := [name for name in used if name not in producer and name not in given]:
        raise UsageError(f"The model uses {listing(missing)}, which nothing in it defines. Export it again.")
    if all(producer.get(name, -1) < i for i, names in enumerate(reads) for name in names):
        return list(range(len(nodes)))
    sorter = TopologicalSorter({i: [producer[n] for n in names if n in producer] for i, names in enumerate(reads)})
    try:
        sorter.prepare()
    except CycleError as error:
        stuck = listing((nodes[i].name or nodes[i].op_type for i in error.args[1][1:]), most=4)
        raise UsageError(f"The model's graph has a cycle through {stuck}. Write loops with the Loop op.") from None
    ready, order = list[int](), []
    while sorter.is_active():
        for node_index in sorter.get_ready():
            heapq.heappush(ready, node_index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order
