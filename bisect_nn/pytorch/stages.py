"""Says which stage made a gap. Each stage has evidence of its own, and none is chosen for lack of another."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bisect_nn.backends.spec import REFERENCE
from bisect_nn.core.bisection import gallop, minimise
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Failure, Mismatch, PyTorchLine
from bisect_nn.core.store import LazyValue, fetch_tensor
from bisect_nn.core.tolerance import Tolerance, compare, error_of, is_float
from bisect_nn.graph.matching import LookAlikes
from bisect_nn.pytorch import culprits
from bisect_nn.pytorch.excerpts import Trial, leading_to
from bisect_nn.pytorch.faults import NO_LINE, Fault, place, short
from bisect_nn.pytorch.flow import Operation
from bisect_nn.pytorch.gaps import ALIKE, MOST_ALIKE, Gap, GapSearch, fitted
from bisect_nn.pytorch.programs import Eager, HostedProgram, Result, Values, entries
from bisect_nn.pytorch.routes import OnnxRoute, Outputs, Route, eager_outputs, mismatch_of
from bisect_nn.report.text import RESULT_OF

if TYPE_CHECKING:
    from bisect_nn.pytorch.hosted.host import Host

# A difference is rounding if the module differs from itself by at least this share of it.
ROUNDING_SHARE = 0.25
# Two wrong results are the same if they differ by less than this share of their error.
SAME_SHARE = 0.1
MOST_EARLIER_OPERATIONS = 16
MOST_CAPTURE_GAPS = 64
# PyTorch does not say which of several equal values these take, so an export that takes another is not wrong.
_PICKS_AMONG_EQUALS = re.compile(r".*aten\.(topk|kthvalue|median|mode|sort|argsort)\.(?!.*stable=True)")


@dataclass(frozen=True)
class Rounding:
    line: PyTorchLine  # amplifies it
    before: PyTorchLine  # the operator that feeds that one


@dataclass(frozen=True)
class RuntimesFault:
    """The file is right there, and the side that is believed runs it wrongly."""

    line: PyTorchLine


@dataclass(frozen=True)
class Setting:
    """What the excerpts of one eager run need."""

    host: "Host"
    route: Route
    options: dict[str, Any]
    is_given: bool  # the file is the user's own export
    at_other_sizes: Callable[[], tuple[Eager, Eager] | None]  # the example's run, and one at other sizes


class StageFinder:
    def __init__(self, setting: Setting, search: GapSearch, feeds: Values) -> None:
        self._setting, self._search, self._feeds = setting, search, feeds
        self._host, self._route, self._eager = setting.host, setting.route, search.eager
        self._tolerance = Tolerance(by_parts=search.tolerance.by_parts)
        self._trials: dict[tuple[tuple[int, ...], bool], Trial] = {}

    def explain(self, gap: Gap) -> Fault | Rounding | RuntimesFault:
        """Raises Stuck when no stage has evidence."""
        eager, own = self._eager, self._setting.options["dynamo"]
        last = eager.graph.producer[gap.right]
        if random := [k for k in gap.operations if eager.flow.operations[k].is_random]:
            return culprits.random_operator(eager, gap.operations, random, self.mismatch(gap))
        rounding = Rounding(eager.line(last), eager.line([*eager.graph.all_ancestors(gap.operations), last][0]))
        core = self._trial(gap, gap.operations, own)
        # Then the program's operators are right on what they were fed, and the cause lies before them.
        is_amplified = not isinstance(gap.got, Failure) and self._is_same_error(gap, core, core.run_eagerly(gap.fed))
        if self._is_rounding(gap, core, is_amplified):
            return rounding
        # A given file may come from the other exporter than the options say.
        exporters = [own, not own] if self._setting.is_given else [own]
        for dynamo in exporters if not is_amplified else ():
            if self._shows(gap, trial := self._trial(gap, gap.operations, dynamo)):
                return self._in_the_exporter(gap, self._smallest(gap, trial))
            if self._setting.is_given and (
                weights := culprits.other_weights(gap, trial, self._search, self.mismatch(gap))
            ):
                return weights
        if not is_amplified and (found := self._at_open_dims(gap, core) or self._in_the_capture(gap)):
            return found
        for dynamo in exporters:
            if (wider := self._widened(gap, dynamo)) and (not is_amplified or self._is_steady(wider)):
                return self._in_the_exporter(gap, wider)
        if is_amplified and all(self._is_by_rounding(name, value) for name, value in gap.fed.items()):
            return rounding  # a tie that the draws did not flip
        if is_amplified and (found := self._in_the_capture(gap)):
            return found
        raise Stuck(self._unexplained(gap))

    def mismatch(self, gap: Gap) -> Mismatch:
        right = self._eager.values[gap.right]
        got = gap.got if isinstance(gap.got, Failure) else [gap.got]
        name = [RESULT_OF + short(self._eager.line(self._eager.graph.producer[gap.right]).op)]
        flat = (
            None if isinstance(got, Failure) else mismatch_of([right], [fitted(got[0], right)], self._tolerance, name)
        )
        found = (
            flat
            or mismatch_of([right], got, self._tolerance, name)
            or mismatch_of([right], got, Tolerance(factor=0), name)
        )
        if found is None:
            raise Stuck(self._unexplained(gap))
        return found

    @cached_property
    def rounding(self) -> dict[str, float]:
        runner = self._route.runner
        return self._host.rounding(entries(self._feeds, runner), entries(self._eager.values, runner))

    def _is_by_rounding(self, name: str, got: LazyValue) -> bool:
        right = self._eager.values[name]
        dtype = fetch_tensor(right).dtype
        least = 4 * float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0
        error = error_of(right, fitted(got, right))
        return error < np.inf and ROUNDING_SHARE * error <= max(self.rounding.get(name, 0.0), least)

    def _is_rounding(self, gap: Gap, core: Trial, is_amplified: bool) -> bool:
        right = self._eager.values[gap.right]
        if isinstance(gap.got, Failure) or (error := error_of(right, fitted(gap.got, right))) == np.inf:
            return False
        if is_amplified:
            return self._is_by_rounding(gap.right, gap.got)
        exact = self._of(gap, core, core.run_eagerly(in_float64=True))
        return (
            not isinstance(exact, Failure)
            and 0 < ROUNDING_SHARE * error <= error_of(right, fitted(exact, right)) < np.inf
        )

    def _trial(self, gap: Gap, operations: Sequence[int], dynamo: bool) -> Trial:
        key = leading_to(self._eager, self._eager.graph.producer[gap.right], operations), dynamo
        if key not in self._trials:
            options = self._setting.options | {"dynamo": dynamo}
            self._trials[key] = Trial(self._eager, key[0], self._host, self._route.runner, self._route.side, options)
        return self._trials[key]

    def _of(self, gap: Gap, trial: Trial, outputs: Outputs) -> Result:
        return outputs if isinstance(outputs, Failure) else outputs[trial.results.index(gap.right)]

    def _is_same_error(self, gap: Gap, trial: Trial, outputs: Outputs) -> bool:
        """An excerpt counts only if it goes wrong as the model does."""
        got, right = self._of(gap, trial, outputs), self._eager.values[gap.right]
        if isinstance(gap.got, Failure) or isinstance(got, Failure):
            both = isinstance(gap.got, Failure) and isinstance(got, Failure)
            return both and culprits.is_same_failure(gap.got, got)
        own, theirs = (
            compare("", right, got, self._tolerance),
            compare("", right, fitted(gap.got, got), self._tolerance),
        )
        if own is None or theirs is None or own.kind != theirs.kind:
            return False
        apart = error_of(got, fitted(gap.got, got))
        return own.kind == "nonfinite" or apart <= SAME_SHARE * min(error_of(right, got), 1.0)

    def _shows(self, gap: Gap, trial: Trial) -> bool:
        is_faithful = mismatch_of(trial.expected, trial.run_eagerly(), self._tolerance) is None
        return is_faithful and self._is_same_error(gap, trial, trial.outputs())

    def _smallest(self, gap: Gap, trial: Trial) -> Trial:
        def of(some: Sequence[int]) -> Trial:
            return self._trial(gap, some, trial.options["dynamo"])

        if len(trial.operations) == 1 or self._shows(gap, of(())):
            return of(())
        return of(minimise(trial.operations[:-1], lambda some, *_: self._shows(gap, of(some))))

    def _widened(self, gap: Gap, dynamo: bool) -> Trial | None:
        """An optimiser's rule may need operators whose own results look right."""
        graph = self._eager.graph
        earlier = graph.all_ancestors(gap.operations)[:MOST_EARLIER_OPERATIONS]
        needed = gallop(earlier, lambda some, *_: self._shows(gap, self._trial(gap, [*gap.operations, *some], dynamo)))
        return self._smallest(gap, self._trial(gap, [*gap.operations, *needed], dynamo)) if needed else None

    def _is_steady(self, trial: Trial, moves_zeros: bool = False) -> bool:
        """A fault stays when the inputs move a little, and a tie goes."""
        draw, moved = np.random.default_rng(0), {}
        for old, new in trial.names.items():
            if new in trial.excerpt.inputs and is_float((value := fetch_tensor(self._eager.values[old])).dtype):
                shift = draw.uniform(0, 1e-3, value.shape) if moves_zeros else 0
                moved[old] = np.asarray((value + shift) * draw.uniform(0.97, 1.03, value.shape)).astype(value.dtype)
        return mismatch_of(trial.run_eagerly(moved), trial.outputs(source=moved), self._tolerance) is not None

    def _at_open_dims(self, gap: Gap, core: Trial) -> Fault | RuntimesFault | None:
        runs = self._setting.at_other_sizes()
        trial = runs and core.with_dynamic_dims(*runs)
        return self._in_the_exporter(gap, trial) if trial and self._shows(gap, trial) else None

    def _in_the_exporter(self, gap: Gap, trial: Trial) -> Fault | RuntimesFault:
        def is_right(outputs: Outputs) -> bool:
            return mismatch_of(trial.expected, outputs, self._tolerance) is None

        def is_wrong_up_to(last: int) -> bool:
            part = replace(trial, operations=leading_to(self._eager, last, trial.operations))
            return mismatch_of(part.expected, part.outputs(optimised=False), self._tolerance) is not None

        if isinstance(self._route, OnnxRoute):
            if is_right(trial.outputs(spec=REFERENCE)):
                return RuntimesFault(culprits.first_line(self._eager, trial.operations))
            if is_right(trial.outputs(optimised=False)):
                return culprits.optimiser_rule(trial, self.mismatch(gap), is_right)
        first = next(filter(is_wrong_up_to, trial.operations[:-1]), trial.operations[-1])
        line = self._eager.line(first)
        if _PICKS_AMONG_EQUALS.match(self._eager.flow.operations[first].statement) and not self._is_steady(trial, True):
            return culprits.ties(line, self.mismatch(gap))
        return culprits.translation(trial, line, self.mismatch(gap))

    @cached_property
    def _capture_gaps(self) -> list[tuple[Gap, GapSearch]]:
        """Where the captured program, run by PyTorch itself, parts from the eager run."""
        found: list[tuple[Gap, GapSearch]] = []
        with suppress(Stuck):
            flow = self._host.captured_flow()
            if (len(flow.inputs), len(flow.outputs)) != (len(self._feeds), len(self._eager.flow.outputs)):
                return []
            program = HostedProgram(flow, self._feeds, self._route.runner, self._host.run_captured)
            search = GapSearch(self._eager, program, self._tolerance, flow.outputs)
            while len(found) < MOST_CAPTURE_GAPS and search.mismatch() and (gap := search.close_next()):
                found.append((gap, search))
        return found

    def _in_the_capture(self, gap: Gap) -> Fault | None:
        near = {*gap.operations, *self._eager.graph.all_ancestors(gap.operations)[:MOST_EARLIER_OPERATIONS]}
        for own, search in reversed(self._capture_gaps):
            if not near.isdisjoint(own.operations) and self._was_captured(gap, own):
                return culprits.capture(own, search, self.mismatch(gap))
        return None

    def _was_captured(self, gap: Gap, captured: Gap) -> bool:
        """Whether the captured program, with that gap of its own open, computes the export's wrong result too."""
        if isinstance(gap.got, Failure):
            return not set(gap.operations).isdisjoint(captured.operations) or captured.breaks
        alikes = LookAlikes(captured.values).of(gap.got, ALIKE)[:MOST_ALIKE]
        right = self._eager.values[gap.right]
        limit = SAME_SHARE * min(error_of(right, fitted(gap.got, right)), 1.0)
        return any(error_of(gap.got, fitted(captured.values[name], gap.got)) <= limit for name in alikes)

    def _unexplained(self, gap: Gap) -> str:
        line = culprits.first_line(self._eager, gap.operations)
        found = f"the export is right up to {place(line)} ({short(line.op)}) and wrong there"
        if self._setting.is_given:
            return (
                f"{found}, but a new export of that line is right. So the file comes from other code or from another "
                "release of the exporter, or was changed later. Export it again"
            )
        return f"{found}, but neither the captured program nor an export of that line alone goes wrong in the same way"


def modules_that_train(host: "Host", eager: Eager, feeds: Values, route: Route) -> Iterator[PyTorchLine]:
    """The operations that are there, or have their arguments, only because a module is in training mode."""
    host.use_eval(True)
    try:
        calm = Eager.record(host, feeds, route.runner)
    finally:
        host.use_eval(False)
    if mismatch_of(eager.outputs, calm.outputs, Tolerance()) is None:
        return
    counts = [Counter(map(culprits.signature, run.flow.operations)) for run in (eager, calm)]
    for run in eager, calm:
        differing = (
            each
            for each in run.flow.operations
            if counts[0][culprits.signature(each)] != counts[1][culprits.signature(each)]
        )
        yield from (each.line for each in differing if not each.changes)


def kept_state(host: "Host", feeds: Values, first: Outputs, route: Route, tolerance: Tolerance) -> Fault | None:
    """A file gives the same outputs on every call. `first` are those of the module's first call."""
    second = eager_outputs(host, feeds, route.runner, again=True)
    if isinstance(second, Failure) or mismatch_of(first, second, tolerance) is None:
        return None
    if (mismatch := mismatch_of(second, route.outputs(feeds, route.side), tolerance, route.names)) is None:
        return None
    one, two = (Eager.record(host, feeds, route.runner, again) for again in (False, True))

    def differ(a: Operation, b: Operation) -> bool:
        pairs = zip(a.writes, b.writes, strict=False)
        is_same_call = culprits.signature(a) == culprits.signature(b)
        return not is_same_call or any(compare("", one.values[x], two.values[y], tolerance) for x, y in pairs)

    both = zip(one.flow.operations, two.flow.operations, strict=False)
    return culprits.kept_state(next((b.line for a, b in both if differ(a, b)), NO_LINE), mismatch)
