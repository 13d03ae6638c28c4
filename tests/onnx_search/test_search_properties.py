"""What must hold of the search on any graph, with any faults planted in it."""

import contextlib
import itertools
import signal
import threading
import time

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bisect_nn.core.errors import Stopped
from bisect_nn.core.scope import Scope, in_parallel, overtime, raise_if_stopped
from bisect_nn.core.settings import Settings
from bisect_nn.graph.load import load_graph
from bisect_nn.onnx_search import prefetch
from bisect_nn.onnx_search.diagnose import diagnosis
from bisect_nn.onnx_search.locate.ledger import Ledger, State, verdict_of
from bisect_nn.onnx_search.locate.search import Guesser
from bisect_nn.onnx_search.probe.pair import Outcome
from bisect_nn.workers.pool import Pool
from tests.conftest import named, open_session, searched
from tests.models import Builder, chain

PATTERNS = [["Sin"], ["Atan", "Erf"], ["Tanh"]]


@st.composite
def planted_models(draw):
    """A graph in which every node reaches an output, the spec of a backend with faults in it, and their nodes."""
    patterns = draw(st.permutations(PATTERNS))[: draw(st.integers(1, 3))]
    b, culprits = Builder(), []
    tensors = [b.input((2, 3))]
    for pattern in [*patterns, []]:
        for op_type in draw(st.lists(st.sampled_from(["Neg", "Identity", "Mean"]), max_size=6)):
            operands = (
                [tensors[-1], draw(st.sampled_from(tensors))] if op_type == "Mean" else [draw(st.sampled_from(tensors))]
            )
            tensors.append(b.op(op_type, *operands))
        x = b.op("Add", draw(st.sampled_from(tensors)), b.const([0.3, -0.5, 0.9]))
        for op_type in pattern:
            x = b.op(op_type, x)
        culprits += [[node.name for node in b.nodes[-len(pattern) :]]] * bool(pattern)
        tensors.append(x)
    outputs = [name for name in tensors[1:] if name in tensors[-1:] or not any(name in node.input for node in b.nodes)]
    outputs += [f"{names[-1]}_out" for names in culprits if f"{names[-1]}_out" not in outputs]
    kinds = [draw(st.sampled_from(["values", "nan", "error", "crash"])) for _ in patterns]
    faults = "+".join(f"{'>'.join(pattern)}.{kind}" for pattern, kind in zip(patterns, kinds, strict=True))
    return b.model(*outputs), b.feeds, f"{draw(st.sampled_from(['planted', 'slowplanted']))}:faults={faults}", culprits


@pytest.fixture(scope="module")
def one_job():
    with Pool(1) as pool:
        yield pool


@settings(max_examples=12)
@given(planted_models())
def test_the_findings_are_exactly_the_planted_ones(bisect, planted):
    model, feeds, spec, culprits = planted
    report = bisect(model, feeds, b=spec, shrink=False)
    assert (named(report), report.rest_agrees) == (culprits, True)


def test_a_fault_behind_an_op_that_makes_nan_is_found_by_the_scan_too(bisect):
    report = bisect(*chain(4, {1: "Sin", 3: "Tanh"}), b="slowplanted:faults=Sin.nan+Tanh.values", shrink=False)
    assert (named(report), report.rest_agrees) == ([["n1"], ["n3"]], True)


@settings(max_examples=4)
@given(planted_models())
def test_neither_strategy_nor_jobs_nor_prefetching_changes_a_result(bisect, one_job, monkeypatch, planted):
    model, feeds, spec, _ = planted

    def results(**options):
        report = bisect(model, feeds, b=spec, **options)
        repros = [(report.out / finding.repro / "model.onnx").read_bytes() for finding in report.findings]
        return [(f.nodes, f.kind, f.blame, f.fingerprint) for f in report.findings], repros, report.rest_agrees

    usual = results()
    assert results(strategy="bisect", pool=one_job) == usual
    with monkeypatch.context() as patch:
        patch.setattr(prefetch, "prefetch", lambda *_: contextlib.nullcontext(Guesser()))
        assert results() == usual


@settings(max_examples=25)
@given(planted_models(), st.integers(0, 30), st.booleans())
def test_a_stop_at_any_probe_never_passes_a_faulty_model(pool, tmp_path_factory, planted, stop_at, has_overtime):
    model, feeds, spec, culprits = planted
    updates = itertools.count(-1)  # the first is for loading

    def stop_in_time(_):
        if next(updates) == stop_at:
            (session.scope.stop if has_overtime else session.scope.cancel)("the test stopped it")

    with open_session(pool, Settings(b=spec, shrink=False), model, feeds, listener=stop_in_time) as session:
        report = searched(session)
    assert report.verdict in ("diverges", "unresolved")
    assert all(nodes in culprits for nodes in named(report))
    assert named(report) == culprits or not report.rest_agrees


def test_a_node_that_nobody_tested_does_not_agree(runner):
    ledger = Ledger(load_graph(chain(3, {})[0], runner.scratch))
    ledger.record_rest(Outcome(None, {}, None))
    ledger.mark([0, 1], State.AGREES)
    assert verdict_of([ledger]) == "unresolved"
    ledger.mark([2], State.AGREES)
    assert verdict_of([ledger]) == "agree"
    assert verdict_of([ledger, Ledger(ledger.graph)]) == "unresolved"


def test_a_slow_diagnosis_costs_no_other_finding(pool, tmp_path, monkeypatch):
    usual = diagnosis.cast_votes

    def vote_for_ever_on_sin(outcome, pair):
        while outcome.case.operators[0].op_type == "Sin":
            session.scope.stop("the budget ran out") if session.progress.stage == "shrink and verify" else None
            raise_if_stopped()
            time.sleep(0.01)
        return usual(outcome, pair)

    monkeypatch.setattr(diagnosis, "cast_votes", vote_for_ever_on_sin)
    monkeypatch.setattr(diagnosis, "HASTY_SECONDS", 1)
    monkeypatch.setattr("bisect_nn.run.LEAST_GRACE", 60)
    with open_session(
        pool, Settings(b="planted:faults=Sin.values+Cos.error"), *chain(6, {1: "Sin", 4: "Cos"})
    ) as session:
        report = searched(session)
    assert (named(report), report.findings[0].blame, report.findings[0].votes) == ([["n1"], ["n4"]], "undecided", ())
    assert "not final" in report.notes[-1]


def wait_until_stopped():
    while True:
        raise_if_stopped()
        time.sleep(0.005)


def test_leaving_a_scope_cancels_its_work_and_an_error_reaches_the_log(tmp_path):
    with Scope(log=tmp_path / "log") as outer:
        with Scope() as inner:
            endless, failing = inner.start(wait_until_stopped), inner.start(divmod, 1, 0)
        assert isinstance(endless.exception(60), Stopped)
        assert isinstance(failing.exception(60), ZeroDivisionError)
        assert outer.stop_reason is None
    assert "ZeroDivisionError" in (tmp_path / "log").read_text()
    assert "Stopped" not in (tmp_path / "log").read_text()


def test_overtime_outlasts_a_stop_but_not_a_cancellation():
    with Scope(grace=600) as scope:
        scope.stop("time")
        with pytest.raises(Stopped, match="time"):
            in_parallel(lambda _: raise_if_stopped(), range(2))
        with overtime():
            assert in_parallel(lambda _: raise_if_stopped(), range(2)) == [None, None]
            scope.cancel()
            with pytest.raises(Stopped):
                raise_if_stopped()


def test_a_pool_does_not_serve_the_weights_of_an_earlier_run(pool, tmp_path):

    def run(weight):
        b = Builder()
        model = b.model(b.op("MatMul", b.input(np.ones((1, 128), np.float32)), b.const(np.full((128, 128), weight))))
        (tmp_path / "m.data").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
        with open_session(pool, Settings(b="reference"), tmp_path / "m.onnx", b.feeds) as session:
            return session.confirm(session.sample).results["b"].outputs["MatMul_0_out"].load()[0, 0]

    assert (run(1), run(2)) == (128, 256)


def test_a_signal_that_reaches_another_thread_stops_the_work():
    def signal_itself(is_first):
        if is_first:
            return
        time.sleep(0.2)  # until the main thread waits
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        for _ in range(3000):
            raise_if_stopped()
            time.sleep(0.01)

    with Scope() as scope, scope.interruptible(), pytest.raises(Stopped):
        in_parallel(signal_itself, [True, False])
