"""Opens an If, Loop, Scan or function call: its body becomes a model, with the inputs it ran on."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
from onnx import helper

from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.graph import walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import add_constant, as_declared, declare, empty_like, untyped

MOST_ITERATIONS = 256

Body = tuple[Graph, dict[str, LazyValue]]
# Runs a body and returns its outputs, or None when it cannot.
Step = Callable[[Body], Mapping[str, LazyValue] | None]


def bodies(graph: Graph, index: int, values: Mapping[str, LazyValue], step: Step) -> Iterator[Body]:
    """The branch that ran and then the other, each iteration in turn, or the function's body."""
    node = graph.nodes[index]
    opener = _Opener(graph, node, values)
    if (function := graph.function_of(node)) is not None:
        yield opener.call(function)
    elif node.op_type == "If":
        taken = bool(opener.tensor(node.input[0]).all())
        for name in ("then_branch", "else_branch") if taken else ("else_branch", "then_branch"):
            yield opener.open(opener.attributes[name], name, {}, {})
    elif node.op_type == "Loop":
        yield from opener.loop(step)
    elif node.op_type == "Scan" and walk.opset_of(graph.model) > 8:
        yield from opener.scan(step)


def inside_an_if(case: Case) -> Case:
    """The case with its nodes in both branches of an If."""
    model, condition = walk.copy_of(case.model), "bisect_nn/condition"
    graph = model.graph
    branch = helper.make_graph(graph.node, "branch", [], graph.output)
    for entry in graph.output:
        entry.name += "/bisect_nn/outside"
    del graph.node[:]
    outputs = [entry.name for entry in graph.output]
    graph.node.append(helper.make_node("If", [condition], outputs, then_branch=branch, else_branch=branch))
    graph.input.append(declare(condition, np.array(True)))
    return Case(model, {**case.feeds, condition: np.array(True)}, case.folder)


class _Opener:
    def __init__(self, graph: Graph, node: onnx.NodeProto, values: Mapping[str, LazyValue]) -> None:
        self.graph, self.node, self.values = graph, node, values
        self.attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}

    def value(self, name: str) -> LazyValue:
        return self.values[name] if (literal := self.graph.literal_value(name)) is None else literal

    def tensor(self, name: str) -> np.ndarray:
        return fetch_tensor(self.value(name))

    def open(self, body: onnx.GraphProto, label: str, fed: dict[str, LazyValue], bound: dict[str, str]) -> Body:
        """Make a model of a body. `bound` maps its names to tensors outside; captures keep their own names."""
        model, feeds = empty_like(self.graph), dict(fed)
        model.ir_version = max(model.ir_version, 4)
        model.functions.extend(self.graph.model.functions)
        model.graph.node.extend(body.node)
        model.graph.initializer.extend(body.initializer)
        model.graph.output.extend(body.output)
        captures = list(walk.captures(body))
        for inner, outer in ({name: name for name in captures} | bound).items():
            if outer in self.graph.static and isinstance(self.value(outer), TENSOR):
                add_constant(model, inner, self.tensor(outer))
            else:
                feeds[inner] = self.value(outer)
        declared = {entry.name: entry for entry in body.input}
        for name, value in feeds.items():
            # An importer may fail only while a dim is dynamic.
            own = self.graph.inputs.get(name) if name in captures else None
            model.graph.input.append(as_declared(own, value) if own else declare(name, value, declared.get(name)))
        where = f"{self.node.op_type} {self.node.name or self.node.output[0]}: {label}"
        return Graph(model, self.graph.folder, (*self.graph.inside, where)), feeds

    def call(self, function: onnx.FunctionProto) -> Body:
        bound = {formal: actual for formal, actual in zip(function.input, self.node.input, strict=False) if actual}
        used = [formal for formal, actual in zip(function.output, self.node.output, strict=False) if actual]
        body = helper.make_graph(function.node, "body", map(untyped, bound), map(untyped, used))  # type: ignore[arg-type]
        given = {a.name: a for a in (*function.attribute_proto, *self.node.attribute)}
        for inner in walk.nested_nodes(body.node):
            inner.input[:] = ["" if name in function.input and name not in bound else name for name in inner.input]
            for attribute in [a for a in inner.attribute if a.ref_attr_name]:
                if attribute.ref_attr_name in given:
                    name = attribute.name
                    attribute.CopyFrom(given[attribute.ref_attr_name])
                    attribute.name = name
                else:
                    inner.attribute.remove(attribute)
        graph, feeds = self.open(body, "function body", {}, bound)
        known = {entry.domain for entry in graph.model.opset_import}
        graph.model.opset_import.extend(entry for entry in function.opset_import if entry.domain not in known)
        return graph, feeds

    def loop(self, step: Step) -> Iterator[Body]:
        body = self.attributes["body"]
        trips, condition, *initial = [*self.node.input, ""][: max(2, len(self.node.input))]
        state = [self.value(condition) if condition else np.array(True), *map(self.value, initial)]
        for k in range(min(MOST_ITERATIONS, self.tensor(trips).item() if trips else MOST_ITERATIONS)):
            if condition and not fetch_tensor(state[0]).all():
                return
            fed = dict(zip((entry.name for entry in body.input), [np.array(k, np.int64), *state], strict=True))
            opened = self.open(body, f"iteration {k}", fed, {})
            yield opened
            if (outputs := step(opened)) is None:
                return
            state = [outputs[entry.name] for entry in body.output[: len(state)]]

    def scan(self, step: Step) -> Iterator[Body]:
        body, count = self.attributes["body"], self.attributes["num_scan_inputs"]
        state = list(map(self.value, self.node.input[:-count]))
        axes, backwards = (self.attributes.get(f"scan_input_{key}", [0] * count) for key in ("axes", "directions"))
        layout = zip(self.node.input[-count:], axes, backwards, strict=True)
        scanned = [np.moveaxis(self.tensor(name), axis, 0)[:: -1 if back else 1] for name, axis, back in layout]
        for k, items in enumerate(itertools.islice(zip(*scanned, strict=False), MOST_ITERATIONS)):
            fed = dict(zip((entry.name for entry in body.input), [*state, *map(np.array, items)], strict=True))
            opened = self.open(body, f"iteration {k}", fed, {})
            yield opened
            if (outputs := step(opened)) is None:
                return
            state = [outputs[entry.name] for entry in body.output[: len(state)]]
