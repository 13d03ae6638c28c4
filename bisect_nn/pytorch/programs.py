"""The forms that a module takes on its way to side b. Each can be run with any of its tensors seen or replaced."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import onnx
from onnx import helper

from bisect_nn.backends.spec import Spec
from bisect_nn.core import store
from bisect_nn.core.bisection import shortest_prefix
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Failure, PyTorchLine
from bisect_nn.core.store import LazyValue
from bisect_nn.graph import weights
from bisect_nn.graph.generate import dims_of
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import cut
from bisect_nn.pytorch.flow import Computed, Dataflow, Entries, Raised
from bisect_nn.workers.runner import Runner

if TYPE_CHECKING:
    from bisect_nn.pytorch.hosted.host import Host

# The runtime holds all weights and results of a part at once.
PART_NODES, PART_BYTES = 24, 32 << 20
# A computed constant is copied into its reader's model. One of this size is no shape or axis, and is fed instead.
FED_BYTES = 1 << 20
Values = Mapping[str, LazyValue]
Result: TypeAlias = "LazyValue | Failure"
Results = dict[str, Result]  # what follows from a failure is left out


def entries(values: Values, runner: Runner) -> Entries:
    return store.write(values, str(runner.scratch / "sent"))


def graph_of(flow: Dataflow) -> Graph:
    """Only its connections mean anything. A random operation is no constant, so it is given something to read."""
    nodes = [
        helper.make_node("Operation", [*each.reads, *flow.inputs[:1] * each.is_random], each.writes)
        for each in flow.operations
    ]
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (flow.inputs, flow.outputs))
    weights = [onnx.TensorProto(name=name) for name in flow.weights]
    return Graph(onnx.ModelProto(graph=helper.make_graph(nodes, "flow", inputs, outputs, weights)), Path())


@dataclass(frozen=True)
class Eager:
    """One run of the module, with every tensor."""

    flow: Dataflow
    values: dict[str, LazyValue]

    @classmethod
    def record(cls, host: "Host", feeds: Values, runner: Runner, again: bool = False) -> "Eager":
        """With `again`, of the second call."""
        flow, values = host.record(entries(feeds, runner), again)
        return cls(flow, store.read(values))

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self.flow)

    @property
    def outputs(self) -> list[LazyValue]:
        return [self.values[name] for name in self.flow.outputs]

    def line(self, operation: int) -> PyTorchLine:
        return self.flow.operations[operation].line


class Program:
    graph: Graph
    feeds: Values
    outputs: Sequence[str]  # one for each of the module's
    lines: Sequence[PyTorchLine] = ()  # of each node, where they are known
    is_slow = False  # every run is a compile of all that comes before
    keeps_shapes = False  # so a tensor of another shape is no twin

    def run(self, nodes: Sequence[int], values: Values, put: Values) -> Results:
        """What these nodes write. `values` holds what they read, and `put` the tensors that are replaced."""
        raise NotImplementedError


class OnnxProgram(Program):
    def __init__(self, graph: Graph, feeds: Values, outputs: Sequence[str], runner: Runner, spec: Spec) -> None:
        self.graph, self.feeds, self.outputs, self._runner, self._spec = graph, feeds, outputs, runner, spec

    def run(self, nodes: Sequence[int], values: Values, put: Values) -> Results:
        graph, results = self.graph, Results()
        own = {name for node in nodes for name in graph.writes[node]}
        known = {name: value for name, value in values.items() if name not in own} | dict(put)
        left = [node for node in nodes if not put.keys() >= set(graph.used_writes(node))]

        def fails(some: Sequence[int], *_: Sequence[int]) -> bool:
            return isinstance(self._attempt(some, known, put), Failure)

        while part := self._next_part(left, known, put):
            outcome = self._attempt(part, known, put)
            if isinstance(outcome, Failure):
                part = shortest_prefix(part, fails)
                failure, before = self._attempt(part, known, put), self._attempt(part[:-1], known, put)
                assert isinstance(failure, Failure) and not isinstance(before, Failure)
                results |= dict.fromkeys(graph.writes[part[-1]], failure)
                outcome = before
            results |= outcome
            known = known | outcome | dict(put)
            left = [node for node in left if node > part[-1]]
        return results | {name: put[name] for name in put.keys() & own}

    def _next_part(self, left: Sequence[int], known: Values, put: Values) -> Sequence[int]:
        """Those that can run. A node with one of several results replaced ends a part, so that none reads its own."""
        graph, part, made, size = self.graph, list[int](), set[str](), 0
        for node in left:
            if all(
                name in known or name in made or graph.literal(name) or self._is_kept(name)
                for name in graph.reads[node]
            ):
                size += sum(map(self._bytes_of, {*graph.reads[node], *graph.writes[node]} - made))
                if part and size > PART_BYTES:
                    break
                part.append(node)
                made.update(graph.writes[node])
                if not put.keys().isdisjoint(graph.writes[node]) or len(part) == PART_NODES:
                    break
        return part

    def _bytes_of(self, name: str) -> int:
        """A guess from what the file declares, at four bytes an element."""
        if name in self.graph.initializers:
            return weights.length(self.graph.initializers[name])
        declared = self.graph.declared.get(name, onnx.ValueInfoProto()).type.tensor_type.shape.dim
        return 4 * math.prod(dim.dim_value or self._dim_sizes.get(dim.dim_param, 1) for dim in declared)

    @cached_property
    def _dim_sizes(self) -> dict[int | str, int]:
        return {
            dim: size
            for name, value in self.feeds.items()
            if isinstance(value, store.TENSOR)
            for dim, size in zip(dims_of(self.graph.inputs[name]) or (), value.shape, strict=False)
            if dim
        }

    def _is_kept(self, name: str) -> bool:
        return name in self.graph.sparse or self.graph.producer.get(name) in self.graph.literals

    def _attempt(self, nodes: Sequence[int], known: Values, put: Values) -> dict[str, LazyValue] | Failure:
        if not nodes:
            return {}
        outputs = [name for node in nodes for name in self.graph.used_writes(node)]
        # The inputs get their real sizes, also where the file has frozen others.
        large = [name for name, value in known.items() if isinstance(value, store.TENSOR) and value.nbytes > FED_BYTES]
        case = cut(self.graph, nodes, known, outputs, fed={*self.graph.inputs, *put, *large}, typed_outputs=False)
        result = self._runner.run(self._spec, case, remember=False, stays_compiled=False)
        return result.failure or result.outputs


class HostedProgram(Program):
    """One that runs beside the module, always from the inputs."""

    def __init__(
        self,
        flow: Dataflow,
        feeds: Values,
        runner: Runner,
        compute: Callable[[Entries, Entries, Sequence[str]], Computed | Raised],
        is_slow: bool = False,
    ) -> None:
        self.graph, self.outputs, self.is_slow = graph_of(flow), flow.outputs, is_slow
        self.feeds = dict(zip(flow.inputs, feeds.values(), strict=True))
        self.keeps_shapes = not is_slow
        self.lines = [operation.line for operation in flow.operations]
        self._runner, self._compute = runner, compute

    def run(self, nodes: Sequence[int], values: Values, put: Values) -> Results:
        found = self._attempt(nodes, put)
        if not isinstance(found, Failure):
            return found
        # The whole compile failed. What is not asked for is dropped before the compiler meets it.
        prefix = shortest_prefix(nodes, lambda some, *_: isinstance(self._attempt(some, put), Failure))
        blocked = {prefix[-1], *self.graph.descendants(prefix[-1:], nodes)}
        if len(prefix) == 1 and isinstance(self._attempt((), put), Failure):
            raise Stuck(f"side b fails to {found.stage} the program, whatever is asked of it: {found.message}")
        rest = self.run([node for node in nodes if node not in blocked], values, put)
        return rest | dict.fromkeys(self.graph.writes[prefix[-1]], found)

    def _attempt(self, nodes: Sequence[int], put: Values) -> Results | Failure:
        wanted = [name for node in nodes for name in self.graph.writes[node]]
        computed = self._compute(entries(self.feeds, self._runner), entries(put, self._runner), wanted)
        if isinstance(computed, Raised):
            return computed.failure
        failures = {name: failure for name, failure in computed.failures.items() if name in wanted}
        return {**store.read(computed.values), **failures}
