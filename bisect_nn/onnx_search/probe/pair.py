"""Runs one case on both sides and says how they differ."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bisect_nn.backends.abilities import Watch
from bisect_nn.backends.spec import Spec
from bisect_nn.core.results import SIDES, Mismatch, SideName
from bisect_nn.core.scope import in_parallel
from bisect_nn.core.side import Outputs
from bisect_nn.core.tolerance import Tolerance, compare_all
from bisect_nn.graph import ops
from bisect_nn.graph.case import AtAnyShape, Case
from bisect_nn.graph.edit import all_nodes
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.workers.runner import Result, Runner

# Enough runs to catch a side that goes wrong one time in four.
REPEATS_WHEN_UNSTEADY = 20


@dataclass(frozen=True)
class Outcome:
    case: Case
    results: dict[SideName, Result]
    mismatch: Mismatch | None
    differing: tuple[Outputs, Outputs] | None = None  # the two runs that a difference lies between

    @property
    def agrees(self) -> bool:
        return self.mismatch is None

    @property
    def testable(self) -> bool:
        """False when neither side runs the case, which says nothing about either."""
        return any(result.failure is None for result in self.results.values())

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(f"Side {side}: {note}" for side, result in self.results.items() for note in result.notes)

    @property
    def differs(self) -> bool:
        return self.differing is not None


@dataclass(frozen=True)
class Sides:
    """What was compared, and by which rule. Unlike a `Pair` it runs nothing."""

    a: Spec
    b: Spec
    tolerance: Tolerance
    timeout: float

    def spec(self, side: SideName) -> Spec:
        return self.a if side == "a" else self.b


@dataclass(frozen=True)
class Pair:
    runner: Runner
    a: Spec
    b: Spec
    tolerance: Tolerance
    repeats: int = 1
    believes: Believed | None = None  # in place of the default
    repeated: tuple[SideName, ...] = SIDES  # those that run `repeats` times

    @property
    def believed(self) -> Believed:
        return self.believes or Believed.beside([self.a, self.b])

    def spec(self, side: SideName) -> Spec:
        return self.sides.spec(side)

    @property
    def sides(self) -> Sides:
        return Sides(self.a, self.b, self.tolerance, self.runner.timeout)

    @property
    def slow(self) -> list[Spec]:
        return [spec for spec in dict.fromkeys((self.a, self.b)) if spec.backend.slow]

    @property
    def quick_sides(self) -> list[SideName]:
        return [side for side in SIDES if not self.spec(side).backend.slow]

    @property
    def is_symbolic(self) -> bool:
        return self.a.is_symbolic or self.b.is_symbolic

    @property
    def symbolic(self) -> "Pair | None":
        """With the open dims left symbolic. None when no side would compile otherwise."""
        a, b = self.a.symbolic, self.b.symbolic
        return replace(self, a=a or self.a, b=b or self.b) if a or b else None

    @property
    def keeps_dims_open(self) -> bool:
        """Whether both sides compile the model's dynamic dims as they are declared."""
        return self.symbolic is None and not (self.a.is_tuned or self.b.is_tuned)

    def repeating(self, case: Case, usual: int) -> "Pair":
        """To see whether a side is steady. A race can take many runs to show, which a quick side can afford."""
        if self.quick_sides and any(map(ops.may_race, all_nodes(case.model))):
            return replace(self, repeats=REPEATS_WHEN_UNSTEADY, repeated=tuple(self.quick_sides))
        return replace(self, repeats=usual, repeated=SIDES)

    def following(self, side: SideName) -> "Pair":
        """For a search on a side that is not steady."""
        return replace(self, repeats=REPEATS_WHEN_UNSTEADY, repeated=SIDES if self.a == self.b else (side,))

    @property
    def closer(self) -> "Pair":
        return replace(self, tolerance=self.tolerance.closer)

    def run(self, side: SideName, case: Case, watch: Watch | None = None) -> Result:
        # One more run makes it a question of its own when a backend is set against itself.
        repeats = (self.repeats if side in self.repeated else 1) + (side == "b" and self.a == self.b)
        if self.spec(side).is_symbolic:
            case = AtAnyShape(case.model, case.feeds, case.folder)
        result = Result()
        try:
            result = self.runner.run(self.spec(side), case, repeats=repeats, watch=watch)
            return result
        finally:
            if watch:
                watch.close(result.failure.stage if result.failure else None)

    def judge(self, case: Case, watches: Mapping[Spec, Watch] | None = None) -> Outcome:
        unclaimed = dict(watches or {})
        watch_of = {side: unclaimed.pop(self.spec(side), None) for side in SIDES}
        results = in_parallel(lambda side: self.run(side, case, watch_of[side]), SIDES)
        return self.compare(case, dict(zip(SIDES, results, strict=True)))

    def compare(self, case: Case, results: dict[SideName, Result]) -> Outcome:
        for side in SIDES:
            if failure := results[side].failure:
                return Outcome(case, results, Mismatch(failure.kind, side, failure=failure))
        for side in SIDES:
            first, *later = results[side].runs
            for again in later:
                if difference := compare_all(first, again, self.tolerance):
                    return Outcome(case, results, Mismatch("nondeterministic", side, difference), (first, again))
        a, b = results["a"].outputs, results["b"].outputs
        if difference := compare_all(a, b, self.tolerance):
            if self.a == self.b:
                return Outcome(case, results, Mismatch("nondeterministic", "b", difference), (a, b))
            return Outcome(case, results, Mismatch(difference.kind, None, difference), (a, b))
        return Outcome(case, results, None)
