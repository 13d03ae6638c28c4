"""What a model costs: its weights, its arithmetic and its run time."""

import math
import statistics
import time
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx
from onnx import TensorProto

from bisect_nn.graph import ops, walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.runtimes.spec import Spec
from bisect_nn.tensors import store
from bisect_nn.tensors.store import Held, tensors_in
from bisect_nn.workers.runner import Runner

_PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
_TIMING_SECONDS, _MOST_REPEATS = 0.2, 50


def _shape(graph: Graph, name: str, values: Mapping[str, Held]) -> tuple[int, ...]:
    if name in graph.initializers:
        return tuple(graph.initializers[name].dims)
    return next((tensor.shape for tensor in tensors_in(values.get(name))), ())


def terms_summed(graph: Graph, node: int, values: Mapping[str, Held]) -> int:
    """For each element of the node's result."""
    proto = graph.nodes[node]
    if proto.op_type not in ops.ACCUMULATING or proto.op_type == "BatchNormalization":
        return 1
    first, result = _shape(graph, proto.input[0], values), _shape(graph, proto.output[0], values)
    attributes = {a.name: a for a in proto.attribute}
    if proto.op_type in ("Conv", "ConvTranspose"):
        kernel = _shape(graph, proto.input[1], values)
        stretch = math.prod(first) / max(1, math.prod(result)) if proto.op_type == "ConvTranspose" else 1
        return max(1, round(math.prod(kernel[1:]) * stretch))
    if "kernel_shape" in attributes:
        return math.prod(attributes["kernel_shape"].ints)
    if proto.op_type == "InstanceNormalization":
        return math.prod(first[2:])
    if math.prod(first) > math.prod(result) > 0 and proto.op_type not in _PRODUCTS:
        return math.prod(first) // math.prod(result)
    is_transposed = "transA" in attributes and attributes["transA"].i
    axis = attributes["axis"].i if "axis" in attributes else 0 if is_transposed else -1
    return first[axis] if first else 1


def narrow_arithmetic(
    graph: Graph, narrow: Collection[str], values: Mapping[str, Held], floats: Collection[str]
) -> float:
    """The share of the multiply-adds. An op that is no product counts one for each element."""
    work = {}
    for i, node in enumerate(graph.nodes):
        if graph.writes[i] and graph.writes[i][0] in floats and graph.writes[i][0] not in graph.static:
            terms = terms_summed(graph, i, values) if node.op_type in _PRODUCTS else 1
            work[node.name] = terms * math.prod(_shape(graph, graph.writes[i][0], values))
    return sum(amount for name, amount in work.items() if name in narrow) / (sum(work.values()) or 1)


def narrow_weights(model: onnx.ModelProto) -> float | None:
    """The share of the stored values, apart from scales and zero points. None when it stores none."""
    nodes = [node for node in model.graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    settings, quantised = {name for node in nodes for name in node.input[1:]}, {node.input[0] for node in nodes}
    counts = {True: 0, False: 0}
    for tensor in walk.tensors(model):
        is_narrow = tensor.data_type == TensorProto.FLOAT16 or (
            tensor.data_type == TensorProto.INT8 and tensor.name in quantised
        )
        if tensor.name not in settings and (is_narrow or tensor.data_type == TensorProto.FLOAT):
            counts[is_narrow] += math.prod(tensor.dims)
    return counts[True] / total if (total := sum(counts.values())) else None


def run_seconds(runner: Runner, spec: Spec, case: Case) -> float | None:
    """One run of the compiled model, with the copying of its inputs and outputs. None when it fails."""

    def timed(repeats: int) -> float:
        # The runner answers a known question from memory, and feeds at a new place make it a new one.
        feeds = store.read(
            store.write(
                dict(zip(case.feeds, map(store.fetch, case.feeds.values()), strict=True)),
                str(runner.scratch / "timed-feeds"),
            )
        )
        started = time.perf_counter()
        result = runner.run(spec, replace(case, feeds=feeds), repeats=repeats)
        return math.nan if result.failure else time.perf_counter() - started

    compiles = runner.compiles[spec]
    once = timed(1)
    if runner.compiles[spec] > compiles and not math.isnan(once):
        once = timed(1)
    if not once < 2 * _TIMING_SECONDS:
        return None if math.isnan(once) else once
    more = min(_MOST_REPEATS, math.ceil(_TIMING_SECONDS / once) + 2)
    # The difference leaves out what a request costs by itself.
    each = statistics.median((timed(1 + more) - timed(1)) / more for _ in range(3))
    return each if each > 0 else once / (1 + more)
