"""Looks behind outputs that show little: labels, and tensors that are empty, NaN or one value."""

from dataclasses import replace

from bisect_nn.core.results import RESULT_OF
from bisect_nn.core.store import TENSOR, LazyValue
from bisect_nn.core.tolerance import is_blank, is_float
from bisect_nn.core.trace import Trace
from bisect_nn.search.pairing import GapSearch
from bisect_nn.search.twins import distance, is_same_kind


def can_hide_an_error(value: LazyValue) -> bool:
    return isinstance(value, TENSOR) and (not is_float(value.dtype) or is_blank(value))


def behind_labels(search: GapSearch) -> tuple[list[str], GapSearch | None]:
    """Finds side a's last telling tensors that have no twin, and a search that ends at them and at side b's."""
    a, b, twinned = search.a, search.b, search.twinned()
    unseen = [name for name in _last_telling(a) if name not in twinned]
    # Side b may take its label from an earlier tensor, since a softmax changes no order.
    rivals = [name for name in _last_telling(b) if not search.twins.get(name)]
    ends = {}
    for right in unseen:
        if fitting := [name for name in rivals if is_same_kind(a.values[right], b.values[name])]:
            gaps = {name: distance(a.values[right], b.values[name]) for name in fitting}
            ends[right] = min(gaps, key=gaps.__getitem__)
    ends = {right: name for right, name in ends.items() if _shape(a, right) == _shape(b, name)}
    if not ends:
        return unseen, None
    labels = [RESULT_OF + a.line_of(right).short_op for right in ends]
    a, b = replace(a, outputs=tuple(ends)), replace(b, outputs=tuple(ends.values()))
    return unseen, GapSearch(a, search.side, search.sample, search.tolerance, labels, b)


def _last_telling(trace: Trace) -> list[str]:
    telling = {name for name, value in trace.values.items() if not can_hide_an_error(value)}
    hiding = trace.tensors_before([name for name in trace.outputs if name not in telling], telling)
    before = {name for each in hiding for name in trace.reads[trace.producer[each]]} & telling
    return sorted(before.intersection(trace.producer) - trace.constant)


def _shape(trace: Trace, name: str) -> object:
    return getattr(trace.values[name], "shape", None)
