"""The arms of a model's If nodes, and a way to run one that no input is known to lead to."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from bisect_nn.graph import walk
from bisect_nn.graph.index import Graph

# For each If, by its label, whether it takes its `then_branch`.
Route = Mapping[str, bool]


@dataclass(frozen=True)
class Arm:
    label: str
    name: str  # then_branch or else_branch
    route: Route  # through the Ifs around it, and its own
    body: onnx.GraphProto


def label_of(node: onnx.NodeProto) -> str:
    return node.name or node.output[0]


def arms_in(graph: Graph, nodes: Iterable[onnx.NodeProto], route: Route | None = None) -> Iterator[Arm]:
    """The arms of every If in and below these nodes, outer ones first."""
    for node in nodes:
        if (function := graph.function_of(node)) is not None:
            yield from arms_in(graph, function.node, route)
        for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
            inner = route
            if node.op_type == "If":
                inner = {**(route or {}), label_of(node): attribute.name == "then_branch"}
                yield Arm(label_of(node), attribute.name, inner, attribute.g)
            yield from arms_in(graph, attribute.g.node, inner)


def route_to(graph: Graph, owner: int, outputs: Iterable[str]) -> Route:
    """The route to the node with these outputs, somewhere inside `owner`."""
    arms = arms_in(graph, [graph.nodes[owner]])
    around = [arm for arm in arms if any(list(n.output) == list(outputs) for n in graph.unfolded(arm.body.node))]
    return max((arm.route for arm in around), key=len, default={})


def forced(model: onnx.ModelProto, route: Route) -> onnx.ModelProto:
    """The model made to take this route. Conditions are still computed, so a compiler sees each If as it did."""
    if not route:
        return model
    model = walk.copy_of(model)
    _force_in(model.graph, route)
    for function in model.functions:
        _force_in(function, route)
    return model


def steered(model: onnx.ModelProto, route: Route) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model with new inputs that send it along this route, and their values. Its nodes keep their positions."""
    model, feeds = walk.copy_of(model), {}
    holders = [model.graph]
    for node in (node for holder in holders for node in holder.node):
        holders += walk.subgraphs(node)
        if node.op_type == "If" and label_of(node) in route:
            node.input[0] = name = f"{node.output[0]}/forced"
            feeds[name] = np.array(route[label_of(node)])
    model.graph.input.extend(helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, []) for name in feeds)
    return model, feeds


def _force_in(holder: onnx.GraphProto | onnx.FunctionProto, route: Route) -> None:
    nodes = []
    for node in holder.node:
        for body in walk.subgraphs(node):
            _force_in(body, route)
        if node.op_type == "If" and label_of(node) in route:
            given, inverse, chosen = node.input[0], f"{node.output[0]}/inverse", f"{node.output[0]}/forced"
            nodes.append(helper.make_node("Not", [given], [inverse]))
            nodes.append(helper.make_node("Or" if route[label_of(node)] else "And", [given, inverse], [chosen]))
            node.input[0] = chosen
        nodes.append(node)
    walk.refill(holder.node, nodes)
