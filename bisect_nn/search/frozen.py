"""Explains a mismatch by what side b kept from its example: a size, a value, a choice, or the module's state."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from bisect_nn.core.bisection import minimise
from bisect_nn.core.results import NO_LINE, Failure, Mismatch
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Outputs, mismatch_of
from bisect_nn.core.tolerance import Tolerance, compare
from bisect_nn.core.watch import Reading
from bisect_nn.search.sizes import Sizer
from bisect_nn.search.stages import Culprit, Route

log = logging.getLogger(__name__)

MOST_SINGLE_PLACES, MOST_SIZES = 12, 24


def frozen_readings(
    route: Route, sample: Sample, got: Outputs | Failure, mismatch: Mismatch, tolerance: Tolerance
) -> list[Culprit]:
    """Finds the places at which side a gives just what side b `got`, once Python takes there what the example gave."""
    a, example = route.a, route.example
    if example is None or a.watch(sample).fails:
        return []
    then, now = a.watch(example), a.watch(sample)
    places = [
        place
        for place, readings in now.places.items()
        if readings[0].where.line and then.outcomes(place) not in ([], now.outcomes(place))
    ]

    def explains(some: Sequence[int], *_: Sequence[int]) -> bool:
        replayed = a.replay(sample, example, [places[k] for k in some])
        if isinstance(got, Failure) or isinstance(replayed, Failure):
            is_kept = all(route.may_freeze(now.places[places[k]][0]) for k in some)
            return is_kept and isinstance(got, Failure) and isinstance(replayed, Failure)
        return mismatch_of(replayed, got, tolerance) is None

    likely = [k for k, place in enumerate(places) if route.may_freeze(now.places[place][0])]
    groups = [likely, range(len(places)), *([k] for k in range(len(places))[:MOST_SINGLE_PLACES])]
    enough = next(filter(explains, filter(None, dict.fromkeys(map(tuple, groups)))), ())
    found: dict[object, Culprit] = {}
    for place in (places[k] for k in (minimise(enough, explains) if enough[1:] else enough)):
        pairs = zip(then.places[place], now.places[place], strict=False)
        old, new = next(((x, y) for x, y in pairs if x.outcome != y.outcome), (then.places[place][0],) * 2)
        log.info("the module gives what %s does, once %s takes what it took on the example", route.noun, new.where)
        found.setdefault(new.where.position, _culprit(route.noun, old, new, mismatch))
    return list(found.values())


def _culprit(noun: str, old: Reading, new: Reading, mismatch: Mismatch) -> Culprit:
    if isinstance(old.outcome, bool):
        what = f"the outcome of a test of a {'value' if old.inputs else 'size'}"
        advice = "Write the branch with torch.where or torch.cond, or so that one path serves all inputs."
        advice += "" if old.inputs else " Or declare a range for the dim in which the test never turns."
    elif old.inputs:
        what = "a value that this line takes from a tensor"
        advice = (
            "Keep it a tensor: index, mask and compute with it, without .item(), int(), len(), .tolist() or .numpy()."
        )
    else:
        what, advice = "a size that this line turns into a number", "Use x.shape[k] as it is, without int() or len()."
    shown = old is not new and not isinstance(old.outcome, bytes)
    notes = (f"It is {old.outcome!r} on the example, and {new.outcome!r} on these inputs.",) if shown else ()
    same = "the module fails too" if mismatch.failure else f"the module gives just what {noun} gives"
    proof = f"Made to keep what this line gave on the example, {same}."
    return Culprit.at("capture", new.where, f"{noun.capitalize()} froze {what}", mismatch, advice, proof).saying(
        notes=notes
    )


def frozen_path(route: Route, sample: Sample, mismatch: Mismatch, tolerance: Tolerance) -> list[Culprit]:
    """For a loop or a split whose count follows a size. Side b must go wrong at just the size where the ops change."""
    a, example = route.a, route.example
    if example is None or a.watch(sample).ops == a.watch(example).ops:
        return []
    dims, first = route.open_dims(sample), {dim.label: dim.size for dim in route.open_dims(example)}
    sizer = Sizer(sample, dims, lambda each: not isinstance(a.outputs(each), Failure))
    moves = {dim: dim.size - first.get(dim.label, dim.size) for dim in dims}
    steps = max(map(abs, moves.values()), default=0)

    def is_wrong(each: Sample) -> bool:
        return mismatch_of(a.outputs(each), route.paired.outputs(each), tolerance) is not None

    right, wrong, between = example, sample, [*range(1, steps)]
    if not steps or is_wrong(right) or not is_wrong(wrong):
        return []
    for _ in range(MOST_SIZES):
        if not between:
            break
        step = between.pop(middle := len(between) // 2)
        if other := sizer.at({dim: dim.size - round(move * (1 - step / steps)) for dim, move in moves.items()}):
            right, wrong, between = (
                (right, other, between[:middle]) if is_wrong(other) else (other, wrong, between[middle:])
            )
    if not a.watch(example).ops == a.watch(right).ops != a.watch(wrong).ops:
        return []
    before, after = (a.trace(each).ops for each in (right, wrong))
    pairs = (
        (x, y) for x, y in zip(before, after, strict=False) if (x.where, len(x.writes)) != (y.where, len(y.writes))
    )
    old, new = next(pairs, (before[-1], after[-1]))
    # Of two lines, the loop's is the one that runs more or less often.
    counts = [Counter(op.where for op in ops) for ops in (before, after)]
    line = new.where if counts[0][new.where] != counts[1][new.where] else old.where
    sizes = ", ".join(f"{dim.label}={dim.size}" for dim in route.open_dims(wrong) if dim.size != first.get(dim.label))
    advice = "Write the loop, the split or the branch as tensor operations on the whole dim, or declare a range for it."
    proof = f"It goes wrong at {sizes}, which is just where the module first runs other operators at this line."
    title = f"{route.noun.capitalize()} froze a number of steps or a path that follows from a size"
    return [Culprit.at("capture", line, title, mismatch, advice, proof)]


def kept_state(
    route: Route, sample: Sample, got: Outputs | Failure, mismatch: Mismatch, tolerance: Tolerance
) -> list[Culprit]:
    """For a later call on which side b still gives what side a gives on a first one."""
    alone = replace(sample, earlier=())
    if not sample.earlier or mismatch_of(route.a.outputs(alone), got, tolerance):
        return []
    first, later = route.a.trace(alone), route.a.trace(sample)

    def differs(k: int) -> bool:
        pairs = zip(first.writes[k], later.writes[k], strict=False)
        is_same_call = first.ops[k].signature == later.ops[k].signature
        return not is_same_call or any(compare("", first.values[x], later.values[y], tolerance) for x, y in pairs)

    changed = next(filter(differs, range(min(len(first.ops), len(later.ops)))), None)
    return [
        Culprit.at(
            "capture",
            NO_LINE if changed is None else later.line(changed),
            f"The module keeps state from one call to the next, and {route.noun} does not",
            mismatch,
            "Take the state in as an argument and return the new one, or reset it at the start of forward.",
            "The first call agrees. A later call first gives another result at this line.",
        )
    ]
