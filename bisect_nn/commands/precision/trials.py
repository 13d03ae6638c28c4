"""Tries keep sets on whole models, and remembers every result."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import numpy as np

from bisect_nn.backends.abilities import EmulatesHalves
from bisect_nn.backends.spec import Spec
from bisect_nn.commands.precision.conversion import Conversion
from bisect_nn.commands.precision.halves import HalfNodes, switch_name
from bisect_nn.commands.precision.quality import ErrorMeasure, JudgedSample
from bisect_nn.commands.precision.ranges import RangeRecorder, compiled_once, likely_largest
from bisect_nn.core.errors import Stuck, UsageError
from bisect_nn.core.results import Failure
from bisect_nn.graph.case import Case
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Result, Runner

Keep = frozenset[str]
CONVERT = "convert"
LEAST_MARGIN = 0.1  # of the worst error that was seen


@dataclass(eq=False)
class KeepTrial:
    conversion: Conversion
    keep: Keep
    errors: dict[JudgedSample, float] = field(default_factory=dict)
    results: dict[JudgedSample, Result] = field(default_factory=dict)
    worse_when_rounded: dict[JudgedSample, Result] = field(default_factory=dict)
    errors_on_b: dict[JudgedSample, float] = field(default_factory=dict)
    unrounded: set[JudgedSample] = field(default_factory=set)  # still to be run with explicit rounding

    def error(self, examples: Iterable[JudgedSample]) -> float:
        """The worst error among those of the samples that have been run."""
        return max((self.errors[example] for example in examples if example in self.errors), default=math.inf)

    def has_run(self, examples: Iterable[JudgedSample]) -> bool:
        return all(example in self.errors and example not in self.unrounded for example in examples)

    def likely_error(self, examples: Iterable[JudgedSample]) -> float:
        """The error that a new sample will seldom exceed. Holding this to the limit leaves a margin."""
        errors = [self.errors[example] for example in examples if example in self.errors] or [math.inf]
        deviations = 3 + 5 / len(errors)  # the search picks what was lucky on these, which matters most with few
        return max(likely_largest(errors, deviations), max(errors) + LEAST_MARGIN * abs(max(errors)))

    @property
    def failure(self) -> str | None:
        return next((result.failure.message for result in self.results.values() if result.failure), None)

    def has_failure(self, kind_or_stage: str) -> bool:
        failures = [result.failure for result in self.results.values() if result.failure]
        return any(kind_or_stage in (failure.kind, failure.stage) for failure in failures)

    @property
    def is_narrow(self) -> bool:
        return not self.keep.issuperset(self.conversion.candidates)


def unconverted(error: Stuck) -> Result:
    """A failed result for a model that cannot be made, which to the search is the same."""
    return Result(Failure("error", CONVERT, str(error)))


class Judge:
    """Runs the very model that the user would get, on one backend."""

    def __init__(
        self, spec: Spec, recorder: RangeRecorder, error_measure: ErrorMeasure, on_trial: Callable[[], None]
    ) -> None:
        self.spec, self._recorder, self.error_measure, self._on_trial = spec, recorder, error_measure, on_trial
        self._runner = recorder.runner
        self.trials: dict[tuple[Conversion, Keep], KeepTrial] = {}
        self._misses: Counter[JudgedSample] = Counter()
        self._built: tuple[KeepTrial, Case] | None = None

    def measure(
        self, conversion: Conversion, keep: Keep, examples: Sequence[JudgedSample], limit: float = math.inf
    ) -> KeepTrial:
        """Try a keep set up to the first sample that misses `limit`, starting with those that often do."""
        trial = self.trials.setdefault((conversion, keep), KeepTrial(conversion, keep))
        by_misses = sorted(examples, key=lambda example: -self._misses[example])
        shapes = [example.shapes for example in by_misses]  # a new shape may cost a compile
        ordered = sorted(by_misses, key=lambda example: shapes.index(example.shapes))

        def until_a_miss(wanted: Callable[[JudgedSample], bool]) -> Iterator[JudgedSample]:
            for example in filter(wanted, ordered):
                if trial.errors.keys() & examples and trial.error(examples) > limit:
                    return
                yield example
                self._misses[example] += trial.errors[example] > limit
                self._on_trial()

        for example in until_a_miss(lambda example: example not in trial.errors):
            refusal = next((r for r in trial.results.values() if r.failure and r.failure.stage != "run"), None)
            result = trial.results[example] = refusal or self._run(trial, example)
            trial.errors[example] = trial.errors_on_b[example] = self.error(example, result)
            if isinstance(conversion, HalfNodes) and not result.failure:
                trial.unrounded.add(example)
        if isinstance(conversion, HalfNodes) and trial.unrounded:
            rounding = conversion.with_explicit_rounding(conversion.graph, keep)
            for example in until_a_miss(trial.unrounded.__contains__):
                result = self._recorder.run(rounding.fed(example.feeds))
                if (error := self.error(example, result)) > trial.errors[example]:
                    trial.errors[example], trial.worse_when_rounded[example] = error, result
                trial.unrounded.remove(example)
        return trial

    def error(self, example: JudgedSample, result: Result) -> float:
        return math.inf if result.failure else self.error_measure.errors(example, result.outputs)[0]

    def case(self, trial: KeepTrial, example: JudgedSample) -> Case:
        if self._built is None or self._built[0] is not trial or not self._built[1].folder.exists():
            self._built = trial, trial.conversion.convert(trial.conversion.graph, trial.keep)
        return self._built[1].fed(example.feeds)

    def _run(self, trial: KeepTrial, example: JudgedSample) -> Result:
        try:
            return self._runner.run(self.spec, compiled_once(self.spec, self.case(trial, example)))
        except Stuck as error:
            return unconverted(error)


def rehearsing_spec(spec: Spec, runner: Runner) -> Spec:
    """This side without its emulation of 16 bits, where the machine can do without."""
    if isinstance(spec.backend, EmulatesHalves) and (options := spec.backend.with_native_halves()):
        with suppress(UsageError):
            runner.version(native := spec.with_options(options))
            return native
    return spec


class SwitchingJudge(Judge):
    """A judge for 16 bits on a slow backend: one compile of a switchable model serves every keep set."""

    def __init__(self, real: Judge, spec: Spec, conversion: HalfNodes, always: Keep, cleanup: ExitStack) -> None:
        super().__init__(spec, real._recorder, real.error_measure, real._on_trial)
        self._case, self._cleanup = conversion.switchable(always), cleanup
        self._switched = [name for name in conversion.candidates if name not in always]
        self._lanes: dict[object, Runner] = {}

    def _run(self, trial: KeepTrial, example: JudgedSample) -> Result:
        # A worker holds one large model at a time, so each set of shapes gets a worker of its own.
        if example.shapes not in self._lanes:
            self._lanes[example.shapes] = Runner(self._cleanup.enter_context(Pool(1)), self._runner.timeout)
        switches = {switch_name(name): np.array(name in trial.keep) for name in self._switched}
        return self._lanes[example.shapes].run(self.spec, self._case.fed({**example.feeds, **switches}))

    @property
    def compiles(self) -> int:
        return sum(runner.compiles[self.spec] for runner in self._lanes.values())
