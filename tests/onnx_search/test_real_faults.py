"""Faults that the pinned ONNX Runtime and TVM really have, inside healthy models."""

import numpy as np
import onnx
import pytest

import bisect_nn
from benchmarks import sweep
from tests.conftest import named
from tests.models import FIXTURES, Builder, cnn, dims, fault, host, quantised, text_model
from tests.plain_run import run_ort, run_tvm


@pytest.mark.parametrize(
    ("name", "kind", "blame", "passes"),
    [
        ("resize_fractional_linear", "values", "b", ()),
        ("layernorm_broadcast_scale", "values", "b", ()),
        ("relu_nan", "nonfinite", "b", ()),
        ("maxpool_indices", "error", "b", ()),
        ("mod_int_min", "crash", "b", ()),
        ("shape_equal", "values", "b", ()),
        ("ort_resize_crop_same_size", "values", "a", ()),
        ("ort_transpose_matvec", "values", "a", ("MatmulTransposeFusion",)),
        ("ort_relu_clip_f64", "error", "a", ("FuseReluClip",)),
    ],
)
def test_a_grafted_fault_is_named_blamed_and_shrunk(bisect, name, kind, blame, passes):
    model, feeds, culprits = host(name, blocks=0 if name == "relu_nan" else 2)
    report = bisect(model, feeds)
    (finding,) = report.findings
    assert (named(report), finding.kind, finding.blame, finding.passes) == (culprits, kind, blame, passes)
    assert finding.origin == ("optimiser" if passes else "importer or kernel")
    assert finding.repro_elements <= 64
    assert report.rest_agrees
    onnx.checker.check_model(report.out / finding.repro / "model.onnx", full_check=True)


@pytest.mark.parametrize(
    ("name", "kind", "blame"),
    [
        ("expand_runtime_shape", "shape", "b"),
        ("reducemean_int", "dtype", "b"),
        ("upsample_nearest", "values", "b"),
        ("ort_divmul_rank", "shape", "a"),
        ("ort_double_qdq", "values", "a"),
        ("ort_layernorm_pow4", "values", "a"),
        # The reference evaluator shares these two of TVM's mistakes.
        ("convtranspose_output_shape", "values", "undecided"),
        ("maxpool_same_lower", "shape", "undecided"),
    ],
)
def test_a_bare_fault(bisect, name, kind, blame):
    model, feeds = fault(name)
    (finding,) = bisect(model, feeds, shrink=False).findings
    assert (finding.kind, finding.blame, len(finding.nodes)) == (kind, blame, len(model.graph.node))


@pytest.mark.parametrize("strategy", ["auto", pytest.param("bisect", marks=pytest.mark.slow)])
def test_every_cause_is_found_and_a_muted_fault_is_none(bisect, strategy):
    model, feeds, culprits = host("ort_transpose_matvec", "lppool_ceil", muted=["reducel1_noop"], blocks=1)
    report = bisect(model, feeds, strategy=strategy, shrink=False)
    assert named(report) == culprits
    assert all(finding.effect.difference.error > 1e-4 for finding in report.findings)
    if strategy == "auto":
        assert [(h.nodes[0].op_type, h.effect.summary) for h in report.harmless] == [
            ("ReduceL1", "On these inputs it reaches no output.")
        ]


def test_a_muted_place_does_not_stand_for_the_bug(bisect):
    model, feeds, culprits = host("reducel1_noop", muted=["reducel1_noop"], blocks=0)
    report = bisect(model, feeds, shrink=False)
    assert (named(report), len(report.findings[0].places), len(report.harmless)) == (culprits, 1, 1)


def test_the_fingerprint_names_the_bug_and_nothing_else(bisect):
    def fingerprint(model, feeds=None, **settings):
        return bisect(model, feeds, **settings).findings[0].fingerprint

    alone = fingerprint(*fault("resize_fractional_linear"), shrink=False)
    assert alone.startswith("a0ca043e7d")  # stored baselines hold it
    assert alone == fingerprint(FIXTURES / "demo.onnx", a="tvm", b="ort:opt=off")
    assert alone != fingerprint(*fault("resize_antialias"), shrink=False)


def test_the_public_function_on_a_healthy_model():
    model, feeds = cnn()
    report = bisect_nn.bisect(model, a="ort", b="reference", inputs=feeds)
    assert isinstance(report, bisect_nn.Report)
    assert (report.verdict, report.exit_code, report.findings) == ("agree", 0, ())
    assert (report.out / "report.json").exists()


def test_precision_loss_is_named(bisect):
    model = text_model("m (float16[4096] x) => (float16[1] y) { y = ReduceMean(x) }")
    (finding,) = bisect(model, np.ones(4096, np.float16), shrink=False).findings
    assert (finding.blame, finding.precision_loss.a, finding.precision_loss.b) == ("b", 0, 0.5)
    assert "loses precision" in finding.title


@pytest.mark.parametrize("strategy", ["auto", "bisect"])
@pytest.mark.parametrize("amplifier", ["ArgMax", "TopK", "Greater", "Floor"])
def test_a_tie_is_noise_with_its_amplifier_named(bisect, amplifier, strategy):
    """Each row is summed twice, in different orders, so the two results tie but for rounding."""
    b = Builder()
    half = b.rng.normal(size=(64, 200)).astype(np.float32)
    x = b.input(np.stack([half, b.rng.permuted(half, axis=1)], 1))
    sums = b.op("ReduceSum", x, b.const([2], np.int64), keepdims=0, name="sum")
    if amplifier == "TopK":
        b.nodes.append(onnx.helper.make_node("TopK", [sums, b.const([1], np.int64)], ["top", y := "indices"]))
    elif amplifier == "ArgMax":
        y = b.op("ArgMax", sums, axis=1)
    else:
        gap = b.op("MatMul", sums, b.const([[1], [-1]]))
        y = b.op("Floor", gap) if amplifier == "Floor" else b.op("Greater", gap, b.const(0))
    report = bisect(b.model(y), b.feeds, strategy=strategy)
    assert (report.verdict, report.exit_code, report.findings) == ("noise", 0, ())
    assert report.noise.first.name == "sum"
    assert report.noise.amplifier.op_type in (amplifier, "MatMul")


def test_slow_drift_is_noise(bisect):
    b = Builder()
    x = b.input((256,))
    for _ in range(24):  # a chaotic map, which about doubles an error at each step
        x = b.op("Sin", b.op("Mul", x, b.const(2.9)))
    report = bisect(b.model(x), b.feeds)
    assert (report.verdict, report.noise.first.op_type) == ("noise", "Sin")
    strict = bisect(b.model(x), b.feeds, atol=1e-3)
    assert (strict.verdict, strict.exit_code) == ("noise", 1)


@pytest.fixture
def qdq(tmp_path):
    model, feeds = cnn(blocks=4, channels=16, size=32)
    return onnx.load(quantised(model, feeds, tmp_path / "qdq.onnx", per_channel=True)), feeds


def test_flips_in_a_quantised_model_are_noise(bisect, qdq):
    report = bisect(*qdq, a="ort:opt=off")
    assert (report.verdict, report.noise.amplifier.op_type) == ("noise", "QuantizeLinear")
    assert report.noise.self_difference >= report.noise.observed / 4


@pytest.mark.parametrize("strategy", ["auto", pytest.param("bisect", marks=pytest.mark.slow)])
def test_a_real_fault_is_found_past_the_flips(bisect, qdq, strategy):
    model, feeds = qdq
    last = model.graph.output[0].name
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 1, 1.01, 1.04], np.float32), "scales"))
    model.graph.node.append(onnx.helper.make_node("Resize", [last, "", "scales"], ["y"], "resize", mode="linear"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [1, 16, 32, 33]))
    assert named(bisect(model, feeds, a="ort:opt=off", strategy=strategy, shrink=False)) == [["resize"]]


def test_a_users_tolerance_makes_rounding_a_finding_marked_as_such(bisect):
    model = text_model("m (float[8,300] x) => (float[1,1] y) { t = Neg(x)  [sum] y = ReduceSum(t) }")
    assert bisect(model).verdict == "agree"
    report = bisect(model, rtol=0, atol=0, shrink=False)
    assert (named(report), report.findings[0].rounding_sized, report.exit_code) == ([["sum"]], True, 1)


def test_random_ops_get_one_draw(bisect):
    model = text_model("""m (float[50] x) => (float[50] y) <float r = {0.5}, bool on = {1}> {
        n = RandomNormalLike(x)  t = Add(x, n)  d = Dropout(t, r, on)  y = Tanh(d) }""")
    report = bisect(model, b="reference")
    assert (report.verdict, "same draw" in report.notes[0]) == ("agree", True)


def test_an_unsupported_random_op_hides_no_wrong_value(bisect):
    model = text_model("""m (float[4,4] x) => (float[4,4] y) {
        [random] n = RandomNormalLike(x)  t = Add(x, n)  [l1] y = ReduceL1 <noop_with_empty_axes = 1> (t) }""")
    report = bisect(model, shrink=False)
    assert (named(report), [f.kind for f in report.findings]) == ([["random"], ["l1"]], ["unsupported", "values"])


def test_a_fault_inside_a_function_and_a_branch(bisect):
    model = text_model("""m (float[4,4] x, bool c) => (float[4,4] y) {
        y = If(c) <then_branch = g () => (float[4,4] p) { p = local.F(x) },
                   else_branch = h () => (float[4,4] q) { q = Neg(x) }> }
        <domain: "local", opset_import: ["" : 18]> F (u) => (v) {
            t = Neg(u)  [l1] v = ReduceL1 <noop_with_empty_axes = 1> (t) }""")
    report = bisect(model, {"c": np.array(True)}, shrink=False)
    assert (named(report), len(report.findings[0].nodes[0].inside)) == ([["l1"]], 2)


def test_a_side_that_refuses_an_invalid_index_is_not_blamed(bisect):
    model = text_model("m (float[4] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    (finding,) = bisect(model, {"i": np.array([4])}, shrink=False).findings
    assert (finding.kind, finding.mismatch.side, finding.blame) == ("error", "a", "undecided")


def test_an_opset_that_a_side_cannot_load_is_no_ops_fault(bisect):
    with pytest.raises(bisect_nn.UsageError, match="lone Relu or Add node of IR version 10 and opset 29"):
        bisect(text_model("m (float[2] x) => (float[2] y) { y = Neg(x) }", opset=29))


@pytest.mark.slow
def test_a_sample_of_onnxs_node_cases(pool, tmp_path):
    answers = {
        case.name: sweep.sweep_one(case, pool, tmp_path / case.name, set()) for case in sweep.node_cases()[5::110]
    }
    assert not {name: answer for name, answer in answers.items() if answer[0].isupper()}
    assert {"agree", "diverges"} <= {answer for answer, _ in answers.values()}


@pytest.mark.parametrize(
    ("side", "kind", "op_types"),
    [("tvm", "shape", ["MaxPool"]), ("planted:faults=MaxPool.shape", "error", ["MaxPool", "MatMul"])],
    ids=["other values", "the right values in another shape"],
)
def test_a_wrong_shape_that_makes_a_later_op_raise_is_one_finding(bisect, side, kind, op_types):
    model, feeds = fault("maxpool_same_lower")
    b = Builder()
    b.nodes, b.feeds = [*model.graph.node], feeds
    right = dims(model.graph.output[0])
    y = b.op("MatMul", model.graph.output[0].name, b.const(np.eye(right[-1]) + 1))
    report = bisect(b.model(y), feeds, b=side, shrink=False)
    (finding,) = report.findings
    assert report.symptom.kind == "error" and report.rest_agrees and not report.harmless
    assert (finding.kind, [node.op_type for node in finding.nodes]) == (kind, op_types)


@pytest.mark.slow
def test_an_old_kernel_that_shares_the_evaluators_mistake_does_not_outvote_a_right_one(bisect):
    model = text_model("""g (float[1,1,4,4] x) => (float[1,1,3,3] y) {
        y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x) }""")
    (finding,) = bisect(model, a="ort:opt=off", b="ort:version=1.26.0", shrink=False).findings
    assert (finding.blame, finding.votes[-1].wrong) == ("undecided", "b")


def test_a_constant_that_the_importer_refuses_is_named(bisect):
    report = bisect(
        text_model("""g (float[8] x) => (float[8] y) {
        [k] k = Constant<value_float=0.5>()  m = Mul(x, k)  y = Add(m, k) }""")
    )
    assert (named(report), report.rest_agrees) == ([["k"]], True)


def test_a_failure_that_no_cut_leaves_behind_ends_the_search(bisect):
    """A Constant with a tensor goes into every slice that reads it."""
    text = "g (float[2] x) => (float[2] y, float k) { k = Constant<value=float {2}>()  m = Mul(x, k)  y = Add(m, k) }"
    report = bisect(text_model(text), b="planted:faults=Constant.error", shrink=False)
    assert report.verdict == "diverges"


def test_a_wrong_result_that_the_side_itself_takes_and_gets_right_is_no_finding(bisect):
    """As in a traced `expand(n, -1)`. TVM's Equal misses the -1, and its Expand then keeps that dim all the same."""
    model = text_model(
        """g (float[2, 3] x) => (float[2, 3] y)
        <int64 zero = {0}, int64[1] first = {0}, int64[1] keep = {-1}, int64[2] keeps = {-1, -1},
         int64[2] ones = {1, 1}, float[1, 3] token = {1, 2, 3}> {
            s = Shape(x) k = Gather(s, zero) n = Unsqueeze(k, first) c = Concat<axis=0>(n, keep) r = Reshape(c, keep)
            e = Equal(r, keeps) w = Where(e, ones, r) t = Expand(token, w) y = Add(x, t)
        }"""
    )
    assert not bisect(model).findings


def test_a_shrunk_repro_does_not_slip_into_another_bug(bisect):
    """At a size that the scale does not divide, TVM's Resize is wrong without antialias too."""
    model = text_model("""g (float[1,2,10,10] x) => (float[1,2,5,5] y) <float[4] s = {1, 1, 0.5, 0.5}> {
        y = Resize<mode="linear", antialias=1>(x, "", s)
    }""")
    folder = bisect(model).out / "finding-1"
    repro = onnx.load(folder / "model.onnx")
    x = onnx.numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_0/input_0.pb"))
    feeds = {repro.graph.input[0].name: x}
    assert x.size <= 16
    next(each for each in repro.graph.node[0].attribute if each.name == "antialias").i = 0
    np.testing.assert_allclose(run_tvm(repro, feeds), run_ort(repro, feeds), atol=1e-5)


def test_a_fault_that_needs_an_open_gate_and_another_size_is_found(bisect):
    model = text_model("""g (float[1,1,H,W] image, float[1] mask) => (float[1,1,H,W] y)
        <float[4] half = {1, 1, 0.5, 0.5}, float one = {1}> {
        small = Resize<mode="linear">(image, "", half)
        gate = Sub(one, mask)
        gated = Mul(small, gate)
        peak = ReduceMax(gated)
        y = Add(image, peak)
    }""")
    assert [each.nodes[-1].op_type for each in bisect(model).findings] == ["Resize"]
