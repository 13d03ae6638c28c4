"""Cuts any set of nodes out of a graph as a valid model.

Nodes and weights are copied from the original protos. A round trip through graphsurgeon would
lose captures, overloads and metadata, and takes seconds on a large graph.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor, tensors_in
from bisect_nn.graph import walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph

SHAPE_OF = "/bisect_nn/shape"
_unfed: WeakKeyDictionary[Graph, Case] = WeakKeyDictionary()


def declare(name: str, value: LazyValue, declared: onnx.ValueInfoProto | None = None) -> onnx.ValueInfoProto:
    """The exact type of a value. `declared` fills in what a sequence or an optional cannot show."""
    if declared is not None and declared.type.WhichOneof("value") not in (None, "tensor_type"):
        return helper.make_value_info(name, declared.type)
    if isinstance(value, TENSOR):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
    items = tensors_in(value)
    element = helper.np_dtype_to_tensor_dtype(items[0].dtype) if items else onnx.TensorProto.FLOAT
    if value is None:
        tensor = helper.make_tensor_type_proto(element, None)
        return helper.make_value_info(name, helper.make_optional_type_proto(tensor))
    return helper.make_tensor_sequence_value_info(name, element, None)


def boundary_outputs(graph: Graph, nodes: Collection[int]) -> list[str]:
    """What the rest of the model sees of these nodes. Exposing more would block fusions."""
    inside = set(nodes)
    return [
        name
        for i in sorted(inside)
        for name in graph.used_writes(i)
        if name in graph.output_names or not inside.issuperset(graph.consumers.get(name, [-1]))
    ]


def cut(
    graph: Graph,
    nodes: Iterable[int],
    values: Mapping[str, LazyValue],
    outputs: Sequence[str] | None = None,
    fed: Collection[str] = (),
    typed_outputs: bool = True,
) -> Case:
    """The slice of `nodes`, with its boundary taken from `values`.

    What follows from weights and shapes stays constant, since backends treat a run-time shape or
    axis differently. Names in `fed` become inputs all the same, and so do open conditions.
    """
    inside, fed = set(nodes), {*fed, *graph.open_conditions}
    outputs = boundary_outputs(graph, inside) if outputs is None else outputs
    needed = dict.fromkeys(name for i in sorted(inside) for name in graph.reads[i])
    model = empty_like(graph)
    body, feeds, carried = model.graph, {}, set[int]()
    for name in needed:
        source = graph.producer.get(name)
        if source in inside:
            continue
        if name in graph.inputs and name not in fed:
            body.input.append(as_declared(graph.inputs[name], values[name]))
            feeds[name] = values[name]
        elif source is not None and source in graph.literals and name not in fed:
            carried.add(source)
        elif name in graph.sparse:
            body.sparse_initializer.append(graph.sparse[name])
        elif name in graph.initializers and name not in fed:
            add_weight(model, graph.initializers[name], listed=name in graph.listed_weights)
        elif name in graph.static and name not in fed and isinstance(values[name], TENSOR):
            add_weight(model, numpy_helper.from_array(fetch_tensor(values[name]), name))
        else:
            body.input.append(declare(name, values[name], graph.declared.get(name)))
            feeds[name] = values[name]
    body.node.extend(graph.nodes[i] for i in sorted(inside | carried))
    _make_node_names_unique(body)
    for name in outputs:
        known = typed_outputs and name in values
        body.output.append(declare(name, values[name], graph.declared.get(name)) if known else untyped(name))
    if graph.functions:
        called = {id(graph.function_of(node)) for node in graph.unfolded(body.node)}
        model.functions.extend(f for f in graph.functions.values() if id(f) in called)
    return Case(model, feeds, graph.folder)


def whole(graph: Graph, feeds: Mapping[str, LazyValue]) -> Case:
    """The user's model, changed only where no backend would take it: node order and repeated names."""
    if graph not in _unfed:
        model, names = graph.model, [node.name for node in graph.nodes if node.name]
        if not graph.was_sorted or len(set(names)) < len(names):
            model = walk.copy_of(model)
            walk.set_nodes(model.graph, graph.nodes)
            _make_node_names_unique(model.graph)
        _unfed[graph] = Case(model, {}, graph.folder)
    return _unfed[graph].fed({name: feeds[name] for name in graph.inputs})


def showing_shapes(case: Case, names: Iterable[str]) -> Case:
    """The case with the shape of each of these tensors as an output, under NAME + SHAPE_OF. That takes no room."""
    model = walk.copy_of(case.model)
    for name in sorted(names):
        model.graph.node.append(helper.make_node("Shape", [name], [name + SHAPE_OF]))
        model.graph.output.append(untyped(name + SHAPE_OF))
    return Case(model, case.feeds, case.folder)


def untyped(name: str) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=name)


def empty_like(graph: Graph) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=graph.model.ir_version, opset_import=graph.model.opset_import)
    model.graph.name = "slice"
    return model


def add_constant(model: onnx.ModelProto, name: str, value: np.ndarray) -> str:
    add_weight(model, numpy_helper.from_array(value, name))
    return name


def add_weight(model: onnx.ModelProto, tensor: onnx.TensorProto, listed: bool = False) -> None:
    model.graph.initializer.append(tensor)
    if listed or model.ir_version < 4:  # IR 3 requires it
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def as_declared(entry: onnx.ValueInfoProto, value: LazyValue) -> onnx.ValueInfoProto:
    """A model input with its dynamic dims, which steer optimisers, and with a rank, which the checker needs."""
    return entry if entry.type.tensor_type.HasField("shape") else declare(entry.name, value, entry)


def _make_node_names_unique(body: onnx.GraphProto) -> None:
    seen = set()
    for node in body.node:
        if node.name in seen:
            node.ClearField("name")
        elif node.name:
            seen.add(node.name)
