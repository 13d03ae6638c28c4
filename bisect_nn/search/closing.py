"""Closes the gaps between two traces one by one, and keeps those that are causes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import (
    CodeLine,
    Mismatch,
)
from bisect_nn.search.drift import Traces
from bisect_nn.search.explaining import Explainer, Rounding
from bisect_nn.search.filing import Explained, file_gap
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.stages import Culprit, Route

if TYPE_CHECKING:
    from bisect_nn.search.method import RouteSearch

MOST_PLACES = 4


def close_gaps(walk: RouteSearch, search: GapSearch, symptom: Mismatch) -> None:
    route, sample, explained = walk.route, search.sample, Explained()
    if search.mismatch() is None:
        if (whole := route.explain_whole(walk, sample, symptom)) is None:
            raise Stuck(f"each part of {route.noun} is right, and only the whole is not")
        walk.found.culprits.append(whole)
        return
    walk.found.traces = walk.found.traces or partial(Traces, search.a, search.b, route.noun)
    explainer = Explainer(route, search, lambda count: walk.disturbed(sample, count))
    try:
        while search.mismatch():
            gap = search.close_next()
            if first := route.explain_first(gap, search, symptom):
                explained.clear()
                walk.go_on_from(first, sample)
                return
            if gap is None and (last := route.explain_open_end(search, symptom)):
                walk.found.culprits.append(last)
                break
            if gap is None:
                raise Stuck(_lost(route, search))
            file_gap(gap, search, explainer, explained)
    finally:
        late = _settle(walk, search, list(explained.values()))
    if late and (stage := route.stages[-1]).search:
        stage.search(walk, sample, late)


def _settle(
    walk: RouteSearch, search: GapSearch, explained: Sequence[tuple[Culprit | Rounding, list[Gap]]]
) -> CodeLine | None:
    """Keeps the causes. Returns a line that is left to the last stage's own search, if there is one."""
    route, found, is_mended, late = walk.route, walk.found, search.mismatch() is None, None
    causes = sum(isinstance(cause, Culprit) and not cause.is_a_tie for cause, _ in explained)
    for cause, gaps in explained:
        others = [gap for other, theirs in explained if other is not cause for gap in theirs]
        if is_mended and others and not search.is_cause(gaps, others):
            search.reopen(gaps)
            found.notes.append(f"Not a cause: {cause.line} differs too, but the outputs do not show it.")
        elif isinstance(cause, Rounding):
            found.noise = walk.noise_on(search.sample, route.paired, cause) if is_mended else found.noise
        elif cause.stage and cause.stage.search:
            late = late or cause.line
        else:
            lines = [
                line for line in dict.fromkeys(search.a.first_line(gap.ops_a) for gap in gaps[1:]) if line != cause.line
            ]
            lines = lines if route.runs_excerpts else []  # a repeat is put right unseen, and may have been right
            also = [f"also {line}" for line in lines[:MOST_PLACES]]
            also += [f"and {len(lines) - MOST_PLACES} more"] if lines[MOST_PLACES:] else []
            proof = cause.finding.effect.summary or _proof(route, len(gaps), causes, is_mended)
            found.culprits.append(cause.proven(proof).saying(exported_from=tuple(also)))
    return late


def _proof(route: Route, places: int, causes: int, is_mended: bool) -> str:
    how = f"With {route.a.name}'s values put in behind it" + (" each time" if places > 1 else "")
    how += ", and likewise for the other causes" if causes > 1 else ""
    result = "the whole model is right" if is_mended else "the operators behind it are right again"
    return f"{route.noun.capitalize()} is right up to this line. {how}, {result}."


def _lost(route: Route, search: GapSearch) -> str:
    if (first := search.first_in_doubt()) is None:
        return "no operator of the module leads to the output that differs"
    line = search.a.line(first)
    return f"{route.noun} is right up to {line} ({line.short_op}), and no tensor of it stands for what follows"
