"""The float32 model's inner tensors, and the range of each over the samples."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bisect_nn.backends.spec import BELIEVED_SIDE, Spec
from bisect_nn.commands.precision.branches import loops_entered, untested_nodes
from bisect_nn.commands.precision.conversion import TOOLS, Range
from bisect_nn.core.errors import CannotRun, Stuck
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor, tensors_in
from bisect_nn.graph import weights
from bisect_nn.graph.case import AtAnyShape, Case
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.onnx_search.probe.telling_inputs import Branch, all_branches, branches_taken
from bisect_nn.workers.runner import Result, Runner

Feeds = Mapping[str, LazyValue]
# Outside these, such as for an attention mask, float32 cannot hold a histogram's bins.
_HISTOGRAM_LIMITS = 1e-30, 1e30
# The largest of 100 normal values varies by about this share of itself. It weighs as much as this many samples.
_USUAL_SPREAD, _USUAL_WEIGHT = 0.18, 4
_RANGE_DEVIATIONS = 4  # every tensor of a new sample has to fit
_AT_MOST_ONE = {"Tanh", "Sigmoid", "HardSigmoid", "Softmax", "Softsign", "Erf", "Sin", "Cos"}
_LARGEST = float(np.finfo(np.float32).max)


def compiled_once(spec: Spec, case: Case) -> Case:
    """The case, made to share one compile with other shapes where the backend does not compile for a shape."""
    is_general = spec.name == BELIEVED_SIDE.name or spec.is_symbolic
    return AtAnyShape(case.model, case.feeds, case.folder) if is_general else case


@dataclass(frozen=True)
class RangeRecorder:
    graph: Graph
    runner: Runner
    believed: Believed

    def run(self, case: Case) -> Result:
        """Run the case on the believed side, or on the first stand-in that knows all its ops."""
        for spec in self.believed.specs:
            result = Runner(self.runner.pool, self.runner.timeout).run(spec, compiled_once(spec, case))
            if result.failure is None or result.failure.stage == "run":
                break
        return result

    def tensors(self, feeds: Feeds) -> dict[str, LazyValue]:
        forgetful = Runner(self.runner.pool, self.runner.timeout)  # all tensors of all samples could fill the disk
        try:
            return self.believed.record(self.graph, feeds, forgetful).values
        except Stuck as error:
            raise CannotRun(f"The tensors' ranges cannot be recorded: {error}. Check the model.") from None


def likely_largest(values: Sequence[float], deviations: float) -> float:
    """What a new sample will seldom exceed, when the known ones gave these. It is at most twice the largest."""
    largest, mean = max(values), float(np.mean(values))
    if largest == min(values) or not math.isfinite(mean):
        return largest
    # A few values often lie close together by chance, so the usual spread is counted in as if it had been seen.
    squares = sum((value - mean) ** 2 for value in values) + _USUAL_WEIGHT * (_USUAL_SPREAD * mean) ** 2
    spread = math.sqrt(squares / (len(values) - 1 + _USUAL_WEIGHT))
    return min(max(largest, mean + deviations * spread), largest + abs(largest))


class Ranges:
    """The range of each tensor's finite values. A tensor is here if and only if it is float32."""

    def __init__(self, recorder: RangeRecorder, samples: Sequence[Feeds]) -> None:
        self._recorder, self._samples, graph = recorder, samples, recorder.graph
        self._histograms: Any = None
        self.containers: set[str] = set()  # sequences and optionals that hold float32, or may
        self.weights = {name for name, tensor in graph.initializers.items() if tensor.data_type == tensor.FLOAT}
        self._each: dict[str, list[Range]] = defaultdict(list)
        for name in self.weights:
            self._add(name, weights.to_array(graph.initializers[name], graph.folder))
        taken, branches = set[Branch](), set(all_branches(graph))
        for feeds in samples:
            values = recorder.tensors(feeds)
            for name, value in values.items():
                if isinstance(value, TENSOR) and value.dtype == np.float32:
                    self._add(name, fetch_tensor(value))
                elif not isinstance(value, TENSOR) and all(t.dtype == np.float32 for t in tensors_in(value)):
                    self.containers.add(name)
            taken.update(loops_entered(graph, values))
            if not branches <= taken:
                taken |= branches_taken(graph, feeds, recorder.runner, recorder.believed.spec)
        self.untested = untested_nodes(graph, taken)
        self.extremes = {name: (min(each)[0], max(high for _, high in each)) for name, each in self._each.items()}

    def _add(self, name: str, values: np.ndarray) -> None:
        finite = np.isfinite(values)  # int8 has to hold zero in any case
        low, high = values.min(initial=0, where=finite), values.max(initial=0, where=finite)
        self._each[name].append((float(low), float(high)))

    def _with_headroom(self, name: str) -> Range:
        """The samples' own extremes would clip most new samples somewhere, and no trial could show that."""
        graph = self._recorder.graph
        most = 1 if name in graph.producer and graph.nodes[graph.producer[name]].op_type in _AT_MOST_ONE else _LARGEST
        low, high = (min(likely_largest(ends, _RANGE_DEVIATIONS), most) for ends in np.abs(self._each[name]).T.tolist())
        return -low, high

    def __contains__(self, name: str) -> bool:
        return name in self.extremes

    def peak(self, name: str) -> float:
        return max(map(abs, self.extremes[name]))

    def likely_peak(self, name: str) -> float:
        """The magnitude that a new sample will seldom exceed."""
        return max(map(abs, self._with_headroom(name)))

    def calibrated(self, percentile: float | None) -> dict[str, Range]:
        """The ranges of the activations: their likely extremes, or what holds this percentage of their values."""
        whole = {name: self._with_headroom(name) for name in self.extremes if name not in self.weights}
        least, most = _HISTOGRAM_LIMITS
        counted = {name: self.extremes[name] for name in whole if least < self.peak(name) < most}
        if percentile is None or not counted:
            return whole
        if self._histograms is None:
            histograms = TOOLS.Histograms(counted)
            for feeds in self._samples:
                values = self._recorder.tensors(feeds)
                for name in counted.keys() & values.keys():
                    tensor = fetch_tensor(values[name])
                    # Another run may round a little differently, and must not stretch the histogram.
                    histograms.add(name, tensor[np.isfinite(tensor)].clip(*counted[name]))
            self._histograms = histograms
        for name, ends in self._histograms.ranges(percentile).items():
            # Each end gets the same share of headroom as without the percentile.
            low, high = (
                end * wide / (seen or 1) for end, wide, seen in zip(ends, whole[name], counted[name], strict=True)
            )
            whole[name] = low, high
        return whole
