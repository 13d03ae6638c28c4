"""Mixed float16 models. The runtime's converter makes each node and weight, and the Casts between them are placed here.

Its own block list would round a tensor between two kept nodes, and a constant that a kept node shares.
"""

import copy
from collections.abc import Collection

import onnx
from onnx import TensorProto, defs, helper, numpy_helper

from bisect_nn.graph import ops, walk, weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.workflows.precision.conversion import TOOLS, drop_unused, fresh_name, original_name, rename_reads
from bisect_nn.workflows.precision.ranges import Ranges

_MOVES_VALUES = {"Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Gather"}


def switch_name(node: str) -> str:
    return f"{node}/bisect_nn/keep"


class Float16:
    def __init__(self, graph: Graph, ranges: Ranges) -> None:
        self.graph, self._ranges = graph, ranges
        self._weights: dict[str, TensorProto] = {}
        self.candidates: list[str] = []
        self.fixed: dict[str, str] = {}
        for i, node in enumerate(graph.nodes):
            # What follows from weights and shapes costs nothing at run time, and often decides a size.
            if graph.static.issuperset(graph.writes[i]):
                continue
            tensors = (*graph.reads[i], *graph.writes[i])
            if not ranges.containers.isdisjoint(tensors):
                self.fixed[node.name] = "it works on a sequence or an optional, which stays float32"
            elif any(map(self.is_float32, tensors)):
                if lacking := self._lacks_float16(node):
                    self.fixed[node.name] = f"ONNX's {lacking} needs float32 in opset {walk.opset_of(graph.model)}"
                else:
                    self.candidates.append(node.name)

    def is_float32(self, tensor: str) -> bool:
        return original_name(tensor) in self._ranges

    def takes_float16(self, node: onnx.NodeProto, slot: int, is_output: bool = False) -> bool:
        """An op that ONNX does not define is left to the backend to refuse."""
        schema = ops.schema_of(node, self.graph.model)
        if schema is None:
            return True
        formals = schema.outputs if is_output else schema.inputs
        return _allows_float16(formals[min(slot, len(formals) - 1)], schema)

    def _lacks_float16(self, node: onnx.NodeProto) -> str | None:
        for inner in list(walk.nested_nodes([node]))[1:]:  # a body is converted whole, or not at all
            slots = [(k, False) for k, name in enumerate(inner.input) if name] + [(0, True)]
            if inner.op_type != "Constant" and not all(self.takes_float16(inner, *slot) for slot in slots):
                return inner.op_type
        reads = [self.takes_float16(node, k) for k, name in enumerate(node.input) if self.is_float32(name)]
        writes = [self.takes_float16(node, k, True) for k, name in enumerate(node.output) if self.is_float32(name)]
        return None if all(writes) and (any(reads) or not reads) else node.op_type

    def weight(self, tensor: TensorProto, name: str) -> TensorProto:
        if tensor.name not in self._weights:
            narrow = numpy_helper.from_array(TOOLS.float16_values(weights.to_array(tensor, self.graph.folder)))
            holder = onnx.ModelProto(graph=onnx.GraphProto(initializer=[narrow]))
            self._weights[tensor.name] = weights.spill(holder, self.graph.folder / "float16.bin").graph.initializer[0]
        self._weights[tensor.name].name = name
        return self._weights[tensor.name]

    def convert(self, graph: Graph, keep: Collection[str]) -> Case:
        return _Splicer(self, graph).build(narrow=set(self.candidates) - set(keep), switched=set())

    def switchable(self, keep: Collection[str]) -> Case:
        """Computes each other candidate in both formats, and takes the one that a boolean input asks for."""
        return _Splicer(self, self.graph).build(narrow=set(), switched=set(self.candidates) - set(keep))


def _allows_float16(formal: defs.OpSchema.FormalParameter, schema: defs.OpSchema) -> bool:
    """Or takes no float32 either."""
    named = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    allowed = named.get(formal.type_str, [formal.type_str])
    return "tensor(float16)" in allowed or "tensor(float)" not in allowed


class _Splicer:
    """A tensor's float32 form has its original name. Each form is made at most once, when it is first needed."""

    def __init__(self, conversion: Float16, graph: Graph) -> None:
        self._conversion, self._graph = conversion, graph
        self._model = walk.copy_of(graph.model)
        del self._model.graph.node[:]
        nodes = list(walk.nested_nodes(graph.nodes))
        self._taken = {name for node in nodes for name in (node.name, *node.input, *node.output)}
        self._taken |= graph.inputs.keys() | graph.initializers.keys()
        self._halves: dict[str, str] = {}
        self._only_half: set[str] = set()

    def build(self, narrow: set[str], switched: set[str]) -> Case:
        graph = self._graph
        for i, node in enumerate(graph.nodes):
            if node.name in narrow:
                self._halves.update(halves := self._add_narrow(node))
                self._only_half.update(halves)
            elif node.name in switched:
                self._add_switched(node)
            else:
                self._add_wide(node)
                is_move = node.op_type in _MOVES_VALUES and graph.static.issuperset(graph.writes[i])
                if is_move and self._conversion.is_float32(node.output[0]):  # so that a weight is stored narrow
                    self._halves.update(self._add_narrow(node, is_copy=True))
        for name in graph.outputs:
            self._full(name)
        drop_unused(self._model)
        return Case(self._model, {}, graph.folder)

    def _new(self, wanted: str) -> str:
        return fresh_name(wanted, self._taken)

    def _add(self, op_type: str, inputs: list[str], output: str, **attributes: int) -> str:
        node = helper.make_node(op_type, inputs, [output], self._new(f"{output}_{op_type}"), **attributes)  # type: ignore[arg-type]
        self._model.graph.node.append(node)
        return output

    def _full(self, name: str) -> str:
        if name in self._only_half:
            self._only_half.remove(name)
            self._add("Cast", [self._halves[name]], name, to=TensorProto.FLOAT)
        return name

    def _half(self, name: str) -> str:
        if not self._conversion.is_float32(name):
            return name
        if name not in self._halves:
            self._halves[name] = half = self._new(f"{name}_fp16")
            if name in self._conversion.graph.initializers:
                self._model.graph.initializer.append(self._conversion.weight(self._graph.initializers[name], half))
            else:
                self._add("Cast", [name], half, to=TensorProto.FLOAT16)
        return self._halves[name]

    def _add_wide(self, node: onnx.NodeProto) -> onnx.NodeProto:
        wide = copy.deepcopy(node)
        if node.op_type in ops.READS_SHAPE_ONLY and node.input[0] in self._only_half:
            wide.input[0] = self._halves[node.input[0]]
        for name in walk.reads(wide):
            self._full(name)
        self._model.graph.node.append(wide)
        return self._model.graph.node[-1]

    def _add_narrow(self, node: onnx.NodeProto, is_copy: bool = False) -> dict[str, str]:
        """Returns the outputs that it renamed: the float32 ones, or all those of a copy."""
        conversion, twin = self._conversion, TOOLS.float16_node(node)
        rename_reads(twin, {c: self._half(c) for body in walk.subgraphs(node) for c in walk.captures(body)})
        twin.input[:] = [
            self._half(read) if conversion.takes_float16(node, slot) else self._full(read)
            for slot, read in enumerate(node.input)
        ]
        renamed = {t: self._new(f"{t}_fp16") for t in node.output if t and (is_copy or conversion.is_float32(t))}
        twin.output[:] = [renamed.get(t, t) for t in node.output]
        twin.name = self._new(f"{node.name}_fp16") if is_copy else node.name
        self._model.graph.node.append(twin)
        return renamed

    def _add_switched(self, node: onnx.NodeProto) -> None:
        """Float32 holds every float16 exactly, so carrying a narrow result in it changes no bit."""
        switch = switch_name(node.name)
        self._model.graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, []))
        halves = self._add_narrow(node, is_copy=True)
        fulls = {name: self._new(f"{name}_fp32") for name in halves}
        self._add_wide(node).output[:] = [fulls.get(name, name) for name in node.output]
        for name, half in halves.items():
            if self._conversion.is_float32(name):
                half = self._add("Cast", [half], self._new(f"{name}_rounded"), to=TensorProto.FLOAT)
            self._add("Where", [switch, fulls[name], half], name)
