"""Mixed float16 and bfloat16 models. A Cast stands only where a 16-bit node meets a float32 one."""

import copy
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, defs, helper, numpy_helper

from bisect_nn.commands.precision.branches import MOVES_VALUES
from bisect_nn.commands.precision.conversion import (
    Conversion,
    drop_unused,
    float_literal,
    fresh_name,
    names_in,
    original_name,
    rename_reads,
)
from bisect_nn.commands.precision.ranges import Ranges
from bisect_nn.graph import ops, walk, weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph

_FLOAT32_BY_DEFAULT = {"RandomNormal", "RandomUniform", "SequenceEmpty"}


@dataclass(frozen=True)
class Half:
    """A 16-bit float format."""

    suffix: str
    name: str
    element: int
    largest: float
    least_normal: float
    one_rounding: float  # a little over the root mean square of its relative error

    def values(self, x: np.ndarray) -> np.ndarray:
        """Round to this format. Finite values stay finite, and values other than zero stay so."""
        least = self.least_normal * self.one_rounding * 4
        inside = np.copysign(np.abs(x).clip(np.float32(least), np.float32(self.largest)), x)
        return np.where(np.isfinite(x) & (x != 0), inside, x).astype(helper.tensor_dtype_to_np_dtype(self.element))


HALVES = {
    "fp16": Half("fp16", "float16", TensorProto.FLOAT16, 65504.0, 2.0**-14, 2.0**-12),
    "bf16": Half("bf16", "bfloat16", TensorProto.BFLOAT16, 255 * 2.0**120, 2.0**-126, 2.0**-9),
}


def switch_name(node: str) -> str:
    return f"{node}/bisect_nn/keep"


class HalfConversion(Conversion):
    def __init__(self, graph: Graph, ranges: Ranges, half: Half) -> None:
        super().__init__(graph, ranges.untested)
        self.half, self._ranges = half, ranges
        self._weights: dict[str, TensorProto] = {}

    def weight(self, tensor: TensorProto, name: str) -> TensorProto:
        if tensor.name not in self._weights:
            narrow = numpy_helper.from_array(self.half.values(weights.to_array(tensor, self.graph.folder)))
            holder = onnx.ModelProto(graph=onnx.GraphProto(initializer=[narrow]))
            self._weights[tensor.name] = weights.spill(holder, self.graph.folder / "half.bin").graph.initializer[0]
        self._weights[tensor.name].name = name
        return self._weights[tensor.name]


class HalfWeights(HalfConversion):
    """Stores the matrices and kernels in 16 bits, and computes in float32."""

    weights_only = True

    def __init__(self, graph: Graph, ranges: Ranges, half: Half) -> None:
        super().__init__(graph, ranges, half)
        self._large = {name for name in ranges.weights if len(graph.initializers[name].dims) > 1}
        for node, reads in zip(graph.nodes, graph.reads, strict=True):
            if not self._large.isdisjoint(reads):
                self.offer(node.name)

    def convert(self, graph: Graph, keep: Collection[str]) -> Case:
        model, narrow, casts = walk.copy_of(graph.model), set(self.candidates) - set(keep), {}
        taken = names_in(graph)
        for node in (node for node in model.graph.node if node.name in narrow):
            for name in walk.reads(node):
                if name in self._large and name in graph.initializers and name not in casts:
                    half, rounded = (fresh_name(f"{name}_{end}", taken) for end in (self.half.suffix, "rounded"))
                    model.graph.initializer.append(self.weight(graph.initializers[name], half))
                    casts[name] = helper.make_node("Cast", [half], [rounded], rounded, to=TensorProto.FLOAT)
            rename_reads(node, {name: cast.output[0] for name, cast in casts.items()})
        walk.set_nodes(model.graph, [*casts.values(), *model.graph.node])
        drop_unused(model)
        return Case(model, {}, graph.folder)


class HalfNodes(HalfConversion):
    """Stores and computes in 16 bits."""

    def __init__(self, graph: Graph, ranges: Ranges, half: Half) -> None:
        super().__init__(graph, ranges, half)
        for i, node in enumerate(graph.nodes):
            # What follows from weights and shapes costs nothing at run time, and often decides a size.
            if graph.static.issuperset(graph.writes[i]):
                continue
            tensors = (*graph.reads[i], *graph.writes[i])
            if not ranges.containers.isdisjoint(tensors):
                self.fixed[node.name] = "unsupported", "it works on a sequence or an optional, which stays float32"
            elif close := next(filter(self._nearly_overflows, tensors), None):
                peak, end = f"{ranges.peak(close):.3g}", f"{half.name} ends at {half.largest:.5g}"
                self.fixed[node.name] = "overflow", f"'{close}' reaches {peak} on the samples, and {end}"
            elif any(map(self.is_float32, tensors)):
                op_type, opset = self._lacks_half(node), walk.opset_of(graph.model)
                self.offer(node.name, op_type and f"ONNX's {op_type} needs float32 in opset {opset}")
        self.typed_bodies: dict[str, onnx.NodeProto] = {}
        if any(map(walk.subgraphs, graph.nodes)):
            inferred = onnx.shape_inference.infer_shapes(graph.model).graph.node
            self.typed_bodies = {node.name: node for node in inferred if walk.subgraphs(node)}

    def is_float32(self, tensor: str) -> bool:
        return original_name(tensor) in self._ranges

    def _nearly_overflows(self, tensor: str) -> bool:
        """The error stays small right up to an overflow, so no margin on the error guards against one."""
        ranges = self._ranges
        return tensor in ranges and ranges.peak(tensor) <= self.half.largest < ranges.likely_peak(tensor)

    def takes_half(self, node: onnx.NodeProto, slot: int, is_output: bool = False) -> bool:
        """Whether this slot takes 16 bits. An op that ONNX does not define is left to the backend to refuse."""
        schema = ops.schema_of(node, self.graph.model)
        if schema is None:
            return True
        formals = schema.outputs if is_output else schema.inputs
        allowed = _allowed_types(formals[min(slot, len(formals) - 1)], schema)
        return f"tensor({self.half.name})" in allowed or "tensor(float)" not in allowed

    def _lacks_half(self, node: onnx.NodeProto) -> str | None:
        for inner in list(walk.nested_nodes([node]))[1:]:  # a body is converted whole, or not at all
            slots = [(k, False) for k, name in enumerate(inner.input) if name] + [(0, True)]
            if inner.op_type != "Constant" and not all(self.takes_half(inner, *slot) for slot in slots):
                return inner.op_type
        reads = [self.takes_half(node, k) for k, name in enumerate(node.input) if self.is_float32(name)]
        writes = [self.takes_half(node, k, True) for k, name in enumerate(node.output) if self.is_float32(name)]
        return None if all(writes) and (any(reads) or not reads) else node.op_type

    def convert(self, graph: Graph, keep: Collection[str]) -> Case:
        return _Splicer(self, graph).build(narrow=set(self.candidates) - set(keep), switched=set())

    def with_explicit_rounding(self, graph: Graph, keep: Collection[str]) -> Case:
        """Computes in float32, and casts each result of a 16-bit node down and up again.

        On a CPU some runtimes leave out the rounding between two 16-bit ops, which hides an overflow.
        """
        return _RoundingSplicer(self, graph).build(narrow=set(self.candidates) - set(keep), switched=set())

    def switchable(self, keep: Collection[str]) -> Case:
        """Computes each other candidate in both formats, and takes the one that a boolean input asks for."""
        return _Splicer(self, self.graph).build(narrow=set(), switched=set(self.candidates) - set(keep))


def _allowed_types(formal: defs.OpSchema.FormalParameter, schema: defs.OpSchema) -> Collection[str]:
    named = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    return named.get(formal.type_str, [formal.type_str])


def _stored_tensors(node: onnx.NodeProto) -> list[TensorProto]:
    """The float32 ones in its attributes and bodies, after those that are only implied are written out."""
    found = []
    for inner in walk.nested_nodes([node]):
        if inner.op_type == "ConstantOfShape" and not inner.attribute:
            inner.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1, np.float32))))
        elif (literal := float_literal(inner)) is not None:
            inner.attribute[0].CopyFrom(helper.make_attribute("value", literal))
        found += [a.t for a in inner.attribute] + [t for body in walk.subgraphs(inner) for t in body.initializer]
    return [tensor for tensor in found if tensor.data_type == TensorProto.FLOAT]


class _Splicer:
    """A tensor's float32 form has its original name. Each form is made at most once, when it is first needed."""

    def __init__(self, conversion: HalfNodes, graph: Graph) -> None:
        self._conversion, self._graph, self._format = conversion, graph, conversion.half
        self._model = walk.copy_of(graph.model)
        del self._model.graph.node[:]
        self._taken = names_in(graph)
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
                is_move = node.op_type in MOVES_VALUES and graph.static.issuperset(graph.writes[i])
                if is_move and self._conversion.is_float32(node.output[0]):  # so that a weight is stored in 16 bits
                    self._halves.update(self._add_narrow(node, is_copy=True))
        for name in graph.outputs:
            self._full(name)
        drop_unused(self._model)
        return Case(self._model, {}, graph.folder)

    def _new(self, wanted: str) -> str:
        return fresh_name(wanted, self._taken)

    def _cast(self, source: str, output: str, to: int) -> onnx.NodeProto:
        return helper.make_node("Cast", [source], [output], self._new(f"{output}_Cast"), to=to)

    def _add(self, *nodes: onnx.NodeProto) -> str:
        self._model.graph.node.extend(nodes)
        return nodes[-1].output[0]

    def _full(self, name: str) -> str:
        if name in self._only_half:
            self._only_half.remove(name)
            self._add(self._cast(self._halves[name], name, TensorProto.FLOAT))
        return name

    def _half(self, name: str) -> str:
        if not self._conversion.is_float32(name):
            return name
        if name not in self._halves:
            self._halves[name] = half = self._new(f"{name}_{self._format.suffix}")
            if name in self._conversion.graph.initializers:
                self._model.graph.initializer.append(self._conversion.weight(self._graph.initializers[name], half))
            else:
                self._add(self._cast(name, half, self._format.element))
        return self._halves[name]

    def _add_wide(self, node: onnx.NodeProto) -> onnx.NodeProto:
        wide = copy.deepcopy(node)
        if node.op_type in ops.READS_SHAPE_ONLY and node.input[0] in self._only_half:
            wide.input[0] = self._halves[node.input[0]]
        for name in walk.reads(wide):
            self._full(name)
        self._add(wide)
        return self._model.graph.node[-1]

    def _add_narrow(self, node: onnx.NodeProto, is_copy: bool = False) -> dict[str, str]:
        """Returns the outputs that it renamed: the float32 ones, or all those of a copy."""
        conversion, twin, suffix = self._conversion, self._twin(node), self._format.suffix
        rename_reads(twin, {c: self._operand(c) for body in walk.subgraphs(node) for c in walk.captures(body)})
        twin.input[:] = [
            self._operand(read) if conversion.takes_half(node, slot) else self._full(read)
            for slot, read in enumerate(node.input)
        ]
        renamed = {t: self._new(f"{t}_{suffix}") for t in node.output if t and (is_copy or conversion.is_float32(t))}
        twin.name = self._new(f"{node.name}_{suffix}") if is_copy else node.name
        self._add_twin(twin, renamed)
        return renamed

    def _operand(self, name: str) -> str:
        return self._half(name)

    def _twin(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """A copy with 16 bits wherever its attributes and bodies say float32."""
        twin, element = copy.deepcopy(node), self._format.element
        for tensor in _stored_tensors(twin):
            tensor.CopyFrom(numpy_helper.from_array(self._format.values(numpy_helper.to_array(tensor)), tensor.name))
        for inner in walk.nested_nodes([twin]):
            if inner.op_type in _FLOAT32_BY_DEFAULT and all(a.name != "dtype" for a in inner.attribute):
                inner.attribute.append(helper.make_attribute("dtype", element))
            for attribute in inner.attribute:
                if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
                    attribute.i = element
            for body in walk.subgraphs(inner):
                del body.value_info[:]
                for entry in (*body.input, *body.output):
                    if entry.type.tensor_type.elem_type == TensorProto.FLOAT:
                        entry.type.tensor_type.elem_type = element
        return twin

    def _add_twin(self, twin: onnx.NodeProto, renamed: dict[str, str]) -> None:
        twin.output[:] = [renamed.get(name, name) for name in twin.output]
        self._add(twin)

    def _add_switched(self, node: onnx.NodeProto) -> None:
        """Float32 holds every 16-bit value exactly, so carrying a 16-bit result in it changes no bit."""
        switch = switch_name(node.name)
        self._model.graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, []))
        halves = self._add_narrow(node, is_copy=True)
        fulls = {name: self._new(f"{name}_fp32") for name in halves}
        self._add_wide(node).output[:] = [fulls.get(name, name) for name in node.output]
        for name, half in halves.items():
            if self._conversion.is_float32(name):
                half = self._add(self._cast(half, self._new(f"{name}_rounded"), TensorProto.FLOAT))
            self._add(helper.make_node("Where", [switch, fulls[name], half], [name], self._new(f"{name}_Where")))


class _RoundingSplicer(_Splicer):
    """Tensors have the same 16-bit forms, and each node reads and writes them through Casts."""

    def _operand(self, name: str) -> str:
        if not self._conversion.is_float32(name):
            return name
        return self._add(self._cast(self._half(name), self._new(f"{name}_rounded"), TensorProto.FLOAT))

    def _twin(self, node: onnx.NodeProto) -> onnx.NodeProto:
        twin = copy.deepcopy(self._conversion.typed_bodies.get(node.name, node))
        twin.output[:] = node.output
        for tensor in _stored_tensors(twin):
            rounded = self._format.values(numpy_helper.to_array(tensor)).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
        for body in [body for inner in walk.nested_nodes([twin]) for body in walk.subgraphs(inner)][::-1]:
            typed = (*body.value_info, *body.output)
            floats = {entry.name for entry in typed if entry.type.tensor_type.elem_type == TensorProto.FLOAT}
            nodes = []
            for inner in body.node:
                nodes.append(inner)
                for k, name in enumerate(inner.output):
                    if name in floats and inner.op_type != "Constant":
                        inner.output[k], half = self._new(f"{name}_fp32"), self._new(f"{name}_{self._format.suffix}")
                        nodes.append(self._cast(inner.output[k], half, self._format.element))
                        nodes.append(self._cast(half, name, TensorProto.FLOAT))
            del body.value_info[:]
            walk.set_nodes(body, nodes)
        return twin

    def _add_twin(self, twin: onnx.NodeProto, renamed: dict[str, str]) -> None:
        fulls = {name: self._new(f"{name}_fp32") for name in renamed if self._conversion.is_float32(name)}
        super()._add_twin(twin, renamed | fulls)
        for name, full in fulls.items():
            self._add(self._cast(full, renamed[name], self._format.element))
