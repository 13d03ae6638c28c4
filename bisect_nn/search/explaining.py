"""Says what made a gap: a stage, or rounding. Each has evidence of its own, and none is chosen for lack of another."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from bisect_nn.core.bisection import gallop, minimise
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import RESULT_OF, CodeLine, Failure, Mismatch
from bisect_nn.core.side import Excerpt, Outputs, Result, Side, mismatch_of
from bisect_nn.core.store import LazyValue, fetch_tensor
from bisect_nn.core.tolerance import EXACT, Tolerance, compare, error_of
from bisect_nn.core.trace import Trace
from bisect_nn.search.excerpts import Excerpts
from bisect_nn.search.pairing import ALIKE, MOST_ALIKE, Gap, GapSearch
from bisect_nn.search.rounding import amplifies
from bisect_nn.search.stages import Culprit, Route
from bisect_nn.search.twins import LookAlikes, fitted
from bisect_nn.search.values import is_finite

log = logging.getLogger(__name__)

# Two wrong results are the same if they differ by less than this share of their error.
SAME_SHARE = 0.1
MOST_EARLIER_OPS = 16
MOST_GAPS_OF_A_STAGE = 64


@dataclass(frozen=True)
class Rounding:
    line: CodeLine  # amplifies it
    before: CodeLine  # the op that feeds that one


class Inherited(Stuck):
    """A gap's ops are right. They enlarge a difference between tensors that had passed for twins."""


class Explainer:
    """`disturbed` gives up to that many traces of side a that each round differently."""

    def __init__(self, route: Route, search: GapSearch, disturbed: Callable[[int], Sequence[Trace]]) -> None:
        self._route, self._search, self._disturbed, self._a = route, search, disturbed, search.a
        self._excerpts = Excerpts(route, search.a, search.tolerance)
        self._tolerance = self._excerpts.tolerance
        self._gaps_of = cache(self._all_gaps_of)

    def explain(self, gap: Gap) -> Culprit | Rounding:
        """Raises Stuck when nothing has evidence."""
        a = self._a
        if any(a.ops[k].is_random for k in gap.ops_a) and not self._route.is_a_module:
            return self._random_op(gap)
        last = a.producer[gap.right]
        rounding = Rounding(a.line(last), a.line([*a.all_ancestors(gap.ops_a), last][0]))
        core = self._cut(gap, gap.ops_a)
        # Then side b's ops are right on what they were fed, and the cause lies before them.
        is_amplified = not isinstance(gap.got, Failure) and self._is_same_error(
            gap, core, core.side.outputs(core.fed(gap.fed))
        )
        log.info("the error at %s %s", rounding.line, "comes with its inputs" if is_amplified else "is the ops' own")
        if self._moves_as_far(gap.right, gap.got) if is_amplified else self._is_as_inexact(gap, core):
            return rounding
        if not is_amplified and (found := self._overflow(gap)):
            return found
        if not is_amplified:
            if found := self._route.explain_gap(gap, self._search, self.mismatch(gap)):
                return found
            if shown := next((each for each in self._excerpts.in_each_form(core.ops) if self._shows(gap, each)), None):
                return self._culprit(gap, self._smallest(gap, shown))
            if found := self._in_the_whole_model(gap):
                return found
        if (
            self._route.runs_excerpts
            and (wider := self._widened(gap))
            and (not is_amplified or self._excerpts.is_steady(wider))
        ):
            return self._culprit(gap, wider)
        if is_amplified and all(self._moves_as_far(name, value) for name, value in gap.fed.items()):
            return rounding  # a tie that the draws did not flip
        if is_amplified and not self._route.runs_excerpts:
            raise Inherited(
                f"the sides differ a little before {rounding.line} already, and no one line accounts for it"
            )
        if is_amplified and (found := self._in_the_whole_model(gap)):
            return found
        if not is_amplified and (found := self._route.explain_last(gap, self._search, self.mismatch(gap))):
            return found
        raise Stuck(self._unexplained(gap))

    def mismatch(self, gap: Gap) -> Mismatch:
        name, right = RESULT_OF + self._a.line_of(gap.right).short_op, self._a.values[gap.right]
        if isinstance(gap.got, Failure):
            return Mismatch(gap.got.kind, "b", failure=gap.got)
        for got, tolerance in (fitted(gap.got, right), self._tolerance), (gap.got, self._tolerance), (gap.got, EXACT):
            if difference := compare(name, right, got, tolerance):
                return Mismatch(difference.kind, difference=difference)
        raise Stuck(self._unexplained(gap))

    def _culprit(self, gap: Gap, excerpt: Excerpt) -> Culprit:
        outputs = self._route.paired_stage.side_of(excerpt.side).outputs(excerpt.sample)
        if not self._is_same_error(gap, excerpt, outputs):  # the guess was an inner node of the op
            gap = replace(gap, got=self._result(gap, excerpt, outputs))
        return self._excerpts.culprit(excerpt, self.mismatch(gap))

    def _random_op(self, gap: Gap) -> Culprit:
        """Nothing behind a draw has a twin, so the other ops just before it could not be tested."""
        a = self._a
        random = [k for k in gap.ops_a if a.ops[k].is_random]
        drawn = {*random, *a.descendants(random, gap.ops_a)}
        before = [k for k in gap.ops_a if k not in drawn and not a.constant.issuperset(a.writes[k])]
        return Culprit.at(
            "mode",
            a.line(random[0]),
            f"The module is random: {a.line(random[0]).short_op} draws new values on each run",
            self.mismatch(gap),
            "Pass the random values in as an input, or switch them off. F.dropout needs training=self.training.",
            f"With {self._route.a.name}'s values put in behind this line, the operators behind it are right again.",
            doubt=f"the random values hide whether {a.first_line(before)} is right" if before else "",
        )

    def _moves_as_far(self, name: str, got: Result) -> bool:
        """Whether side a's tensor moves about as far as `got` is from it, when side a's own rounding is varied."""
        right = self._a.values[name]

        def draws(count: int) -> list[dict[str, LazyValue]]:
            return [{name: each.values[name]} for each in (self._a, *self._disturbed(count)) if name in each.values]

        if isinstance(got, Failure) or error_of(right, got := fitted(got, right)) == float("inf"):
            return False
        return amplifies({name: right}, {name: got}, draws, self._tolerance) is not None

    def _is_as_inexact(self, gap: Gap, core: Excerpt) -> bool:
        """Whether side a is about as far from float64 as side b is from side a."""
        right = {"": self._a.values[gap.right]}
        if isinstance(gap.got, Failure) or not 0 < error_of(right[""], got := fitted(gap.got, right[""])) < float(
            "inf"
        ):
            return False
        exact = self._result(gap, core, core.side.exact(core.sample))
        if isinstance(exact, Failure) or error_of(right[""], exact := fitted(exact, right[""])) == float("inf"):
            return False
        return amplifies(right, {"": got}, lambda _: [right, {"": exact}], self._tolerance) is not None

    def _overflow(self, gap: Gap) -> Culprit | None:
        """Finds that side a is the one that is wrong: it overflows, and side b gives what float64 does."""
        a, name = self._a, self._route.a.name

        def overflows(k: int) -> bool:
            inputs, results = ({each: a.values[each] for each in names} for names in (a.reads[k], a.writes[k]))
            return is_finite(inputs) and not is_finite(results)

        near = sorted([*gap.ops_a, *a.all_ancestors(gap.ops_a)[:2]])  # a result that is exposed is rounded
        if (op := next(filter(overflows, near), None)) is None or isinstance(gap.got, Failure):
            return None
        core = self._cut(gap, near)
        exact, right = self._result(gap, core, core.side.exact(core.sample)), a.values[gap.right]
        if isinstance(exact, Failure) or compare("", fitted(exact, right), fitted(gap.got, right), Tolerance(factor=4)):
            return None
        dtype = fetch_tensor(a.values[a.writes[op][0]]).dtype.name
        title = f"{a.line(op).short_op} overflows {dtype} in {name}, and {self._route.noun} computes it in more bits"
        advice = "Compute this line in float32, as with x.float(). Other runtimes and devices may overflow too."
        return Culprit.at("precision", a.line(op), title, self.mismatch(gap), advice).saying(blame="a")

    def _cut(self, gap: Gap, ops: Sequence[int], form: int = 0) -> Excerpt:
        return self._excerpts.of(self._a.leading_to(self._a.producer[gap.right], ops), form)

    def _result(self, gap: Gap, excerpt: Excerpt, outputs: Outputs | Failure) -> Result:
        return outputs if isinstance(outputs, Failure) else [*outputs.values()][excerpt.results.index(gap.right)]

    def _is_same_error(self, gap: Gap, excerpt: Excerpt, outputs: Outputs | Failure) -> bool:
        """An excerpt counts only if it goes wrong as the model does."""
        got, right = self._result(gap, excerpt, outputs), self._a.values[gap.right]
        if isinstance(gap.got, Failure) and isinstance(got, Failure):
            return self._route.is_same_failure(gap.got, got)
        if isinstance(gap.got, Failure) or isinstance(got, Failure):
            return False
        own, theirs = (compare("", right, each, self._tolerance) for each in (got, fitted(gap.got, got)))
        if own is None or theirs is None or own.kind != theirs.kind:
            return False
        return own.kind == "nonfinite" or error_of(got, fitted(gap.got, got)) <= SAME_SHARE * min(
            error_of(right, got), 1
        )

    def _is_in_side_b(self, gap: Gap, excerpt: Excerpt, outputs: Outputs | Failure) -> bool:
        """Whether a later tensor of side b has this error. A guess can also hold inside the nodes that an op became."""
        got, right = self._result(gap, excerpt, outputs), self._a.values[gap.right]
        if isinstance(got, Failure) or not compare("", right, got, self._tolerance):
            return False
        b = self._search.b
        later = (name for op in b.ops_after([gap.wrong])[:MOST_EARLIER_OPS] for name in b.writes[op])
        values = (gap.values[name] for name in later if name in gap.values)
        return any(self._is_same_error(replace(gap, got=value), excerpt, outputs) for value in values)

    def _shows(self, gap: Gap, excerpt: Excerpt) -> bool:
        is_faithful = mismatch_of(excerpt.expected, excerpt.side.outputs(excerpt.sample), self._tolerance) is None
        side = self._route.paired_stage.side_of(excerpt.side)
        outputs = side.outputs(excerpt.sample)
        shows = is_faithful and (
            self._is_same_error(gap, excerpt, outputs) or self._is_in_side_b(gap, excerpt, outputs)
        )
        log.info(
            "an excerpt of %d ops %s on %s", len(excerpt.ops), "shows it" if shows else "does not show it", side.name
        )
        return shows

    def _smallest(self, gap: Gap, excerpt: Excerpt) -> Excerpt:
        def shows(some: Sequence[int], *_: Sequence[int]) -> bool:
            return self._shows(gap, self._cut(gap, some, excerpt.form))

        if len(excerpt.ops) == 1:
            return excerpt
        return self._cut(gap, () if shows(()) else minimise(excerpt.ops[:-1], shows), excerpt.form)

    def _widened(self, gap: Gap) -> Excerpt | None:
        """An optimiser's rule may need ops whose own results look right."""
        earlier = self._a.all_ancestors(gap.ops_a)[:MOST_EARLIER_OPS]
        needed = gallop(earlier, lambda some, *_: self._shows(gap, self._cut(gap, [*gap.ops_a, *some])))
        return self._smallest(gap, self._cut(gap, [*gap.ops_a, *needed])) if needed else None

    def _in_the_whole_model(self, gap: Gap) -> Culprit | None:
        """For an error that needs more than its ops, as one does that comes from what the Python around them did."""
        near = {*gap.ops_a, *self._a.all_ancestors(gap.ops_a)[:MOST_EARLIER_OPS]}
        for stage in (stage for stage in self._route.stages if stage.describe):
            for own, search in reversed(self._gaps_of(stage.side_of(self._route.a))):
                if stage.describe and not near.isdisjoint(own.ops_a) and self._is_made_by(gap, own):
                    line, title, advice = stage.describe(own, search)
                    return Culprit.at(stage.name, line, title, self.mismatch(gap), advice)
        return None

    def _all_gaps_of(self, side: Side) -> list[tuple[Gap, GapSearch]]:
        found: list[tuple[Gap, GapSearch]] = []
        with suppress(Stuck):
            search = GapSearch(self._a, side, self._search.sample, self._tolerance)
            while len(found) < MOST_GAPS_OF_A_STAGE and search.mismatch() and (gap := search.close_next()):
                found.append((gap, search))
        return found

    def _is_made_by(self, gap: Gap, earlier: Gap) -> bool:
        """Whether an earlier stage's side, with that gap of its own open, computes side b's wrong result too."""
        if isinstance(gap.got, Failure):
            return not set(gap.ops_a).isdisjoint(earlier.ops_a) or earlier.breaks
        alikes, right = LookAlikes(earlier.values).of(gap.got, ALIKE)[:MOST_ALIKE], self._a.values[gap.right]
        limit = SAME_SHARE * min(error_of(right, fitted(gap.got, right)), 1.0)
        return any(error_of(gap.got, fitted(earlier.values[name], gap.got)) <= limit for name in alikes)

    def _unexplained(self, gap: Gap) -> str:
        line = self._a.first_line(gap.ops_a)
        return (
            f"{self._route.noun} is right up to {line} ({line.short_op}) and wrong there, but no stage shows that error"
        )
