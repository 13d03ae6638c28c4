"""The method."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

from bisect_nn.errors import Stopped, Stuck
from bisect_nn.locate import causes
from bisect_nn.locate.ledger import Doubt, Ledger, verdict_of
from bisect_nn.locate.method import locate_faults
from bisect_nn.locate.search import Guesser, Search
from bisect_nn.probe.steadiness import require_no_chance_failure
from bisect_nn.results import Report
from bisect_nn.run.conclusion import write_report
from bisect_nn.run.findings import make_findings
from bisect_nn.run.prefetch import prefetch
from bisect_nn.run.session import Session
from bisect_nn.scope import overtime


def find_faults(session: Session, known: Collection[str] = ()) -> Report:
    """Writes the report and the repros. Bugs with a `known` fingerprint are not shrunk."""
    with prefetch(session, known) as guesser:
        ledgers = search_samples(session, guesser)
    found = make_findings(session, ledgers, session.run.staging, known)  # diagnose, shrink, verify
    return write_report(session, ledgers, found)  # the verdict follows from the ledgers alone


def search_samples(session: Session, guesser: Guesser) -> list[Ledger]:
    """A ledger for each of `session.samples`, until one has a cause and no other branch is left to run."""
    ledgers = [Ledger(session.graph)]  # all open, which means unresolved
    search = None
    try:
        session.start_backends()
        for k, sample in enumerate(session.samples):
            ledgers += [Ledger(session.graph)] * bool(k)
            search = Search(
                session.graph, sample.feeds, session.pair, session.settings.strategy, session.progress, guesser
            )
            search.confirm(ledgers[-1], partial(session.confirm, sample))
            locate_faults(search, ledgers[-1])
            if ledgers[-1].causes and not session.has_other_branches:
                break
        if verdict_of(ledgers) in ("agree", "noise"):
            session.require_tested()
            require_no_chance_failure(session.pair)
    except (Stopped, Stuck) as reason:
        ledgers[-1].add_doubt(search.doubt(reason) if search else Doubt(str(reason)))
        with suppress(Stopped, Stuck), overtime():  # what was located is still worth a finding
            if search:
                causes.settle(search, ledgers[-1])
    return ledgers
