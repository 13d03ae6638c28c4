"""The searches of `fix`, which stop sooner than the main command's."""

import math
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bisect_nn.commands.fix.remedies import places_of
from bisect_nn.core.errors import Stopped, Stuck
from bisect_nn.core.results import Finding, Harmless
from bisect_nn.core.sample import Sample
from bisect_nn.core.store import Values
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.sizes import open_dims
from bisect_nn.graph.slicing import cut, whole
from bisect_nn.onnx_search.findings import make_findings
from bisect_nn.onnx_search.locate.ledger import Ledger, Settled
from bisect_nn.onnx_search.locate.method import next_step
from bisect_nn.onnx_search.locate.scanner import Scanner
from bisect_nn.onnx_search.locate.search import Guesser, Search
from bisect_nn.onnx_search.method import search_samples
from bisect_nn.onnx_search.probe.masked import showing
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.prober import LookAhead
from bisect_nn.onnx_search.session import GivenModel, Session


class _UntilAnError(Guesser):
    """The cured model is run as a whole next, so a compile of the rest of this one would be wasted."""

    def step_ends(self, search: Search, ledger: Ledger) -> None:
        if not ledger.unopened and any(not cause.outcome.differs for cause in ledger.causes):
            raise Stopped("the error was located")


class FirstSearch(Guesser):
    """Once there is something to cure, it leaves half of the budget for that.

    It also ends at an error in the arithmetic on open sizes. All of that is redone at once, which ends the others.
    """

    def __init__(self, session: Session, guesser: Guesser) -> None:
        self._guesser, self._halfway = guesser, session.run.started + (session.settings.budget or math.inf) / 2
        self._has_open_dims = bool(open_dims(session.graph, session.sample))

    def look_ahead(self) -> LookAhead:
        return self._guesser.look_ahead()

    def run_begins(self, search: Search, scanner: Scanner) -> None:
        self._guesser.run_begins(search, scanner)

    def run_ends(self, search: Search, outcome: Outcome) -> None:
        self._guesser.run_ends(search, outcome)

    def step_ends(self, search: Search, ledger: Ledger) -> None:
        if ledger.causes and next_step(ledger) and time.monotonic() > self._halfway:
            raise Stopped("the search has used its half of the budget")
        if self._has_open_dims and not ledger.unopened and next_step(ledger) and any(map(_is_in_sizes, ledger.causes)):
            raise Stopped("fix ended the search at an error in the shape arithmetic, all of which it rewrites")
        self._guesser.step_ends(search, ledger)


def _is_in_sizes(cause: Settled) -> bool:
    sizes = cause.graph.static - cause.graph.constant
    return not cause.outcome.differs and any(not sizes.isdisjoint(node.outputs) for node in cause.nodes)


def search_again(session: Session, pair: Pair, case: Case) -> list[Finding]:
    """On a changed model, with the session's workers, limits and remembered results. Raises Stuck for a doubt."""
    settings, progress = replace(session.settings, shrink=False), replace(session.progress, steps=[])
    subject = GivenModel(
        session.name, Graph(case.model, case.folder), (Sample(dict(case.feeds), session.sample.source, ()),)
    )
    inner = Session(replace(session.run, settings=settings, progress=progress), subject)
    inner.pair = pair
    ledgers = search_samples(inner, _UntilAnError())
    found = make_findings(inner, ledgers, Path(tempfile.mkdtemp(dir=session.runner.scratch)), ())
    if not found and (doubts := [ledger.doubt.reason for ledger in ledgers if ledger.doubt]):
        raise Stuck(doubts[0])
    return [each.finding for each in found]


def hidden_findings(session: Session, harmless: Sequence[Harmless]) -> list[Finding]:
    """The faults among differences that a later op hid on the sample. Other inputs may let them through."""
    graph, pair = session.graph, session.pair
    needed = graph.ops_leading_to(graph.outputs)
    nodes = {node for each in harmless for place in places_of(graph, each.nodes) for node in place} & needed
    with suppress(Stuck):
        if nodes:
            values = pair.believed.record(graph, session.sample.feeds, session.runner).values
            shown = [name for node in sorted(nodes) for name in graph.used_writes(node)]
            return search_again(session, pair, cut(graph, nodes, values, shown))
    return []


def masked_findings(session: Session, pair: Pair, graph: Graph, feeds: Values, masked: Sequence[str]) -> list[Finding]:
    """The faults in a result that show once these tensors, which a later op ignores, are outputs."""
    names = [name for name in masked if name in graph.producer]
    with suppress(Stuck):
        if names and not pair.judge(case := whole(showing(graph, names), feeds)).agrees:
            return search_again(session, pair, case)
    return []
