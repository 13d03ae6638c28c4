"""Tries keep sets on whole models, and remembers every result."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from bisect_nn.errors import Stuck
from bisect_nn.graph.case import Case
from bisect_nn.results import Failure
from bisect_nn.runtimes.spec import Spec
from bisect_nn.tensors.store import tensors_in
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Result, Runner
from bisect_nn.workflows.precision.conversion import Conversion
from bisect_nn.workflows.precision.float16 import Float16, switch_name
from bisect_nn.workflows.precision.quality import Outputs, output_errors
from bisect_nn.workflows.precision.ranges import Feeds

Keep = frozenset[str]
CONVERT = "convert"


@dataclass(frozen=True, eq=False)
class Example:
    feeds: Feeds
    expected: Outputs  # from the float32 model on side a

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tensor.shape for value in self.feeds.values() for tensor in tensors_in(value))


@dataclass(eq=False)
class Trial:
    conversion: Conversion
    keep: Keep
    errors: dict[Example, float] = field(default_factory=dict)
    results: dict[Example, Result] = field(default_factory=dict)

    def error(self, examples: Iterable[Example]) -> float:
        """The worst of those that have been run."""
        return max((self.errors[example] for example in examples if example in self.errors), default=math.inf)

    def has_run(self, examples: Iterable[Example]) -> bool:
        return all(example in self.errors for example in examples)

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
    """To the search, a model that cannot be made is one that fails."""
    return Result(Failure("error", CONVERT, str(error)))


class Judge:
    """Runs the very model that the user would get, on one backend."""

    def __init__(self, spec: Spec, runner: Runner, on_trial: Callable[[], None]) -> None:
        self.spec, self._runner, self._on_trial = spec, runner, on_trial
        self.trials: dict[tuple[Conversion, Keep], Trial] = {}
        self._misses: Counter[Example] = Counter()
        self._built: tuple[Trial, Case] | None = None

    def measure(
        self, conversion: Conversion, keep: Keep, examples: Sequence[Example], limit: float = math.inf
    ) -> Trial:
        """Stops at the first example that misses `limit`, and so starts with those that often do."""
        trial = self.trials.setdefault((conversion, keep), Trial(conversion, keep))
        by_misses = sorted(examples, key=lambda example: -self._misses[example])
        shapes = [example.shapes for example in by_misses]  # a new shape may cost a compile
        for example in sorted(by_misses, key=lambda example: shapes.index(example.shapes)):
            if any(trial.errors.get(known, 0) > limit for known in examples):
                break
            if example not in trial.errors:
                refusal = next((r for r in trial.results.values() if r.failure and r.failure.stage != "run"), None)
                result = trial.results[example] = refusal or self._run(trial, example)
                trial.errors[example] = (
                    math.inf if result.failure else output_errors(example.expected, result.outputs)[0]
                )
                self._misses[example] += trial.errors[example] > limit
                self._on_trial()
        return trial

    def case(self, trial: Trial, example: Example) -> Case:
        if self._built is None or self._built[0] is not trial or not self._built[1].folder.exists():
            self._built = trial, trial.conversion.convert(trial.conversion.graph, trial.keep)
        return replace(self._built[1], feeds=example.feeds)

    def _run(self, trial: Trial, example: Example) -> Result:
        try:
            return self._runner.run(self.spec, self.case(trial, example))
        except Stuck as error:
            return unconverted(error)


class SwitchingJudge(Judge):
    """For float16 on a slow backend: one compile of a switchable model serves every keep set."""

    def __init__(self, real: Judge, conversion: Float16, always: Keep, timeout: float, cleanup: ExitStack) -> None:
        super().__init__(real.spec, real._runner, real._on_trial)
        self._case, self._timeout, self._cleanup = conversion.switchable(always), timeout, cleanup
        self._switched = [name for name in conversion.candidates if name not in always]
        self._lanes: dict[object, Runner] = {}

    def _run(self, trial: Trial, example: Example) -> Result:
        # A worker holds one large model at a time, so each set of shapes gets a worker of its own.
        if example.shapes not in self._lanes:
            self._lanes[example.shapes] = Runner(self._cleanup.enter_context(Pool(1)), self._timeout)
        switches = {switch_name(name): np.array(name in trial.keep) for name in self._switched}
        return self._lanes[example.shapes].run(self.spec, replace(self._case, feeds={**example.feeds, **switches}))

    @property
    def compiles(self) -> int:
        return sum(runner.compiles[self.spec] for runner in self._lanes.values())
