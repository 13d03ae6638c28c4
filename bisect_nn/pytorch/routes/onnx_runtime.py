"""The last stage of an export: the search between two runtimes in the file, with the user's line for each finding."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from bisect_nn.backends.spec import REFERENCE
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import NO_LINE, CodeLine, Failure, Finding, Mismatch, Unresolved
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import mismatch_of
from bisect_nn.graph import walk, weights
from bisect_nn.graph.generate import dims_of
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.diagnose.annotations import MENDED_COPY
from bisect_nn.onnx_search.graph_side import GraphSide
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
        # An op that the believed side cannot run has no result there to be paired.
        pairs = search.pair(sample, search.tolerance, side=replace(route.paired, spec=route.judge))  # type: ignore[type-var]
        while pairs.mismatch() and pairs.close_next():  # behind a fault of the export there are no twins yet
            pass
        if isinstance(route.paired, GraphSide) and not any(each.mismatch.failure for each in report.findings):
            search.note_faulty(sample, replace(route.paired, spec=route.spec), f"the file on {route.spec.public}")
        for each in report.findings:
            line = _line_of(_first_node(each, session.graph), session.graph, pairs)
            finding = replace(each, stage="runtime", pytorch=line, exported_from=())
            if each.is_models_fault:
                found.culprits.append(_of_annotations(route, line, each.mismatch).saying(dims=each.dims))
            else:
                found.culprits.append(Culprit(finding, folder=report.out / each.repro if each.repro else None))
    found.noise, found.symptom = found.noise or report.noise, found.symptom or report.symptom
    found.harmless += report.harmless
    found.notes += report.notes
    if doubt := report.unresolved:
        raise Unfinished(replace(doubt, slice=doubt.slice and str(report.out / doubt.slice)))
    if misrun and not report.findings and route.spec.name == route.believed.name:
        raise Stuck(f"{route.spec.public} runs {misrun} wrongly, but the search in the file did not show it")


def stale_annotations(route: "OnnxExport", search: RouteSearch, sample: Sample, mismatch: Mismatch) -> Culprit | None:
    """For a file that the believed side gets right once its annotations are gone."""
    if not isinstance(side := route.paired, GraphSide):
        return None
    bare = replace(side, graph=Graph(without_annotations(side.graph.model), side.graph.folder))
    if mismatch_of(route.a.outputs(sample), bare.outputs(sample), search.tolerance):
        return None
    pairs = search.pair(sample, search.tolerance, side=bare)
    sizes = {entry.name: getattr(pairs.values.get(entry.name), "shape", None) for entry in side.graph.declared.values()}
    stale = (name for name, shape in sizes.items() if shape and not _fits(dims_of(side.graph.declared[name]), shape))
    first = min((side.graph.producer[name] for name in stale if name in side.graph.producer), default=None)
    return _of_annotations(route, _line_of(first, side.graph, pairs), mismatch)


def without_annotations(model: onnx.ModelProto) -> onnx.ModelProto:
    """All of them go, since others may be wrong at other sizes. An output keeps its type and its rank."""
    model = walk.copy_of(model)
    del model.graph.value_info[:]
    for dim in (dim for entry in model.graph.output for dim in entry.type.tensor_type.shape.dim):
        dim.ClearField("dim_value")
    return model


def _fits(declared: Sequence[int | str] | None, shape: Sequence[int]) -> bool:
    return all(not isinstance(dim, int) or dim == size for dim, size in zip(declared or (), shape, strict=False))


def _of_annotations(route: "OnnxExport", line: CodeLine, mismatch: Mismatch) -> Culprit:
    assert not isinstance(route.export, Failure)
    graph, copy = route.export.graph, route.run.staging / MENDED_COPY
    if not copy.exists():
        weights.save(without_annotations(graph.model), graph.folder, copy)
    title = "The file declares shapes for its tensors that hold only at the example's sizes"
    advice = f"Remove those annotations (value_info), as in {MENDED_COPY} in the output folder, or run `bisect-nn fix`."
    proof = "A runtime trusts them. Without them that error is gone."
    return Culprit.at("translation", line, title, mismatch, advice, proof).saying(is_models_fault=True)


class Unfinished(Stuck):
    """The search in the file ended with a doubt, and perhaps with a slice to keep."""

    def __init__(self, doubt: Unresolved) -> None:
        super().__init__(doubt.reason)
        self.doubt = doubt


def _first_node(finding: Finding, graph: Graph) -> int | None:
    node = finding.root or finding.nodes[0 if finding.is_models_fault else -1]
    return next((graph.producer[name] for name in node.outputs if name in graph.producer), None)


def _line_of(first: int | None, graph: Graph, pairs: GapSearch) -> CodeLine:
    """An operator may have become several nodes, and only the last of them has a twin."""
    for k in () if first is None else [first, *graph.descendants([first], graph.operators)]:
        twins = [twin for name in graph.writes[k] for twin in pairs.twins.get(name, ()) if twin in pairs.a.producer]
        if twins and not graph.static.issuperset(graph.writes[k]):
            return pairs.a.line(min(pairs.a.producer[twin] for twin in twins))
    return NO_LINE
