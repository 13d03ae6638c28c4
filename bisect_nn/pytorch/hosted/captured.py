"""Runs what an exporter captured, one operation at a time, so that any result can be seen or replaced."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from bisect_nn.core.trace import Op, Trace
from bisect_nn.pytorch.hosted.lines import line_among

Compute = Callable[[Mapping[str, Any]], Sequence[Any]]


@dataclass(frozen=True)
class Captured:
    trace: Trace  # without values
    computes: Sequence[Compute]  # one for each operation
    fixed: Mapping[str, Any]  # weights and constants

    def run(
        self, inputs: Sequence[torch.Tensor], put: Mapping[str, torch.Tensor], wanted: Collection[str]
    ) -> Iterator[tuple[str, torch.Tensor | Exception]]:
        """Yields the `wanted` results. What follows from an operation that raises is left out."""
        values = {**self.fixed, **dict(zip(self.trace.inputs, inputs, strict=True)), **put}
        left = set(wanted)
        yield from ((name, values[name]) for name in left & values.keys() if isinstance(values[name], torch.Tensor))
        last_reader = {name: k for k, each in enumerate(self.trace.ops) for name in each.reads}
        for k, (operation, compute) in enumerate(zip(self.trace.ops, self.computes, strict=True)):
            if not all(name in values for name in operation.reads):
                continue
            try:
                results = compute(values)
            except Exception as error:
                yield from ((name, error) for name in operation.writes if name not in put)
                continue
            for name, result in zip(operation.writes, results, strict=False):
                if isinstance(values.setdefault(name, result), torch.Tensor) and name in left:
                    yield name, values[name]
            for name in operation.reads:
                if last_reader[name] == k:
                    del values[name]


def of_exported_program(program: torch.export.ExportedProgram) -> Captured:
    signature, state = program.graph_signature, {**program.state_dict, **program.constants}
    nodes = {node.name: node for node in program.graph.nodes}
    fixed: dict[str, Any] = {}
    inputs, operations, computes = [], [], []
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind != InputKind.USER_INPUT:
            fixed[node.name] = state.get(spec.target)
        elif isinstance(value := node.meta.get("val"), torch.Tensor):
            inputs.append(node.name)
        else:
            fixed[node.name] = value.node.hint if isinstance(value, torch.SymInt) else value
    for node in nodes.values():
        if node.op == "get_attr":
            fixed[node.name] = getattr(program.graph_module, node.target)
        elif node.op == "call_function":
            frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
            modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
            line = line_among(((f, int(n)) for f, n in reversed(frames)), str(node.target), "".join(modules[-1:]))
            operations.append(Op(tuple(each.name for each in node.all_input_nodes), (node.name,), line))
            computes.append(partial(_call_node, node))
    results = zip(signature.output_specs, program.graph.output_node().args[0], strict=True)
    outputs = [
        node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, torch.fx.Node)
    ]
    tensors = tuple(node.name for node in outputs if isinstance(node.meta.get("val"), torch.Tensor))
    return Captured(Trace(tuple(operations), tuple(inputs), tensors, dict.fromkeys(fixed, "")), computes, fixed)


def _call_node(node: torch.fx.Node, values: Mapping[str, Any]) -> list[Any]:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: values[each.name])
    return [node.target(*args, **kwargs)]


def of_trace(graph: torch.Graph, given: Sequence[Any], positions: Sequence[int]) -> Captured:
    """Reads a TorchScript graph. `given` has a value for each input of it, with the example's at `positions`."""
    names = [value.debugName() for value in graph.inputs()]
    inputs = tuple(names[k] for k in positions)
    fixed = {name: value for name, value in zip(names, given, strict=True) if name not in inputs}
    operations, computes = [], []
    for node in graph.nodes():
        frames = re.findall(r"(?m)^(.+?)\((\d+)\): ", node.sourceRange())
        line = line_among(((f, int(n)) for f, n in frames), node.kind().replace("::", "."), _module_of(node))
        reads = {value.debugName(): value for value in _read_from_outside(node) if not _is_constant(value)}
        operations.append(Op(tuple(reads), tuple(value.debugName() for value in node.outputs()), line))
        computes.append(partial(_call_alone, cache(partial(_as_function, graph, node, reads)), list(reads)))
    outputs = tuple(value.debugName() for value in graph.outputs())
    return Captured(Trace(tuple(operations), inputs, outputs, dict.fromkeys(fixed, "")), computes, fixed)


def _module_of(node: torch.Node) -> str:
    """A scope reads `Net::/Sequential::blocks/Block::blocks.2`: a container's child repeats its parent's name."""
    path: list[str] = []
    for part in filter(None, (scope.rpartition("::")[2] for scope in node.scopeName().split("/"))):
        names = part.split(".")
        shared = next((n for n in range(len(names) - 1, 0, -1) if path[-n:] == names[:n]), 0)
        path += names[shared:]
    return ".".join(path)


def _read_from_outside(node: torch.Node) -> Iterator[torch.Value]:
    yield from node.inputs()
    for block in node.blocks():
        own = {value.unique() for value in block.inputs()}
        for inner in (*block.nodes(), block.returnNode()):
            yield from (value for value in _read_from_outside(inner) if value.unique() not in own)
            own |= {value.unique() for value in inner.outputs()}


def _is_constant(value: torch.Value) -> bool:
    """It stays with its reader: on the way through Python, a number that stands for a tensor would lose that mark."""
    return value.node().kind() == "prim::Constant"


def _as_function(_owner: torch.Graph, node: torch.Node, reads: Mapping[str, torch.Value]) -> Callable[..., Any]:
    """A node lives only as long as its graph is held."""
    graph = torch.Graph()
    inputs = {name: graph.addInput().setType(_without_sizes(value.type())) for name, value in reads.items()}
    for value in filter(_is_constant, _read_from_outside(node)):
        inputs[value.debugName()] = graph.insertNode(graph.createClone(value.node(), lambda own: own)).output()
    clone = graph.insertNode(graph.createClone(node, lambda value: inputs[value.debugName()]))
    for value in clone.outputs():
        graph.registerOutput(value.setType(_without_sizes(value.type())))
    graph.makeMultiOutputIntoTuple()
    return torch._C._create_function_from_graph("operation", graph)


def _without_sizes(kind: Any) -> Any:
    return torch.TensorType.get() if isinstance(kind, torch.TensorType) else kind


def _call_alone(function: Callable[[], Callable[..., Any]], reads: Sequence[str], values: Mapping[str, Any]) -> Any:
    with torch.jit.optimized_execution(False):
        return function()(*(values[name] for name in reads)) or ()
