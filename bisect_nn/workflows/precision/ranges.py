"""The float32 model's inner tensors, and the range of each over the samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bisect_nn.errors import CannotRun, Stuck
from bisect_nn.graph import weights
from bisect_nn.graph.index import Graph
from bisect_nn.probe.recording import Believed
from bisect_nn.tensors.store import TENSOR, Held, fetch_tensor, tensors_in
from bisect_nn.workers.runner import Runner
from bisect_nn.workflows.precision.conversion import TOOLS, Range

Feeds = Mapping[str, Held]
# Outside these, such as for an attention mask, float32 cannot hold a histogram's bins.
_HISTOGRAM_LIMITS = 1e-30, 1e30


@dataclass(frozen=True)
class Recorder:
    graph: Graph
    runner: Runner
    believed: Believed

    def tensors(self, feeds: Feeds) -> dict[str, Held]:
        forgetful = Runner(self.runner.pool, self.runner.timeout)  # all tensors of all samples could fill the disk
        try:
            return self.believed.record(self.graph, feeds, forgetful).values
        except Stuck as error:
            raise CannotRun(f"The tensors' ranges cannot be recorded: {error}. Check the model.") from None


class Ranges:
    """Of finite values. A tensor is here if and only if it is float32."""

    def __init__(self, recorder: Recorder, samples: Sequence[Feeds]) -> None:
        self._recorder, self._samples = recorder, samples
        self._histograms: Any = None
        self.extremes: dict[str, Range] = {}
        self.containers: set[str] = set()  # sequences and optionals that hold float32, or may
        graph = recorder.graph
        self.weights = {name for name, tensor in graph.initializers.items() if tensor.data_type == tensor.FLOAT}
        for name in self.weights:
            self._widen(name, weights.to_array(graph.initializers[name], graph.folder))
        for feeds in samples:
            for name, value in recorder.tensors(feeds).items():
                if isinstance(value, TENSOR) and value.dtype == np.float32:
                    self._widen(name, fetch_tensor(value))
                elif not isinstance(value, TENSOR) and all(t.dtype == np.float32 for t in tensors_in(value)):
                    self.containers.add(name)

    def _widen(self, name: str, values: np.ndarray) -> None:
        low, high = self.extremes.get(name, (0.0, 0.0))  # int8 has to hold zero in any case
        finite = np.isfinite(values)
        self.extremes[name] = (
            float(values.min(initial=low, where=finite)),
            float(values.max(initial=high, where=finite)),
        )

    def __contains__(self, name: str) -> bool:
        return name in self.extremes

    def peak(self, name: str) -> float:
        return max(map(abs, self.extremes[name]))

    def calibrated(self, percentile: float | None) -> dict[str, Range]:
        """The ranges of the activations: their extremes, or what holds this percentage of their values."""
        whole = {name: limits for name, limits in self.extremes.items() if name not in self.weights}
        least, most = _HISTOGRAM_LIMITS
        counted = {name: limits for name, limits in whole.items() if least < self.peak(name) < most}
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
        return whole | self._histograms.ranges(percentile)
