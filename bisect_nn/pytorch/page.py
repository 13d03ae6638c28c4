"""Writes the page of a search on a module, with the lines around each fault and the error along its calls."""

import logging
from textwrap import dedent

from bisect_nn.core.errors import Stopped, Stuck
from bisect_nn.core.results import SIDES, CodeLine, Finding, Report
from bisect_nn.core.side import Side
from bisect_nn.pytorch.host import surveying
from bisect_nn.pytorch.routes.base import ModuleRoute
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.report.document import Picture
from bisect_nn.report.error_chart import error_chart
from bisect_nn.report.summary import describe
from bisect_nn.report.templating import write_document
from bisect_nn.report.text import plain
from bisect_nn.search.drift import drift
from bisect_nn.search.method import RouteSearch
from bisect_nn.workers.child import Failed

log = logging.getLogger(__name__)

LINES_AROUND = 5


def write_page(route: ModuleRoute, search: RouteSearch, report: Report) -> None:
    pictures, chart = [], None
    try:
        pictures = [_source(route, finding) for finding in report.findings]
        chart = _chart(search, report)
    except (Stopped, Stuck, Failed) as reason:
        log.info("the page lacks a picture: %s", reason)
    write_document(route.run.staging / "report.html", describe(report, pictures, chart=chart), report.out)


def _source(route: ModuleRoute, finding: Finding) -> Picture:
    excerpts = []
    places = [finding.pytorch] if finding.pytorch_b == finding.pytorch else [finding.pytorch, finding.pytorch_b]
    for name, place in zip(SIDES, places, strict=False):
        if place and (lines := _lines_around(route.a if name == "a" else route.b, place)):
            code = dedent("\n".join(text.expandtabs(4) for _, text in lines)).split("\n")
            excerpts.append((name, place, [*zip((number for number, _ in lines), code, strict=True)]))
    return Picture("source.html", {"excerpts": excerpts})


def _lines_around(side: Side, place: CodeLine) -> list[tuple[int, str]]:
    if not (isinstance(side, ModuleSide) and place.line):
        return []
    return side.host.call(side.host.timeout, surveying.lines_around, place, LINES_AROUND)


def _chart(search: RouteSearch, report: Report) -> Picture | None:
    shown = search.found.traces
    if shown is None or not report.findings:
        return None
    traces, faults = shown(), [finding.pytorch for finding in report.findings if finding.pytorch]
    if not (points := drift(traces, faults)):
        return None
    errors, places = dict(enumerate(error for _, error in points)), {line.position for line in faults}
    marked = [k for k, (line, _) in enumerate(points) if line.position in places]
    chart = error_chart(len(points), {"line": errors, "dots": errors}, marked, lambda k: plain(points[k][0]))
    return Picture("calls.html", {"chart": chart, "side": traces.name})
