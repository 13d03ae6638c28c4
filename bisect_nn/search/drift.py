"""Measures how far a side is from side a behind each of the module's calls. It is for a picture, and proves nothing."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby

from bisect_nn.core.results import CodeLine
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.core.tolerance import error_of, is_float
from bisect_nn.core.trace import Trace
from bisect_nn.search.twins import LookAlikes, arranged, is_same_kind

# With fewer calls of modules than this, each line gets a point.
LEAST_CALLS, MOST_POINTS = 24, 120
# Before a fault, only a tensor this near can be taken for the counterpart. Behind one, the nearest that resembles it.
EQUAL, RESEMBLING = 1e-3, 0.7


@dataclass(frozen=True)
class Traces:
    a: Trace
    b: Trace
    name: str  # of what `b` ran


def drift(traces: Traces, faults: Collection[CodeLine]) -> list[tuple[CodeLine, float]]:
    a, b, places = traces.a, traces.b, {line.position for line in faults}
    first_fault = next((k for k, op in enumerate(a.ops) if op.where.position in places), len(a.ops))
    outputs = dict(zip(a.outputs, b.outputs, strict=False))
    ours, theirs = _results_by_line(a), _results_by_line(b)
    alikes, points = None, []
    for op in _ends_of_calls(a, places):
        line, name = a.line(op), a.writes[op][0]
        own, others = a.values[name], theirs.get(line, ())
        twin = others[ours[line].index(name)] if len(others) == len(ours[line]) else ""
        if is_same_kind(own, other := b.values.get(outputs.get(name, twin))):
            points.append((line, _error(own, other)))
            continue
        alikes = alikes or LookAlikes({each: value for each, value in b.values.items() if not b.weights.get(each)})
        for nearest in alikes.of(own, EQUAL if op < first_fault else RESEMBLING)[:1]:
            points.append((line, _error(own, b.values[nearest])))
    return points


def _error(own: LazyValue, other: LazyValue) -> float:
    return error_of(own, arranged(fetch_tensor(other), own))


def _computing(trace: Trace) -> list[int]:
    firsts = (
        (k, op.writes[0])
        for k, op in enumerate(trace.ops)
        if op.writes and (not op.is_view or op.writes[0] in trace.outputs)
    )
    held = ((k, trace.values.get(name)) for k, name in firsts if name not in trace.constant)
    return [k for k, value in held if isinstance(value, TENSOR) and value.size and is_float(value.dtype)]


def _results_by_line(trace: Trace) -> dict[CodeLine, list[str]]:
    results = defaultdict(list)
    for op in _computing(trace):
        results[trace.line(op)].append(trace.writes[op][0])
    return results


def _ends_of_calls(trace: Trace, places: Collection[tuple[str, int]]) -> list[int]:
    """The last op of each call of a module, and of each line at fault."""
    ops = _computing(trace)
    calls = [[*run][-1] for _, run in groupby(ops, lambda k: trace.line(k).module)]
    lines = [[*run][-1] for _, run in groupby(ops, lambda k: (trace.line(k).module, trace.line(k).position))]
    ends = calls if len(calls) >= LEAST_CALLS else lines
    at_fault = [k for k in lines if trace.line(k).position in places][:MOST_POINTS]
    outputs = [k for k in ops if trace.writes[k][0] in trace.outputs][:MOST_POINTS]
    return sorted({*outputs, *ends[:: len(ends) // MOST_POINTS + 1], *ends[-1:], *at_fault})
