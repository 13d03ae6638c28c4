"""Says why a node has to stay in float32, from the values that it reads and writes."""

import math
from collections.abc import Mapping

import numpy as np
import onnx

from bisect_nn.graph import ops, weights
from bisect_nn.graph.index import Graph
from bisect_nn.runtimes.ort.narrowing import float16_values
from bisect_nn.tensors.store import TENSOR, Held, fetch_tensor
from bisect_nn.workflows.precision.conversion import Conversion
from bisect_nn.workflows.precision.costs import terms_summed
from bisect_nn.workflows.precision.int8 import Int8
from bisect_nn.workflows.precision.quality import relative_errors
from bisect_nn.workflows.precision.ranges import Ranges
from bisect_nn.workflows.precision.ranking import Suspect
from bisect_nn.workflows.precision.request import FLOAT16_MAX
from bisect_nn.workflows.precision.results import Cause

Reason = tuple[Cause, str]
LEAST_NORMAL = 2.0**-14
ONE_ROUNDING = 2.0**-12  # a little over the root mean square of float16's relative error
INT8_STEPS = 255
OUTLIER_RATIO = 8
LARGE_GAIN = 3


def explain(conversion: Conversion, node: int, suspect: Suspect, values: Mapping[str, Held], ranges: Ranges) -> Reason:
    graph = conversion.graph
    if suspect.refusal:
        return "unsupported", f"the backend cannot run it narrow: {suspect.refusal[-200:]}"
    tensors = _float_tensors(graph, node, values, ranges)
    terms = terms_summed(graph, node, values)
    if isinstance(conversion, Int8):
        found = _in_int8(conversion, graph.nodes[node], tensors)
        is_summed = terms > 1 and bool(suspect.local_error)
    else:
        found = _in_float16(tensors, suspect, ranges, graph.nodes[node].op_type)
        is_summed = terms > 1 and suspect.local_error > 2 * ONE_ROUNDING
    if found:
        return found
    gain = suspect.harm / suspect.local_error if suspect.local_error else 0
    size = f"errs by {suspect.local_error:.2g} of its result"
    size += f", which later nodes amplify {gain:.3g} times" * (gain > LARGE_GAIN)
    if is_summed:
        return "accumulation", f"it sums {terms:,} rounded terms, and {size}"
    if suspect.local_error:
        return "rounding", f"no value is out of range, but it {size}"
    if suspect.error_alone is None:
        return "rounding", "no value is out of range, and its own error could not be measured"
    return "rounding", "it is exact alone, but narrowing it rounds the tensors of its neighbours"


def _float_tensors(
    graph: Graph, node: int, values: Mapping[str, Held], ranges: Ranges
) -> dict[tuple[str, str], np.ndarray]:
    """By name and role."""
    found = {}
    for name in (*graph.writes[node], *graph.reads[node]):
        if name in ranges.weights:
            found[name, "weight"] = weights.to_array(graph.initializers[name], graph.folder)
        elif name in ranges and isinstance(values.get(name), TENSOR):
            found[name, "output" if name in graph.writes[node] else "input"] = fetch_tensor(values[name])
    return {key: np.nan_to_num(x, nan=0, posinf=0, neginf=0) for key, x in found.items() if x.size}


def _in_float16(
    tensors: Mapping[tuple[str, str], np.ndarray], suspect: Suspect, ranges: Ranges, op_type: str
) -> Reason | None:
    for name, role in tensors:
        if ranges.peak(name) > FLOAT16_MAX:
            return "overflow", f"its {role} '{name}' reaches {ranges.peak(name):.3g}, and float16 ends at 65504"
    is_wild = suspect.local_error > 40 * ONE_ROUNDING
    for (name, role), x in tensors.items():
        sizes = np.abs(x[x != 0])
        tiny = sizes[sizes < LEAST_NORMAL]
        if tiny.size and (
            relative_errors(x, float16_values(x))[1] > 4 * ONE_ROUNDING
            or (is_wild and role != "output" and op_type not in ops.ACCUMULATING)
        ):
            share = f"{tiny.size:,} of {x.size:,} values of its {role} '{name}' lie below {LEAST_NORMAL:.2g}"
            return "underflow", f"{share}, down to {tiny.min():.2g}, where float16 loses its digits"
    peak = max((ranges.peak(name) for name, role in tensors if role != "output"), default=0)
    if op_type in ops.ACCUMULATING and suspect.local_error > 0.5:
        largest = max(float(np.square(x, dtype=np.float64).sum()) for x in tensors.values())
        if math.isinf(suspect.local_error) or largest > FLOAT16_MAX:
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
        low, high = conversion.calibration.get(name, (-float(sizes.max()), float(sizes.max())))
        step, nonzero = (high - low) / INT8_STEPS, sizes[sizes != 0]
        if not nonzero.size or not step:
            continue
        if (channel := _outlier_channel(sizes)) and not (role == "weight" and recipe.per_channel):
            axis, index, peak, usual = channel
            where = f"channel {index} (axis {axis}) of its {role} '{name}' reaches {peak:.3g}"
            rest = f"{peak / usual:.3g} times the median channel, which is left {usual / step:.2g} of 255 steps"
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
