"""Finds where a program parts from the eager run, by values alone, since names and even operators differ.

A tensor of the program that holds the values of an eager tensor is its twin. Going back from a wrong output to the
nearest twins gives the part of each side that is in doubt. An eager result from that part is then put in the place of
a tensor of the program. If later tensors become twins, the two stand for each other, and what lies between them and
the twins before them is a gap: the program is right up to it, and right again behind it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from bisect_nn.core.results import Difference, Failure, Mismatch, PyTorchLine
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.core.tolerance import Tolerance, compare, is_blank, is_float, is_uniform, worst
from bisect_nn.graph.index import Graph
from bisect_nn.graph.matching import LookAlikes
from bisect_nn.pytorch.programs import Eager, Program, Result, Results, Values

# Look-alikes are found from samples, and then compared whole.
ALIKE, MOST_ALIKE = 0.02, 12
# A guess is tested on this many of the nodes behind it.
TESTED_NODES = 40
MOST_RESULTS, MOST_SAME_SIZE, MOST_OTHER_SIZE = 40, 8, 4
MOST_GUESSES, MOST_SLOW_GUESSES = 200, 10


@dataclass(frozen=True, eq=False)
class Gap:
    right: str  # the eager result
    wrong: str  # the program's tensor that stands for it
    operations: tuple[int, ...]  # of the eager run, from the last twins to `right`
    nodes: tuple[int, ...]  # of the program, from the last twins to `wrong`
    got: Result
    values: Values  # the program's, with the gaps before this one closed
    fed: Values  # for what `operations` read: the program's own twin
    breaks: bool  # while it is open, the program fails somewhere


def fitted(value: LazyValue, model: LazyValue) -> LazyValue:
    """In the shape and dtype of `model`, where that loses nothing but bits."""
    if not _is_same_kind(value, model):
        return value
    assert isinstance(model, TENSOR)
    return fetch_tensor(value).reshape(model.shape).astype(model.dtype, copy=False)


def _is_same_kind(a: object, b: object) -> bool:
    return (
        isinstance(a, TENSOR) and isinstance(b, TENSOR) and (a.size, is_float(a.dtype)) == (b.size, is_float(b.dtype))
    )


class GapSearch:
    def __init__(self, eager: Eager, program: Program, tolerance: Tolerance, names: Sequence[str]) -> None:
        """`names` are those of the outputs, for the user."""
        self.eager, self.program, self.tolerance, self._names = eager, program, tolerance, names
        self.put: dict[str, LazyValue] = {}
        self._twin_tolerance = Tolerance(by_parts=tolerance.by_parts)
        self._alikes = LookAlikes({k: v for k, v in eager.values.items() if k not in eager.flow.weights})
        self._outputs = list(zip(eager.flow.outputs, program.outputs, strict=True))
        self._blank = {name for name in eager.graph.producer if is_uniform(eager.values[name])}
        self._ran = {_where(each.line) for each in eager.flow.operations}
        self.twins: dict[str, list[str]] = {}  # for each tensor of the program
        self._results: Results = {}
        self._take({**program.feeds, **program.run(program.graph.operators, program.feeds, {})})

    def matter(self, gaps: Collection[Gap], others: Iterable[Gap]) -> bool:
        """Whether the outputs are wrong while only these are open. What is put in for a later gap would hide them
        there, so they also matter if they change what such a gap reads.
        """
        graph, feeds = self.program.graph, self.program.feeds
        put = {name: value for name, value in self.put.items() if all(name != gap.wrong for gap in gaps)}
        results = {**feeds, **self.program.run(graph.operators, feeds, put)}
        read = {name for gap in others for node in gap.nodes for name in graph.reads[node] if gap.wrong in put}
        for name in read.intersection(self._values()).difference(put):
            got = results.get(name)
            if got is None or isinstance(got, Failure) or compare("", self._values()[name], got, self.tolerance):
                return True
        return self._mismatch_in(results) is not None

    def mismatch(self) -> Mismatch | None:
        """At the outputs, with all gaps so far closed."""
        return self._mismatch_in(self._results)

    def _mismatch_in(self, results: Results) -> Mismatch | None:
        differences = [self._output_difference(k, results) for k in range(len(self._outputs))]
        if any(isinstance(each, Failure) for each in differences):
            failure = next(each for each in differences if isinstance(each, Failure))
            return Mismatch(failure.kind, "b", failure=failure)
        found = worst([each for each in differences if isinstance(each, Difference)])
        return Mismatch(found.kind, difference=found) if found else None

    def reopen(self, gaps: Iterable[Gap]) -> None:
        """For `matter`: they turned out not to matter."""
        for gap in gaps:
            del self.put[gap.wrong]

    def close_next(self) -> Gap | None:
        """None when no guess holds."""
        twinned = self._twinned()
        wrong = [pair for k, pair in enumerate(self._outputs) if self._output_difference(k, self._results)]
        ours = _back_from(self.eager.graph, [right for right, _ in wrong], twinned - self._blank)
        theirs = _back_from(self.program.graph, [name for _, name in wrong], self._settled())
        most = MOST_SLOW_GUESSES if self.program.is_slow else MOST_GUESSES
        for right, name, value in islice(self._guesses(ours, theirs, twinned, wrong), most):
            after = self._after(name)
            tested = after if self.program.is_slow else after[:TESTED_NODES]
            put = self.put | {name: value}
            results = self.program.run(tested, self._values(), put) if tested else {}
            if (right, name) in wrong or self._mends(right, results):
                gap = self._gap(right, name, twinned)
                self.put = put
                if len(tested) < len(after):
                    results = self.program.run(after, self._values(), put)
                for stale in (each for node in after for each in self.program.graph.writes[node]):
                    self._results.pop(stale, None), self.twins.pop(stale, None)
                self._take(results | {name: value})
                return gap
        return None

    def first_in_doubt(self) -> int | None:
        """The first operation of the eager run that leads to a wrong output and has no twin."""
        wrong = [pair[0] for k, pair in enumerate(self._outputs) if self._output_difference(k, self._results)]
        graph = self.eager.graph
        doubted = _back_from(graph, wrong, self._twinned() - self._blank)
        return next((graph.producer[name] for name in doubted if name not in graph.constant), None)

    def unseen(self) -> list[str]:
        """The last tensors before outputs that can show little, such as one class or all NaN, if they have no twin."""
        graph, values = self.eager.graph, self.eager.values
        telling = {name for name in graph.producer if not is_blank(values[name])}
        blank = _back_from(graph, [name for name in graph.outputs if name not in telling], telling)
        before = {name for each in blank for name in graph.reads[graph.producer[each]]} & telling
        return sorted(before - graph.constant - self._twinned())

    def _values(self) -> dict[str, LazyValue]:
        return {name: value for name, value in self._results.items() if not isinstance(value, Failure)}

    def _take(self, results: Results) -> None:
        self._results |= results
        self.twins |= {name: self._twins_of(name, value) for name, value in results.items()}

    def _twins_of(self, name: str, value: Result) -> list[str]:
        if not isinstance(value, TENSOR):
            return []
        array = fetch_tensor(value)
        equal = [right for right in self._alikes.of(array, ALIKE)[:MOST_ALIKE] if self._is_twin(right, array)]
        return self._of_the_same_line(name, equal)

    def _of_the_same_line(self, name: str, equal: list[str]) -> list[str]:
        """Values can be equal by accident: where a halving is left out, the next one gives its result."""
        graph, node = self.eager.graph, self.program.graph.producer.get(name)
        if node is None or not self.program.keeps_shapes or _where(self.program.lines[node]) not in self._ran:
            return equal
        kept: list[str] = []
        for right in sorted(equal, key=lambda each: graph.producer.get(each, -1)):
            k = graph.producer.get(right)
            if (
                k is None
                or _where(self.eager.line(k)) == _where(self.program.lines[node])
                or {*kept} & {*graph.reads[k]}
            ):
                kept.append(right)
        return kept

    def _is_twin(self, right: str, value: Result) -> bool:
        own = self.eager.values[right]
        if isinstance(value, Failure) or not _is_same_kind(own, value):
            return False
        return (
            compare("", own, value if self.program.keeps_shapes else fitted(value, own), self._twin_tolerance) is None
        )

    def _twinned(self) -> set[str]:
        return {right for twins in self.twins.values() for right in twins}

    def _settled(self) -> set[str]:
        """A tensor of one value is the twin of any other of that value, which says nothing."""
        return {name for name, twins in self.twins.items() if set(twins) - self._blank} | self.put.keys()

    def _output_difference(self, k: int, results: Results) -> Difference | Failure | None:
        right, name = self._outputs[k]
        if name not in results and name not in self.program.graph.producer:
            return None  # a weight, which the plain run has compared
        if name not in results:
            graph = self.program.graph
            above = sorted(graph.all_ancestors([graph.producer[name]]))
            failures = (results.get(each) for node in above for each in graph.writes[node])
            return next((f for f in failures if isinstance(f, Failure)), Failure("error", "run", "no result"))
        got = results[name]
        return (
            got if isinstance(got, Failure) else compare(self._names[k], self.eager.values[right], got, self.tolerance)
        )

    def _after(self, name: str) -> list[int]:
        graph = self.program.graph
        readers = graph.consumers.get(name, [])
        return sorted({*readers, *graph.descendants(readers, graph.operators)})

    def _guesses(
        self, ours: Sequence[str], theirs: Sequence[str], twinned: set[str], outputs: Sequence[tuple[str, str]]
    ) -> Iterator[tuple[str, str, LazyValue]]:
        """The earliest eager results first, but last those that also feed something right, as a mask does."""
        graph, lines = self.eager.graph, self.program.lines
        leading = set(graph.all_ancestors({graph.producer[n] for n in twinned - self._blank if n in graph.producer}))
        ends = {right for right, _ in outputs}
        open_ones = [n for n in ours if n in ends or (n not in graph.constant and n not in twinned)]
        rights = sorted(open_ones, key=lambda name: graph.producer[name] in leading)[:MOST_RESULTS]
        names = [name for name in theirs if name not in self.put and name not in self.program.graph.constant]
        for by_line in (True, False) if lines else (False,):
            for right in rights:
                own, value = self.eager.line(graph.producer[right]), self.eager.values[right]
                near = [name for name in names if not lines or by_line == self._is_at(name, own)]
                same = [name for name in near if _is_same_kind(value, self._results.get(name))]
                for name in same[:MOST_SAME_SIZE]:
                    is_output = (right, name) in outputs
                    yield (
                        right,
                        name,
                        value if is_output or self.program.keeps_shapes else fitted(value, self._values()[name]),
                    )
                others = [name for name in near if self._may_be_misshapen(name, value)]
                yield from ((right, name, value) for name in others[:MOST_OTHER_SIZE])
                yield from ((right, name, value) for end, name in outputs if end == right and not by_line)

    def _is_at(self, name: str, line: PyTorchLine) -> bool:
        return _where(self.program.lines[self.program.graph.producer[name]]) == _where(line)

    def _may_be_misshapen(self, name: str, right: LazyValue) -> bool:
        """It has no value, or has another size or dtype than it should."""
        if name not in self._results:
            graph = self.program.graph
            above = (each for node in graph.all_ancestors([graph.producer[name]]) for each in graph.writes[node])
            return any(isinstance(self._results.get(each), Failure) for each in above)
        got = self._results[name]
        if not isinstance(got, TENSOR) or not isinstance(right, TENSOR):
            return isinstance(got, Failure)
        if got.shape == right.shape:
            return got.dtype != right.dtype
        return len(got.shape) == len(right.shape) and got.dtype == right.dtype

    def _mends(self, right: str, results: Results) -> bool:
        graph = self.eager.graph
        later = {
            name for node in graph.descendants([graph.producer[right]], graph.operators) for name in graph.writes[node]
        }
        for name, value in results.items():
            for twin in set(self._twins_of(name, value)).difference(self.twins.get(name, ())):
                # Through an operator that changes nothing, a guess meets itself.
                is_news = (
                    twin in later and twin not in self._blank and not self._is_twin(twin, self.eager.values[right])
                )
                if is_news or (twin, name) in self._outputs:
                    return True
        return False

    def _gap(self, right: str, wrong: str, twinned: set[str]) -> Gap:
        ours, theirs, values = self.eager.graph, self.program.graph, self._values()
        operations = sorted({ours.producer[name] for name in _back_from(ours, [right], twinned - self._blank)})
        nodes = sorted({theirs.producer[name] for name in _back_from(theirs, [wrong], self._settled())})
        results = [self._results.get(name) for node in nodes for name in theirs.writes[node]]
        got = next((each for each in results if isinstance(each, Failure)), values.get(wrong))
        read = {name for operation in operations for name in ours.reads[operation]}
        inputs = dict.fromkeys(name for node in nodes for name in theirs.reads[node])
        fed = {
            twin: fitted(values[name], self.eager.values[twin])
            for name in sorted(inputs, key=lambda name: -theirs.producer.get(name, -1))  # the earliest prevails
            for twin in read.intersection(self.twins.get(name, ()))
        }
        return Gap(right, wrong, tuple(operations), tuple(nodes), got, values, fed, len(values) < len(self._results))


def _where(line: PyTorchLine) -> tuple[str, int]:
    return line.file, line.line


def _back_from(graph: Graph, names: Iterable[str], stops: Collection[str]) -> list[str]:
    """These tensors and those that they are computed from, as far as `stops`, in the order of the graph."""
    found = {name for name in names if name in graph.producer}
    pending = list(found)
    while pending:
        for name in graph.reads[graph.producer[pending.pop()]]:
            if name in graph.producer and name not in found and name not in stops:
                found.add(name)
                pending.append(name)
    return sorted(
        (name for name in found if graph.producer[name] not in graph.literals), key=lambda n: (graph.producer[n], n)
    )
