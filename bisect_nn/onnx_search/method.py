"""The search in an ONNX file: which rounds are run, and in which order."""

import logging
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from bisect_nn.core.errors import Stopped, Stuck
from bisect_nn.core.interface import setting
from bisect_nn.core.results import Dims, Mismatch, Report
from bisect_nn.core.scope import Scope, overtime, raise_if_stopped
from bisect_nn.onnx_search import rounds
from bisect_nn.onnx_search.locate import causes
from bisect_nn.onnx_search.locate.agreement import hidden_faults, masked_difference
from bisect_nn.onnx_search.locate.ledger import Doubt, Ledger, verdict_of
from bisect_nn.onnx_search.locate.method import locate_faults
from bisect_nn.onnx_search.locate.search import Guesser, Search
from bisect_nn.onnx_search.probe.masked import masked_on
from bisect_nn.onnx_search.probe.noise import draws_of, look_closer
from bisect_nn.onnx_search.probe.pair import Outcome
from bisect_nn.onnx_search.probe.steadiness import require_no_chance_failure
from bisect_nn.onnx_search.probe.telling_inputs import Branch, into_other_branches, not_taken, notes_on
from bisect_nn.onnx_search.rounds import Round
from bisect_nn.onnx_search.session import Session
from bisect_nn.report.text import dims_label
from bisect_nn.search.rounding import amplifies
from bisect_nn.search.verdict import Judgement

log = logging.getLogger(__name__)


def find_faults(session: Session, known: Collection[str] = ()) -> Report:
    """Writes the report and the repros. Bugs with a `known` fingerprint are not shrunk."""
    # `judge` needs none of these, and a model that agrees needs no findings. Their imports take as long as its runs.
    from bisect_nn.onnx_search.conclusion import write_report
    from bisect_nn.onnx_search.prefetch import prefetch

    with prefetch(session, known) as guesser:
        ledgers = search_samples(session, guesser, beyond=True)
    if verdict_of(ledgers) == "agree":
        return write_report(session, ledgers, ())
    from bisect_nn.onnx_search.findings import make_findings

    found = make_findings(session, ledgers, session.run.staging, known)  # diagnose, shrink, verify
    return write_report(session, ledgers, found)  # the verdict follows from the ledgers alone


class _Mismatched(Exception):
    """The outputs differ by more than rounding could explain, and nobody has asked where."""

    def __init__(self, mismatch: Mismatch, dims: Dims | None) -> None:
        self.judgement = Judgement("diverges", mismatch, dims)


def judge(session: Session) -> Judgement:
    """Reaches the verdict of `find_faults`, but searches only where rounding may explain a mismatch."""
    try:
        ledgers = search_samples(session, Guesser(), beyond=True, locates=False)
    except _Mismatched as found:
        return found.judgement
    raise_if_stopped()
    verdict = verdict_of(ledgers)
    each, ledger = next(pair for pair in zip(session.rounds, ledgers, strict=True) if verdict_of([pair[1]]) == verdict)
    symptom = ledger.symptom.mismatch if ledger.symptom and verdict != "agree" else None
    symptom = symptom or next((cause.outcome.mismatch for cause in ledger.causes), None)
    session.sample = each.sample
    return Judgement(verdict, symptom, each.dims, ledger.doubt.reason if ledger.doubt else "")


def search_samples(session: Session, guesser: Guesser, beyond: bool = False, locates: bool = True) -> list[Ledger]:
    """A ledger for each of `session.rounds`. With `beyond`, samples that agree are not taken for the whole model."""
    ledgers: list[Ledger] = []
    search, pending = None, _rounds_to_search(session, ledgers, beyond)
    try:
        session.start_backends()
        for each in pending:
            session.rounds.append(each)
            ledgers.append(Ledger(each.graph, each.is_extra))  # all open, which means unresolved
            search = Search(each.graph, each.sample.feeds, each.pair, session.settings.strategy, session.progress)
            search.guesser, search.looks_inside = guesser, each.looks_inside
            log.info("a round begins on %s, with the dims %s", each.sample.source, each.dims or "as given")
            outcome = search.confirm(ledgers[-1], None if each.is_extra else partial(session.confirm, each.sample))
            if not locates and outcome.mismatch and not _may_be_chance(search, outcome):
                session.sample = each.sample
                session.note_tried(each, outcome)
                raise _Mismatched(outcome.mismatch, each.dims)
            locate_faults(search, ledgers[-1])
            session.note_tried(each, ledgers[-1].symptom)
            search = None
        if _agree(ledgers):
            require_no_chance_failure(session.pair)
    except (Stopped, Stuck) as reason:
        pending.close()
        if not ledgers:
            session.rounds.append(Round(session.graph, session.sample, session.pair))
            ledgers.append(Ledger(session.graph))
        ledgers[-1].add_doubt(search.doubt(reason) if search else Doubt(str(reason)))
        with suppress(Stopped, Stuck), overtime():  # what was located is still worth a finding
            if search:
                causes.settle(search, ledgers[-1])
    return ledgers


def _may_be_chance(search: Search, outcome: Outcome) -> bool:
    if outcome.differing is None or search.graph.random:
        return outcome.differs
    try:
        draws = draws_of(outcome.case, search.recording, search.pair.runner)
        return amplifies(*outcome.differing, draws, search.pair.tolerance) is not None
    except Stuck:
        return False


def _agree(ledgers: Sequence[Ledger]) -> bool:
    return verdict_of(ledgers) in ("agree", "noise")


def _rounds_to_search(session: Session, ledgers: Sequence[Ledger], beyond: bool) -> Generator[Round, None, None]:
    """`ledgers` grows by one for each round."""
    for k, sample in enumerate(session.samples):
        yield Round(session.graph, sample, session.pair, looks_inside=beyond and not k and sample.is_generated)
        if ledgers[-1].causes and not session.has_other_branches:
            return
    if not _agree(ledgers):
        return
    session.require_tested()
    first, outcome = session.rounds[0], ledgers[0].symptom
    if not beyond or outcome is None:
        return
    if outcome.agrees:
        yield from _differing(session, ledgers, [[each] for each in rounds.second_runs(first, outcome)])
    if outcome.agrees and _agree(ledgers):
        yield from _differing(session, ledgers, [[*rounds.more_draws(first, outcome)]])
    if _agree(ledgers) and first.looks_inside:
        yield from _for_hidden_faults(session, ledgers, first)
    if _agree(ledgers):
        session.progress.update("try other sizes")
        try:
            yield from _differing(session, ledgers, rounds.at_other_sizes(first, verdict_of(ledgers) == "noise"))
        except Stopped as reason:
            raise Stopped(f"the given inputs agree, but {reason} before other sizes were tried") from None
    if _agree(ledgers) and first.looks_inside:
        yield from _for_masked_tensors(session, ledgers, first)
    if _agree(ledgers) and session.untested:
        session.progress.update("try other branches")
        sides = [first.pair.a, first.pair.b]
        others, missed = into_other_branches(first.graph, session.compared, session.runner, sides)
        yield from _differing(
            session, ledgers, [[Round(first.graph, each, first.pair, is_extra=True) for each in others]]
        )
        if _agree(ledgers):
            yield from _into_unreached_arms(session, ledgers, first, missed)
        else:
            believed = first.pair.believed.spec
            session.untested = notes_on(not_taken(first.graph, session.compared, session.runner, believed))


def _into_unreached_arms(
    session: Session, ledgers: Sequence[Ledger], first: Round, missed: Sequence[Branch]
) -> Iterator[Round]:
    """No input was found for these, and yet the user's may lead there. So each If is made to take them."""
    forced = rounds.into_arms(first, missed, session.compared)
    session.untested = notes_on([branch for branch in missed if branch not in forced])
    yield from _differing(session, ledgers, [[*forced.values()]])


def _for_hidden_faults(session: Session, ledgers: Sequence[Ledger], first: Round) -> Iterator[Round]:
    """Generated values are not the user's, so a wrong op counts even where a later one hides it on them."""
    if first.sample.instead_of and not hidden_faults(ledgers[0]):
        yield replace(first, sample=first.sample.instead_of, is_extra=True)
    looked = [ledger for each, ledger in zip(session.rounds, ledgers, strict=True) if each.looks_inside]
    if hidden := next(((ledger, fault) for ledger in looked for fault in hidden_faults(ledger)), None):
        ledger, fault = hidden
        reason = f"{fault.nodes[-1].op_type} gives different values on identical inputs"
        yield from _to_bring_out(session, ledgers, first, ledger, Doubt(reason, (fault.nodes, fault.outcome.case)))


def _for_masked_tensors(session: Session, ledgers: Sequence[Ledger], first: Round) -> Iterator[Round]:
    """At each size that was tried, since a gate that is shut on the first is shut on those too."""
    names = masked_on(first.graph, first.sample.feeds, first.pair)
    resized = {repr(each.dims): each for each in session.compared if each.dims}
    for sample in [first.sample, *resized.values()] if names else ():
        if name := masked_difference(first.graph, names, sample.feeds, first.pair):
            where = replace(first, sample=sample, dims=sample.dims or None)
            at = f" at {dims_label(sample.dims)}" if sample.dims else ""
            yield from _to_bring_out(session, ledgers, where, ledgers[0], Doubt(f"{name!r} differs{at}"))
            return


def _to_bring_out(
    session: Session, ledgers: Sequence[Ledger], where: Round, ledger: Ledger, hidden: Doubt
) -> Iterator[Round]:
    yield from _differing(session, ledgers, [[*rounds.with_other_values(where)]])
    if _agree(ledgers):
        reason = (
            f"{hidden.reason}, and a later op hides that on all the generated inputs. "
            f"Give {setting('inputs')} to see whether it matters on real ones"
        )
        ledger.add_doubt(replace(hidden, reason=reason))


def _differing(session: Session, ledgers: Sequence[Ledger], groups: Sequence[Sequence[Round]]) -> Iterator[Round]:
    """Those that need a search, until one ends in a fault or a doubt. The groups run side by side."""
    with Scope() as scope:
        for group in groups if session.runner.pool.jobs > 1 and len(groups) > 1 else ():
            scope.start(_until_one_differs, group)
        for each in (each for group in groups for each in group):
            outcome = each.judge()
            if outcome.agrees and not look_closer(outcome, each.pair):
                session.note_tried(each, outcome)
            elif outcome.testable:
                yield each
                if not _agree(ledgers):
                    return


def _until_one_differs(group: Sequence[Round]) -> None:
    all(each.judge().agrees for each in group)
