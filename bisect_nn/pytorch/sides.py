"""A module as a side, and the program that an exporter captured of it."""

import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from bisect_nn.core.bisection import shortest_prefix
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Failure
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Excerpt, Outputs, Results, Side, mismatch_of
from bisect_nn.core.store import Values, identity
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.core.trace import Trace
from bisect_nn.core.watch import Forced, WatchedRun
from bisect_nn.pytorch.compiled import Compiled
from bisect_nn.pytorch.host import NO_LIMIT, Crashed, Host, exporting, running, surveying
from bisect_nn.pytorch.messages import FOR_EXCERPTS, Bits, Description, Mixed, Mixing, Snippet, Subject, Survey
from bisect_nn.search.values import time_limit

R = TypeVar("R")
_NAME = re.compile(r"\b[twx]\d+\b")
# Recording costs some Python for each operator, and writes each result to a file.
_SLOWER_WHEN_RECORDED = 10


@dataclass(frozen=True, eq=False)
class ModuleSide(Side):
    """The user's module or an excerpt of it, run by PyTorch itself."""

    host: Host
    subject: Subject = field(default_factory=Subject)
    name: str = "PyTorch"
    keeps_shapes = True

    @property
    def description(self) -> Description:
        return self.host.once("description", lambda: self.host.call(NO_LIMIT, running.describe))

    @property
    def example(self) -> Sample:
        snippet = self.subject.snippet
        return Sample(
            snippet.feeds if snippet else dict(ModuleSide(self.host.first).description.example), "the example"
        )

    @property
    def options(self) -> dict[str, Any]:
        """Those for the exporter that bear on single operators, with all that were set here."""
        return {**self.description.options, **self.subject.options}

    def changed(self, **changes: Any) -> "ModuleSide":
        """A copy with these fields of the subject changed."""
        return replace(self, subject=replace(self.subject, **changes))

    def exported_with(self, **options: Any) -> "ModuleSide":
        return self.changed(options={**self.subject.options, **options})

    def of_snippet(self, snippet: Snippet) -> "ModuleSide":
        return self.changed(snippet=replace(snippet, values=self.host.stored(snippet.values)))

    def require_to_run(self, sample: Sample) -> None:
        """Raises the user's own error if the module does not take inputs that they gave."""
        host, feeds, began = self.host, self.host.feeds(sample), time.monotonic()

        def run() -> Outputs | Failure:
            return host.call(NO_LIMIT, running.outputs, self.subject, feeds, must_work=True)

        first = host.once(self.key_of(sample), run)
        host.seconds_per_run = max(host.seconds_per_run, time.monotonic() - began)
        host.is_the_same_module = lambda: mismatch_of(first, run(), Tolerance()) is None

    def outputs(self, sample: Sample) -> Outputs | Failure:
        return self.host.once(self.key_of(sample), lambda: self.outputs_anew(sample))

    def outputs_anew(self, sample: Sample) -> Outputs | Failure:
        feeds = self.host.feeds(sample)
        return unless_crashed(lambda: self.host.call(self._limit, running.outputs, self.subject, feeds))

    def exact(self, sample: Sample) -> Outputs | Failure:
        feeds = self.host.feeds(sample)
        return unless_crashed(
            lambda: self.host.call(self._long_limit, running.outputs, self.subject, feeds, in_float64=True)
        )

    def shaken(self, sample: Sample, seed: int) -> Outputs | Failure:
        feeds = self.host.feeds(sample)
        return unless_crashed(lambda: self.host.call(self._long_limit, running.shaken, self.subject, feeds, seed))

    def narrowed(self, names: Sequence[str]) -> "ModuleSide":
        return self.changed(wanted=tuple(names))

    def mixed(self, sample: Sample, plan: Mixing) -> Mixed:
        return self.host.call(self._long_limit, running.mixed, self.subject, self.host.feeds(sample), plan)

    @property
    def survey(self) -> Survey:
        """Raises the user's own error if the module does not take the example."""
        host, subject = self.host, Subject(has_fast_path=True)
        return host.once("survey", lambda: host.call(NO_LIMIT, surveying.survey, subject, host.feeds(self.example)))

    def inner_tensors(self) -> Outputs:
        """Those inside the fused ops of an excerpt."""
        return self.host.call(self._long_limit, surveying.inner_tensors, self.subject, self.host.feeds(self.example))

    def seconds(self, sample: Sample) -> float:
        """Times one call."""
        return self.host.call(self._long_limit, running.timed, self.subject, self.host.feeds(sample))

    def trace(self, sample: Sample, has_values: bool = True) -> Trace:
        record = running.trace if has_values else running.operators
        found = self.host.call(self._long_limit, record, self.subject, self.host.feeds(sample))
        if isinstance(found, Failure):
            raise Stuck(f"the module's operators cannot be recorded ({found.message})")
        return found

    def disturbed(self, sample: Sample, seed: int) -> Trace | None:
        found = self.host.call(self._long_limit, running.disturbed, self.subject, self.host.feeds(sample), seed)
        return None if isinstance(found, Failure) else found

    def rerun(self, sample: Sample, trace: Trace, ops: Sequence[int], values: Values, put: Values) -> Results:
        wanted, host = [name for op in ops for name in trace.writes[op]], self.host
        found = host.call(self._long_limit, running.rerun, self.subject, host.feeds(sample), host.stored(put), wanted)
        return dict.fromkeys(wanted[:1], found) if isinstance(found, Failure) else dict(found.values)

    def watch(self, sample: Sample, forced: Forced | None = None) -> WatchedRun:
        def run() -> WatchedRun:
            return self.host.call(self._long_limit, running.watch, self.subject, self.host.feeds(sample), forced)

        found = self.host.once(("watch", forced, *self.key_of(sample)), lambda: unless_crashed(run))
        return WatchedRun(fails=True) if isinstance(found, Failure) else found

    def forced(self, sample: Sample, forced: Forced) -> Outputs | Failure:
        feeds = self.host.feeds(sample)
        return unless_crashed(lambda: self.host.call(self._long_limit, running.forced, self.subject, feeds, forced))

    def replay(self, sample: Sample, example: Sample, places: Collection[str]) -> Outputs | Failure:
        feeds = self.host.feeds(sample), self.host.feeds(example)
        return unless_crashed(lambda: self.host.call(self._long_limit, running.replay, self.subject, *feeds, [*places]))

    def excerpt(self, trace: Trace, ops: tuple[int, ...]) -> Excerpt:
        listed, inside = [trace.ops[k] for k in ops], set(ops)
        written = [name for op in listed for name in op.writes]
        read = [name for name in dict.fromkeys(name for op in listed for name in op.reads) if name not in written]
        groups = {"x": [n for n in read if n not in trace.constant], "w": [n for n in read if n in trace.constant]}
        names = {name: f"{p}{k}" for p, group in (groups | {"t": written}).items() for k, name in enumerate(group)}
        changed = {_behind(trace, inside, name) for op in listed for name in op.changes}
        statements = [f"{names[name]} = {names[name]}.clone()" for name in read if name in changed]
        statements += [_NAME.sub(lambda match: names.get(match[0], match[0]), op.statement) for op in listed]
        used = (name for k in ops for name in trace.used_writes(k))
        results = [name for name in used if inside.isdisjoint(trace.consumers.get(name, ()))] or groups["x"]
        values = self.host.stored({names[name]: trace.values[name] for name in (*groups["x"], *groups["w"])})
        snippet = Snippet(tuple(statements), values, tuple(names[name] for name in results))
        options = {key: value for key, value in self.options.items() if key in FOR_EXCERPTS}
        side = self.changed(snippet=snippet, options=options, in_eval=False, picking=None, outputs=None)
        return Excerpt(trace, ops, side, {name: names[name] for name in groups["x"]}, results)

    @property
    def _limit(self) -> float:
        """A processor without 16-bit instructions takes many times as long."""
        if isinstance(self.subject.variant, Compiled):
            return self.host.timeout
        return self._long_limit if self.subject.bits != Bits() else time_limit(self.host.seconds_per_run)

    @property
    def _long_limit(self) -> float:
        return max(self.host.timeout, _SLOWER_WHEN_RECORDED * time_limit(self.host.seconds_per_run))

    def key_of(self, sample: Sample) -> tuple[str, ...]:
        calls = (identity(list(feeds.values())) for feeds in (*sample.earlier, sample.feeds))
        return repr(replace(self.subject, options={})), *calls


@dataclass(frozen=True, eq=False)
class SecondModule(ModuleSide):
    keeps_shapes, has_own_code = False, True

    def try_out(self, sample: Sample, trace: Trace, ops: Sequence[int], values: Values, put: Values) -> Results:
        """Runs the recorded ops alone, and not all that leads to them."""
        listed = [trace.ops[k] for k in sorted(trace.with_views(ops))]
        read = {name: put.get(name, values.get(name)) for op in listed for name in (*op.reads, *op.writes)}
        given = self.host.stored({name: each for name, each in read.items() if each is not None})
        return self.host.call(
            self._long_limit, surveying.run_ops, listed, given, [name for name in read if name in put]
        )


def _behind(trace: Trace, ops: set[int], name: str) -> str:
    while (k := trace.producer.get(name)) is not None and k in ops and trace.ops[k].is_view:
        name = trace.reads[k][0]
    return name


def unless_crashed(run: Callable[[], R]) -> R | Failure:
    try:
        return run()
    except Crashed as crash:
        return Failure("timeout" if crash.is_timeout else "crash", "run", str(crash))


@dataclass(frozen=True, eq=False)
class Broken(Side):
    """A side that could not be built."""

    failure: Failure
    name: str

    def outputs(self, sample: Sample) -> Failure:
        return self.failure


@dataclass(frozen=True, eq=False)
class CapturedSide(Side):
    """What the exporter captured of a module, run by PyTorch one operation at a time, always from the inputs."""

    module: ModuleSide
    name: str
    keeps_shapes = True

    def outputs(self, sample: Sample) -> Outputs | Failure:
        trace = self.trace(sample)
        return next(iter(trace.failures.values()), None) or {
            f"output {k}": each for k, each in enumerate(trace.output_values)
        }

    def trace(self, sample: Sample) -> Trace:
        listed = self._operations()
        if isinstance(listed, Failure) or len(listed.inputs) != len(sample.feeds):
            raise Stuck(f"{self.name} cannot be read")
        feeds = dict(zip(listed.inputs, sample.feeds.values(), strict=True))
        return listed.holding({**feeds, **self.rerun(sample, listed, listed.operators, feeds, {})})

    def rerun(self, sample: Sample, trace: Trace, ops: Sequence[int], values: Values, put: Values) -> Results:
        def attempt(some: Sequence[int]) -> Results | Failure:
            return self._compute(
                sample, self.module.host.stored(put), [name for op in some for name in trace.writes[op]]
            )

        if not isinstance(found := attempt(ops), Failure):
            return found
        # The whole compile failed. What is not asked for is dropped before the compiler meets it.
        prefix = shortest_prefix(ops, lambda some, *_: isinstance(attempt(some), Failure))
        if len(prefix) == 1 and isinstance(attempt(()), Failure):
            raise Stuck(f"side b fails to {found.stage} the program, whatever is asked of it: {found.message}")
        blocked = {prefix[-1], *trace.descendants(prefix[-1:], ops)}
        rest = self.rerun(sample, trace, [op for op in ops if op not in blocked], values, put)
        return rest | dict.fromkeys(trace.writes[prefix[-1]], found)

    def _operations(self) -> Trace | Failure:
        return self.module.host.call(NO_LIMIT, exporting.captured_trace, self.module.subject)

    def _compute(self, sample: Sample, put: Values, wanted: Sequence[str]) -> Results | Failure:
        host = self.module.host
        return host.call(host.timeout, exporting.run_captured, self.module.subject, host.feeds(sample), put, wanted)
