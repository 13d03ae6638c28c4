"""An ONNX graph on a runtime, as a side of a route."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bisect_nn.backends.spec import Spec
from bisect_nn.core.bisection import shortest_prefix
from bisect_nn.core.errors import CannotRun
from bisect_nn.core.results import Failure
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Outputs, Results, Side
from bisect_nn.core.store import TENSOR, Values
from bisect_nn.core.trace import Trace
from bisect_nn.graph import weights
from bisect_nn.graph.index import Graph
from bisect_nn.graph.sizes import dynamic_dims
from bisect_nn.graph.slicing import cut, whole
from bisect_nn.workers.runner import Runner

# The runtime holds all weights and results of a part at once.
PART_NODES, PART_BYTES = 24, 32 << 20
# A computed constant is copied into its reader's model. One of this size is no shape or axis, and is fed instead.
FED_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class GraphSide(Side):
    graph: Graph
    spec: Spec
    runner: Runner
    ends: Sequence[str]  # the outputs that count, in order
    feeds: Callable[[Sample], Values] = lambda sample: sample.feeds  # under the graph's own names
    name: str = "the graph"
    stays_compiled: bool = True

    def outputs(self, sample: Sample) -> Outputs | Failure:
        result = self.runner.run(self.spec, whole(self.graph, self.feeds(sample)), stays_compiled=self.stays_compiled)
        if result.failure is None and result.coverage.untested:
            raise CannotRun(result.coverage.untested)
        return result.failure or {
            name if name not in self.ends[:k] else f"{name}, output {k}": result.outputs[name]
            for k, name in enumerate(self.ends)
        }

    def trace(self, sample: Sample) -> Trace:
        feeds, trace = self.feeds(sample), self.graph.as_trace()
        return trace.holding({**feeds, **self.rerun(sample, trace, self.graph.operators, feeds, {})}, self.ends)

    def weights(self, trace: Trace, ops: Sequence[int]) -> dict[str, np.ndarray]:
        held = {name: self.graph.literal(name) for op in ops for name in trace.reads[op]}
        return {name: weights.to_array(tensor, self.graph.folder) for name, tensor in held.items() if tensor}

    def rerun(self, sample: Sample, trace: Trace, ops: Sequence[int], values: Values, put: Values) -> Results:
        graph, results = self.graph, Results()
        own = {name for node in ops for name in graph.writes[node]}
        known = {name: value for name, value in values.items() if name not in own} | dict(put)
        left = [node for node in ops if trace.writes[node] and not put.keys() >= set(graph.used_writes(node))]
        sizes = {dim.label: dim.size for dim in dynamic_dims(graph, self.feeds(sample))}

        def fails(some: Sequence[int], *_: Sequence[int]) -> bool:
            return isinstance(self._attempt(some, known, put), Failure)

        while part := self._next_part(left, known, put, sizes):
            outcome = self._attempt(part, known, put)
            if isinstance(outcome, Failure):
                part = shortest_prefix(part, fails)
                failure, outcome = self._attempt(part, known, put), self._attempt(part[:-1], known, put)
                assert isinstance(failure, Failure) and not isinstance(outcome, Failure)
                results |= dict.fromkeys(graph.writes[part[-1]], failure)
            results |= outcome
            known = known | outcome | dict(put)
            left = [node for node in left if node > part[-1]]
        return results | {name: put[name] for name in put.keys() & own}

    def _next_part(self, left: Sequence[int], known: Values, put: Values, sizes: Mapping[str, int]) -> Sequence[int]:
        """Those that can run. A node with one of several results replaced ends a part, so that none reads its own."""
        graph, part, made, size = self.graph, list[int](), set[str](), 0
        for node in left:
            if all(
                name in known or name in made or graph.literal(name) or name in graph.sparse
                for name in graph.reads[node]
            ):
                size += sum(self._bytes_of(name, sizes) for name in {*graph.reads[node], *graph.writes[node]} - made)
                if part and size > PART_BYTES:
                    break
                part.append(node)
                made.update(graph.writes[node])
                if not put.keys().isdisjoint(graph.writes[node]) or len(part) == PART_NODES:
                    break
        return part

    def _bytes_of(self, name: str, sizes: Mapping[str, int]) -> int:
        """A guess from what the file declares, at four bytes an element."""
        if name in self.graph.initializers:
            return weights.length(self.graph.initializers[name])
        declared = self.graph.declared.get(name, onnx.ValueInfoProto()).type.tensor_type.shape.dim
        return 4 * math.prod(dim.dim_value or sizes.get(dim.dim_param, 1) for dim in declared)

    def _attempt(self, nodes: Sequence[int], known: Values, put: Values) -> Outputs | Failure:
        if not nodes:
            return {}
        outputs = [name for node in nodes for name in self.graph.used_writes(node)]
        # The inputs get their real sizes, also where the file has frozen others.
        large = [name for name, value in known.items() if isinstance(value, TENSOR) and value.nbytes > FED_BYTES]
        case = cut(self.graph, nodes, known, outputs, fed={*self.graph.inputs, *put, *large}, typed_outputs=False)
        result = self.runner.run(self.spec, case, remember=False, stays_compiled=False)
        return result.failure or result.outputs
