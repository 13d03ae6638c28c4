"""`fix`: search, change the model until it is right on both sides, and write it beside the search's output."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from bisect_nn.commands.fix import output
from bisect_nn.commands.fix.earlier_search import copy_its_files, earlier_search
from bisect_nn.commands.fix.patch import Plan
from bisect_nn.commands.fix.repair import Repair, repaired
from bisect_nn.commands.fix.results import EXIT_CODES, Fix, FixReport
from bisect_nn.commands.fix.searching import FirstSearch
from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.interface import setting
from bisect_nn.core.results import SIDES, Finding, Report, SideName
from bisect_nn.core.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.core.shapes import ShapesArgument
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.graph.sizes import pinning_flag
from bisect_nn.onnx_search.conclusion import write_report
from bisect_nn.onnx_search.findings import make_findings
from bisect_nn.onnx_search.method import search_samples
from bisect_nn.onnx_search.prefetch import prefetch
from bisect_nn.onnx_search.session import ModelArgument, Session
from bisect_nn.pytorch.request import Request
from bisect_nn.report import text
from bisect_nn.report.folder import BISECT_NAMES
from bisect_nn.run import Listener, PathArgument, open_run


def fix(
    model: ModelArgument | Any,
    a: str | None = None,
    b: str | None = None,
    inputs: InputsArgument | Any = None,
    *,
    onnx: PathArgument | None = None,
    b_inputs: InputsArgument = None,
    export_options: Mapping[str, Any] | None = None,
    grad: bool = False,
    shapes: ShapesArgument = None,
    python: str | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    strategy: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    budget: float | None = None,
    jobs: int | None = None,
    shrink: bool = True,
    keep: SideName | None = None,
    out: PathArgument | None = None,
    progress: Listener | None = None,
) -> FixReport:
    """Find why `model` differs between `a` and `b`, and write a model that avoids it. The arguments are the flags.

    `model` may be a PyTorch module, as for `bisect`. The result is then one ONNX model that matches it.

    The result is the search's `Report` with a `fix`, whose `parts` name files in `out`. Raises UsageError for bad
    input. After Ctrl-C the results so far are saved before KeyboardInterrupt goes on.
    """
    if keep not in (None, *SIDES):
        raise UsageError(f"--keep is {keep!r}. Give a or b.")
    request = Request(model, inputs, shapes, onnx, b_inputs, export_options, b is None)
    settings = Settings(*request.sides(a, b), seed, rtol, atol, strategy, timeout, budget, shrink, python, jobs, grad)
    with open_run(settings, out, (*BISECT_NAMES, output.PAGE), progress) as run:
        if request.is_pytorch:
            from bisect_nn.commands.fix.from_module import fix_module

            return run.finish(fix_module(run, request, search_and_fix))
        return run.finish(search_and_fix(Session.load(run, model, inputs, shapes), keep))


def search_and_fix(session: Session, keep: SideName | None = None) -> FixReport:
    staging = session.run.staging
    found, repair = _search_and_repair(session, keep)
    made = _make(session, found, repair, staging)
    report = replace(
        FixReport(**{field.name: getattr(found, field.name) for field in fields(Report)}, fix=made),
        exit_code=EXIT_CODES[made.status],
        compiles=session.compiles,
        seconds=session.run.seconds,
    )
    output.write_report(staging, report)
    if session.runner.log.exists():
        shutil.copyfile(session.runner.log, staging / "backends.log")
    return report


def _search_and_repair(session: Session, keep: SideName | None) -> tuple[Report, Repair | None]:
    staging = session.run.staging
    if (found := earlier_search(session)) is not None:
        repair = repaired(session, found, keep)
        if not repair.has_lost_a_fault:
            copy_its_files(found, staging)
            return found, repair
    with prefetch(session) as guesser:
        ledgers = search_samples(session, FirstSearch(session, guesser), beyond=True)
    found = write_report(session, ledgers, make_findings(session, ledgers, staging, ()), is_part_of_a_fix=True)
    return found, repaired(session, found, keep) if found.findings else None


def _make(session: Session, found: Report, repair: Repair | None, staging: Path) -> Fix:
    if repair is None:
        return Fix("unresolved" if found.verdict == "unresolved" else "not_needed")
    options = tuple(
        f"With no change to the model, the slice of finding {k} agrees with {finding.workaround}"
        for k, finding in enumerate(found.findings, 1)
        if finding.workaround
    )
    plan, pieces, graph = repair.tried, repair.pieces, session.graph
    if plan is None:
        return Fix("failed", options=options, uncured=tuple(repair.uncured))
    is_one_size = repair.proof is not None and plan.pins != repair.pinned_by_user
    # What was not proven as the user will run it must not be mistaken for a fixed model.
    folder = staging / ("one-size" if is_one_size else "fixed" if repair.proof else "unproven")
    is_external = not graph.folder.is_relative_to(session.runner.scratch)
    pair = repair.pair.symbolic if repair.proof and repair.proof.compiled_once else None
    return Fix(
        "partial" if repair.proof is None or is_one_size else "split" if len(pieces) > 1 else "fixed",
        parts=output.write_parts(folder, pieces, plan.graph.folder, is_external),
        changes=plan.changes,
        pinned={dim.label: dim.size for dim in sorted(plan.pins)},
        accept_with=pinning_flag(graph, session.samples[0]) if is_one_size else None,
        script=output.write_runner(folder, pieces, graph.outputs, pair or repair.pair) if pieces[1:] else None,
        proof=repair.proof,
        options=options,
        uncured=tuple(repair.uncured),
        notes=(*dict.fromkeys(plan.notes), *_notes(session, repair.hidden, plan)),
    )


def _notes(session: Session, hidden: Sequence[Finding], plan: Plan) -> Iterator[str]:
    changed = {node for change in plan.changes for node in change.nodes}
    for finding in {each.fingerprint: each for each in hidden}.values():
        if left := [text.node_label(place[-1]) for place in finding.places if changed.isdisjoint(place)]:
            yield (
                f"{finding.title}, at {listing(left)}. No rewrite cures that, and it is left as it is, since no output "
                f"showed it. Other inputs may: give them as {setting('inputs')}."
            )
    given, now = (graph.model.graph.input for graph in (session.graph, plan.graph))
    if any(old != new for old, new in zip(given, now, strict=False)):
        yield "Open dims that had no name, or a sum for a name, now have plain names, which compilers need."
