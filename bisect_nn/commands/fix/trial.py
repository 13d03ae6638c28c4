"""Tests changes on the slice of one place, on both sides."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from bisect_nn.commands.fix.known import Knowledge, Pins
from bisect_nn.commands.fix.parts import Program, declare_dims, split
from bisect_nn.commands.fix.patch import Patch, patched
from bisect_nn.commands.fix.results import Cost
from bisect_nn.commands.fix.rewrites.neutral import CHOOSING
from bisect_nn.core.results import SIDES, SideName, other
from bisect_nn.core.store import LazyValue, tensors_in
from bisect_nn.core.tolerance import is_float
from bisect_nn.graph import walk, weights
from bisect_nn.graph.arms import Route, forced
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.graph.slicing import boundary_outputs, cut
from bisect_nn.onnx_search.probe.noise import look_closer, matches
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.onnx_search.probe.timing import seconds_per_run
from bisect_nn.search.values import extreme, is_finite

# Their integer results fit wherever their operands do. What an overflow gives is not defined.
_CANNOT_OVERFLOW = CHOOSING | {"ReduceMean", "Div", "Mod", "Constant"}
# Large values round more coarsely.
MARGIN_AT_EXTREMES = 10


@dataclass(frozen=True)
class Cut:
    """One way to cut a place out of its model."""

    place: Nodes
    feeders: Nodes
    fed: Collection[str]  # another part makes these
    keeps_dims_open: bool
    route: Route = field(default_factory=dict)
    values: Mapping[str, LazyValue] = field(default_factory=dict)  # in place of the recorded ones


class SliceTrial:
    def __init__(self, knowledge: Knowledge, pins: Pins, how: Cut, pair: Pair, earlier: Sequence[Patch]) -> None:
        """The slice holds the place and its feeders, with the `earlier` patches."""
        graph, self.place, self.feeders = knowledge.graph, how.place, how.feeders
        self._knowledge, self._how, self.pair, self.has_other_values = knowledge, how, pair, bool(how.values)
        values = {**knowledge.values, **how.values} if how.values else knowledge.values
        plain = cut(graph, (*how.place, *how.feeders), values, boundary_outputs(graph, how.place), how.fed)
        self.is_patched = any(patch.key in node.output for node in plain.model.graph.node for patch in earlier)
        self._plain = replace(plain, model=patched(plain.model, earlier))
        self.case = self.changed((), pins)
        self.before = pair.judge(self.case)
        if self.before.agrees and (hidden := look_closer(self.before, pair)):
            self.pair, self.before = pair.closer, hidden

    def changed(self, patches: Sequence[Patch], pins: Pins) -> Case:
        model = patched(self._plain.model, patches)
        if self._how.keeps_dims_open:
            declare_dims(model.graph.input, model, self._knowledge.under(pins))
        return replace(self._plain, model=forced(model, self._how.route))

    @property
    def fails(self) -> bool:
        return self.before.testable and not self.before.agrees

    def ran_on(self, side: SideName) -> bool:
        return self.before.results[side].failure is None

    def _keeps(self, side: SideName, outputs: Mapping[str, LazyValue]) -> bool:
        return self.ran_on(side) and matches(self.case, self.before.results[side].outputs, outputs, self.pair)

    def kept_by(self, case: Case, allowed: Sequence[SideName]) -> SideName | None:
        """The side whose old result the changed slice gives on both sides, if that is one of the `allowed`."""
        for side in sorted(SIDES, key=lambda side: (self.pair.spec(side).backend.slow, side in allowed)):
            runs = self.pair.run(side, case).runs
            allowed = [kept for kept in allowed if runs and all(self._keeps(kept, outputs) for outputs in runs)]
            if not allowed:
                return None
        return allowed[0]

    def holds_at_extremes(self, case: Case, kept: SideName) -> bool:
        """Whether the change holds at large values too. An exact one can still leave an overflow in place."""
        if not (names := self._scalable_inputs()):
            return True
        original = replace(self.case, feeds=extreme(case.feeds, names))
        before = self.pair.run(kept, original)
        if before.failure or not is_finite(before.outputs):
            return True
        pair = replace(self.pair, tolerance=replace(self.pair.tolerance, by_parts=False).times(MARGIN_AT_EXTREMES))
        results = (pair.run(side, replace(case, feeds=original.feeds)) for side in SIDES)
        return all(result.runs and matches(original, before.outputs, result.outputs, pair) for result in results)

    def _scalable_inputs(self) -> list[str]:
        """None where a value may be a size or a number of steps."""
        knowledge, nodes = self._knowledge, self._plain.model.graph.node
        op_types = {node.op_type for node in walk.nested_nodes(nodes)}
        if op_types & {"Range", "Loop", "ConstantOfShape", "OneHot"}:
            return []
        floats = {name for name, value in self.case.feeds.items() if all(is_float(t.dtype) for t in tensors_in(value))}
        data = dict.fromkeys(name for i in self.place for name in knowledge.graph.nodes[i].input[:1])
        return [n for n in data if n in floats or (n in self.case.feeds and op_types <= _CANNOT_OVERFLOW)]

    def compiles_with_open_dims(self, case: Case, kept: SideName) -> bool:
        symbolic = self.pair.symbolic
        if not symbolic or not any(d.dim_param for e in case.model.graph.input for d in e.type.tensor_type.shape.dim):
            return True
        results = (symbolic.run(side, case) for side in SIDES)
        return all(result.runs and self._keeps(kept, result.outputs) for result in results)

    def means_the_same(self, case: Case, right: SideName) -> bool:
        runs = self.pair.run(right, case).runs
        return bool(runs) and self._keeps(right, runs[0])

    def is_cured_by_tying(self, keys: Collection[str], right: SideName) -> bool:
        graph, values = Graph(self.case.model, self.case.folder), self._knowledge.values
        if any(name not in values for i in graph.operators for name in graph.used_writes(i)):
            return False  # an earlier patch made tensors that were never recorded
        pieces = split(graph, dict.fromkeys(keys, right), values)
        ran = Program(pieces, graph.folder, self.pair).run(other(right), self.case.feeds)
        return ran.failure is None and self._keeps(right, ran.values)

    def seconds_added(self, case: Case) -> dict[SideName, float]:
        return {side: self._seconds(side, case) - self._seconds(side, self.case) for side in SIDES if self.ran_on(side)}

    def seconds_of_moving(self, right: SideName) -> dict[SideName, float]:
        """The time that it adds to run the place on the right side in place of the other."""
        wrong = other(right)
        if not self.ran_on(wrong):
            return {}
        return {wrong: self._seconds(right, self.case) - self._seconds(wrong, self.case)}

    def _seconds(self, side: SideName, case: Case) -> float:
        return seconds_per_run(self.pair.runner, self.pair.spec(side), case) or 0


def growth(before: onnx.ModelProto, after: onnx.ModelProto, seconds: dict[SideName, float]) -> Cost:
    def size(model: onnx.ModelProto) -> int:
        return model.ByteSize() + sum(map(weights.length, weights.external_tensors(model)))

    return Cost(len(after.graph.node) - len(before.graph.node), size(after) - size(before), seconds)
