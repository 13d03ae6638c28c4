"""Shows what an error in an inner tensor does to the outputs, by finishing the model from it on the believed side."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from bisect_nn.backends.spec import Spec
from bisect_nn.core.store import TENSOR, LazyValue
from bisect_nn.graph import walk
from bisect_nn.graph.case import AtAnyShape
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import add_constant, cut, declare, untyped
from bisect_nn.workers.runner import Result, Runner

_OWN, _FED, _SWITCHES = "/bisect_nn/own", "/bisect_nn/fed", "bisect_nn/switches"


def finish_from(
    graph: Graph,
    nodes: Iterable[int],
    start: Mapping[str, LazyValue],
    recorded: Mapping[str, LazyValue],
    runner: Runner,
    spec: Spec,
) -> Result:
    """The outputs that `nodes` reach, when their results are `start`. Those may have any shape and type."""
    inside, direct = set(nodes), {name: start[name] for name in graph.outputs if name in start}
    downstream = graph.descendants(inside, set(graph.operators) - graph.random - inside)
    ends = [name for node in downstream for name in graph.writes[node] if name in graph.output_names]
    if not ends:
        return Result(None, [direct])
    case = cut(graph, downstream, {**recorded, **start}, ends, fed=start, typed_outputs=False)
    result = runner.run(spec, case)
    return result if result.failure else Result(None, [direct | result.outputs])


class Injector:
    """For many trials: one compile in which any of `tensors` can be replaced or, with `adds`, added to."""

    def __init__(
        self,
        graph: Graph,
        recorded: Mapping[str, LazyValue],
        tensors: Collection[str],
        runner: Runner,
        spec: Spec,
        ends: Sequence[str] | None = None,
        adds: bool = False,
    ) -> None:
        """Of `ends`, the graph's outputs by default, those that the tensors reach are returned."""
        self._runner, self._spec = runner, spec
        idle = {name: np.zeros((), value.dtype) for name in tensors if isinstance(value := recorded[name], TENSOR)}
        self.tensors = {name: k for k, name in enumerate(idle)}
        makers = [graph.producer[name] for name in self.tensors]
        nodes = {*makers, *graph.descendants(makers, set(graph.operators) - graph.random)}
        self.ends = [name for name in (graph.outputs if ends is None else ends) if graph.producer.get(name) in nodes]
        case = cut(graph, nodes, recorded, self.ends, typed_outputs=False)
        added = {name + _FED: value for name, value in idle.items()} | {_SWITCHES: np.zeros(len(idle), bool)}
        for name, value in added.items():
            case.model.graph.input.append(declare(name, value))
            case.model.graph.input[-1].type.tensor_type.ClearField("shape")
        self._open(case.model, adds)
        self._case = AtAnyShape(case.model, {**case.feeds, **added}, case.folder)
        self.baseline = self.run({})

    def run(self, values: Mapping[str, LazyValue]) -> Result:
        if not self.ends:
            return Result(None, [{}])
        feeds = {**self._case.feeds, **{name + _FED: value for name, value in values.items()}}
        feeds[_SWITCHES] = np.array([name in values for name in self.tensors], bool)
        return self._runner.run(self._spec, replace(self._case, feeds=feeds), remember=False)

    def _open(self, model: onnx.ModelProto, adds: bool) -> None:
        nodes = []
        for node in model.graph.node:
            opened = [name for name in node.output if name in self.tensors]
            node.output[:] = [name + _OWN if name in opened else name for name in node.output]
            nodes.append(node)
            for name in opened:
                if adds:
                    nodes.append(helper.make_node("Add", [name + _OWN, name + _FED], [name]))
                    continue
                number = add_constant(model, f"{_SWITCHES}/{self.tensors[name]}", np.array(self.tensors[name]))
                fed, own = _passing_on(name + _FED), _passing_on(name + _OWN)
                nodes.append(helper.make_node("Gather", [_SWITCHES, number], [f"{number}/on"]))
                nodes.append(helper.make_node("If", [f"{number}/on"], [name], then_branch=fed, else_branch=own))
        walk.set_nodes(model.graph, nodes)


def _passing_on(name: str) -> onnx.GraphProto:
    copy = helper.make_node("Identity", [name], [f"{name}/out"])
    return helper.make_graph([copy], name, [], [untyped(copy.output[0])])
