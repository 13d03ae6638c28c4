"""Files each gap under its cause. A line that runs in every layer is explained once, and put right in all at once."""

from collections.abc import Sequence

from bisect_nn.core.errors import Stuck
from bisect_nn.search.explaining import Explainer, Rounding
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.stages import Culprit

MOST_GAPS = 100
# With another checkpoint every layer is a gap, and the first few say all.
MOST_WEIGHT_GAPS = 3
Explained = dict[object, tuple[Culprit | Rounding, list[Gap]]]


def file_gap(gap: Gap, search: GapSearch, explainer: Explainer, explained: Explained) -> None:
    """Raises Stuck where the search has to end."""
    follows = (key for key, (other, own) in explained.items() if _follows_from(other, own[0], gap, search))
    # Where side b has code of its own, one line of side a may meet another slip in each layer.
    theirs = _lines_of_b(gap, search) if search.side.has_own_code else None
    key: object = next(follows, (search.lines_of(gap), theirs))
    known = explained[key][0] if key in explained else None
    cause = known if isinstance(known, Culprit) else explainer.explain(gap)
    if isinstance(cause, Rounding):
        key = Rounding
    elif cause.finding.stage == "weights":  # a second module's are named one by one
        key = cause.finding.title if cause.finding.pytorch_b else Culprit
    else:  # other ops may lead to the same line
        key = next(
            (k for k, (other, _) in explained.items() if isinstance(other, Culprit) and other.is_like(cause)), key
        )
    cause, gaps = explained.setdefault(key, (cause, []))
    gaps.append(gap)
    if _may_repeat(cause, gaps):
        # Where each layer has several faults, only all of them together can be closed.
        open_ones = [(own, each) for other, own in explained.values() if _may_repeat(other, own) for each in own]
        for (own, _), later in zip(open_ones, search.close_repeats([each for _, each in open_ones]), strict=False):
            own += later
    if isinstance(cause, Culprit) and cause.is_last and search.mismatch():
        raise Stuck(f"the fault at {cause.line} hides what follows. Mend it, and search again")
    weighing = (
        own for other, own in explained.values() if isinstance(other, Culprit) and other.finding.stage == "weights"
    )
    if (
        len({search.a.line_of(each.right) for own in weighing for each in own}) == MOST_WEIGHT_GAPS
        and search.mismatch()
    ):
        raise Stuck(f"the search ends at {MOST_WEIGHT_GAPS} operators with other weights, and there may be more")
    if search.searched == MOST_GAPS and search.mismatch():
        raise Stuck(f"the search ends at {MOST_GAPS} results that differ")


def _follows_from(cause: Culprit | Rounding, first: Gap, gap: Gap, search: GapSearch) -> bool:
    """A slip may spread into several tensors, such as queries and cached keys, which are then put right one by one."""
    if not (isinstance(cause, Culprit) and (own := cause.finding.pytorch_b)):
        return False
    is_a_later_pass = search.b.line_of(gap.wrong) == search.b.line_of(first.wrong) and len(first.ops_b) > 1
    if is_a_later_pass or cause.finding.stage == "weights":
        return is_a_later_pass
    known, lines = _lines_of_b(first, search), _lines_of_b(gap, search)
    return (own.position, own.op) in lines or lines == known or _reads_a_misplaced_result(first, gap, search)


def _lines_of_b(gap: Gap, search: GapSearch) -> frozenset[object]:
    return frozenset((search.b.line(k).position, search.b.line(k).op) for k in gap.ops_b)


def _reads_a_misplaced_result(first: Gap, gap: Gap, search: GapSearch) -> bool:
    """What was put in suits only some readers, as |x| does for x. Side b reads it here, and side a its operand."""
    operands, ours = ({name for op in each.ops_a for name in search.a.reads[op]} for each in (first, gap))
    theirs = {name for op in gap.ops_b for name in search.b.reads[op]}
    return first.wrong in theirs and first.right not in ours and not (operands & ours) <= search.a.constant


def _may_repeat(cause: Culprit | Rounding, gaps: Sequence[Gap]) -> bool:
    """It is tried in two layers, since the first may be unlike the rest. A slip may have two gaps in each."""
    is_code = isinstance(cause, Culprit) and cause.finding.stage != "weights"
    return is_code and len(gaps) <= (4 if isinstance(cause, Culprit) and cause.finding.pytorch_b else 2)
