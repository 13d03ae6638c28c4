"""`agree` and `noise` need evidence, and a finding says only what was shown."""

import numpy as np
import onnx
import pytest

from bisect_nn import UsageError, check
from bisect_nn.backends.spec import BELIEVED_SIDE, parse_spec
from bisect_nn.core.errors import Stuck
from bisect_nn.core.settings import Settings
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.graph.case import Case
from bisect_nn.graph.load import load_graph
from bisect_nn.onnx_search.probe import steadiness
from bisect_nn.onnx_search.probe.cut_effects import invents_a_fusion
from bisect_nn.onnx_search.probe.noise import draws_of
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner
from tests.conftest import named, open_session, searched
from tests.models import Builder, chain, fault, text_model

SIN = "planted:faults=Sin.values"


def detector(join):
    b = Builder()
    boxes = b.op("Mul", b.input(b.rng.uniform(0.2, 1, (1, 40, 4)).astype(np.float32)), b.const(1280))
    scores = b.op("Sin", b.input(b.rng.uniform(0.02, 0.06, (1, 40, 1)).astype(np.float32)), name="scores")
    return b.model(join(b, boxes, scores)), b.feeds


@pytest.mark.parametrize("backend", ["planted", "slowplanted"])
@pytest.mark.parametrize(
    "join",
    [
        lambda b, *parts: b.op("Concat", *parts, axis=2),
        lambda b, *parts: b.op("Concat", *(b.op("Flatten", part) for part in parts), axis=1),
    ],
)
def test_boxes_hide_no_wrong_scores(bisect, backend, join):
    report = bisect(*detector(join), b=f"{backend}:faults=Sin.values", shrink=False)
    assert (named(report), report.symptom.kind, report.rest_agrees) == ([["scores"]], "values", True)


def test_a_healthy_detector_agrees_and_check_sees_a_faulty_one(bisect):
    model, feeds = detector(lambda b, *parts: b.op("Concat", *parts, axis=2))
    assert bisect(model, feeds).verdict == "agree"
    assert check(model, b=SIN, inputs=feeds).exit_code == 1


def test_a_fault_in_the_small_part_of_one_ops_result(bisect):
    model = text_model("m (float[2,40] x) => (float[2,40] y) { [l1] y = ReduceL1 <noop_with_empty_axes = 1> (x) }")
    x = np.stack([np.linspace(900, 1280, 40), np.linspace(-0.05, 0.05, 40)]).astype(np.float32)
    assert named(bisect(model, x)) == [["l1"]]


BLANK = {
    "nan": "m (float[40] x) => (float[40] y) { [sin] s = Sin(x)  l = Log(s)  m = ReduceMean(l)  y = Add(l, m) }",
    "empty": """m (float[40] x) => (int64[1,N] y) <float t = {30}> {
        [sin] s = Sin(x)  p = Mul(s, x)  g = Greater(p, t)  y = NonZero(g) }""",
    "saturated": """m (float[40] x) => (float[40] y) <float k = {30}> {
        [sin] s = Sin(x)  p = Mul(s, x)  y = Max(p, k) }""",
}


@pytest.mark.parametrize("kind", BLANK)
def test_outputs_that_show_nothing_are_no_evidence(bisect, kind):
    model, x = text_model(BLANK[kind]), np.linspace(-2, 2, 40, dtype=np.float32)
    assert named(bisect(model, b=SIN, shrink=False)) == [["sin"]]  # on other generated inputs
    given = bisect(model, x, b=SIN)
    assert (given.verdict, given.harmless[0].nodes[0].name) == ("unresolved", "sin")
    healthy = bisect(model, x, b="planted")
    assert (healthy.verdict, "can show little" in healthy.notes[-1]) == ("agree", True)


def test_one_output_does_not_vouch_for_the_nodes_of_a_blank_one(bisect):
    model = text_model("""m (float[40] x) => (float[40] y, bool[40] z) <float t = {30}> {
        y = Neg(x)  s = Sin(x)  z = Greater(s, t) }""")
    assert bisect(model, np.linspace(-2, 2, 40, dtype=np.float32), b=SIN).verdict == "unresolved"


@pytest.mark.parametrize("value", [np.nan, 0])
def test_when_nothing_could_show_a_fault_it_is_unresolved(bisect, value):
    report = bisect(chain(3, {1: "Sin"})[0], np.full((2, 3), value, np.float32), b="planted")
    assert (report.verdict, "no fault could have shown" in report.unresolved.reason) == ("unresolved", True)


def branching(then, otherwise):
    return text_model(f"""m (bool[1] flag, int64 mode, float[4] x) => (float[4] y) <int64 zero = {{0}}> {{
        [outer] y = If(flag) <then_branch = g () => (float[4] p) {{ [first] p = {then}(x) }},
            else_branch = h () => (float[4] q) {{ c = Equal(mode, zero)
                [inner] q = If(c) <then_branch = i () => (float[4] r) {{ [second] r = {otherwise}(x) }},
                                   else_branch = j () => (float[4] s) {{ s = Neg(x) }}> }}> }}""")


def test_every_branch_that_generated_inputs_choose_is_run(bisect):
    report = bisect(branching("Sin", "Cos"), b="planted:faults=Sin.values+Cos.values", shrink=False)
    assert sorted(named(report)) == [["first"], ["second"]]
    healthy = bisect(branching("Abs", "Abs"), b="planted")
    assert (healthy.verdict, healthy.notes) == ("agree", ("All 3 samples agree.",))


def test_a_branch_for_one_value_is_run_and_the_dims_suit_both_branches(pool):
    model = text_model("""m (int64 rate, float[1,1,?] x) => (float[1,1,?] y) <int64 usual = {16000}> {
        c = Equal(rate, usual)
        y = If(c) <then_branch = g () => (float[1,1,?] p) { p = Conv(x, window) },
                   else_branch = h () => (float[1,1,?] q) { q = Neg(x) }> }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 1, 64), np.float32), "window"))
    with open_session(pool, Settings(b="ort:opt=off"), model) as session:
        session.start_backends()
        first, second = (sample.feeds for sample in session.samples)
    assert (first["rate"] != second["rate"] == 16000, session.untested) == (True, [])
    assert first["x"].size == second["x"].size >= 64


def test_a_branch_that_a_given_flag_skips_is_run_too(bisect):
    report = bisect(branching("Abs", "Sin"), {"flag": np.array([True])}, b=SIN, shrink=False)
    assert (report.findings[0].nodes[0].op_type, "'flag' inverted" in report.inputs) == ("Sin", True)


def test_noise_on_one_sample_hides_no_fault_on_the_next(bisect):
    b = Builder()
    x = b.op("ReduceL1", b.input((8, 64)), noop_with_empty_axes=1, name="l1")
    model = b.model(b.op("Sin", b.op("MatMul", x, b.const(b.rng.normal(size=(64, 64)) * 1000))))
    positive = np.abs(b.feeds["input"])
    assert bisect(model, [positive, positive * 2]).verdict == "noise"
    assert named(bisect(model, [positive, b.feeds["input"]], shrink=False)) == [["l1"]]


@pytest.mark.parametrize(("other", "blame"), [("reference", "undecided"), ("tvm", "a")])
def test_skipping_a_rounding_that_the_model_spells_out_is_a_fault(bisect, other, blame):
    model = text_model("""m (float[64] x) => (float[64] y) {
        t = Neg(x)  [down] h = Cast <to = 10> (t)  [abs] a = Abs(h)  [up] f = Cast <to = 1> (a)
        y = Sin(f) }""")
    report = bisect(model, b=other, shrink=False)
    assert (named(report), report.findings[0].blame) == ([["down", "abs", "up"]], blame)


FUNCTION = """m (float[4,4] x) => (float[4,4] y) <bool off = {0}> { y = local.F(x, off) }
    <domain: "local", opset_import: ["" : 18]> F (u, given) => (v) {
        r = Constant <value = float {0.5}> ()  on = Constant <value = bool {1}> ()  own = Constant <value = bool {0}> ()
        d = Dropout(u, r, %s)  [sin] v = Sin(d) }"""


@pytest.mark.parametrize(("training", "is_random"), [("own", False), ("given", False), ("on", True)])
def test_dropout_in_a_function_hides_no_fault(bisect, runner, training, is_random):
    model = text_model(FUNCTION % training)
    assert bool(load_graph(model, runner.scratch).random) == is_random
    assert named(bisect(model, b=SIN, shrink=False)) == [["sin"]]


@pytest.mark.parametrize("wrong", ["Atan", "Erf"])
def test_a_failing_pair_hides_no_wrong_value_inside(bisect, wrong):
    report = bisect(*chain(6, {2: "Atan", 3: "Erf"}), b=f"planted:faults=Atan>Erf.error+{wrong}.values", shrink=False)
    found = sorted((finding.kind, [node.op_type for node in finding.nodes]) for finding in report.findings)
    assert (found, report.rest_agrees) == ([("error", ["Atan", "Erf"]), ("values", [wrong])], True)


@pytest.mark.parametrize(("factor", "found"), [(1, [["sin"], ["cos"]]), (0, [["sin"]])])
def test_a_failing_body_hides_no_wrong_value_that_reaches_an_output(bisect, factor, found):
    model = text_model(f"""m (float[4] x) => (float[4] y) <float k = {{{factor}}}> {{
        t = local.F(x)  u = Mul(t, k)  y = Add(u, x) }}
        <domain: "local", opset_import: ["" : 18]> F (u) => (v) {{ [sin] s = Sin(u)  [cos] v = Cos(s) }}""")
    assert named(bisect(model, b="planted:faults=Sin.error+Cos.values", shrink=False)) == found


def test_a_loop_that_tvm_lacks_hides_no_wrong_value(bisect):
    model = text_model("""m (float[4,4] x) => (float[4,4] y) <int64 n = {2}, bool c = {1}> {
        [loop] y = Loop(n, c, x) <body = g (int64 i, bool go, float[4,4] s) => (bool on, float[4,4] next) {
            on = Identity(go)  [l1] next = ReduceL1 <noop_with_empty_axes = 1> (s) }> }""")
    assert named(bisect(model, shrink=False)) == [["loop"], ["l1"]]


@pytest.mark.parametrize(
    ("how", "every", "said"), [("error", 3, "no reply"), ("error", 2, "no reply"), ("crash", 2, "SIGABRT")]
)
def test_a_side_that_fails_now_and_then_is_unresolved(bisect, tmp_path, how, every, said):
    report = bisect(*chain(8, {}), b=f"unreliable:calls={tmp_path}/calls,every={every},how={how}")
    assert (report.verdict, said in report.unresolved.reason) == ("unresolved", True)


def test_a_failure_that_only_a_guess_met_is_not_overlooked(tmp_path):
    spec = f"unreliable:calls={tmp_path}/calls,every=100,how=crash"
    with Pool(1) as own, open_session(own, Settings(b=spec), *chain(2, {})) as session:
        session.pair.run("b", Case(*chain(1, {}), tmp_path))
        report = searched(session)
    assert (report.verdict, "now and then" in report.unresolved.reason) == ("unresolved", True)


def test_a_timeout_that_is_too_short_is_no_hang(bisect, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="Raise --timeout"):
        bisect(*chain(2, {}), b=f"unreliable:calls={tmp_path}/calls,every=1,how=slow", timeout=1)
    monkeypatch.setattr(steadiness, "LEAST_HANG_SECONDS", 60)
    report = bisect(*chain(2, {1: "Sin"}), b="planted:faults=Sin.slow", timeout=1)
    assert (report.verdict, "Raise --timeout" in report.unresolved.reason) == ("unresolved", True)


def test_a_measurement_of_noise_that_times_out_is_no_evidence(pool):
    runner = Runner(pool, timeout=1e-6)
    with pytest.raises(Stuck, match="Raise --timeout"):
        draws_of(Case(*chain(2, {0: "Sin"}), runner.scratch), Recording({}, BELIEVED_SIDE, True), runner)(6)


def test_a_side_that_refuses_the_unsorted_file_is_named_first(bisect):
    model, feeds = chain(3, {})
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in reversed(model.graph.node)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    report = bisect(model, feeds)
    assert (report.verdict, [warning.split()[:2] for warning in report.warnings]) == ("agree", [["tvm", "refuses"]])
    assert [node.name for node in onnx.load(report.out / "sorted.onnx").graph.node] == ["n0", "n1", "n2"]
    assert bisect(model, feeds, b="ort:opt=off").warnings == ()


def test_a_fusion_counts_only_if_the_model_gets_it_too(runner):
    model, feeds = fault("ort_transpose_matvec")
    pair, case = Pair(runner, BELIEVED_SIDE, parse_spec("ort"), Tolerance()), Case(model, feeds, runner.scratch)
    outcome, unfused = pair.judge(case), Case(*chain(2, {}), runner.scratch)
    assert outcome.differs
    assert [invents_a_fusion(outcome, lambda whole=whole: whole, pair) for whole in (case, unfused)] == [False, True]


def test_a_difference_that_the_whole_model_does_not_show_is_no_cause(bisect):
    """The side gets Sin wrong only where it is an output, as it is in a slice."""
    b = Builder()
    x = b.input((2, 3))
    model = b.model(b.op("Neg", b.op("Sin", x, name="sin")), b.op("Cos", x, name="cos"))
    report = bisect(model, b.feeds, b="slowplanted:faults=Sin.exposed+Cos.values", shrink=False)
    assert (named(report), [each.nodes[0].name for each in report.harmless]) == ([["cos"]], ["sin"])


def test_a_branch_in_which_a_fault_is_found_is_not_called_untested(bisect):
    model = text_model("""g (float[8] x, bool flag) => (float[8] y) {
        y = If(flag) <
            then_branch = t () => (float[8] u) { u = Neg(x) }, else_branch = e () => (float[8] v) { v = Sin(x) }
        >
    }""")
    feeds = {"x": np.arange(8, dtype=np.float32), "flag": np.array(True)}
    report = bisect(model, feeds, a="ort:opt=off", b="planted:faults=Sin.values")
    assert report.verdict == "diverges" and not any("Not run" in note for note in report.notes)


@pytest.mark.parametrize(("limit", "verdict"), [(40, "diverges"), (1e9, "unresolved")])
def test_a_fusion_fault_that_a_where_hides_on_generated_inputs_is_no_agreement(bisect, limit, verdict):
    model = text_model(f"""g (float[1,4,8,8] x, float[1,4,8] z) => (float[1,4,8] y)
        <float[8] v = {{1, 2, 3, 4, 5, 6, 7, 8}}, float limit = {{{limit}}}> {{
        t = Transpose<perm=[0,1,3,2]>(x)
        fused = MatMul(t, v)
        peak = ReduceMax(z)
        is_large = Greater(peak, limit)
        y = Where(is_large, fused, z)
    }}""")
    assert bisect(model, a="ort:opt=off", b="ort").verdict == verdict


@pytest.mark.parametrize("seed", range(4))
def test_a_generated_flag_is_drawn_again_beside_large_inputs(bisect, seed):
    model = text_model("""g (float[16,16] j, float[16] v, bool flag) => (float[16] y) {
        eye = EyeLike(j)
        pose = Where(flag, j, eye)
        t = Transpose<perm=[1,0]>(pose)
        y = MatMul(t, v)
    }""")
    assert bisect(model, a="ort:opt=off", b="ort", seed=seed, shrink=False).verdict == "diverges"
