"""Tests changes on the slice of one place, on both sides."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx

from bisect_nn.graph import weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.graph.slicing import boundary_outputs, cut
from bisect_nn.probe.noise import look_closer, matches
from bisect_nn.probe.pair import Pair
from bisect_nn.probe.timing import seconds_per_run
from bisect_nn.results import SIDES, Side, other
from bisect_nn.tensors.store import Held
from bisect_nn.workflows.fix.parts import Program, split
from bisect_nn.workflows.fix.patch import Patch, patched
from bisect_nn.workflows.fix.results import Cost


class Trial:
    def __init__(
        self,
        graph: Graph,
        place: Nodes,
        feeders: Nodes,
        values: Mapping[str, Held],
        pair: Pair,
        earlier: Sequence[Patch],
        fed: Collection[str],
    ) -> None:
        """The slice holds the place and its feeders, with the `earlier` patches. Another part makes what is `fed`."""
        self.place, self.feeders = place, feeders
        plain = cut(graph, (*place, *feeders), values, boundary_outputs(graph, place), fed)
        self.is_patched = any(patch.key in node.output for node in plain.model.graph.node for patch in earlier)
        self.case = replace(plain, model=patched(plain.model, earlier))
        self.values, self.pair = values, pair
        self.before = pair.judge(self.case)
        if self.before.agrees and (hidden := look_closer(self.before, pair)):
            self.pair, self.before = pair.closer, hidden

    @property
    def fails(self) -> bool:
        return self.before.testable and not self.before.agrees

    def ran_on(self, side: Side) -> bool:
        return self.before.results[side].failure is None

    def _keeps(self, side: Side, outputs: Mapping[str, Held]) -> bool:
        return self.ran_on(side) and matches(self.case, self.before.results[side].outputs, outputs, self.pair)

    def kept_by(self, model: onnx.ModelProto, allowed: Sequence[Side]) -> Side | None:
        """The side whose old result the changed slice gives on both sides, if that is one of the `allowed`."""
        case = replace(self.case, model=model)
        for side in sorted(SIDES, key=lambda side: (self.pair.spec(side).backend.slow, side in allowed)):
            runs = self.pair.run(side, case).runs
            allowed = [kept for kept in allowed if runs and all(self._keeps(kept, outputs) for outputs in runs)]
            if not allowed:
                return None
        return allowed[0]

    def means_the_same(self, model: onnx.ModelProto, right: Side) -> bool:
        runs = self.pair.run(right, replace(self.case, model=model)).runs
        return bool(runs) and self._keeps(right, runs[0])

    def is_cured_by_tying(self, keys: Collection[str], right: Side) -> bool:
        graph = Graph(self.case.model, self.case.folder)
        if any(name not in self.values for i in graph.operators for name in graph.used_writes(i)):
            return False  # an earlier patch made tensors that were never recorded
        pieces = split(graph, dict.fromkeys(keys, right), self.values)
        ran = Program(pieces, graph.folder, self.pair).run(other(right), self.case.feeds)
        return ran.failure is None and self._keeps(right, ran.values)

    def seconds_added(self, model: onnx.ModelProto) -> dict[Side, float]:
        return {
            side: self._seconds(side, replace(self.case, model=model)) - self._seconds(side, self.case)
            for side in SIDES
            if self.ran_on(side)
        }

    def seconds_of_moving(self, right: Side) -> dict[Side, float]:
        """What it adds to run the place on the right side in place of the other."""
        wrong = other(right)
        if not self.ran_on(wrong):
            return {}
        return {wrong: self._seconds(right, self.case) - self._seconds(wrong, self.case)}

    def _seconds(self, side: Side, case: Case) -> float:
        return seconds_per_run(self.pair.runner, self.pair.spec(side), case) or 0


def growth(before: onnx.ModelProto, after: onnx.ModelProto, seconds: dict[Side, float]) -> Cost:
    def size(model: onnx.ModelProto) -> int:
        return model.ByteSize() + sum(map(weights.length, weights.external_tensors(model)))

    return Cost(len(after.graph.node) - len(before.graph.node), size(after) - size(before), seconds)
