"""Builds the `Report` from the ledgers and the findings, and writes its files."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.core.errors import listing
from bisect_nn.core.results import Harmless, Report, Unresolved, Verdict
from bisect_nn.core.store import LazyValue
from bisect_nn.environments.machine import environment
from bisect_nn.graph import ops, weights
from bisect_nn.graph.sizes import open_dims
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.locate.ledger import Ledger, verdict_of
from bisect_nn.onnx_search.probe.pair import Outcome
from bisect_nn.onnx_search.session import Session
from bisect_nn.report.bisect_page import ErrorSeries, FindingPicture, write_page
from bisect_nn.report.files import write_json
from bisect_nn.search.verdict import exit_code_of

if TYPE_CHECKING:
    from bisect_nn.onnx_search.findings import Verified

SORTED_COPY = "sorted.onnx"


def write_report(
    session: Session, ledgers: Sequence[Ledger], found: Sequence["Verified"], is_part_of_a_fix: bool = False
) -> Report:
    staging, out = session.run.staging, session.run.out
    verdict = verdict_of(ledgers)
    # The sample that the verdict rests on.
    telling = next((k for k, ledger in enumerate(ledgers) if verdict_of([ledger]) == verdict), 0)
    ledger, sample = ledgers[telling], session.rounds[telling].sample
    session.sample = sample
    unresolved = _save_open_slice(ledgers, staging)
    harmless = sorted(ledger.harmless, key=lambda each: each.position)
    report = Report(
        verdict=verdict,
        exit_code=exit_code_of(verdict, session.pair.tolerance),
        model=session.name,
        nodes=len(session.graph.nodes),
        backends=session.backends,
        inputs=sample.source,
        tolerance=str(session.pair.tolerance),
        strategy=session.settings.strategy,
        symptom=ledger.symptom.mismatch if ledger.symptom and verdict != "agree" else None,
        findings=tuple(each.finding for each in found),
        harmless=tuple(
            Harmless(m.kind, each.nodes, m, each.effect) for each in harmless if (m := each.outcome.mismatch)
        ),
        noise=ledger.noise,
        unresolved=unresolved,
        rest_agrees=unresolved is None,
        notes=(*sample.notes, *session.notes, *_notes(session, ledger, found, verdict)),
        compiles=session.compiles,
        seconds=session.run.seconds,
        steps=tuple(session.progress.steps),
        environment=environment(),
        out=out,
        warnings=(*_hand_over_sorted_copy(session, staging, out), *_clashes(session)),
        tried=tuple(session.tried),
        subject=session.digest if found and session.subject.files else "",
        is_part_of_a_fix=is_part_of_a_fix,
        is_narrow=ops.is_narrow(session.graph.model),
    )
    write_json(staging / "report.json", report)
    causes = [(each.diagnosis.cause, each.diagnosis.evidence.original) for each in found]
    shown = [
        FindingPicture(cause.position[: 1 if cause.nodes[0].inside else None], _worst(outcome))
        for cause, outcome in causes
    ]
    series = [ErrorSeries(scan.spec.public, scan.local, scan.accumulated) for scan in reversed(ledger.scans)]
    write_page(staging / "report.html", report, session.graph, series, shown)
    if session.runner.log.exists():
        shutil.copyfile(session.runner.log, staging / "backends.log")
    return report


def _worst(outcome: Outcome) -> tuple[LazyValue, LazyValue] | None:
    difference = outcome.mismatch and outcome.mismatch.difference
    if not difference or not outcome.differing or difference.kind not in ("values", "nonfinite"):
        return None
    return outcome.differing[0][difference.tensor], outcome.differing[1][difference.tensor]


def _save_open_slice(ledgers: Sequence[Ledger], staging: Path) -> Unresolved | None:
    for ledger in ledgers:
        if doubt := ledger.doubt:
            failing, symptom = doubt.failing, ledger.symptom
            if failing is None and symptom and not symptom.agrees and not ledger.causes:
                failing = ledger.graph.describe(ledger.graph.operators), symptom.case
            if failing is None:
                return Unresolved(doubt.reason)
            from bisect_nn.onnx_search.repro.folder import write_case

            write_case(staging / "unresolved", failing[1], None)
            return Unresolved(doubt.reason, failing[0], "unresolved")
    return None


def _hand_over_sorted_copy(session: Session, staging: Path, out: Path) -> Iterator[str]:
    if session.refuse_the_file:
        weights.save(whole(session.graph, session.sample.feeds).model, session.graph.folder, staging / SORTED_COPY)
    for spec in session.refuse_the_file:
        yield (
            f"{spec.public} refuses your file as it is, because its nodes are not in topological order. "
            f"All that follows is about the sorted copy, {out / SORTED_COPY}. Use that one."
        )


def _clashes(session: Session) -> Iterator[str]:
    for clash in dict.fromkeys(sample.clash for sample in session.samples if sample.clash):
        yield f"{clash} The model runs all the same, so they were taken for two dims. Check the inputs."


def _notes(session: Session, ledger: Ledger, found: Sequence["Verified"], verdict: Verdict) -> Iterator[str]:
    graph = session.graph
    yield from session.untested
    if not graph.was_sorted and not session.refuse_the_file:
        yield "The model's nodes were not in topological order, and were sorted."
    if graph.random and ledger.symptom and not ledger.symptom.agrees:
        random = listing(dict.fromkeys(graph.nodes[i].op_type for i in sorted(graph.random)))
        yield f"The model has random ops ({random}). Both sides were given the same draw."
    if ledger.blank_outputs:
        blank = listing(ledger.blank_outputs, most=4)
        yield f"On these inputs {blank} can show little: empty, NaN or one value. The tensors before were compared too."
    resized = [tried for tried in session.tried if tried.dims != "symbolic"][1:]
    if verdict in ("agree", "noise") and open_dims(graph, session.sample) and not resized:
        is_tuned = session.pair.a.is_tuned or session.pair.b.is_tuned
        why = "tuning records hold for these sizes only" if is_tuned else "the model refused all that were tried"
        yield f"No other sizes of the dynamic dims were compared: {why}."
    if len(session.samples) > 1 and verdict == "agree":
        yield f"All {len(session.samples)} samples agree."
    if verdict == "diverges" and (reason := session.scope.stop_reason):
        are_final = all(each.finding.fingerprint_is_final for each in found)
        unsure = "" if are_final else ", and their fingerprints not final"
        yield f"The repros may not be fully shrunk{unsure}: {reason}."
