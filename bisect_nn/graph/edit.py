"""Edits small cases. Each edit returns a new case, or None when the result is not a valid model."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto, defs, helper, numpy_helper

from bisect_nn.core.store import TENSOR
from bisect_nn.graph import ops, walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.slicing import declare

INVALID = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError)
_NOT_DIFFERENTIABLE = defs.OpSchema.DifferentiationCategory.NonDifferentiable
MOST_SETTING_ELEMENTS = 16
# A loop with a trip count up to this ends soon, whatever becomes of its condition.
MOST_TRIPS = 1000


def arrays_of(case: Case) -> dict[str, np.ndarray]:
    """The tensor inputs and the initializers of a case that is in memory."""
    fed = {name: value for name, value in case.feeds.items() if isinstance(value, np.ndarray)}
    return fed | {tensor.name: numpy_helper.to_array(tensor) for tensor in case.model.graph.initializer}


def uses(case: Case, name: str) -> list[tuple[onnx.NodeProto, int]]:
    return [(node, slot) for node in case.model.graph.node for slot, read in enumerate(node.input) if read == name]


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the graph, its functions, and the bodies in both."""
    for holder in (model.graph, *model.functions):
        yield from walk.nested_nodes(holder.node)


def graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """The main graph, and then every body, outer ones first."""
    return [model.graph, *(body for node in all_nodes(model) for body in walk.subgraphs(node))]


def nested_uses(case: Case, name: str) -> list[tuple[onnx.NodeProto, int]]:
    nodes = walk.nested_nodes(case.model.graph.node)
    return [(node, slot) for node in nodes for slot, read in enumerate(node.input) if read == name]


def trips_of(loop: onnx.NodeProto, case: Case) -> float:
    """The most iterations that a Loop can take. Infinite unless an input or an initializer says."""
    count = arrays_of(case).get(loop.input[0])
    return np.inf if count is None else count.item()


def open_loops(case: Case) -> list[onnx.NodeProto]:
    """The Loops that only their condition ends."""
    return [node for node in all_nodes(case.model) if node.op_type == "Loop" and trips_of(node, case) > MOST_TRIPS]


def settings_of(case: Case) -> set[str]:
    """Small operands whose length has a meaning, so that cropping leaves them: shapes, axes, pads and scales."""
    found = set()
    for name, array in arrays_of(case).items():
        if array.size <= MOST_SETTING_ELEMENTS and array.ndim <= 1:
            for node, slot in nested_uses(case, name):
                formal = ops.formal_input(node, slot, case.model)
                is_data = formal is None or slot == 0
                steers = formal and formal.differentiation_category == _NOT_DIFFERENTIABLE
                is_shape = array.dtype == np.int64 and (not is_data or node.op_type == "ConstantOfShape")
                if is_shape or (steers and not is_data and name not in case.feeds):
                    found.add(name)
    return found


def with_arrays(case: Case, arrays: Mapping[str, np.ndarray], model: onnx.ModelProto | None = None) -> Case | None:
    """Replace inputs and initializers. `model` is an edited copy of the case's own to put them in."""
    model = walk.copy_of(case.model) if model is None else model
    for tensor in model.graph.initializer:
        if tensor.name in arrays:
            tensor.CopyFrom(numpy_helper.from_array(arrays[tensor.name], tensor.name))
    feeds = {name: arrays.get(name, value) for name, value in case.feeds.items()}
    return rebuilt(model, feeds, case, keeps_dynamic=True)


def rebuilt(model: onnx.ModelProto, feeds: Mapping, like: Case, keeps_dynamic: bool = False) -> Case | None:
    """Declare the inputs from their values and the outputs by inference, and check the model. Changes `model`.

    With `keeps_dynamic`, a dim that had no size gets none: some faults, and some models, need that.
    """
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for entry in graph.input:
        if (tensor := initializers.get(entry.name)) is not None:
            entry.CopyFrom(helper.make_tensor_value_info(entry.name, tensor.data_type, tensor.dims))
        elif isinstance(feeds[entry.name], TENSOR) and entry.type.HasField("tensor_type"):
            exact = declare(entry.name, feeds[entry.name])
            for new, old in zip(exact.type.tensor_type.shape.dim, entry.type.tensor_type.shape.dim, strict=False):
                if keeps_dynamic and not old.HasField("dim_value"):
                    new.CopyFrom(old)
            entry.CopyFrom(exact)
    ranks = [len(entry.type.tensor_type.shape.dim) for entry in graph.output]
    del graph.value_info[:]
    for entry in graph.output:
        if entry.type.HasField("tensor_type"):
            entry.type.tensor_type.ClearField("shape")
    try:
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True, data_prop=True)
        for entry, known, rank in zip(graph.output, inferred.graph.output, ranks, strict=True):
            if entry.type.HasField("tensor_type"):
                shape = known.type.tensor_type.shape
                dims = [d.dim_value if d.HasField("dim_value") else None for d in shape.dim]
                dims = dims if known.type.tensor_type.HasField("shape") else [None] * rank
                if any(d is not None and d < 0 for d in dims):
                    return None
                entry.CopyFrom(helper.make_tensor_value_info(entry.name, known.type.tensor_type.elem_type, dims))
        onnx.checker.check_model(model)
    except INVALID:
        return None
    return Case(model, {entry.name: feeds[entry.name] for entry in graph.input if entry.name in feeds}, like.folder)


def with_same_shapes(model: onnx.ModelProto, feeds: Mapping, like: Case) -> Case | None:
    """A case like `like` with other values. It need be valid only where `like` is, and keeps its annotations."""
    checked = rebuilt(walk.copy_of(model), feeds, like, keeps_dynamic=True)
    if checked is None and rebuilt(walk.copy_of(like.model), like.feeds, like, keeps_dynamic=True):
        return None
    return checked if checked and not like.model.graph.value_info else Case(model, feeds, like.folder)


def optional_attributes(case: Case) -> Iterator[tuple[int, str]]:
    """The node and name of each attribute that could be left out."""
    for index, node in enumerate(case.model.graph.node):
        schema = ops.schema_of(node, case.model)
        for attribute in sorted(node.attribute, key=lambda a: a.name) if schema and node.op_type != "Constant" else ():
            if schema and attribute.name in schema.attributes and not schema.attributes[attribute.name].required:
                yield index, attribute.name


def without_attributes(case: Case, dropped: list[tuple[int, str]]) -> Case | None:
    model = walk.copy_of(case.model)
    for index, name in dropped:
        node = model.graph.node[index]
        node.attribute.remove(next(attribute for attribute in node.attribute if attribute.name == name))
    return rebuilt(model, case.feeds, case, keeps_dynamic=True)


def retyped(case: Case, changes: Callable[[np.dtype], bool], target: type) -> Case | None:
    """The case with its tensors of some dtypes in another, except for operands that only take their own.

    It is not checked: the reference evaluator runs float64 even where the schema has none.
    """
    model, element = walk.copy_of(case.model), helper.np_dtype_to_tensor_dtype(np.dtype(target))

    def is_changed(data_type: int) -> bool:
        return data_type not in (0, element) and changes(helper.tensor_dtype_to_np_dtype(data_type))

    def is_fixed(name: str) -> bool:
        formals = (ops.formal_input(node, slot, model) for node, slot in uses(case, name))
        return any(formal is not None and len(formal.types) <= 2 for formal in formals)

    feeds = dict(case.feeds)
    for tensor in walk.tensors(model):
        if is_changed(tensor.data_type) and not is_fixed(tensor.name):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(target), tensor.name))
    for entry in (*model.graph.input, *model.graph.output):
        if is_changed(entry.type.tensor_type.elem_type) and not is_fixed(entry.name):
            entry.type.tensor_type.elem_type = element
            if isinstance(value := feeds.get(entry.name), np.ndarray):
                feeds[entry.name] = value.astype(target)
    del model.graph.value_info[:]
    return None if model == case.model else Case(model, feeds, case.folder)


def keeps_meaning_when_widened(case: Case) -> bool:
    """Whether the case neither rounds on purpose, nor holds types that `retyped` does not reach."""
    for node in case.model.graph.node:
        target = next((TensorProto.DataType.Name(a.i) for a in node.attribute if a.name == "to" and a.i), "")
        is_quantised = node.op_type == "DequantizeLinear" or ops.tie_operand(node) is not None
        if "FLOAT" in target or is_quantised or node.op_type in ("CastLike", "BitCast") or walk.subgraphs(node):
            return False
    return True
