"""Compiles some nodes of a graph from Dynamo, and leaves the others to eager mode.

It imports only PyTorch, since `fix` copies it into apply.py.
"""

import itertools
import operator
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


def frames_of(node: Node) -> list[tuple[str, int, str]]:
    """The file, the number and the code of each line that led to the node, innermost first."""
    found = re.findall(r'File "([^"]+)", line (\d+).*(?:\n +(?!File ")(.*))?', node.meta.get("stack_trace") or "")
    return [(file, int(number), code.strip()) for file, number, code in reversed(found)]


def source_of(node: Node) -> tuple[str, str]:
    """The name of the file and the code of the line that made the node. Both outlast edits elsewhere."""
    own = os.path.dirname(torch.__file__) + os.sep
    lines = ((os.path.basename(file), code) for file, _, code in frames_of(node) if not file.startswith(own))
    return next(lines, ("", path_of(node)))  # a model of PyTorch's own layers has no line


def path_of(node: Node) -> str:
    """The way to the node's module, such as L['self'].blocks.3."""
    return "".join([path.partition("@")[0] for path, _ in (node.meta.get("nn_module_stack") or {}).values()][-1:])


def partly_compiled(module: GraphModule, chosen: Collection[Node], backend: Backend) -> GraphModule:
    """Each run of chosen nodes is compiled as one graph, when it is first called."""
    outer, values = Graph(), dict[Node, Node]()
    for is_chosen, nodes in _runs(module.graph, {node for node in chosen if node.op.startswith("call")}):
        if not is_chosen:
            for node in nodes:
                values[node] = outer.node_copy(node, values.__getitem__)
            continue
        sizes = [node for node in module.graph.find_nodes(op="placeholder") if isinstance(_example(node), torch.SymInt)]
        part, inputs, outputs = cut_out(nodes, sizes)
        call = _compiled_on_first_call(GraphModule(module, part), list(map(_example, inputs)), backend)
        results = outer.call_function(call, tuple(values[node] for node in inputs))
        values |= {node: outer.call_function(operator.getitem, (results, k)) for k, node in enumerate(outputs)}
    return GraphModule(module, outer)


def cut_out(nodes: Sequence[Node], also_fed: Sequence[Node] = ()) -> tuple[Graph, list[Node], list[Node]]:
    """Returns the nodes as a graph of their own, with the nodes that stand for its inputs and outputs."""
    graph, own, inside = Graph(), dict[Node, Node](), set(nodes)
    read = dict.fromkeys([*also_fed, *(each for node in nodes for each in node.all_input_nodes if each not in inside)])
    inputs = [node for node in read if node.op != "get_attr"]
    for node in inputs:
        own[node] = graph.placeholder(node.name)
        own[node].meta["example_value"] = _example(node)
    for node in (*(node for node in read if node.op == "get_attr"), *nodes):
        own[node] = graph.node_copy(node, own.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output(tuple(own[node] for node in outputs))
    return graph, inputs, outputs


def _runs(graph: Graph, chosen: set[Node]) -> list[tuple[bool, list[Node]]]:
    """Only tensors and sizes can pass into a compiled graph or out of it. Nodes that need more stay eager."""
    in_order = sorted(graph.nodes, key=lambda node: node.op not in ("placeholder", "get_attr"))
    while True:
        runs = [(key, list(nodes)) for key, nodes in itertools.groupby(in_order, chosen.__contains__)]
        run_of = {node: k for k, (_, nodes) in enumerate(runs) for node in nodes}
        odd = (n for n in in_order if n.op != "get_attr" and not isinstance(_example(n), torch.Tensor | torch.SymInt))
        parted = {each for node in odd for user in node.users if run_of[user] != run_of[node] for each in (node, user)}
        if chosen.isdisjoint(parted):
            return runs
        chosen = chosen - parted


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _compiled_on_first_call(part: GraphModule, examples: list[Any], backend: Backend) -> Callable[..., Any]:
    sizes = (size for each in examples for size in (each.shape if isinstance(each, torch.Tensor) else [each]))
    is_symbolic, compiled = any(isinstance(size, torch.SymInt) for size in sizes), list[Any]()
    fake_mode = next((each.fake_mode for each in examples if isinstance(each, torch.Tensor)), None)

    def compiled_part(*values: Any) -> Any:
        if not compiled:
            context = torch._guards.TracingContext(fake_mode) if is_symbolic and fake_mode else None
            with _disable_current_modes(), torch._guards.tracing(context):  # a recorder must not see the compiler work
                compiled.append(backend(part, examples if is_symbolic and fake_mode else list(values)))
        return compiled[0](*values)

    return compiled_part
