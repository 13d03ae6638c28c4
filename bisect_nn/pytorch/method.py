"""Opens a search on a PyTorch module, and writes its report."""

import shutil
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import CannotRun, Stopped, Stuck, UsageError, without_local_paths
from bisect_nn.core.results import Finding, Report, StageName, Unresolved
from bisect_nn.core.settings import PYTORCH_SIDE
from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.environments.machine import environment
from bisect_nn.graph.inputs import input_files
from bisect_nn.pytorch.host import Function, Given, Host, users_python
from bisect_nn.pytorch.input_stage import faults_in
from bisect_nn.pytorch.inputs import given_samples
from bisect_nn.pytorch.messages import Bits
from bisect_nn.pytorch.page import write_page
from bisect_nn.pytorch.repro import ReproWriter
from bisect_nn.pytorch.request import Request, is_pytorch_side
from bisect_nn.pytorch.routes.base import ModuleRoute
from bisect_nn.pytorch.routes.combined import Combined
from bisect_nn.pytorch.routes.compile import Compile
from bisect_nn.pytorch.routes.fewer_bits import FewerBits, bits_of
from bisect_nn.pytorch.routes.onnx_runtime import Unfinished
from bisect_nn.pytorch.routes.port import Port
from bisect_nn.pytorch.routes.table import parse_side, route_to
from bisect_nn.pytorch.second_module import begin_to_load, host_of
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.report.files import write_json
from bisect_nn.run import Run
from bisect_nn.search.fingerprint import fingerprint_from
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.stages import Culprit
from bisect_nn.search.verdict import exit_code_of

OTHER_INPUTS = "other-inputs.npz"


def bisect_module(run: Run, request: Request) -> Report:
    """Writes the report and the repros into the run's staging folder."""
    with opened(run, request) as route:
        report = report_of(route, search := searched(route, request), request)
        write_page(route, search, report)
    write_json(run.staging / "report.json", report)
    return report


@contextmanager
def opened(run: Run, request: Request) -> Iterator[ModuleRoute]:
    """Loads the module, and gives the route to side b."""
    spec, file = parse_side(run.settings.b), Path(request.onnx) if request.onnx else None
    source: Function | Given
    if request.is_function:
        source = Function.parse(str(request.model), users_python(run.settings.python, spec))
    else:
        source = Given(request.model, request.inputs, request.export_options)
    own = parse_side(run.settings.a if is_pytorch_side(run.settings.a) else PYTORCH_SIDE)
    route_to(spec, own).prepare(spec, run, file)
    run.protect([*input_files([file], request.files), *input_files([], request.b_inputs), *spec.input_files])
    run.progress.update("load")
    try:
        with ExitStack() as stack:
            stack.callback((host := Host(source, run.runner.scratch, run.runner.log, run.settings.timeout)).close_all)
            for each in (own, spec) if spec.name == PYTORCH_SIDE else ():
                begin_to_load(host, each, run.scope)
            a = ModuleSide(host)
            if request.has_default_side and not file and a.description.is_compiled:
                spec = parse_side(f"{PYTORCH_SIDE}:compile=own")
            kind = route_to(spec, own)
            a = kind.side_a(replace(a, host=host_of(host, own, run.scope)[0]), run.settings.grad)
            a.require_to_run(a.example)
            route = _route_between(a, own, spec, run) if spec.name == PYTORCH_SIDE else kind(a, spec, run, file)
            route.spec_a = own.public
            _ = route.builds  # which refuses a side that is not installed
            yield route
    except Stopped:  # before the module was loaded, so there is nothing to report
        if run.scope.was_interrupted:
            raise KeyboardInterrupt from None
        raise UsageError("The budget ran out while the module was loading. Give a larger --budget.") from None
    finally:
        if run.runner.log.exists():
            shutil.copyfile(run.runner.log, run.staging / "backends.log")


def _route_between(a: ModuleSide, own: Spec, spec: Spec, run: Run) -> ModuleRoute:
    """For two sides `pytorch`. `a` holds the code of side a."""
    differing = {key for key, _ in {*own.items} ^ {*spec.items}}
    kind = route_to(spec.with_options(dict.fromkeys(differing, "")))
    if differing <= {option.key for option in kind.options} and differing.isdisjoint(own.options):
        if kind is Compile:
            return kind(a.changed(bits=bits_of(own)), spec, run)
        hosts = a.host, host_of(a.host.first, spec, run.scope)[0]
        is_in_float32 = bits_of(own) == Bits() and not any(ModuleSide(each).description.narrow for each in hosts)
        if kind not in (FewerBits, Port) or (is_in_float32 and not Compile.takes(own)):
            return kind(a, spec, run)
    return Combined(a, (own, spec), run)


def searched(route: ModuleRoute, request: Request, seed: int | None = None, locates: bool = True) -> RouteSearch:
    """Runs the search as far as it gets. What stops it is its doubt."""
    settings = route.run.settings
    tolerance = Tolerance(settings.rtol, settings.atol)
    search = RouteSearch(route, tolerance, settings.seed if seed is None else seed, route.run.progress, locates)
    found, a, is_under_way = search.found, route.a, False
    try:
        samples = given_samples(a.example.feeds, route.namings, route.axes, request.files, request.shapes)
        for sample in samples:
            a.require_to_run(sample)
        for each in faults_in(request.b_inputs, samples[0], route, tolerance) if request.b_inputs is not None else ():
            if isinstance(each, str):
                found.notes.append(each)
            else:
                found.symptom = found.symptom or each.finding.mismatch
                found.culprits.append(each)
        is_under_way = bool(route.b)  # which refuses a given file that does not fit the module
        search.run(samples)
        if a.description.trains and not found.symptom and not route.is_a_module:
            found.notes.append("The module is in training mode. That made no difference to this comparison.")
    except (Stopped, Stuck) as reason:
        found.doubt = reason.doubt if isinstance(reason, Unfinished) else Unresolved(str(reason))
    except Exception as error:
        if not is_under_way or (isinstance(error, CannotRun | OSError) and not found.culprits):
            raise
        found.doubt = Unresolved(_own_error(route.run, error))
    found.notes[:0] = route.notes
    return search


def _own_error(run: Run, error: Exception) -> str:
    """Keeps the traceback of an error that is not the user's, and returns a reason to show."""
    with run.runner.log.open("a", encoding="utf-8") as log:
        traceback.print_exception(error, file=log)
    said = without_local_paths(f"{type(error).__name__}: {error}")
    return f"bisect-nn itself failed, through no fault of yours ({said}). Please report it, with backends.log"


def report_of(route: ModuleRoute, search: RouteSearch, request: Request) -> Report:
    """Writes the repros into the run's staging folder."""
    run, found, sample = route.run, search.found, search.found.sample
    # Those that the search in a file has made come last.
    culprits = sorted(found.culprits, key=lambda culprit: bool(culprit.finding.nodes))
    findings = [_finished(each, route, run.staging / f"finding-{k}") for k, each in enumerate(culprits, 1)]
    dims, call = sample.dims if sample else None, len(sample.earlier) + 1 if sample and route.is_a_module else None
    findings = [
        each
        if each.stage == "input"
        else replace(each, dims=dims if each.dims is None else each.dims or None, call=call)
        for each in findings
    ]
    notes, doubt = [*(sample.notes if sample else ()), *found.notes], found.doubt
    if sample and sample.is_made_up and (findings or doubt):
        np.savez(
            run.staging / OTHER_INPUTS,
            allow_pickle=False,
            **{name: fetch_tensor(each) for name, each in sample.feeds.items()},
        )
        notes.append(f"The given inputs agree. It shows on others, which are in {OTHER_INPUTS} by the report.")
    if doubt and doubt.slice:
        doubt = replace(doubt, slice=Path(shutil.move(doubt.slice, run.staging)).name)
    counts = run.runner.compiles.copy()
    return Report(
        verdict=found.verdict,
        exit_code=exit_code_of(found.verdict, search.tolerance),
        model=Path(request.model).name if request.is_function else route.a.description.name,
        nodes=route.nodes,
        backends=route.builds,
        inputs=sample.source if sample else "the example",
        tolerance=str(search.tolerance),
        strategy=run.settings.strategy,
        symptom=None if found.verdict == "agree" else found.symptom,
        findings=tuple(findings),
        harmless=tuple(found.harmless),
        noise=found.noise if found.verdict == "noise" else None,
        unresolved=doubt,
        rest_agrees=doubt is None,
        notes=tuple(notes),
        compiles={"a": 0, "b": route.compiles(), "other": sum(counts.values()) - counts[route.spec]},
        seconds=run.seconds,
        steps=tuple(run.progress.steps),
        environment=environment(),
        out=run.out,
        tried=tuple(found.tried),
        ranges=found.ranges,
        stages=_stages(route, findings, doubt is None),
    )


def _stages(route: ModuleRoute, findings: list[Finding], is_settled: bool) -> dict[str, str]:
    at_fault, others = {finding.stage for finding in findings}, "agrees" if is_settled else "not settled"
    shown = at_fault | route.stage_names
    return {stage: "differs" if stage in at_fault else others for stage in get_args(StageName) if stage in shown}


def _finished(culprit: Culprit, route: ModuleRoute, folder: Path) -> Finding:
    route = culprit.via if isinstance(culprit.via, ModuleRoute) else route
    if culprit.finding.fingerprint:
        return replace(
            culprit.finding, repro=Path(shutil.move(culprit.folder, folder)).name if culprit.folder else None
        )
    culprit = culprit.saying(fingerprint=_fingerprint(culprit, route))
    if culprit.excerpt is None:
        return culprit.finding
    route.run.progress.update("shrink and verify")
    try:
        if finding := ReproWriter(route, culprit, folder).write(route.builds, route.run.settings.shrink):
            return finding
    except (Stopped, Stuck):
        pass
    except Exception as error:
        culprit = culprit.saying(notes=(*culprit.finding.notes, f"{_own_error(route.run, error)}."))
    shutil.rmtree(folder, ignore_errors=True)
    return replace(culprit.finding, notes=(*culprit.finding.notes, "No script could be made that shows it alone."))


def _fingerprint(culprit: Culprit, route: ModuleRoute) -> str:
    """A tool's bug has the same one in any model. A fault in the user's code goes by its line's text."""
    finding, side = culprit.finding, culprit.excerpt and culprit.excerpt.side
    code = (finding.pytorch_b or culprit.line).code
    tool = route.tool_of(side) if isinstance(side, ModuleSide) else code or finding.title
    parts = ["pytorch", finding.stage, tool, finding.passes or culprit.line.op, bool(finding.mismatch.failure)]
    return fingerprint_from(parts, parts)
