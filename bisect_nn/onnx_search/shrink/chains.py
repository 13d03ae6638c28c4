"""Shortens the chain between a root and the op that raises. The test of each candidate keeps the root the same.

A tensor in the chain is made by a shorter way: past a node, straight from the root, or as what a slice would feed.
What follows from shapes is never fed at run time, which could swap the bug for another with the same words.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_nn.core.store import TENSOR, fetch_tensor
from bisect_nn.graph import edit, walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.slicing import declare
from bisect_nn.onnx_search.probe.roots import ImportTrace
from bisect_nn.onnx_search.shrink.problem import Problem

# Of a tensor that is made up only for its shape.
MOST_ELEMENTS_FOR_A_SHAPE = 1 << 22
# An op, its further operands and its attributes.
_Step = tuple[str, dict[str, np.ndarray], dict]


@dataclass(frozen=True)
class _Way:
    """Another way to `tensor`: from `source` through `nodes`, which may read new inputs and constants."""

    tensor: str
    source: str | None = None
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    fed: dict[str, np.ndarray] = field(default_factory=dict)
    constant: dict[str, np.ndarray] = field(default_factory=dict)


def shorten_chain(problem: Problem, trace_of: Callable[[Case], ImportTrace | None]) -> None:
    while trace := trace_of(problem.case):
        case, size = problem.case, len(trace.graph.operators)
        roots = {root.node for root in trace.roots(trace.raising)}
        ways = ((_kept(trace, way), way) for way in _ways(trace))
        sized = ((len(kept) + len(way.nodes), way) for kept, way in ways if not roots or roots.intersection(kept))
        shorter = sorted((each for each in sized if each[0] < size), key=lambda each: each[0])
        if not problem.attempt(_rewired(case, trace, way) for _, way in shorter):
            return


def _ways(trace: ImportTrace) -> Iterator[_Way]:
    graph, roots = trace.graph, trace.roots(trace.raising)
    from_roots = [name for root in roots for name in graph.used_writes(root.node) if trace.loss(name)]
    yield _Way("")  # without the nodes that the raising one does not need
    for node in reversed(graph.operators):
        for name in graph.used_writes(node) if node != trace.raising else ():
            if not isinstance(trace.values.get(name), TENSOR):
                continue
            value, is_static = fetch_tensor(trace.values[name]), name in graph.static
            yield _Way(name, constant={name: value}) if is_static else _Way(name, fed={name: value})
            yield from (
                _Way(name, source) for source in graph.reads[node] if graph.producer.get(source) in graph.operators
            )
            yield from _from_a_shape(name, value, trace.unusual_form(name))
            for source in (source for source in from_roots if graph.producer[source] < node and trace.loss(name)):
                yield from _bridges(trace, source, name, value)


def _from_a_shape(name: str, value: np.ndarray, form: str | None) -> Iterator[_Way]:
    """The same sizes, read off a new input."""
    dims = value.ravel().tolist()
    if form and value.dtype == np.int64 and min(dims, default=0) > 0 and math.prod(dims) <= MOST_ELEMENTS_FOR_A_SHAPE:
        like, shape = {f"{name}/like": np.zeros(dims, np.float32)}, name if value.ndim else f"{name}/shape"
        squeeze = [helper.make_node("Squeeze", [shape], [name])] if value.ndim == 0 else []
        yield _Way(name, nodes=[helper.make_node("Shape", list(like), [shape]), *squeeze], fed=like)


def _bridges(trace: ImportTrace, source: str, name: str, value: np.ndarray) -> Iterator[_Way]:
    """The root's result with the dtype, then the rank, then the shape that the tensor has."""
    start, opset = fetch_tensor(trace.values[source]), walk.opset_of(trace.graph.model)
    places = [
        k
        for k in range(value.ndim - start.ndim + 1)
        if all(n in (1, m) for n, m in zip(start.shape, value.shape[k:], strict=False))
    ]
    to = helper.np_dtype_to_tensor_dtype(value.dtype)
    cast: list[_Step] = [] if start.dtype == value.dtype else [("Cast", {}, {"to": to})]
    spread: _Step = ("Or" if value.dtype.kind == "b" else "Add", {f"{name}/other": np.zeros_like(value)}, {})

    def unsqueeze(axes: list[int]) -> list[_Step]:
        step = (
            ("Unsqueeze", {f"{name}/axes": np.array(axes, np.int64)}, {})
            if opset >= 13
            else ("Unsqueeze", {}, {"axes": axes})
        )
        return [step] * bool(axes)

    plans: list[list[_Step]] = [[], cast]
    for k in places[-1:]:
        plans.append([*cast, *unsqueeze([*range(k), *range(k + start.ndim, value.ndim)])])
        plans.append([*cast, *unsqueeze([*range(start.ndim, value.ndim - k)]), spread])
    if not places and start.ndim <= value.ndim:  # its first element fits anywhere
        ends = {f"{name}/starts": np.zeros(start.ndim, np.int64), f"{name}/ends": np.ones(start.ndim, np.int64)}
        plans.append([*cast, *unsqueeze([*range(value.ndim - start.ndim)])])
        plans.append([*cast, ("Slice", ends, {}), spread])
    for plan in plans:
        nodes, arrays, last = [], dict[str, np.ndarray](), source
        for k, (op_type, operands, attributes) in enumerate(plan):
            output = name if k + 1 == len(plan) else f"{name}/{op_type}"
            nodes.append(helper.make_node(op_type, [last, *operands], [last := output], **attributes))
            arrays |= operands
        fed = {n: x for n, x in arrays.items() if n.endswith("/other") and name not in trace.graph.static}
        yield _Way(name, source, nodes, fed, {n: x for n, x in arrays.items() if n not in fed})


def _kept(trace: ImportTrace, way: _Way) -> list[int]:
    """The operators that the raising one then needs."""
    graph, kept = trace.graph, [trace.raising]
    for node in kept:
        parents = (graph.producer.get(way.source or "" if name == way.tensor else name) for name in graph.reads[node])
        kept += {i for i in parents if i is not None and i not in graph.literals and i not in kept}
    return kept


def _rewired(case: Case, trace: ImportTrace, way: _Way) -> Case | None:
    graph, kept = trace.graph, set(_kept(trace, way))
    nodes: list[onnx.NodeProto] = []
    for index, node in enumerate(graph.nodes):
        if index in kept or index in graph.literals:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
            nodes[-1].output[:] = [f"{name}/unused" if name == way.tensor and name else name for name in node.output]
            if way.source and not way.nodes:
                nodes[-1].input[:] = [way.source if name == way.tensor else name for name in node.input]
        if way.tensor in graph.writes[index]:
            nodes += way.nodes
    read = {name for node in nodes for name in walk.reads(node)}
    feeds = {name: value for name, value in {**case.feeds, **way.fed}.items() if name in read}
    declared = {entry.name: entry for entry in case.model.graph.input}
    constants = [*case.model.graph.initializer, *(numpy_helper.from_array(x, n) for n, x in way.constant.items())]
    outputs = [helper.make_tensor_value_info(name, 0, None) for name in graph.used_writes(trace.raising)]
    model = onnx.ModelProto(
        ir_version=max(case.model.ir_version, 4), opset_import=case.model.opset_import, functions=case.model.functions
    )
    model.graph.CopyFrom(
        helper.make_graph(
            [node for node in nodes if node.op_type != "Constant" or node.output[0] in read],
            case.model.graph.name,
            [declare(name, value, declared.get(name)) for name, value in feeds.items()],
            outputs,
            [tensor for tensor in constants if tensor.name in read],
        )
    )
    for entry in model.graph.output:  # the rank stands where inference finds none
        if isinstance(value := trace.values.get(entry.name), TENSOR):
            entry.CopyFrom(helper.make_tensor_value_info(entry.name, 0, [None] * len(value.shape)))
    return edit.rebuilt(model, feeds, case)
