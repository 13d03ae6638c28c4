"""Words what makes two implementations part at a gap: other weights, another mode, or other code."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import NO_LINE, CodeLine, Mismatch, SideName, StageName
from bisect_nn.core.store import Values, fetch_tensor
from bisect_nn.core.tolerance import is_uniform
from bisect_nn.core.trace import Trace
from bisect_nn.pytorch.routes.capturing import module_of
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.slips import MOST_OPS, Part, Slip, SlipFinder
from bisect_nn.search.stages import Culprit
from bisect_nn.search.weights import is_among, mending_weights, named_weights

MOST_LINES = 8


def culprit_of(
    gap: Gap, search: GapSearch, mismatch: Mismatch, a: ModuleSide, b: ModuleSide, closeness: float
) -> Culprit:
    outputs = search.a.outputs[: len(a.subject.outputs or a.survey.returned)]
    end = max(search.a.producer.get(name, 0) for name in outputs)
    if a.subject.sees == "gradients" and not a.subject.picking and search.a.producer[gap.right] > end:
        return _in_the_gradients(gap, search, mismatch)
    if len(gap.ops_b) <= MOST_OPS and (put := mending_weights(gap, search)):
        return _other_weights(gap, search, mismatch, put)
    finder = SlipFinder(gap, search, closeness)
    slip = finder.slip(_inside(a, finder.a.first_ops), _inside(b, finder.b.first_ops))
    lines = [part.trace.line(op) for part, op in zip((slip.a, slip.b), slip.at, strict=True)]
    stage: StageName = "model"
    title = f"The two modules compute different things at {lines[1].short_op}"
    advice, notes = "Make side b's line compute what side a's does.", [slip.how]
    notes += [] if slip.is_sure else _unequal_weights(slip)
    trains = [side for side, own in zip("ab", (a, b), strict=True) if own.description.trains]
    ops = [(part, op) for part in (slip.a, slip.b) for op in part.computing]
    has_a_mode = any(part.trace.ops[op].is_random or "batch_norm" in part.kind(op) for part, op in ops)
    if has_a_mode and len(trains) == 1:
        stage, title, advice = "mode", f"Only side {trains[0]} is in training mode", "Call .eval() on the module."
    if slip.has_weights:
        stage, title, advice = "weights", "Side b has the results of two layers swapped", "Swap them back."
    if stage == "model" and all(any(part.trace.ops[op].is_random for op in part.ops) for part in (slip.a, slip.b)):
        raise Stuck(f"both sides draw random numbers at {lines[1]}, and not the same ones. Call .eval() on both")
    spans: dict[SideName, tuple[CodeLine, ...]] = {"a": _lines(slip.a, slip.at[0]), "b": _lines(slip.b, slip.at[1])}
    if spans["b"][1:] and not slip.is_sure:
        notes.append("The sides have no tensor in common within the lines shown, so the slip may be in any of them.")
    is_wide = min(len(gap.ops_a), len(gap.ops_b)) > MOST_OPS
    doubt = f"the sides have no tensor in common for many ops behind {lines[1]}, so a further slip may lie there"
    found = Culprit.at(
        stage, lines[0], title, mismatch, advice, doubt=doubt if is_wide else "", is_last=stage == "mode"
    )
    return found.saying(pytorch_b=lines[1], lines=spans, notes=tuple(notes), blame="undecided")


def _in_the_gradients(gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit:
    """All values agree, so the backward ops of several lines can seldom be told apart."""
    a, b = search.a, search.b
    if mismatch.difference:
        mismatch = replace(mismatch, difference=replace(mismatch.difference, tensor="the gradient of an inner tensor"))
    spans = [_lines(Part(trace, trace.values, ops), ops[-1]) for trace, ops in ((a, gap.ops_a), (b, gap.ops_b))]
    cuts = [[name for name, k in trace.producer.items() if _is_detached(trace.line(k))] for trace in (a, b)]
    twins = [(ours, theirs) for theirs, own in search.twins.items() for ours in own if ours in a.producer]
    for k, side in enumerate("ab"):
        for name in cuts[k]:
            others = [pair[1 - k] for pair in twins if pair[k] == name and pair[1] in b.producer]
            if others and set(cuts[1 - k]).isdisjoint(others):
                lines = (
                    (a.line_of(name), b.line_of(others[0])) if side == "a" else (a.line_of(others[0]), b.line_of(name))
                )
                if any(line.position == lines[1 - k].position for line in spans[1 - k]):
                    title, advice = f"Only side {side} detaches this result", "Detach it on both sides, or on neither."
                    return Culprit.at("model", lines[0], title, mismatch, advice).saying(pytorch_b=lines[1])
    if len(spans[1]) != 1 or not spans[0]:
        where = ", ".join(f"{line.file}:{line.line}" for line in spans[1] or spans[0])
        raise Stuck(f"the outputs agree, and the gradients part at these lines of side {'ab'[bool(spans[1])]}: {where}")
    title, advice = "The two modules give this line other gradients", "Compare what each side differentiates here."
    found = Culprit.at("model", spans[0][0], title, mismatch, advice)
    return found.saying(pytorch_b=spans[1][0], lines={"a": spans[0], "b": spans[1]}, blame="undecided")


def _is_detached(line: CodeLine) -> bool:
    """Autograd detaches what it saves, at any line."""
    return line.short_op == "detach" and ".detach()" in line.code


def _inside(side: ModuleSide, part: Part) -> Values:
    with suppress(Stuck, KeyError):
        return module_of(side.excerpt(part.trace.holding(part.values), part.ops).side).inner_tensors()
    return {}


def _lines(part: Part, named: int) -> tuple[CodeLine, ...]:
    lines = {line.position: line for line in map(part.trace.line, sorted({*part.computing, named})) if line.line}
    order = list(lines)
    own = order.index(position) if (position := part.trace.line(named).position) in lines else 0
    start = max(0, min(own - MOST_LINES // 2, len(order) - MOST_LINES))
    return tuple(lines[each] for each in order[start : start + MOST_LINES])


def _unequal_weights(slip: Slip) -> list[str]:
    ours, theirs = (named_weights(part.trace, part.ops) for part in (slip.a, slip.b))
    known = {float(x) for array in ours.values() for x in (array.min(), array.max())}
    lone = [name for name, array in theirs.items() if known.isdisjoint([float(array.min()), float(array.max())])]
    names = ", ".join(slip.b.trace.weights[name] for name in lone)
    return [f"Side a reads nothing here that equals {names}, so the slip may be in how that was made."] if lone else []


def _other_weights(gap: Gap, search: GapSearch, mismatch: Mismatch, put: dict[str, np.ndarray]) -> Culprit:
    a, b = search.a, search.b
    held, ours = search.side.weights(b, gap.ops_b), named_weights(a, gap.ops_a)
    name = next(iter(put))
    # One may be a block of the other.
    own = max(
        ours,
        key=lambda k: (ours[k].ndim == put[name].ndim, _shared(ours[k], put[name]) - _shared(ours[k], held[name]) / 2),
    )
    names = ", ".join(b.weights[each] or "a weight without a name" for each in put)
    title = f"Side b has other weights: {names}"
    note = f"{b.weights[name] or 'It'} {_how(held[name], put[name], a, a.weights[own])}."
    advice = f"Load it from side a's {a.weights[own]}."
    proof = "With side a's weights in their place, side b's own code is right here."
    lines = [_reader(trace, ops, weight) for trace, ops, weight in ((a, gap.ops_a, own), (b, gap.ops_b, name))]
    found = Culprit.at("weights", lines[0], title, mismatch, advice, proof)
    return found.saying(pytorch_b=lines[1], lines={"a": (lines[0],), "b": (lines[1],)}, notes=(note,))


def _shared(a: np.ndarray, b: np.ndarray) -> float:
    """The share of the smaller one's first values that the larger one holds."""
    small, large = sorted((a, b), key=np.size)
    return float(np.isin(small.flat[:64], large).mean())


def _reader(trace: Trace, ops: Sequence[int], weight: str) -> CodeLine:
    first = next(op for op in ops if weight in trace.reads[op])
    return trace.first_line([first, *trace.descendants([first], ops)])


def _how(held: np.ndarray, right: np.ndarray, a: Trace, name: str) -> str:
    if is_among(held.T, [right]):
        return f"holds the values of side a's {name}, but transposed"
    if is_among(np.sort(held, None), [np.sort(right, None)]):
        return f"holds the values of side a's {name} in another order"
    if is_uniform(held):
        return f"is {held.flat[0]:g} throughout, as if it was never loaded"
    if not np.isfinite(held).all() or np.abs(held).max() > 1e6 * np.abs(right).max():
        return f"holds values such as {held.flat[np.abs(held).argmax()]:.3g}, as memory does that was never initialised"
    for other in (each for each, own in a.weights.items() if own and getattr(a.values[each], "size", 0) == held.size):
        if any(is_among(form, [fetch_tensor(a.values[other])]) for form in (held, held.T)):
            return f"holds what side a has in {a.weights[other]}, and not in {name}"
    if (error := np.abs(held - right).max() / np.abs(right).max()) < 0.01:
        return f"is off from side a's {name} by {error:.2g} of its size, as after a cast to fewer bits"
    return f"has other values than side a's {name}, as if it was not loaded"


def written_argument(search: GapSearch, symptom: Mismatch) -> Culprit | None:
    """Finds that one side writes into an argument, and the other leaves it as it is."""
    for ours, theirs in zip(search.a.outputs, search.b.outputs, strict=True):
        is_kept = ours in search.a.inputs, theirs in search.b.inputs
        if is_kept[0] != is_kept[1] and (mismatch := search.mismatch()):
            side, trace, name = ("b", search.b, theirs) if is_kept[0] else ("a", search.a, ours)
            lines = (NO_LINE, trace.line_of(name)) if is_kept[0] else (trace.line_of(name), NO_LINE)
            title, advice = f"Only side {side} writes into its argument", "Write this line without an in-place op."
            return Culprit.at("model", lines[0], title, mismatch, advice).saying(pytorch_b=lines[1])
    return None
