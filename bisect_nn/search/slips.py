"""Narrows a gap between two implementations to the op where they part, on each side.

A gap reaches from the last twins to the first result that can be put right. Each side has tensors in it that the other
never computes, so the ops that a tensor inside the other side's fused ops vouches for are taken out first.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, product

import numpy as np

from bisect_nn.core.results import Failure
from bisect_nn.core.store import TENSOR, LazyValue, Values, fetch_tensor
from bisect_nn.core.tolerance import HUGE, Tolerance, compare, is_blank, is_float, widened
from bisect_nn.core.trace import Trace
from bisect_nn.search.pairing import ALIKE, MOST_ALIKE, Gap, GapSearch
from bisect_nn.search.twins import LookAlikes, arranged, distance, is_same_kind, resembles

MOST_OPS, MOST_NAMED, MOST_IN_A_TABLE = 120, 6, 1 << 20
_MOVES = ("clone", "contiguous", "reshape", "flatten", "_unsafe_view", "to", "_to_copy")
_COPIES = ("repeat", "repeat_interleave", "expand", "index", "index_select", "cat", *_MOVES)


@dataclass(frozen=True)
class Part:
    """One side's ops in doubt."""

    trace: Trace
    values: Values
    ops: tuple[int, ...]

    def result(self, op: int) -> LazyValue:
        return next((self.values.get(name) for name in self.trace.used_writes(op)), None)

    def operands(self, op: int) -> list[LazyValue]:
        return [self.values.get(name) for name in self.trace.reads[op]]

    def kind(self, op: int) -> str:
        return self.trace.line(op).short_op.rstrip("_")

    def only_moves(self, op: int) -> bool:
        """It gives all the values that it reads, and no others."""
        read, is_a_move = self.operands(op), self._only_looks(op) or self.kind(op) in _MOVES
        return is_a_move and (self._is_a_weight(op) or any(is_same_kind(self.result(op), each) for each in read))

    def _only_looks(self, op: int) -> bool:
        """An op that writes in place gives a view too."""
        return self.trace.ops[op].is_view and not self.trace.ops[op].changes

    def _is_a_weight(self, op: int) -> bool:
        return self.trace.views_of_weights.issuperset(self.trace.writes[op])

    @property
    def computing(self) -> list[int]:
        own = [op for op in self.ops if self.trace.line(op).line and not self._is_a_weight(op)] or list(self.ops)
        return [op for op in own if not self.only_moves(op)] or own

    @property
    def fed(self) -> list[str]:
        """The tensors from outside that vary with the inputs."""
        inside = {name for op in self.computing for name in self.trace.writes[op]}
        inside |= {name for op in self.trace.descendants(self.computing, self.ops) for name in self.trace.writes[op]}
        read = dict.fromkeys(name for op in self.computing for name in self.trace.reads[op])
        return [name for name in read if name not in inside and name not in self.trace.constant and name in self.values]

    @property
    def first_ops(self) -> "Part":
        return replace(self, ops=self.ops[:MOST_OPS])

    def unmoved(self, name: str) -> str:
        """The earliest tensor with the same values, before any new layout."""
        while (op := self.trace.producer.get(name)) is not None and len(self.trace.reads[op]) == 1:
            before = self.trace.reads[op][0]
            if not (
                (self.only_moves(op) or self.kind(op) == "cat")
                and is_same_kind(self.values[name], self.values.get(before))
            ):
                break
            name = before
        return name

    def first(self, among: Sequence[int]) -> int:
        """Tables and masks can be built in many ways, so an op that computes on the inputs comes before them."""
        varying = [op for op in among if not self.trace.constant.issuperset(self.trace.writes[op])]
        computing = (op for op in varying if not self._only_looks(op) and not self.only_moves(op))
        turning = (op for op in varying if self.kind(op) in ("permute", "transpose", "movedim"))
        return next(chain(computing, turning), (varying or among)[0])

    def call(self, op: int) -> str:
        """Such as add(x, 1e-05)."""
        statement = self.trace.ops[op].statement.partition(" = ")[2]
        return re.sub(r"\b[twx]\d+\b", "x", re.sub(r"^torch\.ops\.\w+\.(\w+)\.\w+", r"\1", statement))[:120]

    @property
    def kinds(self) -> str:
        names = [self.kind(op) for op in self.computing]
        return ", ".join(names[:MOST_NAMED]) + (" and more" if names[MOST_NAMED:] else "")


@dataclass(frozen=True)
class Slip:
    a: Part
    b: Part
    at: tuple[int, int]  # the op of each side that is named
    how: str
    is_sure: bool = True  # of the op. If not, any other of the part may be the slip
    has_weights: bool = False  # that may be the cause


class SlipFinder:
    def __init__(self, gap: Gap, search: GapSearch, closeness: float) -> None:
        self._gap, self._search, self._tolerance = gap, search, Tolerance(factor=closeness)
        a, b = search.a, search.b
        self._whole_a, self._whole_b = _with_tables(a, a.values, gap.ops_a), _with_tables(b, gap.values, gap.ops_b)
        self.a = self._unvouched(self._whole_a, gap.right, _tensors_of(self._whole_b))
        self.b = self._unvouched(self._whole_b, gap.wrong, _tensors_of(self._whole_a))

    def slip(self, inside_a: Values, inside_b: Values) -> Slip:
        """Takes the tensors that lie inside the ops of `a` and `b`."""
        a = self._unvouched(self.a, self._gap.right, [*inside_b.values()]).first_ops
        b = self._unvouched(self.b, self._gap.wrong, [*inside_a.values()]).first_ops
        return (
            self._other_operand(a, b)
            or self._swapped_operands(a, b)
            or self._other_settings(a, b)
            or self._other_table(a, b)
            or self._other_scale(a, b, inside_a)
            or Slip(a, b, (a.first(_new(a)), b.first(_new(b))), f"Side a runs {a.kinds}. Side b runs {b.kinds}.", False)
        )

    def _is_equal(self, a: LazyValue, b: LazyValue) -> bool:
        return is_same_kind(a, b) and not compare("", a, arranged(b, a), self._tolerance)

    def _unvouched(self, part: Part, last: str, theirs: Sequence[LazyValue]) -> Part:
        made = {name for op in part.ops for name in part.trace.writes[op]}
        own = {name: part.values.get(name) for name in made - part.trace.views_of_weights}
        is_side_a = part.trace is self._search.a
        known = theirs if is_side_a else [x for each in theirs for x in _with_last_rows(each)]
        alikes = LookAlikes(pool := {str(k): x for k, x in enumerate(known)}, in_any_order=True)

        def is_vouched(value: LazyValue) -> bool:
            forms = _with_last_rows(value) if is_side_a else [value]
            return any(self._is_equal(x, pool[k]) for x in forms for k in alikes.of(x, ALIKE)[:MOST_ALIKE])

        vouched = {name for name, value in own.items() if is_vouched(value)}
        # Attention in steps scales its keys before it repeats them.
        copies = (
            name for name in own if part.kind(part.trace.producer[name]) in _COPIES and len(theirs) < 4 * MOST_OPS
        )
        vouched |= {name for name in copies if any(self._factor(each, own[name]) for each in theirs)}
        outside = {name for op in part.ops for name in part.trace.reads[op]} - made
        return _before(part.trace, part.values, last, vouched | outside)

    def _other_operand(self, a: Part, b: Part) -> Slip | None:
        """Side b's ops are right once they read what side a's do."""
        ours, theirs = ({name: fetch_tensor(part.values[name]) for name in part.fed} for part in (a, b))
        spare = [
            name for name, own in ours.items() if all(compare("", own, x, self._tolerance) for x in theirs.values())
        ]
        pairs = {}
        for name, value in theirs.items():
            is_odd = all(compare("", own, value, self._tolerance) for own in ours.values())
            if is_odd and (fitting := [each for each in spare if ours[each].shape == value.shape]):
                pairs[name] = spare.pop(spare.index(fitting[0]))
        if not pairs or not self._mends({name: ours[own] for name, own in pairs.items()}, self._gap.ops_b):
            return None
        name, own = next(iter(pairs.items()))
        readers = [next(op for op in part.computing if x in part.trace.reads[op]) for part, x in ((a, own), (b, name))]
        makers = [part.trace.producer.get(x) for part, x in ((a, own), (b, name))]
        is_shuffled = not compare("", np.sort(ours[own], None), np.sort(theirs[name], None), self._tolerance)
        if makers[1] is not None and b.trace.ops[_writer(b.trace, makers[1])].changes:
            at = readers[0], _writer(b.trace, makers[1])
            how = f"Side b writes here into a tensor that {b.trace.line(readers[1])} reads again. Side a keeps it."
        elif makers[1] is not None and (is_shuffled or b.trace.ops[makers[1]].is_view):
            at = readers[0] if makers[0] is None else makers[0], makers[1]
            what = "the same values in another order" if is_shuffled else "other values"
            how = f"Side b hands {what} to {b.kind(readers[1])} than side a does."
        else:
            at = readers[0], readers[1]
            made = [
                "an input" if op is None else f"the result of {part.trace.line(op)}"
                for part, op in zip((a, b), makers, strict=True)
            ]
            how = f"Side a reads {made[0]} here, and side b reads {made[1]}."
        a, b = (
            Part(part.trace, part.values, tuple(sorted({k, op})))
            for part, k, op in zip((a, b), at, readers, strict=True)
        )
        return Slip(a, b, at, how)

    def _swapped_operands(self, a: Part, b: Part) -> Slip | None:
        """Each is the twin of a tensor of side a, and of the wrong one."""
        for x, y in combinations(dict.fromkeys(b.unmoved(name) for name in b.fed[: 2 * MOST_NAMED]), 2):
            values = fetch_tensor(b.values[x]), fetch_tensor(b.values[y])
            between = map(b.trace.producer.__getitem__, b.trace.tensors_before([self._gap.wrong], (x, y)))
            if values[0].shape != values[1].shape or not self._mends({x: values[1], y: values[0]}, between):
                continue
            sources = [_source(b.trace, name) for name in (x, y)]
            if sources[0] is None or sources[1] is None:
                break
            weights = [[b.trace.weights.get(name) for name in b.trace.reads[op or 0]] for op in sources]
            names = [next(filter(None, own), "") for own in weights]
            is_apart = all(names) and names[0] != names[1]
            op = sources[0] if is_apart else b.trace.producer[x]
            ours = next((k for name in a.fed if (k := _source(a.trace, name)) is not None), a.first(a.computing))
            how = "Side b is right once two of its tensors change places"
            how += (
                f": the results of {names[0]} and {names[1]}. Those are loaded or used crosswise." if is_apart else "."
            )
            return Slip(replace(a, ops=(ours,)), replace(b, ops=(op,)), (ours, op), how, has_weights=is_apart)
        return None

    def _mends(self, put: Values, among: Iterable[int]) -> bool:
        """Whether the gap's result is right when these of its ops read other values."""
        gap, search = self._gap, self._search
        after = sorted({*search.b.ops_after(put)}.intersection(among))
        got = search.side.try_out(search.sample, search.b, after, gap.values, put).get(gap.wrong)
        return not isinstance(got, Failure) and self._is_equal(search.a.values[gap.right], got)

    def _other_settings(self, a: Part, b: Part) -> Slip | None:
        """The same op gets the same tensors on both sides, and gives another result."""
        for theirs, ours in product(_new(b), a.computing):
            operands = a.operands(ours), b.operands(theirs)
            if a.kind(ours) != b.kind(theirs) or len(operands[0]) != len(operands[1]):
                continue
            is_comparable = operands[0] or is_same_kind(a.result(ours), b.result(theirs))
            if is_comparable and a.call(ours) != b.call(theirs) and all(map(self._is_equal, *operands)):
                return Slip(a, b, (ours, theirs), f"Side a runs {a.call(ours)}. Side b runs {b.call(theirs)}.")
        return None

    def _other_table(self, a: Part, b: Part) -> Slip | None:
        """Side b computes with a table, such as of sines, whose values side a has nowhere."""
        trace, ours = b.trace, [(op, x) for op in a.ops for x in (*a.operands(op), a.result(op)) if _is_a_table(x)]
        read = (
            name for op in b.computing if not trace.constant.issuperset(trace.writes[op]) for name in trace.reads[op]
        )
        tables = [name for name in read if name in trace.constant and trace.producer.get(name) in b.computing]
        everything = [*(x for _, x in ours), *filter(_is_a_table, _tensors_of(self._whole_a.first_ops))]
        odd = [
            x
            for x in tables
            if _is_a_table(b.values[x]) and not any(_has_values_of(own, b.values[x]) for own in everything)
        ]
        made = {trace.producer[name] for name in trace.tensors_before(odd)}
        for op, own in ours if odd else ():
            alike = [
                k for k in b.computing if k in made and is_same_kind(own, b.result(k)) and resembles(own, b.result(k))
            ]
            if alike and not any(
                _has_values_of(own, each) for each in filter(_is_a_table, _tensors_of(self._whole_b.first_ops))
            ):
                theirs = min(alike, key=lambda k: distance(own, b.result(k)))
                return _at_the_table(a, b, op, theirs, (own, b.result(theirs)))
        return None

    def _other_scale(self, a: Part, b: Part, inside_a: Values) -> Slip | None:
        """The first result that is a multiple of one of side a's, or the scaling that follows it."""
        ours = [(op, a.result(op), a.kind(op)) for op in a.computing[::-1]]
        first = a.first(a.computing)
        ours += [(first, value, f"a step inside {a.kind(first)}") for value in [*inside_a.values()][::-1]]
        for theirs, (op, own, name) in product(b.computing, ours):
            if not (factor := self._factor(own, b.result(theirs))):
                continue
            if before := sorted({*b.trace.ancestors(theirs, b.ops)}.intersection(b.computing)):  # which make the factor
                how = f"Behind it, side b's {b.kind(theirs)} gives {factor:.5g} times what {name} gives on side a."
                return Slip(a, b, (op, b.first(before)), how, is_sure=False)
            for later in sorted({*b.trace.descendants([theirs], b.ops)}.intersection(b.computing)):
                if b.kind(later) not in ("mul", "div") or not (further := self._factor(own, b.result(later))):
                    break
                theirs, factor = later, further
            return Slip(
                a, b, (op, theirs), f"Side b's {b.kind(theirs)} gives {factor:.5g} times what {name} gives on side a."
            )
        return None

    def _factor(self, own: LazyValue, theirs: LazyValue) -> float | None:
        if is_same_kind(own, theirs) and isinstance(own, TENSOR) and is_float(own.dtype) and own.size > 4:
            x, y = (widened(fetch_tensor(each)) for each in (own, theirs))
            sizes = [np.abs(each[np.isfinite(each)]).sum() for each in (x, y)]
            factor = float(sizes[1] / sizes[0]) if all(sizes) and not is_blank(own) else None
            if factor and self._is_equal(x * factor, y) and not self._is_equal(x, y):
                return factor
        return None


def _at_the_table(a: Part, b: Part, op: int, theirs: int, values: tuple[LazyValue, LazyValue]) -> Slip:
    """Its operands may differ already. A position is also the twin of the pass before's, and so was not in doubt."""
    for name in (name for name in b.trace.reads[theirs] if name in b.trace.producer):
        y = fetch_tensor(b.values[name]).reshape(-1)
        alike = [x for each in a.operands(op) if (x := fetch_tensor(each).reshape(-1)).size == y.size]
        if alike and not any(np.allclose(x, y) for x in alike):
            makers = _before(b.trace, b.values, name, set())
            theirs, values = makers.computing[-1], (alike[0], y)
            b = replace(b, ops=tuple(sorted({theirs, *b.ops})))
            break
    x, y = (widened(fetch_tensor(each)).reshape(-1) for each in values)
    k = int(np.abs(x - y).argmax())
    return Slip(a, b, (op, theirs), f"A table has {x[k]:.6g} on side a, and {y[k]:.6g} on side b.", False)


def _writer(trace: Trace, op: int) -> int:
    """For a tensor that was changed through another view, the op that wrote."""
    is_changed = trace.ops[op].is_view and len(trace.reads[op]) > 1 and not trace.ops[op].changes
    return trace.producer.get(trace.reads[op][-1], op) if is_changed else op


def _source(trace: Trace, name: str) -> int | None:
    """The op that computes a tensor's values, behind all views."""
    while (op := trace.producer.get(name)) is not None and trace.ops[op].is_view:
        name = trace.reads[op][0]
    return op


def _with_last_rows(value: LazyValue) -> list[LazyValue]:
    """Where side a computes all positions again, side b may compute only the last, and take the others from a cache."""
    if not isinstance(value, TENSOR) or not 0 < value.size <= MOST_IN_A_TABLE:
        return [value]
    array = fetch_tensor(value)
    axes = range(1, array.ndim - 1) if array.ndim > 2 else range(array.ndim)[:1]
    return [value, *(array.take([-1], axis) for axis in axes if array.shape[axis] > 1)]


def _is_a_table(value: LazyValue) -> bool:
    is_small = isinstance(value, TENSOR) and is_float(value.dtype) and value.size <= MOST_IN_A_TABLE
    return is_small and len(np.unique(fetch_tensor(value))) > 2


def _has_values_of(a: LazyValue, b: LazyValue) -> bool:
    """Whether each value of `b` is in `a`, in any place."""
    ours, theirs = (np.unique(np.clip(np.nan_to_num(widened(fetch_tensor(x))), -HUGE, HUGE)) for x in (a, b))
    above = np.searchsorted(ours, theirs).clip(1, len(ours) - 1)
    gaps = np.minimum(np.abs(ours[above] - theirs), np.abs(ours[above - 1] - theirs))
    return bool((gaps <= 1e-5 * np.maximum(np.abs(theirs), 1)).all())


def _with_tables(trace: Trace, values: Values, ops: Sequence[int]) -> Part:
    """Adds all that leads to the constants which these ops read. One may be the twin of another pass's."""
    read = [name for op in ops for name in trace.reads[op] if name in trace.constant]
    return Part(trace, values, tuple(sorted({*ops, *(trace.producer[name] for name in trace.tensors_before(read))})))


def _before(trace: Trace, values: Values, last: str, stops: set[str]) -> Part:
    ops = sorted({trace.producer[name] for name in trace.tensors_before([last], stops)})
    return Part(trace, values, tuple(ops))


def _tensors_of(part: Part) -> list[LazyValue]:
    names = {name for op in part.ops for name in (*part.trace.reads[op], *part.trace.writes[op])}
    return [part.values[name] for name in names - part.trace.views_of_weights if name in part.values]


def _new(part: Part) -> list[int]:
    """Where earlier layers ran most of these ops and were right, those that they did not run. A cache is no news."""
    trace, own, first = part.trace, set(part.ops), part.first(part.computing)
    earlier = (op for k, op in enumerate(trace.ops[:first]) if k not in own)
    seen = {(op.where.position, op.where.op) for op in earlier if op.where.module != trace.line(first).module}
    new = [
        k for k in part.computing if (trace.line(k).position, trace.line(k).op) not in seen and part.kind(k) != "cat"
    ]
    return new or part.computing
