"""Makes the float32 model ready to convert, and says what a format and a runtime's tools must offer for that."""

import math
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from bisect_nn.backends.spec import BELIEVED_SIDE
from bisect_nn.commands.precision.request import TITLES, PrecisionRequest
from bisect_nn.commands.precision.results import Cause
from bisect_nn.core.errors import UsageError
from bisect_nn.core.interface import command
from bisect_nn.graph import walk, weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph

Range = tuple[float, float]
# Marks the outputs of a node's copy that reads the recorded float32 tensors, and so shows its own error.
ALONE = "/bisect_nn/alone"
# Per-channel weights and bfloat16 came with the first, and convolutions in bfloat16 with the second.
LEAST_OPSET, BFLOAT16_CONV_OPSET = 13, 22
_QUANTISED_OP = re.compile(r"\w*(Quantize|Dequantize|QLinear|Integer|NBits|Bnb4)\w*|QGemm|QAttention")


class Tools(Protocol):
    FUNCTIONS: Mapping[str, str]  # for each int8 format, the one that takes a keep list
    default_int8_op_types: Callable[[], set[str]]
    quantised: Callable[..., onnx.ModelProto]
    dynamically_quantised: Callable[..., onnx.ModelProto]
    ranges_arguments: Callable[[Mapping[str, Range], Path], dict[str, Any] | None]
    dynamic_exclusions: Callable[[Iterable[onnx.NodeProto]], list[str]]
    script: Callable[[str, Path, Path, str], str]
    Histograms: Callable[[Mapping[str, Range]], Any]


TOOLS: Tools = BELIEVED_SIDE.part("converting")


class Conversion(ABC):
    """One way to lower the precision of any set of a model's nodes. A node so converted is called narrow."""

    weights_only = False
    recipe: object = None  # the choices that were made within the format

    def __init__(self, graph: Graph, untested: Mapping[str, str]) -> None:
        self.graph, self._untested = graph, untested
        self.candidates: list[str] = []  # the names of the nodes that may be narrow or kept, in graph order
        self.fixed: dict[str, tuple[Cause, str]] = {}  # the nodes that must be kept, and why

    def offer(self, node: str, obstacle: str | None = None) -> None:
        if obstacle:
            self.fixed[node] = "unsupported", obstacle
        elif node in self._untested:
            self.fixed[node] = "untested", self._untested[node]
        else:
            self.candidates.append(node)

    def stored_values(self) -> dict[str, int]:
        """The elements of float32 weights that each candidate, and each node that must be kept, reads."""
        graph, listed = self.graph, {*self.candidates, *self.fixed}
        sizes = {name: math.prod(t.dims) for name, t in graph.initializers.items() if t.data_type == t.FLOAT}
        return {n.name: sum(sizes.get(name, 0) for name in n.input) for n in graph.nodes if n.name in listed}

    @abstractmethod
    def convert(self, graph: Graph, keep: Collection[str]) -> Case:
        """Convert the model, or a graph with copies of its nodes. The case has no feeds, and lasts to the next call."""


@dataclass(frozen=True)
class FloatModel:
    graph: Graph  # its folder is a scratch folder, so converted weights may be written there
    changes: tuple[str, ...]  # those after which a keep list no longer fits the user's file


def require_float32(graph: Graph) -> None:
    nodes = list(graph.unfolded(graph.nodes))
    types = [tensor.data_type for tensor in walk.tensors(graph.model)]
    types += [entry.type.tensor_type.elem_type for entry in graph.inputs.values()]
    types += [a.i for node in nodes if node.op_type == "Cast" for a in node.attribute if a.name == "to"]
    names = {TensorProto.DataType.Name(t).lower() for t in set(types) if t in TensorProto.DataType.values()}
    narrow = [f"{t} tensors" for t in sorted(names) if re.match(r"b?float(16|8|4)", t)]
    narrow += sorted({f"{node.op_type} nodes" for node in nodes if _QUANTISED_OP.fullmatch(node.op_type)})
    if narrow:
        raise UsageError(
            f"The model is already in low precision: it has {' and '.join(narrow[:2])}. Give the float32 model that "
            "it was made from. To see where the two part, "
            f"use {command('compare', 'FLOAT32.onnx --model-b OTHER.onnx')}."
        )
    if "float" not in names:
        raise UsageError("The model has no float32 inputs, weights or casts to convert. Give a float32 model.")


def prepare(original: Graph, request: PrecisionRequest, scratch: Path) -> FloatModel:
    model, changes = walk.copy_of(original.model), []
    del model.graph.value_info[:]
    walk.set_nodes(model.graph, original.nodes)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
        changes.append("its local functions were inlined")
    convolves = request.to == "bf16" and not request.weights_only and any("Conv" in n.op_type for n in original.nodes)
    opset, needed = walk.opset_of(model), BFLOAT16_CONV_OPSET if convolves else LEAST_OPSET
    if request.to != "fp16" and opset < needed:
        model = _upgraded(model, needed, TITLES[request.to])
        changes.append(f"its opset was raised from {opset} to {needed}")
    model = weights.with_weights(model, original.folder)
    _store_constants(model)
    if _name_nodes(model):
        changes.append("its nodes were given unique names")
    folder = Path(tempfile.mkdtemp(dir=scratch))
    return FloatModel(Graph(weights.spill(model, folder / "weights.bin"), folder), tuple(changes))


def _upgraded(model: onnx.ModelProto, opset: int, title: str) -> onnx.ModelProto:
    try:
        upgraded = onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UsageError(
            f"{title} needs opset {opset}, and ONNX cannot convert this model from opset {walk.opset_of(model)} "
            f"({str(error)[-200:]}). Export it again with opset {opset} or later."
        ) from None
    del upgraded.graph.value_info[:]
    upgraded.ir_version = max(upgraded.ir_version, helper.find_min_ir_version_for(upgraded.opset_import, True))
    return upgraded


def _store_constants(model: onnx.ModelProto) -> None:
    """The quantiser takes only initializers for weights, and a weight that is also an input is no constant."""
    graph, kept = model.graph, []
    outputs = {entry.name for entry in graph.output}
    for node in graph.node:
        tensor = float_literal(node) if outputs.isdisjoint(node.output) else None
        if tensor is None:
            kept.append(node)
        else:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
    for tensor in graph.initializer:
        if tensor.float_data:  # only raw bytes move to a file
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    stored = {tensor.name for tensor in graph.initializer}
    walk.set_nodes(graph, kept)
    walk.refill(graph.input, [entry for entry in graph.input if entry.name not in stored])
    model.ir_version = max(model.ir_version, 4)  # IR 3 lists every weight as an input


def float_literal(node: onnx.NodeProto) -> TensorProto | None:
    if node.op_type != "Constant" or len(node.attribute) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.name in ("value_float", "value_floats"):
        return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), np.float32))
    return attribute.t if attribute.t.data_type == TensorProto.FLOAT else None


def _name_nodes(model: onnx.ModelProto) -> bool:
    """Whether any needed a name."""
    taken, seen, named = {node.name for node in model.graph.node}, {""}, False
    for position, node in enumerate(model.graph.node):
        if node.name in seen and node.op_type != "Constant":
            node.name, named = fresh_name(f"{node.op_type}_{position}", taken), True
        elif node.name in seen:
            node.ClearField("name")
        seen.add(node.name)
    return named


def fresh_name(wanted: str, taken: set[str]) -> str:
    while wanted in taken:
        wanted += "_"
    taken.add(wanted)
    return wanted


def names_in(graph: Graph) -> set[str]:
    """The names of all nodes and tensors, also inside bodies."""
    nodes = list(walk.nested_nodes(graph.nodes))
    graphs = [graph.model.graph, *(body for node in nodes for body in walk.subgraphs(node))]
    names = {name for node in nodes for name in (node.name, *node.input, *node.output)}
    return names | {entry.name for each in graphs for entry in (*each.input, *each.initializer)}


def original_name(tensor: str) -> str:
    return tensor.removesuffix(ALONE)


def drop_unused(model: onnx.ModelProto) -> None:
    """Remove the nodes and weights that no output needs. The nodes must be in order."""
    graph, outputs = model.graph, {entry.name for entry in model.graph.output}
    walk.set_nodes(graph, walk.needed_nodes(graph.node, outputs))
    needed = outputs.union(*map(walk.reads, graph.node))
    walk.refill(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in needed])


def rename_reads(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Rename a node's inputs, and its bodies' captures too."""
    node.input[:] = [names.get(name, name) for name in node.input]
    for body in walk.subgraphs(node):
        captured = {name: names[name] for name in walk.captures(body) if name in names}
        for inner in body.node:
            rename_reads(inner, captured)
        for entry in body.output:
            entry.name = captured.get(entry.name, entry.name)
