"""Finds where a side parts from a trace of another, by values alone.

Going back from a wrong output to the nearest twins gives the part of each side that is in doubt. A right result from
that part is then put in the place of a tensor of the side. If later tensors become twins, the two stand for each other,
and what lies between them and the twins before them is a gap: the side is right up to it, and right again behind it.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import CodeLine, Difference, Failure, Mismatch
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Result, Results, Side
from bisect_nn.core.store import TENSOR, LazyValue, Values, fetch_tensor
from bisect_nn.core.tolerance import Tolerance, compare, is_float, is_uniform, worst
from bisect_nn.core.trace import Trace
from bisect_nn.search.repeats import repeats_of
from bisect_nn.search.twins import NEAR, LookAlikes, arranged, distance, fitted, is_reordered, is_same_kind, resembles

log = logging.getLogger(__name__)

# Look-alikes are found from samples, and then compared whole.
ALIKE, MOST_ALIKE = 0.02, 12
# A guess is tested on this many of the ops behind it.
TESTED_OPS = 40
MOST_RESULTS, MOST_SAME_SIZE, MOST_OTHER_SIZE = 40, 8, 4
MOST_OWN_SAME_SIZE = 12
MOST_GUESSES, MOST_SLOW_GUESSES = 200, 10
# A result of side a, the tensor of side b that may stand for it, and the value to put there.
Guess = tuple[str, str, LazyValue]


@dataclass(frozen=True, eq=False)
class Gap:
    right: str  # side a's result
    wrong: str  # side b's tensor that stands for it
    ops_a: tuple[int, ...]  # from the last twins to `right`
    ops_b: tuple[int, ...]  # from the last twins to `wrong`
    got: Result
    values: Values  # side b's, with the gaps before this one closed
    fed: Values  # for what `ops_a` read: side b's own twin
    breaks: bool  # while it is open, side b fails somewhere


class GapSearch:
    """Closes the gaps between the trace `a` and a side, one after another. `labels` are the outputs' names."""

    def __init__(
        self,
        a: Trace,
        side: Side,
        sample: Sample,
        tolerance: Tolerance,
        labels: Sequence[str] = (),
        b: Trace | None = None,
        closeness: float = 1.0,
    ) -> None:
        """`closeness` is the share of the tolerance by which twins may differ."""
        self.a, self.b, self.side, self.sample, self.tolerance = a, b or side.trace(sample), side, sample, tolerance
        if len(a.outputs) != len(self.b.outputs):
            raise Stuck(f"{side.name} has {len(self.b.outputs)} outputs, not {len(a.outputs)}")
        self.put: dict[str, LazyValue] = {}
        self.twins: dict[str, list[str]] = {}  # for each tensor of side b
        self._twin_tolerance = Tolerance(factor=closeness * max(1, tolerance.factor), by_parts=tolerance.by_parts)
        self._alike = NEAR if tolerance.factor > 1 else ALIKE
        self.fitted = arranged if side.has_own_code else fitted
        self._left_out = (a.views_of_weights, self.b.views_of_weights) if side.has_own_code else (a.weights, ())
        computed = {name: value for name, value in a.values.items() if name not in self._left_out[0]}
        self._alikes = LookAlikes(computed, in_any_order=side.has_own_code)
        self._ends = dict(zip(zip(a.outputs, self.b.outputs, strict=True), labels or a.outputs, strict=True))
        self.blank = {name for name in a.producer if is_uniform(computed.get(name))}
        self._lines_of_a = {op.where.text for op in a.ops if op.where.line}
        self._places_of_a = {replace(op.where, op=None) for op in a.ops} if side.keeps_shapes else set()
        self._results: Results = {}
        self.searched = 0  # gaps that were found by guessing
        self._take({**self.b.values, **self.b.failures})

    def mismatch(self) -> Mismatch | None:
        """How the outputs differ, with all gaps so far closed."""
        return self._mismatch_in(self._results)

    def close_next(self) -> Gap | None:
        """Finds the first gap that is left, and puts side a's result behind it. None when no guess holds."""
        twinned, wrong = self.twinned(), self._wrong_ends()
        if self.side.has_own_code:  # each pass of a loop has the same weights, so a result would fit in any
            wrong = sorted(wrong, key=lambda end: self.a.producer.get(end[0], len(self.a.ops)))[:1]
        ours = self.a.tensors_before([right for right, _ in wrong], twinned - self.blank)
        theirs = self.b.tensors_before([name for _, name in wrong], self.settled())
        most = MOST_SLOW_GUESSES if self.side.is_slow else MOST_GUESSES
        guesses = islice(self._likelier_first(self._guesses(ours, theirs, twinned, wrong), ours), most)
        last = [(right, name, self.a.values[right]) for right, name in wrong if right in ours and name in theirs]
        for right, name, value in chain(guesses, last if self.side.has_own_code else ()):
            after, put = self.b.ops_after([name]), self.put | {name: value}
            tested = after if self.side.is_slow else after[:TESTED_OPS]
            results = self.side.try_out(self.sample, self.b, tested, self.values, put) if tested else {}
            if (right, name) in wrong or self._mends(right, results):
                gap = self._gap(right, name, twinned, self.values, self.settled())
                self.put, self.searched = put, self.searched + 1
                log.info("%s is right again once it is given the result of %s", self.side.name, self.a.line_of(right))
                is_whole = tested == after and not self.side.has_own_code
                self._replace(after, (results if is_whole else self._rerun(after, put)) | {name: value})
                return gap
            log.debug("the result of %s mends nothing in the place of %r", self.a.line_of(right), name)
        return None

    def close_repeats(self, known: Sequence[Gap]) -> list[list[Gap]]:
        """Closes in one run the later gaps of the same ops as each of these, as each layer has them."""
        pairs, taken = list[list[tuple[str, str]]](), set(self.put)
        for gap in known:
            rights, names = (
                repeats_of(*each, self.side.has_own_code) for each in ((self.a, gap.right), (self.b, gap.wrong))
            )
            both = zip(rights, names, strict=True) if len(rights) == len(names) > 1 else ()
            pairs.append([(right, name) for right, name in both if name not in taken])
            taken.update(name for _, name in pairs[-1])
        values, every = self.values, [pair for own in pairs for pair in own]
        if not every or not all(is_same_kind(self.a.values[right], values.get(name)) for right, name in every):
            return []
        put = {name: self.fitted(self.a.values[right], values[name]) for right, name in every}
        before, after = (self.put, dict(self._results), dict(self.twins)), self.b.ops_after(put)
        self.put = self.put | put
        self._replace(after, self._rerun(after, self.put) | put)
        twinned, values, settled = self.twinned(), self.values, self.settled()
        gaps = [[self._gap(right, name, twinned, values, settled) for right, name in own] for own in pairs]
        is_alike = (self._is_a_repeat(each, gap, known) for gap, own in zip(known, gaps, strict=True) for each in own)
        if all(is_alike):  # so no other fault is covered up
            log.info("the same ops run %d more times, and are put right each time", len(every))
            return gaps
        self.put, self._results, self.twins = before
        return []

    def _is_a_repeat(self, later: Gap, gap: Gap, known: Sequence[Gap]) -> bool:
        if not self.side.has_own_code:
            return self.lines_of(later) == self.lines_of(gap)
        # In a later pass the same fault also comes through a cache.
        lines = {self.b.line(k).position for each in known for k in each.ops_b}
        return all(self.b.line(k).position in lines or self.b.line(k).short_op == "cat" for k in later.ops_b)

    def first_line(self, gap: Gap) -> CodeLine:
        """The line of the gap's first op that computes on the inputs."""
        varying = [k for k in gap.ops_a if not self.a.constant.issuperset(self.a.writes[k])]
        line = self.a.first_line(varying or gap.ops_a)
        telling = [k for k in varying if not self.blank.issuperset(self.a.writes[k])]
        return (
            self.a.first_line(own)
            if (own := [k for k in telling if self.a.line(k).position == line.position])
            else line
        )

    def lines_of(self, gap: Gap) -> tuple[object, ...]:
        return tuple((line.op, line.position) for line in map(self.a.line, gap.ops_a))

    def is_cause(self, gaps: Collection[Gap], others: Iterable[Gap]) -> bool:
        """Whether the outputs are wrong while only these gaps are open.

        What is put in for a later gap would hide them there, so they also count if they change what such a gap reads.
        """
        put = {name: value for name, value in self.put.items() if all(name != gap.wrong for gap in gaps)}
        results = {**self.b.values, **self.b.failures} | put
        after = self.b.ops_after([*put, *(gap.wrong for gap in gaps)])
        for name in (name for op in after for name in self.b.writes[op] if name not in put):
            results.pop(name, None)
        results |= self.side.rerun(self.sample, self.b, after, _values_in(results), put)
        read = {name for gap in others for op in gap.ops_b for name in self.b.reads[op] if gap.wrong in put}
        for name in read.intersection(values := self.values).difference(put):
            got = results.get(name)
            if got is None or isinstance(got, Failure) or compare("", values[name], got, self.tolerance):
                return True
        return self._mismatch_in(results) is not None

    def reopen(self, gaps: Iterable[Gap]) -> None:
        """Leaves gaps that are no cause open in each later `is_cause`."""
        for gap in gaps:
            del self.put[gap.wrong]

    def first_in_doubt(self) -> int | None:
        """The first op of side a that leads to a wrong output and has no twin."""
        doubted = self.a.tensors_before([right for right, _ in self._wrong_ends()], self.twinned() - self.blank)
        return next((self.a.producer[name] for name in doubted if name not in self.a.constant), None)

    @property
    def values(self) -> dict[str, LazyValue]:
        """Side b's tensors, with all gaps so far closed."""
        return _values_in(self._results)

    def _rerun(self, ops: Sequence[int], put: Values) -> Results:
        return self.side.rerun(self.sample, self.b, ops, self.values, put) if ops else {}

    def _replace(self, ops: Iterable[int], results: Results) -> None:
        for stale in (name for op in ops for name in self.b.writes[op]):
            self._results.pop(stale, None), self.twins.pop(stale, None)
        self._take(results)

    def _take(self, results: Results) -> None:
        self._results |= results
        self.twins |= {name: self._twins_of(name, value) for name, value in results.items()}

    def _twins_of(self, name: str, value: Result) -> list[str]:
        if not isinstance(value, TENSOR) or name in self._left_out[1]:
            return []
        value = fetch_tensor(value)
        equal = [right for right in self._alikes.of(value, self._alike)[:MOST_ALIKE] if self._is_twin(right, value)]
        return self._of_the_same_line(name, equal)

    def _of_the_same_line(self, name: str, equal: list[str]) -> list[str]:
        """Values can be equal by accident: where a halving is left out, the next one gives its result."""
        own = self.b.line_of(name).text if name in self.b.producer else None
        if not self.side.keeps_shapes or own not in self._lines_of_a:
            return equal
        kept: list[str] = []
        for right in sorted(equal, key=lambda each: self.a.producer.get(each, -1)):
            op = self.a.producer.get(right)
            if op is None or self.a.line(op).text == own or not set(kept).isdisjoint(self.a.reads[op]):
                kept.append(right)
        return kept

    def _is_twin(self, right: str, value: LazyValue) -> bool:
        own = self.a.values[right]
        if not is_same_kind(own, value):
            return False
        own = fetch_tensor(own)
        return not compare("", own, value if self.side.keeps_shapes else self.fitted(value, own), self._twin_tolerance)

    def twinned(self) -> set[str]:
        return {right for twins in self.twins.values() for right in twins}

    def settled(self) -> set[str]:
        """A tensor of one value is the twin of any other of that value, which says nothing."""
        settled = {name for name, twins in self.twins.items() if set(twins) - self.blank}
        return {name for name in settled if not self._is_left_as_it_was(name)} | self.put.keys()

    def _is_left_as_it_was(self, name: str) -> bool:
        """By an op with weights, as a norm that was never loaded does."""
        if not self.side.has_own_code or (op := self.b.producer.get(name)) is None or self.b.ops[op].is_view:
            return False
        reads = self.b.reads[op]
        return any(map(self.b.weights.get, reads)) and any(self.twins.get(each) == self.twins[name] for each in reads)

    def _wrong_ends(self) -> list[tuple[str, str]]:
        return [end for end in self._ends if self._difference_at(end, self._results)]

    def _mismatch_in(self, results: Results) -> Mismatch | None:
        differences = [self._difference_at(end, results) for end in self._ends]
        if failure := next((each for each in differences if isinstance(each, Failure)), None):
            return Mismatch(failure.kind, "b", failure=failure)
        found = worst([each for each in differences if isinstance(each, Difference)])
        return Mismatch(found.kind, difference=found) if found else None

    def _difference_at(self, end: tuple[str, str], results: Results) -> Difference | Failure | None:
        right, name = end
        if name not in results and name not in self.b.producer:
            return None  # a weight, which the plain run has compared
        if name not in results:
            return self._failure_before(name, results) or Failure("error", "run", "no result")
        got = results[name]
        return got if isinstance(got, Failure) else compare(self._ends[end], self.a.values[right], got, self.tolerance)

    def _failure_before(self, name: str, results: Results) -> Failure | None:
        before = map(results.get, self.b.tensors_before([name]))
        return next((each for each in before if isinstance(each, Failure)), None)

    def _guesses(
        self, ours: Sequence[str], theirs: Sequence[str], twinned: set[str], ends: Sequence[tuple[str, str]]
    ) -> Iterator[Guess]:
        """The earliest results of side a first, but last those that also feed something right, as a mask does."""
        a, values = self.a, self.values
        leading = set(a.all_ancestors({a.producer[name] for name in twinned - self.blank if name in a.producer}))
        last = {right for right, _ in ends}
        open_ones = [name for name in ours if name in last or (name not in a.constant and name not in twinned)]
        rights = sorted(open_ones, key=lambda name: a.producer[name] in leading)[:MOST_RESULTS]
        names = [name for name in theirs if name not in self.put and name not in self.b.constant]
        if self.side.has_own_code:  # it may share some layers with side a, and differ in those before them
            yield from self._guesses_by_values(open_ones[: 2 * MOST_RESULTS], names, ends)
            return
        has_lines = any(self.b.line_of(name).text in self._lines_of_a for name in names)
        for by_line in (True, False) if has_lines else (False,):
            for right in (right for right in rights if right in a.values):
                own, value = a.line_of(right), a.values[right]
                near = [name for name in names if not has_lines or by_line == self._is_at(name, own)]
                for name in [name for name in near if is_same_kind(value, values.get(name))][:MOST_SAME_SIZE]:
                    is_as_it_is = (right, name) in ends or self.side.keeps_shapes
                    yield right, name, value if is_as_it_is else fitted(value, values[name])
                others = (name for name in near if self._may_be_misshapen(name, value))
                yield from ((right, name, value) for name in islice(others, MOST_OTHER_SIZE))
                yield from ((right, name, value) for end, name in ends if end == right and not by_line)

    def _guesses_by_values(
        self, rights: Sequence[str], names: Sequence[str], ends: Sequence[tuple[str, str]]
    ) -> Iterator[Guess]:
        """A tensor of another size is no fault by itself, since one side may keep a cache."""
        values = self.values
        has_other_shapes = any(self._may_be_misshapen(name, self.a.values[right]) for right, name in ends)
        for right, value in ((right, self.a.values[right]) for right in rights if right in self.a.values):
            yield from ((right, name, value) for end, name in ends if end == right)
            for name in [name for name in names if is_same_kind(value, values.get(name))][:MOST_OWN_SAME_SIZE]:
                yield right, name, arranged(value, values[name])
            others = (name for name in names if self._may_be_misshapen(name, value) and self._is_same_op(right, name))
            yield from ((right, name, value) for name in islice(others, int(has_other_shapes)))

    def _is_same_op(self, right: str, name: str) -> bool:
        return self.a.line_of(right).op == self.b.line_of(name).op

    def _likelier_first(self, guesses: Iterable[Guess], ours: Collection[str]) -> Iterator[Guess]:
        """A tensor that is nearly another result of side a stands for that one. By symmetry both guesses may hold."""
        values, unlikely, settled = self.values, [], self.settled()
        for right, name, value in guesses:
            if self._is_likely(right, name, value, values.get(name), ours, settled):
                yield right, name, value
            else:
                unlikely.append((right, name, value))
        yield from unlikely

    def _is_likely(
        self, right: str, name: str, value: LazyValue, got: LazyValue, ours: Collection[str], settled: set[str]
    ) -> bool:
        if self.side.has_own_code:  # most of its inner tensors stand for none of side a
            return self._is_same_op(right, name) or (
                is_same_kind(value, got)
                and (resembles(value, got) or is_reordered(value, got))
                and not self._is_an_edit_of_its_operand(right, name, got)
            )
        alikes = [each for each in self._alikes.of(got, ALIKE) if each not in self.blank]
        return right in alikes or (
            set(alikes).isdisjoint(ours) and not self._is_a_layer_late(right, name, ours, settled)
        )

    def _is_an_edit_of_its_operand(self, right: str, name: str, got: LazyValue) -> bool:
        """Side b has written into the tensor that side a computes `right` from, and has not yet run that op."""
        a, writer = self.a, self.b.producer[name]
        is_written = any(self.b.ops[op].changes for op in (writer, *self.b.parents(writer)))
        operands = [x for each in a.reads[a.producer[right]] if is_same_kind(x := a.values.get(each), got)]
        return is_written and any(2 * distance(x, got) < distance(a.values[right], got) for x in operands)

    def _is_a_layer_late(self, right: str, name: str, ours: Collection[str], settled: set[str]) -> bool:
        """Where an op was left out, its result also fits in the next layer, before the same op that came after it."""
        b, doubted = self.b, self.b.tensors_before([name], settled)
        first = next((b.line_of(each).op for each in doubted if each not in b.constant and each != name), None)
        is_run_on_side_a = (
            self.a.line_of(each).op == first for each in ours if self.a.producer[each] <= self.a.producer[right]
        )
        return any(b.line(op).op == first for op in b.consumers.get(name, ())) and not any(is_run_on_side_a)

    def _is_at(self, name: str, line: CodeLine) -> bool:
        """In another layer the same line would do too, where a layer's result is 0."""
        own = self.b.line_of(name)
        return own.text == line.text and (own.module == line.module or replace(own, op=None) not in self._places_of_a)

    def _may_be_misshapen(self, name: str, right: LazyValue) -> bool:
        """It has no value, or has another size or dtype than it should."""
        if name not in self._results:
            return self._failure_before(name, self._results) is not None
        got = self._results[name]
        if not isinstance(got, TENSOR) or not isinstance(right, TENSOR):
            return isinstance(got, Failure)
        if got.shape == right.shape:
            return got.dtype != right.dtype
        return len(got.shape) == len(right.shape) and got.dtype == right.dtype

    def _mends(self, right: str, results: Results) -> bool:
        a = self.a
        ops = a.ops_after([right])
        if self.side.has_own_code:  # a few labels are often right by chance, and then so is all that follows from them
            floats = {op for op in ops if not any(_is_a_label(a.values.get(name)) for name in a.writes[op])}
            first = floats.intersection(a.consumers.get(right, ()))
            ops = [*first, *a.descendants(first, floats)]
        later = {name for op in ops for name in a.writes[op]} - self.blank
        for name, value in results.items():
            for twin in set(self._twins_of(name, value)).difference(self.twins.get(name, ())):
                # Through an op that changes nothing, a guess meets itself.
                if (twin, name) in self._ends or (twin in later and not self._is_twin(twin, self.a.values[right])):
                    return True
        return False

    def _gap(self, right: str, wrong: str, twinned: set[str], values: Values, settled: set[str]) -> Gap:
        a, b = self.a, self.b
        ops_a = sorted({a.producer[name] for name in a.tensors_before([right], twinned - self.blank)})
        ops_b = sorted({b.producer[name] for name in b.tensors_before([wrong], settled)})
        results = [self._results.get(name) for op in ops_b for name in b.writes[op]]
        got = next((each for each in results if isinstance(each, Failure)), values.get(wrong))
        if self.side.has_own_code and not isinstance(got, Failure) and (right, wrong) not in self._ends:
            got = arranged(got, a.values[right])
        read = {name for op in ops_a for name in a.reads[op]}
        inputs = dict.fromkeys(name for op in ops_b for name in b.reads[op])
        fed = {
            twin: self.fitted(values[name], a.values[twin])
            for name in sorted(inputs, key=lambda name: -b.producer.get(name, -1))  # the earliest prevails
            for twin in read.intersection(self.twins.get(name, ()))
        }
        return Gap(right, wrong, tuple(ops_a), tuple(ops_b), got, values, fed, len(values) < len(self._results))


def _is_a_label(value: LazyValue) -> bool:
    return isinstance(value, TENSOR) and not is_float(value.dtype)


def _values_in(results: Results) -> dict[str, LazyValue]:
    return {name: value for name, value in results.items() if not isinstance(value, Failure)}
