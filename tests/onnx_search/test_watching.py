"""The scan reads TVM's inner tensors off its plain run."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bisect_nn.backends.abilities import Unseen
from bisect_nn.backends.tvm.codegen import LEAST_KERNELS_IN_A_PART
from bisect_nn.core.settings import Settings
from bisect_nn.core.tolerance import EXACT, compare_all
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.locate import scanner
from bisect_nn.onnx_search.locate.scanner import LEAST_NODES_IN_A_PART, exposed, watch_for, watched
from bisect_nn.workers import worker
from bisect_nn.workers.pool import Pool
from tests.conftest import named, open_session
from tests.models import FIXTURES, Builder, cnn, host, text_model

AWKWARD = """m (float[4,6] x, int32[2,3] i) => (float[6,4] y, float[4,2] r, int32[2,1] mean, float[4,6] same)
<int64[2] to = {6, 4}, int64[3] sizes = {2, 2, 2}, int64 zero = {0}, int64[1] one = {1}, float c = {2}> {
    same = Identity(x)  n = Neg(x)  again = Neg(n)  p, q, r = Split <axis = 1> (again, sizes)
    joined = Concat <axis = 1> (q, p, r)  view = Reshape(joined, to)  folded = Mul(c, c)  y = Mul(view, folded)
    shape = Shape(x)  rows = Gather(shape, zero)  count = Cast <to = 1> (rows)  narrow = Cast <to = 6> (rows)
    mean = ReduceMean(i, one) }"""


@pytest.fixture
def no_exposing(monkeypatch):
    """The second compile would cover for watching that does not work."""
    monkeypatch.setattr(scanner, "exposed", lambda *_: None)


def seen_both_ways(pool, model, feeds=None):
    with open_session(pool, Settings(), model, feeds) as session:
        graph, feeds, tvm = session.graph, session.sample.feeds, session.pair.b
        watch = watch_for(graph, graph.operators, tvm)
        assert session.pair.run("b", whole(graph, feeds), watch).failure is None
        batches = list(watched(graph.operators, feeds, watch))
        seen = {name: value for batch in batches for name, value in batch.values.items()}
        difference = compare_all(seen, exposed(graph, graph.operators, feeds, session.runner, tvm).values, EXACT)
        return difference, {name for batch in batches for name in batch.missed}


def test_watching_shows_what_exposing_shows(pool):
    assert seen_both_ways(pool, text_model(AWKWARD)) == (None, set())


def test_a_watched_run_is_timed_so_that_a_slow_model_is_not_run_again(monkeypatch, tmp_path):
    ticks = []
    monkeypatch.setattr(worker, "time", SimpleNamespace(perf_counter=lambda: len(ticks)))
    monkeypatch.setattr(worker, "_run_watched", lambda *_: ticks.append(1) or [])
    monkeypatch.setattr(worker, "_compile", lambda *_: None)
    monkeypatch.setattr(worker, "_compiled", {"key": (None, [], [])})
    monkeypatch.setattr(worker, "tell", lambda _: None)
    assert worker.run(None, None, "key", str(tmp_path / "out"), "run", 1, False, watching=True) == [({}, 1)]


@settings(max_examples=3)
@given(seed=st.integers(0, 2**32))
def test_watching_keeps_apart_the_calls_of_one_kernel(pool, seed):
    """TVM reorders the nodes, shares their kernels and uses their memory again."""
    b = Builder(seed)
    tensors = [b.input((4, 4))]
    for _ in range(60):
        op = b.rng.choice(["Neg", "Tanh", "Transpose", "Add", "Sub"])
        tensors.append(b.op(str(op), *map(str, b.rng.choice(tensors[-6:], 1 + (op in ("Add", "Sub"))))))
    read = {name for node in b.nodes for name in node.input}
    assert seen_both_ways(pool, b.model(*(name for name in tensors if name not in read)), b.feeds) == (None, set())


def test_a_healthy_model_is_compiled_once(bisect):
    report = bisect(*cnn(channels=7))  # no other test leaves this one compiled
    assert (report.verdict, report.compiles["b"]) == ("agree", 1)


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_fault_is_found_with_no_bisection_on_any_number_of_cores(bisect, jobs, no_exposing):
    model, feeds, culprits = host("lppool_ceil")
    with Pool(jobs) as pool:
        report = bisect(model, feeds, pool=pool, shrink=False)
    assert (named(report), report.rest_agrees) == (culprits, True)
    assert [step.nodes for step in report.steps] == [report.nodes, 1]


def test_a_crash_is_looked_for_where_the_run_ended(bisect):
    model, feeds, culprits = host("mod_int_min", blocks=8)
    report = bisect(model, feeds, shrink=False)
    assert (named(report), report.findings[0].kind) == (culprits, "crash")
    assert max(step.nodes for step in report.steps[1:-1]) <= LEAST_NODES_IN_A_PART < report.nodes / 4


def test_a_later_sample_is_watched_on_the_same_compile(bisect, tmp_path, no_exposing):
    model = text_model("m (float[4] x) => (float[4] y) { t = Neg(x)  [relu] u = Relu(t)  y = Neg(u) }")
    for k, x in enumerate(([-1, 2, -3, 4], [-1, np.nan, -3, 4])):
        (tmp_path / f"test_data_set_{k}").mkdir()
        onnx.save_tensor(onnx.numpy_helper.from_array(np.float32(x)), tmp_path / f"test_data_set_{k}/input_0.pb")
    report = bisect(model, tmp_path, shrink=False)
    # The nodes behind a lost NaN are run once more, on the values that they should get.
    assert (named(report), [step.stage for step in report.steps[1:]]) == ([["relu"]], ["confirm", "bisect"])


def test_a_tensor_that_tvm_never_computes_is_probed(bisect, pool, no_exposing):
    model = text_model("""m (float[4,4] x) => (float[4,4] y) {
        t = Tanh(x)  s = Shape(t)  r = Reshape(x, s)  [l1] y = ReduceL1 <noop_with_empty_axes = 1> (r) }""")
    assert seen_both_ways(pool, model) == (None, {"t"})
    report = bisect(model, shrink=False)
    assert (named(report), report.rest_agrees) == ([["l1"]], True)


@pytest.mark.parametrize("trouble", ["plan", "error", "crash"])
def test_trouble_in_the_watching_is_never_the_models(bisect, pool, trouble):
    model, feeds, culprits = host("lppool_ceil", blocks=0)
    assert bisect(*cnn(blocks=1), b=f"illwatched:trouble={trouble}").verdict == "agree"
    report = bisect(model, feeds, b=f"illwatched:trouble={trouble}", shrink=False)
    assert (named(report), report.findings[0].kind, report.rest_agrees) == (culprits, "values", True)
    with open_session(pool, Settings(b=f"illwatched:trouble={trouble}"), model, feeds) as session:
        watch = watch_for(session.graph, session.graph.operators, session.pair.b)
        session.confirm(session.sample, {session.pair.b: watch})
        with pytest.raises(Unseen):
            list(watch)


def test_the_rest_after_a_failure_is_watched_too(bisect, no_exposing):
    model, feeds, culprits = host("maxpool_indices", "lppool_ceil", blocks=0)
    report = bisect(model, feeds, shrink=False)
    assert (named(report), report.rest_agrees) == (culprits, True)
    assert [step.nodes for step in report.steps if step.stage == "bisect"] == [report.nodes, report.nodes - 1]


def test_branches_and_fusing_pipelines_are_not_watched(pool):
    branch = text_model("""m (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = g () => (float[2] p) { p = Neg(x) },
                   else_branch = h () => (float[2] q) { q = Abs(x) }> }""")
    for model, spec in (branch, "tvm"), (cnn()[0], "tvm:pipeline=fused"):
        with open_session(pool, Settings(b=spec), model) as session:
            assert watch_for(session.graph, session.graph.operators, session.pair.b) is None


def test_kernels_that_are_built_on_threads_give_the_same_bits(pool):
    b = Builder()
    x = b.input((2, 40))
    for width in range(40, 40 - 2 * LEAST_KERNELS_IN_A_PART, -1):  # each width has kernels of its own
        x = b.op("Tanh", b.op("MatMul", x, b.const(b.rng.normal(size=(width, width - 1)))))
    with open_session(pool, Settings(), b.model(x), b.feeds) as session:
        graph, runner, tvm = session.graph, session.runner, session.pair.b
        case, watch = whole(graph, b.feeds), watch_for(graph, graph.operators, tvm)
        threaded, plain = runner.run(tvm, case, watch=watch), runner.run(tvm, case, reuse=False)
        assert (watch.delivered, runner.compiles[tvm]) == (len(watch.groups), 2)
        assert compare_all(threaded.outputs, plain.outputs, EXACT) is None


def test_the_kernels_really_are_built_in_parts():
    script = f"""
import tvm
from tvm.relax.frontend.onnx import from_onnx
from bisect_nn.backends.tvm.codegen import on_threads
from tests.models import Builder
b = Builder()
module = from_onnx(b.model(*(b.op("Neg", b.input((n + 1,))) for n in range({2 * LEAST_KERNELS_IN_A_PART}))))
with on_threads(2):
    split = tvm.compile(module, target="llvm")
print([len(built.mod.imports[0].imports) for built in (split, tvm.compile(module, target="llvm"))])"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=FIXTURES.parent, text=True) == "[1, 0]\n"


def test_a_run_that_is_known_already_is_passed_on_while_its_watch_is_kept(pool):
    with open_session(pool, Settings(), text_model(AWKWARD)) as session:
        graph, tvm = session.graph, session.pair.b

        def watch_a_run():
            watch = watch_for(graph, graph.operators, tvm)
            session.pair.run("b", whole(graph, session.sample.feeds), watch)
            return watch

        first = watch_a_run()
        assert list(watch_a_run()) == list(first)
        del first
        assert watch_a_run().delivered == 0
