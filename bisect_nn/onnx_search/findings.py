"""Turns each cause into a finding: diagnoses it, shrinks its case, writes the repro folder and runs its script."""

import shutil
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bisect_nn.core.errors import Stopped, Stuck
from bisect_nn.core.results import Finding
from bisect_nn.core.scope import Scope, overtime, result_of
from bisect_nn.environments.machine import environment
from bisect_nn.graph import weights
from bisect_nn.graph.sizes import pinning_flag
from bisect_nn.onnx_search.diagnose import annotations
from bisect_nn.onnx_search.diagnose.diagnosis import Diagnosis, diagnose
from bisect_nn.onnx_search.diagnose.remedies import Remedies
from bisect_nn.onnx_search.diagnose.title import title_of
from bisect_nn.onnx_search.locate.ledger import Ledger, Settled
from bisect_nn.onnx_search.repro.folder import Repro, write_case, write_repro
from bisect_nn.onnx_search.repro.issue import write_issue
from bisect_nn.onnx_search.rounds import Round
from bisect_nn.onnx_search.session import Session
from bisect_nn.onnx_search.shrink.driver import shrink
from bisect_nn.onnx_search.shrink.problem import Problem
from bisect_nn.search.verdict import reproduces

# On top of the probe timeout for each side, for starting up.
SCRIPT_MARGIN_SECONDS = 60


@dataclass(frozen=True)
class Verified:
    finding: Finding
    diagnosis: Diagnosis


def make_findings(session: Session, ledgers: list[Ledger], staging: Path, known: Collection[str]) -> list[Verified]:
    """One for each bug, in graph order. Each cause is finished on its own, so one that is slow or fails costs no other.

    A side's choice of fewer bits is one finding, and the last, or it would bury the faults.
    A cause that is not verified is withdrawn from its ledger. Bugs with a `known` fingerprint are not shrunk.
    """
    stale = _stale_annotations(session, ledgers, staging / "stale")
    causes = sorted(((cause, ledger) for ledger in ledgers for cause in ledger.causes), key=lambda c: c[0].position)
    causes = [(cause, ledger) for cause, ledger in causes if not stale or cause is not stale.diagnosis.cause]
    if causes:
        session.progress.update("shrink and verify", sum(len(cause.nodes) for cause, _ in causes))
    with Scope() as scope:
        diagnoses = [scope.start(diagnose, cause) for cause, _ in causes]

        def finish(k: int) -> Finding | None:
            """None for a later place of a bug."""
            diagnosis = diagnoses[k].result()
            if _was_seen_before(diagnosis, diagnoses[:k], [cause for cause, _ in causes]):
                return None
            shrinks = session.settings.shrink and diagnosis.fingerprint not in known
            return _verified(diagnosis, session, staging / f"unnumbered-{k}", shrinks)

        bugs: list[Verified] = []
        finished = [scope.start(finish, k) for k in range(len(causes))]
        for k in sorted(range(len(causes)), key=lambda k: _is_a_setting(diagnoses[k])):
            try:
                finding, diagnosis = finished[k].result(), diagnoses[k].result()
                first = next((n for n, bug in enumerate(bugs) if bug.diagnosis.is_same_bug(diagnosis)), None)
                if first is not None:
                    places = tuple(dict.fromkeys([*bugs[first].finding.places, *diagnosis.cause.places]))
                    bugs[first] = replace(bugs[first], finding=replace(bugs[first].finding, places=places))
                elif finding is None:
                    raise Stuck("the repro of this bug's first occurrence was not verified")
                else:
                    folder = (staging / f"unnumbered-{k}").rename(staging / f"finding-{len(bugs) + 1}")
                    finding = _at_its_sizes(finding, session, session.rounds[ledgers.index(causes[k][1])])
                    bugs.append(Verified(replace(finding, repro=folder.name), diagnosis))
            except (Stopped, Stuck) as reason:
                causes[k][1].withdraw(causes[k][0], str(reason))
    for leftover in staging.glob("unnumbered-*"):
        shutil.rmtree(leftover)
    if stale:
        folder = (staging / "stale").rename(staging / f"finding-{len(bugs) + 1}")
        bugs.append(replace(stale, finding=replace(stale.finding, repro=folder.name)))
    return _with_remedies(bugs, session, ledgers, staging)


def _is_a_setting(diagnosis: Future[Diagnosis]) -> bool:
    return diagnosis.exception() is None and diagnosis.result().evidence.is_a_setting


def _at_its_sizes(finding: Finding, session: Session, where: Round) -> Finding:
    if where.dims is None:
        return finding
    flag = pinning_flag(session.graph, session.samples[0])
    advice = f"The given inputs agree. If you only ship fixed sizes, say so with {flag}"
    return replace(finding, dims=where.dims, notes=(*finding.notes, advice))


def _stale_annotations(session: Session, ledgers: list[Ledger], folder: Path) -> Verified | None:
    """No slice has them, so they are looked for where no slice explains the model's symptom."""
    for k, ledger in enumerate(ledgers):
        if (whole := ledger.symptom) is None or whole.agrees or ledger.noise:
            continue
        sliced = [cause for cause in ledger.causes if cause.outcome.case is not whole.case]
        if any(cause.outcome.differs == whole.differs for cause in sliced):
            continue
        with suppress(Stopped, Stuck):
            if stale := annotations.find_stale(whole, (where := session.rounds[k]).pair):
                diagnosis = stale.diagnosis(where.graph, where.pair)
                finding = _verified(diagnosis, session, folder, shrinks=False, title=annotations.TITLE)
                weights.save(stale.without.case.model, session.graph.folder, folder.with_name(annotations.MENDED_COPY))
                ledgers[k] = stale.ledger_with([*sliced, diagnosis.cause])
                finding = replace(finding, notes=(stale.sentence,), is_models_fault=True)
                return Verified(_at_its_sizes(finding, session, where), diagnosis)
        shutil.rmtree(folder, ignore_errors=True)
    return None


def _with_remedies(bugs: list[Verified], session: Session, ledgers: Sequence[Ledger], staging: Path) -> list[Verified]:
    telling = [ledger for ledger in ledgers if (ledger.causes if bugs else ledger.doubt)]
    if not telling or (whole := telling[0].symptom) is None or (whole.agrees and not bugs):
        return bugs
    remedies = Remedies(whole, session.rounds[ledgers.index(telling[0])].pair)
    bugs = [replace(bug, finding=remedies.explained(bug.finding, bug.diagnosis)) for bug in bugs]
    session.notes += tuple(remedies.tried_on_the_model(staging) if bugs else remedies.switch_that_cures())
    return bugs


def _was_seen_before(diagnosis: Diagnosis, earlier: Sequence[Future[Diagnosis]], causes: Sequence[Settled]) -> bool:
    """It waits only for those with an op in common, and not after a stop. A double is then merged later."""
    op_types = {node.op_type for node in diagnosis.cause.nodes}
    for future, cause in zip(earlier, causes, strict=False):
        with suppress(Stopped, Stuck):
            if any(node.op_type in op_types for node in cause.nodes) and result_of(future).is_same_bug(diagnosis):
                return True
    return False


def shrink_diagnosed(diagnosis: Diagnosis) -> None:
    """It gives way at a stop. A race keeps its sizes, or its repro would fail only now and then."""
    pair = diagnosis.evidence.pair
    is_race = diagnosis.evidence.origin.switch is not None and diagnosis.evidence.mismatch.kind == "nondeterministic"
    with suppress(Stopped):
        shrink(diagnosis.problem, keep_shapes=pair.a.is_tuned or pair.b.is_tuned or is_race)


def _verified(diagnosis: Diagnosis, session: Session, folder: Path, shrinks: bool, title: str = "") -> Finding:
    """Raises Stuck when no script reproduces the fault."""
    evidence, problem, runner = diagnosis.evidence, diagnosis.problem, session.runner
    shrinks = shrinks and evidence.mismatch.kind != "timeout"
    if shrinks:
        shrink_diagnosed(diagnosis)
    unshrunk = Problem(evidence.original, lambda _: [], lambda _: None, 1)
    title, printed = title or title_of(diagnosis), ""
    for version in [problem, unshrunk] if shrinks and problem.best is not evidence.original else [unshrunk]:
        shutil.rmtree(folder, ignore_errors=True)
        # A title quotes attributes and the names of functions, which shrinking replaces.
        public_title = title_of(replace(diagnosis, essence=problem.case)) if version is problem else title
        repro = Repro(version.best, evidence.blame, public_title, evidence.pair.sides)
        files = write_repro(folder, repro)
        with overtime():
            status, printed = runner.script(folder / "repro.py", 2 * runner.timeout + SCRIPT_MARGIN_SECONDS)
        if not reproduces(status, printed, evidence.mismatch):
            continue
        if version is problem:
            write_case(folder / "unshrunk", evidence.original.case, replace(repro, outcome=evidence.original).expected)
        finding = _finding(diagnosis, title, folder.name, version, version is problem)
        finding = replace(finding, retained=replace(finding.retained, files=files))
        write_issue(folder, finding, repro, session.backends, environment())
        return finding
    lines = printed.strip().splitlines() or ["nothing"]
    last_line = next((line for line in lines if line.startswith("Cannot run")), lines[-1])[:200]  # runtimes print too
    raise Stuck(f"a fault was seen ({title}), but its repro.py did not reproduce it, and printed: {last_line}")


def _finding(diagnosis: Diagnosis, title: str, folder: str, version: Problem, shrunk: bool) -> Finding:
    cause, evidence = diagnosis.cause, diagnosis.evidence
    return Finding(
        kind=evidence.mismatch.kind,
        title=title,
        nodes=cause.nodes,
        places=cause.places,
        mismatch=evidence.mismatch,
        effect=cause.effect,
        blame=evidence.blame,
        votes=evidence.votes,
        origin=evidence.origin.where,
        passes=evidence.origin.passes,
        workaround=evidence.origin.workaround,
        precision_loss=evidence.precision,
        rounding_sized=evidence.rounding_sized,
        notes=evidence.original.notes,
        fingerprint=diagnosis.fingerprint,
        repro=folder,
        repro_elements=version.case.elements,
        shrunk=shrunk,
        retained=version.retained,
        root=diagnosis.root,
        source=diagnosis.source,
        exported_from=diagnosis.exported_from,
        fingerprint_is_final=diagnosis.is_final,
    )
