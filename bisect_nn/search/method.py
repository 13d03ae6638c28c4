"""The search along a route: run both ends, and where they differ find each gap, its stage, and its effect."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

from bisect_nn.core.errors import Stuck
from bisect_nn.core.progress import ProgressLog
from bisect_nn.core.results import (
    NO_LINE,
    Failure,
    Mismatch,
    Node,
    Noise,
    Tried,
    Unresolved,
)
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Outputs, Side, mismatch_of, renamed
from bisect_nn.core.tolerance import Tolerance, is_blank, largest_error
from bisect_nn.core.trace import Trace
from bisect_nn.search.closing import close_gaps
from bisect_nn.search.coverage import FurtherSamples
from bisect_nn.search.drift import Traces
from bisect_nn.search.excerpts import Excerpts
from bisect_nn.search.explaining import Rounding
from bisect_nn.search.found import Found
from bisect_nn.search.frozen import frozen_path, frozen_readings, kept_state
from bisect_nn.search.hidden import behind_labels, can_hide_an_error
from bisect_nn.search.own_rounding import OwnRounding
from bisect_nn.search.pairing import GapSearch
from bisect_nn.search.refusals import Refusals
from bisect_nn.search.rounding import amplifies, noise_between
from bisect_nn.search.stages import Culprit, Route

log = logging.getLogger(__name__)

MOST_DISTURBED = 5


class RouteSearch:
    """With `locates=False` it searches only as far as is needed to tell rounding from a fault."""

    def __init__(
        self,
        route: Route,
        tolerance: Tolerance,
        seed: int = 0,
        progress: ProgressLog | None = None,
        locates: bool = True,
    ) -> None:
        self.route, self.tolerance, self.seed, self.found = route, tolerance, seed, Found()
        self.progress, self._locates = progress or ProgressLog(), locates
        self._traced: tuple[Sample, Trace] | None = None
        self._shaken: list[Trace | None] = []
        self._is_steady = False
        self.doubts: list[str] = []
        self.last_call: Sample | None = None

    def run(self, samples: Sequence[Sample]) -> None:
        """Fills `found`. Raises Stuck or Stopped when it cannot finish."""
        found, first = self.found, samples[0]
        found.given = len(samples)
        found.ranges = {dim.label: (dim.least, dim.most) for dim in self.route.open_dims(first)}
        if not all(map(self.agrees, samples)):
            if self.route.open_dims(first):
                found.notes.append("Other sizes are tried once these inputs agree.")
        elif self._agrees_beyond(first):
            found.sample = found.sample if found.noise else first
            self.route.after_agreement(self, first)
        found.doubt = next(
            map(Unresolved, filter(None, [*(each.doubt for each in found.culprits), *self.doubts])), None
        )

    def _trace(self, sample: Sample) -> Trace:
        """Side a's. The traces of the last sample are kept."""
        if self._traced is None or self._traced[0] is not sample:
            self._traced, self._shaken = (sample, self.route.a.trace(sample)), []
        return self._traced[1]

    def disturbed(self, sample: Sample, count: int) -> list[Trace]:
        self._trace(sample)
        self._shaken += [
            self.route.a.disturbed(sample, seed) for seed in range(len(self._shaken), min(count, MOST_DISTURBED))
        ]
        return [trace for trace in self._shaken if trace]

    def pair(
        self, sample: Sample, tolerance: Tolerance, labels: Sequence[str] = (), side: Side | None = None
    ) -> GapSearch:
        trace = self._trace(sample)
        self.progress.update("find the line", len(trace.ops))
        return GapSearch(trace, side or self.route.paired, sample, tolerance, labels)

    def note_faulty(self, sample: Sample, side: Side, name: str) -> None:
        """For a search that needs no inner tensors of `side`. They are recorded if a page is to show them."""
        a = self.route.a
        self.found.traces = self.found.traces or (lambda: Traces(a.trace(sample), side.trace(sample), name))

    def excerpts(self, sample: Sample) -> Excerpts:
        return Excerpts(self.route, self._trace(sample), self.tolerance)

    def _agrees_beyond(self, base: Sample) -> bool:
        found, coverage = self.found, FurtherSamples(self.route, base, self.seed)
        aimed = iter(()) if self.route.is_too_long_to_watch else coverage.aimed()
        for sample in filter(self.route.is_meant_for, chain(coverage.usual(), aimed)):
            before, errors = (found.symptom, found.noise, found.sample), (found.error, found.tried[:])
            is_right = self.agrees(sample)
            if sample.has_ties and found.culprits and all(each.is_a_tie for each in found.culprits):
                is_right, found.culprits = True, []
            if not is_right:
                self._add_what_else_was_kept(aimed if self._locates and self.route.example else ())
                return False
            if sample.is_made_up:  # rounding counts only on the user's own values
                found.error, found.tried = (found.error, found.tried) if found.sample is before[2] else errors
                found.symptom, found.noise, found.sample = before
        found.notes += coverage.notes
        if self.route.is_too_long_to_watch:
            found.notes.append("One call runs the model many times, so no inputs were sought that turn its branches.")
        self.doubts += coverage.doubts
        return True

    def _add_what_else_was_kept(self, samples: Iterable[Sample]) -> None:
        """Any other mismatch on these may come from a fault that is known already, and is not searched."""
        route, culprits = self.route, self.found.culprits
        for sample in samples if all(each.finding.stage == "capture" for each in culprits) else ():
            got = route.b.outputs(sample)
            if mismatch := mismatch_of(route.a.outputs(sample), got, self.tolerance):
                known = {each.line.position for each in culprits}
                new = (each for each in self._kept_from_the_example(sample, got, mismatch))
                notes = (f"It shows on {sample.source}.",)
                culprits += [
                    each.saying(notes=each.finding.notes + notes, dims=sample.dims or {})
                    for each in new
                    if each.line.position not in known
                ]

    def _kept_from_the_example(self, sample: Sample, got: Outputs | Failure, mismatch: Mismatch) -> list[Culprit]:
        route, tolerance = self.route, self.tolerance.closer
        if route.example is None:
            return []
        if sample.earlier:
            return kept_state(route, sample, got, mismatch, tolerance)
        read = frozen_readings(route, sample, got, mismatch, tolerance)
        return read or ([] if self.found.culprits else frozen_path(route, sample, mismatch, self.tolerance))

    def agrees(self, sample: Sample) -> bool:
        """Whether the outputs agree, rounding aside. It searches where they do not."""
        self.progress.update("compare", 0, f"input {self.found.compared + 1}, {sample.source}")
        route, found, count = self.route, self.found, len(self.found.culprits)
        sample = self._in_turn(sample) if route.is_a_module else sample
        expected, got = route.a.outputs(sample), route.b.outputs(sample)
        if isinstance(expected, Failure) or not expected:
            raise Stuck(f"{route.a.name} gives no tensor on {sample.source}")
        symptom, in_a_part = (mismatch_of(expected, got, each) for each in (self.tolerance, self.tolerance.closer))
        self._note_tried(sample, expected, got)
        log.info("%s: the outputs %s", sample.source, "differ" if in_a_part else "agree")
        if in_a_part and route.is_a_module and not self._is_steady:
            self._require_steadiness(sample, expected)
        rounding = route.rounding_on(sample, self.tolerance)
        if in_a_part and rounding and not isinstance(got, Failure):
            if (in_a_part := rounding.mismatch(expected, got)) is None and symptom:
                noise = rounding.noise(expected, got, (route.a.name, route.noun))
                if not found.noise or noise.observed > 2 * found.noise.observed:
                    found.sample, found.symptom, found.noise = sample, symptom, noise
            symptom = in_a_part
        elif in_a_part and sample.has_ties and self._is_only_rounding(sample, expected, got):
            found.sample = sample
            return True
        if not in_a_part:
            if beside := route.beside_agreement(sample, self.tolerance):
                found.culprits.append(beside)
            elif route.look_behind(self, sample):
                pass
            elif any(map(can_hide_an_error, expected.values())) and not sample.is_made_up and not sample.earlier:
                self._look_behind_the_outputs(sample, any(map(is_blank, expected.values())))
            if found.culprits[count:]:
                found.sample, found.symptom = sample, found.symptom or found.culprits[count].finding.mismatch
            return not found.culprits[count:]
        found.sample, found.symptom = sample, symptom or found.symptom
        may_stop = not (self._locates or sample.has_ties) and bool(rounding or route.runs_excerpts)
        if symptom and may_stop and (rounding or not self.noise_on(sample, route.b)):
            found.is_unlocated = True
            return False
        tolerance = self.tolerance if symptom else self.tolerance.closer
        if kept := self._kept_from_the_example(sample, got, in_a_part):
            found.culprits += kept
            self.note_faulty(sample, route.paired, route.noun)
        else:
            self._search(sample, expected, got, tolerance)
        is_faulty = len(found.culprits) > count
        if rounding and not is_faulty:
            raise Stuck(
                next(iter(self.doubts), "the sides differ by more than rounding, and no one line accounts for it")
            )
        found.symptom = found.symptom or (in_a_part if is_faulty else None)
        found.noise = found.noise if found.symptom else None
        return not is_faulty

    def _require_steadiness(self, sample: Sample, expected: Outputs) -> None:
        if mismatch_of(expected, self.route.a.outputs_anew(sample), self.tolerance):
            raise Stuck(
                f"{self.route.a.name} differs from itself from run to run, though PyTorch, NumPy and Python are "
                "seeded. Let the module draw from those, and keep no state outside of itself"
            )
        self._is_steady = True

    def _is_only_rounding(self, sample: Sample, expected: Outputs, got: Outputs | Failure) -> bool:
        """Values at an edge often amplify it, and this is quicker than a search."""
        if isinstance(got, Failure) or len(got) != len(expected):
            return False
        return not OwnRounding(self.route.a, sample, self.tolerance).unexplained(expected, renamed(got, expected))

    def _in_turn(self, sample: Sample) -> Sample:
        """Puts the calls so far before it, unless the module's state does not allow that."""
        last = self.last_call if self.last_call and self.route.remembers_calls else None
        later = replace(sample, earlier=(*last.earlier, last.feeds, *sample.earlier)) if last else sample
        self.last_call = sample if isinstance(self.route.a.outputs(later), Failure) else later
        return self.last_call

    def _note_tried(self, sample: Sample, expected: Outputs, got: Outputs | Failure) -> None:
        error = float("inf") if isinstance(got, Failure) else self.route.error_on(sample, expected, got)
        self.found.compared, self.found.error = self.found.compared + 1, max(self.found.error, error)
        if sample.dims:
            self.found.tried.append(Tried(sample.dims, error if error < float("inf") else None))

    def _search(self, sample: Sample, expected: Outputs, got: Outputs | Failure, tolerance: Tolerance) -> None:
        route, last = self.route, self.route.stages[-1]
        if last.search and not route.stages[1:]:
            last.search(self, sample, None)
            return
        halfway = got if route.paired is route.b else route.paired.outputs(sample)
        if early := mismatch_of(expected, halfway, tolerance):
            log.info("%s differs already, so its tensors are paired with those of %s", route.paired.name, route.a.name)
            self._search_by_values(sample, tolerance, early, [] if isinstance(halfway, Failure) else list(halfway))
        if self.route is not route:
            return
        if last.search and not isinstance(halfway, Failure) and mismatch_of(halfway, got, tolerance):
            log.info("%s differs from %s, so the last stage is searched", route.b.name, route.paired.name)
            last.search(self, sample, None)
        elif not early:
            self.found.noise = self.noise_on(sample, route.b)
            if self.found.noise is None and mismatch_of(expected, got, self.tolerance):
                raise Stuck("each stage stays within the tolerance, but together they do not")

    def _search_by_values(self, sample: Sample, tolerance: Tolerance, symptom: Mismatch, labels: Sequence[str]) -> None:
        route, failure = self.route, symptom.failure
        culprit = route.explain_failure(failure, sample) if failure else None
        culprit = culprit or (route.explain_whole(self, sample, symptom) if failure else None)
        if failure and failure.stage == "export":
            refusals = cache(lambda: Refusals(self.excerpts(sample)))
            if (culprit := culprit or refusals().behind(failure)) is None:
                raise Stuck(f"{route.noun} fails, but not when it is given the module's operators alone")
            self.found.culprits.append(culprit.proven("The whole module fails with this error."))
            for other in refusals().others(culprit.line) if route.is_unsupported(failure) else ():
                self.found.culprits.append(other)
            raise Stuck(f"{route.noun} fails, so there is nothing to compare")
        if culprit:
            self.found.culprits.append(culprit)
        else:
            close_gaps(self, self.pair(sample, tolerance, labels), symptom)

    def go_on_from(self, culprit: Culprit, sample: Sample) -> None:
        """For a cause that hides all else, such as training mode. The rest is searched without it."""
        assert culprit.then is not None
        position, self.route, self._traced = len(self.found.culprits), culprit.then, None
        self.found.culprits.append(culprit)
        rest = "the whole model agrees." if self.agrees(sample) else "the other findings remain."
        self.found.culprits[position] = culprit.proven(f"{culprit.finding.effect.summary} Then {rest}")

    def _look_behind_the_outputs(self, sample: Sample, has_blanks: bool) -> None:
        """For outputs that hide all but a large error, such as labels. The floats before them are compared."""
        if sample.dims and not has_blanks:
            return  # those at the given sizes were
        search, noise = self.pair(sample, self.tolerance), self.found.noise
        unseen, inner = behind_labels(search)
        if inner and (mismatch := inner.mismatch()):
            log.info("the outputs agree, and the floats that they are picked from do not")
            close_gaps(self, inner, mismatch)
            self.found.noise = noise  # it has not reached an output
        elif unseen and has_blanks and not inner:
            raise Stuck(
                "an output can show little on these inputs, being empty, NaN or one value, and the result of "
                f"{search.a.line_of(unseen[0])} before it is not found in {self.route.noun}. Give other --inputs"
            )

    def noise_on(self, sample: Sample, side: Side, shown: Rounding | None = None) -> Noise | None:
        """Measures how far rounding moves the outputs. None unless that is enough, or each gap was `shown` to be it."""
        expected, got = self.route.a.outputs(sample), side.outputs(sample)
        if isinstance(expected, Failure) or isinstance(got, Failure) or len(got) != len(expected):
            return None

        def draws(count: int) -> list[Outputs]:
            traces = (trace for trace in self.disturbed(sample, count) if len(trace.outputs) == len(expected))
            return [expected, *(dict(zip(expected, trace.output_values, strict=True)) for trace in traces)]

        if not shown and amplifies(expected, renamed(got, expected), draws, self.tolerance.closer) is None:
            return None
        observed, own = (
            largest_error(expected, renamed(got, expected)),
            max(largest_error(expected, draw) for draw in draws(MOST_DISTURBED)),
        )
        lines = [shown.before, shown.line] if shown else [op.where for op in self._trace(sample).ops[:1]] or [NO_LINE]
        first, *amplifier = (Node(str(line), line.short_op, ()) for line in dict.fromkeys(lines))
        return noise_between(first, next(iter(amplifier), None), observed, own, self.route.a.name)
