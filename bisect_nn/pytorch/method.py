"""Opens a search on a PyTorch module, and writes its report."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from bisect_nn.backends.spec import parse_spec
from bisect_nn.core.errors import Stopped, Stuck, UsageError
from bisect_nn.core.files import require_content
from bisect_nn.core.results import (
    BackendInfo,
    Effect,
    Finding,
    Harmless,
    Report,
    Retained,
    SideName,
    StageName,
    Unresolved,
    Verdict,
)
from bisect_nn.core.scope import overtime
from bisect_nn.core.store import fetch_tensor
from bisect_nn.environments.machine import environment
from bisect_nn.graph.inputs import input_files
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.pytorch import repro, runtime_stage
from bisect_nn.pytorch.faults import Fault, place
from bisect_nn.pytorch.inquiry import Inquiry
from bisect_nn.pytorch.request import Request
from bisect_nn.pytorch.routes import OnnxRoute, is_direct
from bisect_nn.pytorch.source import Function, Given, hosting, users_python
from bisect_nn.report.bisect_page import write_page
from bisect_nn.report.files import write_json
from bisect_nn.run import Run

MOST_PLACES = 4
OTHER_INPUTS = "other-inputs.npz"
_ALWAYS_WALKED: tuple[StageName, ...] = ("capture", "translation", "optimiser", "runtime")


def bisect_module(run: Run, request: Request) -> Report:
    """Writes the report and the repros into the run's staging folder."""
    with inquiring(run, request) as inquiry:
        report = concluded(inquiry, request)
    write_json(run.staging / "report.json", report)
    write_page(run.staging / "report.html", report)
    return report


@contextmanager
def inquiring(run: Run, request: Request) -> Iterator[Inquiry]:
    """The module stays loaded inside it."""
    side, file = parse_spec(run.settings.b), Path(request.onnx) if request.onnx else None
    source: Function | Given
    if request.is_function:
        source = Function.parse(str(request.model), users_python(run.settings.python, side))
    else:
        source = Given(request.model, request.inputs, request.export_options)
    if file and is_direct(side):
        raise UsageError(f"{side.public} takes the module without ONNX. Leave out --onnx, or frontend=torch.")
    if file:
        require_content(file, "model")
    run.protect([*input_files([file], request.files), *input_files([], request.b_inputs), *side.input_files])
    run.progress.update("load")
    if not is_direct(side):
        run.runner.pool.warm([side, Believed.beside([side]).spec])
    try:
        with hosting(source, run.runner.scratch, run.runner.log, run.settings.timeout) as host:
            yield Inquiry(run, host, side, file)
    except Stopped:  # before the module was loaded, so there is nothing to report
        if run.scope.was_interrupted:
            raise KeyboardInterrupt from None
        raise UsageError("The budget ran out while the module was loading. Give a larger --budget.") from None
    finally:
        if run.runner.log.exists():
            shutil.copyfile(run.runner.log, run.staging / "backends.log")


def builds_of(inquiry: Inquiry) -> dict[SideName, BackendInfo]:
    side = inquiry.side
    version = inquiry.host.compiler_version(side) if is_direct(side) else inquiry.run.runner.version(side)
    return {
        "a": BackendInfo("pytorch", "pytorch", inquiry.description.version),
        "b": BackendInfo(side.name, side.public, version),
    }


def concluded(inquiry: Inquiry, request: Request) -> Report:
    """Writes the repros into the run's staging folder."""
    run, side, answer, builds = inquiry.run, inquiry.side, inquiry.answer, builds_of(inquiry)
    try:
        inquiry.carry_out(request.files, request.shapes, request.b_inputs)
    except (Stopped, Stuck) as reason:
        answer.doubt = str(reason)
    dims = answer.inputs.dims or None if answer.inputs else None
    findings = [_finding(fault, run, f"finding-{k}", builds) for k, fault in enumerate(answer.faults, 1)]
    unresolved, harmless = Unresolved(answer.doubt) if answer.doubt else None, tuple[Harmless, ...]()
    notes = [*(answer.inputs.notes if answer.inputs else ()), *answer.notes]
    if answer.inputs and answer.inputs.is_made_up and (answer.faults or answer.in_runtime or answer.doubt):
        arrays = {name: fetch_tensor(value) for name, value in answer.inputs.feeds.items()}
        np.savez(run.staging / OTHER_INPUTS, allow_pickle=False, **arrays)
        notes.append(f"The given inputs agree. It shows on other values, which are in {OTHER_INPUTS} by the report.")
    if (inner := answer.runtime) is not None:
        findings += runtime_stage.move_files(inner, run.staging, len(findings) + 1)
        unresolved, harmless, notes = inner.unresolved or unresolved, inner.harmless, [*notes, *inner.notes]
    findings = [each if each.stage == "input" else replace(each, dims=each.dims or dims) for each in findings]
    verdict: Verdict = (
        "diverges" if findings else "unresolved" if answer.doubt else "noise" if answer.noise else "agree"
    )

    counts = run.runner.compiles.copy()
    return Report(
        verdict=verdict,
        exit_code={"agree": 0, "noise": int(inquiry.tolerance.is_users), "diverges": 1, "unresolved": 3}[verdict],
        model=Path(request.model).name if request.is_function else inquiry.description.name,
        nodes=len(inquiry.route.graph.nodes) if isinstance(inquiry.route, OnnxRoute) else 0,
        backends=builds,
        inputs=answer.inputs.source if answer.inputs else "the example",
        tolerance=str(inquiry.tolerance),
        strategy=run.settings.strategy,
        symptom=None if verdict == "agree" else answer.symptom,
        findings=tuple(findings),
        harmless=harmless,
        noise=answer.noise if verdict == "noise" else None,
        unresolved=unresolved,
        rest_agrees=unresolved is None,
        notes=tuple(notes),
        compiles={"a": 0, "b": counts[side], "other": sum(counts.values()) - counts[side]},
        seconds=run.seconds,
        steps=tuple(run.progress.steps),
        environment=environment(),
        out=run.out,
        tried=tuple(answer.tried),
        stages=_stages(findings, unresolved is None, is_direct(side)),
    )


def _stages(findings: list[Finding], is_settled: bool, direct: bool) -> dict[str, str]:
    found = {finding.stage for finding in findings}
    walked = [stage for stage in _ALWAYS_WALKED if stage != "optimiser" or not direct]
    shown = [stage for stage in get_args(StageName) if stage in found or stage in walked]
    return {stage: "differs" if stage in found else "agrees" if is_settled else "not settled" for stage in shown}


def _finding(fault: Fault, run: Run, name: str, builds: Mapping[SideName, BackendInfo]) -> Finding:
    written = None
    if fault.trial:
        run.progress.update("verify the repro")
        with suppress(Stopped, Stuck), overtime():
            written = repro.write_script(fault, run.staging / name)
        if written is None:
            shutil.rmtree(run.staging / name, ignore_errors=True)
    also = [f"also {place(line)}" for line in fault.also[:MOST_PLACES]]
    also += [f"and {len(fault.also) - MOST_PLACES} more"] * (len(fault.also) > MOST_PLACES)
    finding = Finding(
        kind=fault.mismatch.kind,
        title=fault.title,
        nodes=(),
        places=(),
        mismatch=fault.mismatch,
        effect=Effect(True, fault.proof),
        blame="b",
        votes=(),
        origin="optimiser" if fault.stage in ("optimiser", "runtime") else "unknown",
        passes=fault.passes,
        workaround=fault.advice,
        precision_loss=None,
        rounding_sized=False,
        notes=(*fault.notes, *["No script could be made that shows it alone."] * bool(fault.trial and not written)),
        fingerprint=_fingerprint(fault, builds["b"].name),
        repro=name if written else None,
        repro_elements=written.elements if written else 0,
        shrunk=False,
        retained=written.retained if written else Retained((), (), (), False),
        exported_from=tuple(also),
        stage=fault.stage,
        pytorch=fault.line,
    )
    if written:
        repro.write_issue(fault, finding, written, run.staging / name, builds)
    return finding


def _fingerprint(fault: Fault, side: str) -> str:
    """A tool's bug has the same one in any model. A fault in the user's code goes by its line's text."""
    trial = fault.trial
    tool = (side if is_direct(trial.side) else trial.options["dynamo"]) if trial else fault.line.code or fault.title
    parts = ["pytorch", fault.stage, tool, fault.passes or fault.line.op, bool(fault.mismatch.failure)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
