"""Walks over what a model nests: subgraphs, captured names and tensors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    found = []
    for attribute in node.attribute:
        if attribute.HasField("g"):
            found.append(attribute.g)
        found.extend(attribute.graphs)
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
    names = [*node.input, *(name for body in subgraphs(node) for name in captures(body))]
    return tuple(name for name in dict.fromkeys(names) if name)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for holder in (model.graph, *model.functions):
        for node in nested_nodes(holder.node):
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                yield from attribute.tensors
            for body in subgraphs(node):
                yield from body.initializer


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
