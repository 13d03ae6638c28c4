"""Walks over what a model nests: subgraphs, captured names and tensors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx

# Its type is far quicker to read than an attribute's fields.
_PLAIN = {getattr(onnx.AttributeProto, name + many) for name in ("INT", "FLOAT", "STRING") for many in ("", "S")}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    found: list[onnx.GraphProto] = []
    for attribute in node.attribute[:]:  # a slice is quicker to walk than the field
        if attribute.type not in _PLAIN:
            found += [attribute.g] if attribute.HasField("g") else attribute.graphs
    return found


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes and every node in their bodies."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from nested_nodes(body.node)


def captures(body: onnx.GraphProto) -> list[str]:
    """The names that a body reads from the graphs around it."""
    own = {entry.name for entry in body.input} | {tensor.name for tensor in body.initializer}
    own |= {sparse.values.name for sparse in body.sparse_initializer}
    own |= {name for node in body.node for name in node.output}
    used = [name for node in body.node for name in reads(node)] + [entry.name for entry in body.output]
    return [name for name in dict.fromkeys(used) if name not in own]


def reads(node: onnx.NodeProto) -> tuple[str, ...]:
    """A node's inputs and captures, without omitted ones."""
    names = node.input[:]
    for body in subgraphs(node):
        names += captures(body)
    return tuple(filter(None, dict.fromkeys(names)))


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for holder in (model.graph, *model.functions):
        yield from _tensors_of(holder.node)


def _tensors_of(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        if held := [attribute for attribute in node.attribute[:] if attribute.type not in _PLAIN]:
            for attribute in held:
                yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            bodies = subgraphs(node)
            yield from (tensor for body in bodies for tensor in body.initializer)
            yield from _tensors_of(inner for body in bodies for inner in body.node)


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Replace a graph's nodes. `nodes` may be its own."""
    refill(graph.node, onnx.GraphProto(node=nodes).node)


def refill(field: Any, items: Sequence[object]) -> None:
    """Replace the contents of a repeated field."""
    del field[:]
    field.extend(items)


def needed_nodes(nodes: Sequence[onnx.NodeProto], names: Iterable[str]) -> list[onnx.NodeProto]:
    """Those of the sorted `nodes` that these tensors depend on."""
    wanted, kept = set(names), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(reads(node))
    return kept[::-1]


def opset_of(model: onnx.ModelProto, domain: str = "") -> int:
    names = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
    return next((entry.version for entry in model.opset_import if entry.domain in names), 1)


def with_output_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with inferred types for its outputs, since exposed tensors are declared by name alone."""
    if all(entry.HasField("type") for entry in model.graph.output):
        return model
    return onnx.shape_inference.infer_shapes(model)
