"""The last stage: the search between two runtimes in the exported file, with the user's line for each finding."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from bisect_nn.backends.spec import Spec
from bisect_nn.core.results import Finding, PyTorchLine, Report
from bisect_nn.graph.inputs import Sample
from bisect_nn.onnx_search.method import find_faults
from bisect_nn.onnx_search.session import Session, Subject
from bisect_nn.pytorch.faults import NO_LINE
from bisect_nn.pytorch.gaps import GapSearch
from bisect_nn.pytorch.routes import OnnxRoute
from bisect_nn.pytorch.samples import ModuleInputs
from bisect_nn.run import Run


def search(run: Run, route: OnnxRoute, sample: ModuleInputs, believed: Spec) -> Report:
    """Its files are in the report's `out`, and are not published."""
    return find_faults(session_on(run, route, sample, believed, Path(tempfile.mkdtemp(dir=run.runner.scratch))))


def session_on(run: Run, route: OnnxRoute, sample: ModuleInputs, believed: Spec, staging: Path) -> Session:
    inner = replace(run, settings=replace(run.settings, python=None, a=str(believed)), staging=staging, folder=None)
    subject = Subject(route.file.name, route.graph, (Sample(route.feeds(sample.feeds), sample.source, ()),))
    return Session(inner, subject)


def with_lines(report: Report, search: GapSearch) -> Report:
    while search.mismatch() and search.close_next():  # behind a fault of the export there are no twins yet
        pass
    found = (
        replace(each, stage="runtime", pytorch=_line_of(each, search), exported_from=()) for each in report.findings
    )
    return replace(report, findings=tuple(found))


def _line_of(finding: Finding, search: GapSearch) -> PyTorchLine:
    """An operator may have become several nodes, and only the last of them has a twin."""
    graph, eager, node = search.program.graph, search.eager, finding.root or finding.nodes[-1]
    first = next((graph.producer[name] for name in node.outputs if name in graph.producer), None)
    for k in () if first is None else [first, *graph.descendants([first], graph.operators)]:
        twins = [
            twin for name in graph.writes[k] for twin in search.twins.get(name, ()) if twin in eager.graph.producer
        ]
        if twins and not set(graph.writes[k]) <= graph.static:
            return eager.line(min(eager.graph.producer[twin] for twin in twins))
    return NO_LINE


def move_files(report: Report, staging: Path, first_number: int) -> list[Finding]:
    """Its findings, numbered behind those of the earlier stages."""
    moved = []
    for number, finding in enumerate(report.findings, first_number):
        if finding.repro:
            shutil.move(report.out / finding.repro, staging / f"finding-{number}")
        moved.append(replace(finding, repro=finding.repro and f"finding-{number}"))
    if report.unresolved and report.unresolved.slice:
        shutil.move(report.out / report.unresolved.slice, staging / report.unresolved.slice)
    return moved
