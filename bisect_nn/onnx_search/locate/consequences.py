"""Merges a wrong shape or dtype with the error that it makes a later op raise. The search meets that bug twice."""

from contextlib import suppress

from bisect_nn.core.errors import Stuck
from bisect_nn.graph.slicing import cut
from bisect_nn.onnx_search.locate.ledger import Ledger, Settled
from bisect_nn.onnx_search.locate.search import Search
from bisect_nn.onnx_search.probe.symptom import Symptom


def merge(search: Search, ledger: Ledger) -> None:
    """Keep one of each such pair: the wrong result where it is a cause itself, and else the failure."""
    own = [each for each in (*ledger.causes, *ledger.harmless) if each.graph is search.graph]
    for failing in (each for each in own if each in ledger.causes and not each.outcome.differs):
        for wrong in (each for each in own if each.outcome.differs):
            with suppress(Stuck):
                if not set(wrong.position) < set(failing.position) or not _follows_from(search, failing, wrong):
                    continue
                if wrong in ledger.harmless:
                    ledger.harmless.remove(wrong)
                elif wrong in ledger.causes and _is_at_each_place(wrong, failing):
                    ledger.causes.remove(failing)
                    break


def _follows_from(search: Search, failing: Settled, wrong: Settled) -> bool:
    """Whether the other nodes fail in that way when they are only fed the side's wrong result."""
    mismatch = failing.outcome.mismatch
    assert mismatch is not None and mismatch.side is not None
    given, others = wrong.outcome.results[mismatch.side].outputs, set(failing.position) - set(wrong.position)
    case = cut(search.graph, others, {**search.recording.values, **given}, fed=given, typed_outputs=False)
    failure = search.pair.run(mismatch.side, case).failure
    return Symptom.of(mismatch, search.prober.names).matches_failure(failure)


def _is_at_each_place(wrong: Settled, failing: Settled) -> bool:
    return all(any(set(inner) < set(outer) for inner in wrong.places) for outer in failing.places)
