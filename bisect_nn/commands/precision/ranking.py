"""Ranks the nodes by the harm that each does when it is the only narrow one, and says where that harm comes from."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.precision.conversion import ALONE, Conversion
from bisect_nn.commands.precision.halves import Half, HalfConversion, HalfNodes
from bisect_nn.commands.precision.int8 import Int8
from bisect_nn.commands.precision.quality import JudgedSample, relative_errors
from bisect_nn.commands.precision.ranges import RangeRecorder, Ranges
from bisect_nn.commands.precision.results import Cause
from bisect_nn.commands.precision.trials import Judge, unconverted
from bisect_nn.core.errors import Stuck
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor, tensors_in
from bisect_nn.graph import ops, walk, weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import cut
from bisect_nn.onnx_search.probe.injection import Injector
from bisect_nn.onnx_search.probe.recording import chunks
from bisect_nn.workers.runner import Runner

# Each costs a run of the float32 model. The others, whose own errors are smaller, rank below them.
MOST_TRACED = 400
Reason = tuple[Cause, str]
INT8_STEPS = 255
OUTLIER_RATIO = 8
LARGE_GAIN = 3
PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}


@dataclass(frozen=True)
class Suspect:
    local_error: float = 0.0  # of its own outputs, as a share of their root mean square
    harm: float = 0.0  # what it is ranked by: `spread`, or the user's metric
    error_alone: float | None = None
    spread: float = 0.0  # as `local_error`, of the model's outputs
    refusal: str | None = None  # what the backend says when it cannot run the narrow node


def suspects(
    conversion: Conversion,
    recorded: JudgedSample,
    values: Mapping[str, LazyValue],
    judge: Judge,
    recorder: RangeRecorder,
    is_refused: bool,
) -> dict[str, Suspect]:
    """`values` are the float32 tensors of the example `recorded`, and the judge's backend runs the narrow nodes.

    A node that fails alone counts only if the whole narrow model `is_refused`. Otherwise the cut is to blame.
    """
    graph, wanted, believed = conversion.graph, set(conversion.candidates), recorder.believed.spec
    nodes = [i for i, n in enumerate(graph.nodes) if n.name in wanted and not graph.static.issuperset(graph.writes[i])]
    found, narrow = dict.fromkeys(conversion.candidates, Suspect()), {}
    ways = [(conversion.convert, judge.spec, is_refused)]
    ways += [(conversion.with_explicit_rounding, believed, False)] if isinstance(conversion, HalfNodes) else []
    for part, (convert, spec, failures_count) in itertools.product(chunks(graph, nodes), ways):
        for i, outputs in _run_alone(graph, convert, part, values, spec, recorder.runner):
            name = graph.nodes[i].name
            if isinstance(outputs, str):
                found[name] = Suspect(math.inf, math.inf, refusal=outputs) if failures_count else found[name]
                continue
            own = max(relative_errors(fetch_tensor(values[t]), fetch_tensor(v))[1] for t, v in outputs.items())
            if own >= found[name].local_error and not found[name].refusal:
                found[name], narrow[i] = Suspect(own, own, None if own else 0.0), outputs
    erring = [i for i in narrow if found[graph.nodes[i].name].local_error]
    traced = sorted(erring, key=lambda i: -found[graph.nodes[i].name].local_error)[:MOST_TRACED]
    injector = Injector(graph, values, [t for i in traced for t in narrow[i]], recorder.runner, believed)
    exact = replace(recorded, expected={name: values.get(name, value) for name, value in recorded.expected.items()})
    for i in () if injector.baseline.failure else traced:
        result, error, spread = injector.run(narrow[i]), math.inf, math.inf
        if not result.failure:
            error, spread = judge.error_measure.errors(exact, {**exact.expected, **result.outputs})
        name, harm = graph.nodes[i].name, error if judge.error_measure.metric else spread
        found[name] = replace(found[name], harm=harm, error_alone=error, spread=spread)
    for i in set(erring).difference(traced):
        found[graph.nodes[i].name] = replace(found[graph.nodes[i].name], harm=0.0)
    return found


def _run_alone(
    graph: Graph,
    convert: Callable[[Graph, Collection[str]], Case],
    nodes: Sequence[int],
    values: Mapping[str, LazyValue],
    spec: Spec,
    runner: Runner,
) -> Iterator[tuple[int, dict[str, LazyValue] | str]]:
    """Each node's narrow outputs from exact inputs, all in one compile, or else why the backend refuses it."""
    shown = {i: [t for t in graph.used_writes(i) if isinstance(values.get(t), TENSOR)] for i in nodes}
    model = walk.copy_of(graph.model)
    for i in nodes:
        model.graph.node.append(graph.nodes[i])
        model.graph.node[-1].output[:] = [name and name + ALONE for name in graph.nodes[i].output]
    doubled = Graph(model, graph.folder)
    pending = [[i for i in nodes if shown[i]]]
    while pending and (part := pending.pop()):
        outputs = {t + ALONE: values[t] for i in part for t in shown[i]}
        case = cut(doubled, {doubled.producer[t] for t in outputs}, {**values, **outputs}, list(outputs))
        try:
            result = runner.run(spec, replace(convert(Graph(case.model, case.folder), ()), feeds=case.feeds))
        except Stuck as error:
            result = unconverted(error)
        if result.failure is None:
            yield from ((i, {t: result.outputs[t + ALONE] for t in shown[i]}) for i in part)
        elif len(part) == 1:
            if runner.run(spec, case).failure is None:
                yield part[0], result.failure.message
        else:
            by_type = defaultdict(list)
            for i in part:
                by_type[graph.nodes[i].op_type].append(i)
            pending += by_type.values() if len(by_type) > 1 else [part[: len(part) // 2], part[len(part) // 2 :]]


def explain(
    conversion: Conversion, node: int, suspect: Suspect, values: Mapping[str, LazyValue], ranges: Ranges
) -> Reason:
    graph = conversion.graph
    if suspect.refusal:
        return "unsupported", f"the backend cannot run it once it is converted: {suspect.refusal[-200:]}"
    tensors = _float_tensors(graph, node, values, ranges)
    terms = terms_summed(graph, node, values)
    if isinstance(conversion, Int8):
        found = _in_int8(conversion, graph.nodes[node], tensors)
        is_summed = terms > 1 and bool(suspect.local_error)
    else:
        assert isinstance(conversion, HalfConversion)
        found = _in_16_bits(conversion.half, tensors, suspect, ranges, graph.nodes[node].op_type)
        is_summed = terms > 1 and suspect.local_error > 2 * conversion.half.one_rounding
    if found:
        return found
    gain = suspect.spread / suspect.local_error if suspect.local_error else 0
    size = f"has a relative error of {suspect.local_error:.2g}"
    if gain > LARGE_GAIN:
        size += f", which later nodes amplify {gain:.3g} times"
    if is_summed:
        return "accumulation", f"it sums {terms:,} rounded terms, and {size}"
    if suspect.local_error:
        return "rounding", f"no value is out of range, but it {size}"
    if suspect.error_alone is None:
        return "rounding", "no value is out of range, and its own error could not be measured"
    return "rounding", "it is exact alone, but converting it rounds the tensors of its neighbours"


def shape_of(graph: Graph, name: str, values: Mapping[str, LazyValue]) -> tuple[int, ...]:
    if name in graph.initializers:
        return tuple(graph.initializers[name].dims)
    return next((tensor.shape for tensor in tensors_in(values.get(name))), ())


def terms_summed(graph: Graph, node: int, values: Mapping[str, LazyValue]) -> int:
    """For each element of the node's result."""
    proto = graph.nodes[node]
    if proto.op_type not in ops.ACCUMULATING or proto.op_type == "BatchNormalization":
        return 1
    first, result = shape_of(graph, proto.input[0], values), shape_of(graph, proto.output[0], values)
    attributes = {a.name: a for a in proto.attribute}
    if proto.op_type in ("Conv", "ConvTranspose"):
        kernel = shape_of(graph, proto.input[1], values)
        stretch = math.prod(first) / max(1, math.prod(result)) if proto.op_type == "ConvTranspose" else 1
        return max(1, round(math.prod(kernel[1:]) * stretch))
    if "kernel_shape" in attributes:
        return math.prod(attributes["kernel_shape"].ints)
    if proto.op_type == "InstanceNormalization":
        return math.prod(first[2:])
    if math.prod(first) > math.prod(result) > 0 and proto.op_type not in PRODUCTS:
        return math.prod(first) // math.prod(result)
    is_transposed = "transA" in attributes and attributes["transA"].i
    axis = attributes["axis"].i if "axis" in attributes else 0 if is_transposed else -1
    return first[axis] if first else 1


def _float_tensors(
    graph: Graph, node: int, values: Mapping[str, LazyValue], ranges: Ranges
) -> dict[tuple[str, str], np.ndarray]:
    """By name and role."""
    found = {}
    for name in (*graph.writes[node], *graph.reads[node]):
        if name in ranges.weights:
            found[name, "weight"] = weights.to_array(graph.initializers[name], graph.folder)
        elif name in ranges and isinstance(values.get(name), TENSOR):
            found[name, "output" if name in graph.writes[node] else "input"] = fetch_tensor(values[name])
    return {key: np.nan_to_num(x, nan=0, posinf=0, neginf=0) for key, x in found.items() if x.size}


def _in_16_bits(
    half: Half, tensors: Mapping[tuple[str, str], np.ndarray], suspect: Suspect, ranges: Ranges, op_type: str
) -> Reason | None:
    for name, role in tensors:
        if ranges.peak(name) > half.largest:
            return (
                "overflow",
                f"its {role} '{name}' reaches {ranges.peak(name):.3g}, and {half.name} ends at {half.largest:.5g}",
            )
    is_wild = suspect.local_error > 40 * half.one_rounding
    for (name, role), x in tensors.items():
        sizes = np.abs(x[x != 0])
        tiny = sizes[sizes < half.least_normal]
        if tiny.size and (
            relative_errors(x, half.values(x))[1] > 4 * half.one_rounding
            or (is_wild and role != "output" and op_type not in ops.ACCUMULATING)
        ):
            share = f"{tiny.size:,} of {x.size:,} values of its {role} '{name}' lie below {half.least_normal:.2g}"
            return "underflow", f"{share}, down to {tiny.min():.2g}, where {half.name} loses its digits"
    peak = max((ranges.peak(name) for name, role in tensors if role != "output"), default=0)
    if op_type in ops.ACCUMULATING and suspect.local_error > 0.5:
        largest = max(float(np.square(x, dtype=np.float64).sum()) for x in tensors.values())
        if math.isinf(suspect.local_error) or largest > half.largest:
            return (
                "overflow",
                f"its operands fit, up to {peak:.3g}, but it breaks down on the sums or squares inside it",
            )
    return None


def _in_int8(conversion: Int8, node: onnx.NodeProto, tensors: Mapping[tuple[str, str], np.ndarray]) -> Reason | None:
    recipe, found = conversion.recipe, []
    for (name, role), x in tensors.items():
        if not conversion.quantises(node, name, role):
            continue
        sizes = np.abs(x)
        if role == "weight" and recipe.per_channel and node.op_type != "Gather" and x.ndim > 1:
            axis = _channel_axis(node)
            others = tuple(k for k in range(x.ndim) if k != axis)
            sizes = sizes / np.maximum(sizes.max(others, keepdims=True), np.finfo(np.float32).tiny)
        own = (-sizes.max(), sizes.max()) if role == "weight" else (x.min(initial=0), x.max(initial=0))
        low, high = map(float, conversion.calibration.get(name, own))
        step, nonzero = (high - low) / INT8_STEPS, sizes[sizes != 0]
        if not nonzero.size or not step:
            continue
        if (channel := _outlier_channel(sizes)) and not (role == "weight" and recipe.per_channel):
            axis, index, peak, usual = channel
            where = f"channel {index} (axis {axis}) of its {role} '{name}' reaches {peak:.3g}"
            rest = f"{peak / usual:.3g} times the median channel, which gets {usual / step:.2g} of int8's 255 steps"
            found.append((2, peak / usual, "outlier", f"{where}, {rest}"))
        elif (lost := float(np.mean(nonzero < step / 2))) > 0.5:
            found.append(
                (1, lost, "underflow", f"{lost:.0%} of the nonzero values of its {role} '{name}' round to zero")
            )
        elif role != "weight" and sizes.max() > 1.5 * max(-low, high):
            why = f"its {role} '{name}' reaches {sizes.max():.3g}, and is clipped to [{low:.3g}, {high:.3g}]"
            found.append((0, float(sizes.max()), "overflow", why))
    return max(found)[2:] if found else None  # type: ignore[return-value]


def _channel_axis(node: onnx.NodeProto) -> int:
    return int(not (node.op_type == "Conv" or any(a.name == "transB" and a.i for a in node.attribute)))


def _outlier_channel(sizes: np.ndarray) -> tuple[int, int, float, float] | None:
    """Its axis, its index, its peak and that of the median channel. Channels come second or last."""
    found = []
    for axis in {1, sizes.ndim - 1} if sizes.ndim > 1 else range(sizes.ndim):
        peaks = sizes.max(tuple(k for k in range(sizes.ndim) if k != axis))
        usual = float(np.median(peaks[peaks > 0]))
        if peaks.max() > OUTLIER_RATIO * usual:
            found.append((axis, int(peaks.argmax()), float(peaks.max()), usual))
    return min(found, key=lambda channel: channel[3], default=None)
