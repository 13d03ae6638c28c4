"""The search, on faults whose place and kind are known exactly."""

import math

import numpy as np
import pytest

from bisect_nn import UsageError
from bisect_nn.backends.spec import parse_spec
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.probe import recording
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner
from tests.conftest import named, run_script
from tests.models import Builder, chain, text_model

KINDS = {
    "values": "values",
    "nan": "nonfinite",
    "shape": "shape",
    "dtype": "dtype",
    "error": "error",
    "unsupported": "unsupported",
    "crash": "crash",
    "exit": "crash",
    "flaky": "nondeterministic",
}
BACKENDS = ["planted", "slowplanted"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("planted", KINDS)
def test_every_kind_is_located(bisect, planted, backend):
    report = bisect(*chain(30, {11: "Sin"}), b=f"{backend}:faults=Sin.{planted}")
    (finding,) = report.findings
    assert (named(report), finding.kind, finding.blame) == ([["n11"]], KINDS[planted], "b")
    assert (report.verdict, report.exit_code, report.rest_agrees) == ("diverges", 1, True)


@pytest.mark.parametrize("planted", ["values", "error", "crash"])
def test_a_fault_of_several_nodes_on_side_a(bisect, planted):
    model = chain(40, {5: "Cos", 18: "Sin", 19: "Cos", 20: "Tanh", 30: "Tanh"})
    report = bisect(*model, a=f"slowplanted:faults=Sin>Cos>Tanh.{planted}", b="ort")
    assert (named(report), report.findings[0].blame) == ([["n18", "n19", "n20"]], "a")


def test_a_hang_is_located_and_its_script_gives_up(bisect):
    report = bisect(*chain(3, {1: "Sin"}), b="planted:faults=Sin.hang", timeout=1.5)
    assert (named(report), report.findings[0].kind) == ([["n1"]], "timeout")


def test_running_out_of_memory_is_a_result(runner):
    case = Case(*chain(2, {1: "Sin"}), runner.scratch)
    with Pool(1, memory=500 << 20) as small:
        limited = Runner(small, 60)
        assert limited.run(parse_spec("planted:faults=Sin.memory"), case).failure.message == "ran out of memory"
        assert limited.run(parse_spec("planted"), case).failure is None


def test_probes_grow_with_the_logarithm_of_the_size(bisect):
    for size in 16, 1024:
        report = bisect(*chain(size, {size // 3: "Sin"}), b="planted:faults=Sin.values", strategy="bisect")
        assert named(report) == [[f"n{size // 3}"]]
        assert len(report.steps) <= 2 * math.log2(size) + 2


def test_the_scan_spares_the_slow_side(bisect):
    report = bisect(*chain(1024, {300: "Sin"}), b="slowplanted:faults=Sin.values", shrink=False)
    assert report.compiles["b"] <= 6


def test_a_scan_in_chunks_finds_the_same(bisect, monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_NODES", 7)
    report = bisect(*chain(40, {6: "Sin", 20: "Cos", 35: "Tanh"}), b="slowplanted:faults=Sin.values+Tanh.values")
    assert (named(report), report.rest_agrees) == ([["n6"], ["n35"]], True)
    assert [step.stage for step in report.steps[1:]] == ["confirm", "confirm"]  # and no bisection


@pytest.mark.parametrize("backend", BACKENDS)
def test_failures_hide_neither_each_other_nor_a_wrong_value(bisect, backend):
    model = chain(50, {3: "Tanh", 10: "Sin", 20: "Cos", 30: "Atan", 31: "Erf", 40: "Softsign"})
    faults = "Tanh.values+Sin.other+Cos.crash+Atan>Erf.error+Softsign.unsupported"
    report = bisect(*model, b=f"{backend}:faults={faults}")
    assert named(report) == [["n3"], ["n10"], ["n20"], ["n30", "n31"], ["n40"]]
    assert [finding.kind for finding in report.findings] == ["values", "error", "crash", "error", "unsupported"]
    assert "planted other" in report.findings[1].mismatch.failure.message


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("planted", ["values", "error"])
def test_one_bug_at_13_places_is_one_finding(bisect, backend, planted):
    report = bisect(*chain(40, dict.fromkeys(range(1, 40, 3), "Sin")), b=f"{backend}:faults=Sin.{planted}")
    assert named(report) == [["n1"]]
    assert len(report.findings[0].places) == 13


@pytest.mark.parametrize("backend", BACKENDS)
def test_faults_too_small_alone_are_a_cause_together(bisect, backend):
    b = Builder()
    x = b.input(np.ones((2, 3), np.float32))
    total = b.op("Sum", b.const(np.full((2, 3), 5000)), *(b.op(op, x) for op in ("Sin", "Tanh", "Atan", "Erf")))
    report = bisect(b.model(total), b.feeds, b=f"{backend}:faults=Sin.values+Tanh.values+Atan.values+Erf.values")
    assert {finding.effect.summary.split(",")[0] for finding in report.findings} == {"With the other small faults"}
    assert len(report.findings) >= 2


def test_errors_under_the_tolerance_that_add_up_are_not_called_noise(bisect):
    report = bisect(*chain(8, {2: "Abs", 4: "Abs"}), b="slowplanted:faults=Abs.small")
    assert named(report) == [["n2", "n3", "n4"]]


BODIES = {
    "If": """m (float[2,3] x) => (float[2,3] y) <bool c = {1}> { t = Neg(x)
        [outer] y = If(c) <then_branch = g () => (float[2,3] p) { q = Abs(t)  [inner] r = Sin(q)  p = Neg(r) },
                           else_branch = h () => (float[2,3] s) { [idle] s = Abs(t) }> }""",
    "Loop": """m (float[2,3] x) => (float[2,3] y) <int64 n = {3}, bool c = {1}> {
        [outer] y = Loop(n, c, x) <body = g (int64 i, bool go, float[2,3] s) => (bool on, float[2,3] next) {
            on = Identity(go)  [inner] r = Sin(s)  next = Add(r, x) }> }""",
    "Scan": """m (float[2,3] x) => (float[2,3] y) {
        [outer] y = Scan(x) <num_scan_inputs = 1, body = g (float[3] row) => (float[3] out) {
            [inner] r = Sin(row)  out = Neg(r) }> }""",
    "F": """m (float[2,3] x) => (float[2,3] y) { t = Neg(x)  [outer] y = local.F <slope = 0.5> (t) }
        <domain: "local", opset_import: ["" : 18]> F <slope> (p) => (q) {
            l = LeakyRelu <alpha: float = @slope> (p)  [inner] r = Sin(l)  q = Neg(r) }""",
}


@pytest.mark.parametrize("planted", ["values", "error"])
@pytest.mark.parametrize("op_type", BODIES)
def test_the_op_inside_a_body_is_named(bisect, op_type, planted):
    report = bisect(text_model(BODIES[op_type]), b=f"planted:faults=Sin.{planted}")
    assert named(report) == [["inner"]]
    assert report.findings[0].nodes[0].inside[0].startswith(f"{op_type} outer")


def test_the_first_failing_sample_is_searched(bisect):
    model, _ = chain(4, {1: "Relu"})
    samples = [{"input": np.full((2, 3), sign, np.float32)} for sign in (1, -1, -2)]
    report = bisect(model, samples, b="planted:faults=Relu.values")
    assert (named(report), report.inputs) == ([["n1"]], "sample 2 of 3, given arrays")


def test_a_model_that_neither_side_runs_is_refused(bisect):
    with pytest.raises(UsageError, match="Neither side can run"):
        bisect(*chain(3, {1: "Sin"}), a="planted:faults=Sin.error", b="planted:faults=Sin.crash")


@pytest.mark.parametrize(
    ("planted", "status"), [("values", 1), ("error", 1), ("flaky", 1), ("exit", 1), ("crash", -11)]
)
def test_a_script_exits_0_once_the_fault_is_gone(bisect, planted, status):
    report = bisect(*chain(3, {1: "Sin"}), b=f"planted:faults=Sin.{planted}")
    script = report.out / "finding-1" / "repro.py"
    assert run_script(script.parent).returncode == status
    script.write_text(script.read_text().replace(f"['Sin.{planted}']", "[]"))
    fixed = run_script(script.parent)
    assert (fixed.returncode, "REPRODUCED" in fixed.stdout) == (0, False)
