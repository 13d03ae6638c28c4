"""A probe cuts out a set of nodes, feeds it from the recording, and runs it on both sides."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial

from bisect_nn.core.bisection import Fails
from bisect_nn.core.progress import ProgressLog
from bisect_nn.core.results import ProbeAnswer
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.cut_effects import invents_a_fusion
from bisect_nn.onnx_search.probe.noise import is_rounding
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.onnx_search.probe.steadiness import require_steady
from bisect_nn.onnx_search.probe.symptom import Symptom

# Is told which slice is needed now, and what would run those that are likely next. It changes no answer.
LookAhead = Callable[[Nodes, Mapping[Nodes, Callable[[], object]]], None]
Widen = Callable[[Sequence[int]], Iterable[int]]


class Prober:
    def __init__(
        self,
        graph: Graph,
        recording: Recording,
        pair: Pair,
        progress: ProgressLog,
        stage: str = "bisect",
        look_ahead: LookAhead = lambda *_: None,
    ) -> None:
        """`stage` labels this prober's steps."""
        self.graph, self.recording, self.pair, self.progress, self.stage = graph, recording, pair, progress, stage
        self.smallest: tuple[Nodes, Case] | None = None  # of the failing slices since it was last reset
        self._look_ahead = look_ahead
        self._outcomes: dict[Nodes, Outcome] = {}
        self._rounding: dict[Nodes, bool] = {}
        self._logged: set[Nodes] = set()

    def slice(self, nodes: Iterable[int]) -> Case:
        return self.recording.slice(self.graph, nodes)

    def probe(self, nodes: Iterable[int]) -> Outcome:
        key = tuple(sorted(nodes))
        if key not in self._outcomes:
            self._outcomes[key] = self.pair.judge(self.slice(key))
        return self._outcomes[key]

    def remember(self, nodes: Nodes, outcome: Outcome) -> None:
        self._outcomes[nodes] = outcome

    def is_rounding(self, nodes: Iterable[int]) -> bool:
        """For nodes that differ: whether rounding-sized changes explain it."""
        key = tuple(sorted(nodes))
        if key not in self._rounding:
            self._rounding[key] = is_rounding(self.probe(key), self.recording, self.pair)
        return self._rounding[key]

    def differs(self, widen: Widen = tuple, beyond_rounding: bool = False) -> Fails:
        """A test for a difference in the outputs. An error or a crash is another failure, and does not count."""

        def test(nodes: Nodes) -> bool:
            outcome = self.probe(nodes)
            if outcome.mismatch and outcome.mismatch.failure:  # a chance failure would pass for "does not differ"
                require_steady(self.pair, outcome.case, Symptom.of(outcome.mismatch, self.names), attempts=1)
            # One op over the user's own tolerance is a finding, even when it is rounding.
            is_excusable = beyond_rounding and not (self.pair.tolerance.is_users and len(nodes) == 1)
            fails = outcome.differs and not (is_excusable and self.is_rounding(nodes))
            if fails and nodes != self.graph.operators and invents_a_fusion(outcome, lambda: self._whole, self.pair):
                self.log(nodes, outcome.case, fails=False, agrees=False)
                return False
            self.log(nodes, outcome.case, outcome.differs, outcome.agrees, outcome.testable)
            return fails

        return self._with_hints(test, self.pair.judge, widen)

    def fails_like(self, symptom: Symptom) -> Fails:
        """A test for one side's failure. It spares the other side, and the stages after the one that failed."""
        assert symptom.side is not None
        run = partial(self.pair.runner.run, self.pair.spec(symptom.side), until=symptom.last_stage)

        def test(nodes: Nodes) -> bool:
            case = self.slice(nodes)
            found = run(case).failure
            fails = symptom.matches_failure(found)
            self.log(nodes, case, fails, agrees=found is None)
            return fails

        return self._with_hints(test, run, tuple)

    @cached_property
    def names(self) -> set[str]:
        return {*self.graph.producer, *self.graph.consumers, *(node.name for node in self.graph.nodes)}

    @cached_property
    def _whole(self) -> Case:
        return whole(self.graph, self.recording.values)

    def log(self, nodes: Nodes, case: Case, fails: bool, agrees: bool, testable: bool = True) -> None:
        if fails and (self.smallest is None or len(nodes) < len(self.smallest[0])):
            self.smallest = nodes, case
            self.progress.nodes_left = len(nodes)
        if nodes not in self._logged:
            self._logged.add(nodes)
            otherwise: ProbeAnswer = "agrees" if agrees else "fails another way" if testable else "cannot be tested"
            self.progress.log_probe(self.stage, nodes, "fails" if fails else otherwise)
        self.progress.update()

    def _with_hints(self, test: Callable[[Nodes], bool], run: Callable[[Case], object], widen: Widen) -> Fails:
        def run_slice(nodes: Nodes) -> object:
            return run(self.slice(nodes))

        def fails(nodes: Sequence[int], /, *likely_next: Sequence[int]) -> bool:
            key, *next_keys = (tuple(sorted(widen(s))) for s in (nodes, *likely_next[: self.pair.runner.pool.jobs - 1]))
            if key not in self._outcomes:
                self._look_ahead(key, {k: partial(run_slice, k) for k in next_keys if k and k not in self._outcomes})
            return test(key)

        return fails

    def stop_looking_ahead(self) -> None:
        self._look_ahead((), {})
