"""The last stage of an export: the search between two runtimes in the file, with the user's line for each finding."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.backends.spec import REFERENCE
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import NO_LINE, CodeLine, Failure, Finding, Unresolved
from bisect_nn.core.sample import Sample
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.method import find_faults
from bisect_nn.onnx_search.session import GivenModel, Session
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.pairing import GapSearch
from bisect_nn.search.stages import Culprit

if TYPE_CHECKING:
    from bisect_nn.pytorch.routes.onnx_export import OnnxExport


def session_on(route: "OnnxExport", sample: Sample) -> Session:
    """Opens a search in the exported file. What it writes is not published."""
    run, file = route.run, route.export
    assert not isinstance(file, Failure)
    settings, staging = (
        replace(run.settings, python=None, a=str(route.judge)),
        Path(tempfile.mkdtemp(dir=run.runner.scratch)),
    )
    pinned = frozenset(name for name, own in file.arguments.items() if own in sample.pinned)
    subject = GivenModel(
        file.exported.file.name, file.graph, (Sample(file.feeds(sample), sample.source, pinned=pinned),)
    )
    return Session(replace(run, settings=settings, staging=staging, folder=None), subject)


def search_the_file(route: "OnnxExport", search: RouteSearch, sample: Sample, misrun: CodeLine | None) -> None:
    """`misrun` is a line that the believed side itself runs wrongly, so that ONNX's evaluator has to judge."""
    route.judge, found = REFERENCE if misrun else route.believed, search.found
    session = session_on(route, sample)
    report = find_faults(session)
    if report.findings:
        pairs = search.pair(sample, search.tolerance)
        while pairs.mismatch() and pairs.close_next():  # behind a fault of the export there are no twins yet
            pass
        for each in report.findings:
            finding = replace(each, stage="runtime", pytorch=_line_of(each, session.graph, pairs), exported_from=())
            found.culprits.append(Culprit(finding, folder=report.out / each.repro if each.repro else None))
    found.noise, found.symptom = found.noise or report.noise, found.symptom or report.symptom
    found.harmless += report.harmless
    found.notes += report.notes
    if doubt := report.unresolved:
        raise Unfinished(replace(doubt, slice=doubt.slice and str(report.out / doubt.slice)))
    if misrun and not report.findings and route.spec.name == route.believed.name:
        raise Stuck(f"{route.spec.public} runs {misrun} wrongly, but the search in the file did not show it")


class Unfinished(Stuck):
    """The search in the file ended with a doubt, and perhaps with a slice to keep."""

    def __init__(self, doubt: Unresolved) -> None:
        super().__init__(doubt.reason)
        self.doubt = doubt


def _line_of(finding: Finding, graph: Graph, pairs: GapSearch) -> CodeLine:
    """An operator may have become several nodes, and only the last of them has a twin."""
    node = finding.root or finding.nodes[-1]
    first = next((graph.producer[name] for name in node.outputs if name in graph.producer), None)
    for k in () if first is None else [first, *graph.descendants([first], graph.operators)]:
        twins = [twin for name in graph.writes[k] for twin in pairs.twins.get(name, ()) if twin in pairs.a.producer]
        if twins and not graph.static.issuperset(graph.writes[k]):
            return pairs.a.line(min(pairs.a.producer[twin] for twin in twins))
    return NO_LINE
