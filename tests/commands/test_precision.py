import html
import json
import math
import re
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.backends import registry
from bisect_nn.backends.spec import parse_spec
from bisect_nn.commands.precision import output, search
from bisect_nn.commands.precision.quality import ErrorMeasure, JudgedSample, relative_errors
from bisect_nn.commands.precision.results import BeforeAndAfter
from bisect_nn.graph.index import Graph
from bisect_nn.web.jobs import outcome_in
from tests.models import FIXTURES, text_model

EXACT, ROUNDS = "ort:opt=off", "reference"  # NumPy really computes in float16, and compiles nothing


def network(trap="", places=(), depth=4, opset=17):
    """Residual layers. The nodes are named for their outputs."""
    rng, lines, weights = np.random.default_rng(0), [], {"k": 300.0, "third": 0.3}
    for n in range(depth):
        weights[f"w{n}"] = rng.normal(size=(16, 16)) / 4
        lines.append(f"h{n} = MatMul(x{n}, w{n})")
        if n not in places:
            lines.append(f"t{n} = Tanh(h{n})")
        elif trap == "overflow":
            lines += [f"big{n} = Mul(h{n}, k)", f"square{n} = Mul(big{n}, big{n})"]
            lines += [f"mean{n} = ReduceMean<axes=[-1]>(square{n})", f"root{n} = Sqrt(mean{n})"]
            lines.append(f"t{n} = Div(big{n}, root{n})")
        else:
            gain = np.where(np.arange(16) == 5, 2000, 1)
            weights |= {"up": np.diag(gain), "down": np.diag(1 / gain)}
            lines += [f"wide{n} = MatMul(h{n}, up)", f"back{n} = MatMul(wide{n}, down)", f"t{n} = Tanh(back{n})"]
        lines += [f"s{n} = Mul(t{n}, third)", f"x{n + 1} = Add(x{n}, s{n})"]
    return parsed(f"g (float[N,16] x0) => (float[N,16] x{depth}) {{ {' '.join(lines)} }}", opset, **weights)


def parsed(text, opset=17, named=True, **weights):
    model = text_model(text, opset)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(v), k) for k, v in weights.items())
    for node in model.graph.node if named else ():
        node.name = node.output[0]
    return model


def samples(count=8, name="x0", shape=(8, 16)):
    rng = np.random.default_rng(1)
    return [{name: rng.uniform(-2, 2, shape).astype(np.float32)} for _ in range(count)]


@pytest.fixture
def precision(warm, tmp_path):
    def run(model, to, limit, b, inputs=None, **flags):
        flags["max_error"] = limit
        return bisect_nn.precision(model, to, b=b, inputs=inputs, out=tmp_path / "out", **flags)

    return run


def on_ort(model, feeds):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def saved(result):
    model = onnx.load(result.out / result.result)
    onnx.checker.check_model(model, full_check=True)
    return model


def really_rounding(model):
    return lambda feeds: onnx.reference.ReferenceEvaluator(model).run(None, feeds)[0]


def misses(model, run, inputs, limit):
    pairs = [(on_ort(model, feeds), run(feeds)) for feeds in inputs]
    return sum(not np.abs(a - b).max() <= limit * np.abs(a).max() for a, b in pairs)


def printed_arguments(result):
    shown = re.search(r'id="code"[^>]*>(.*?)</', (result.out / "report.html").read_text(), re.DOTALL)
    return shown and eval(f"dict({html.unescape(shown[1])})")


def causes(result):
    return {entry.node.name: entry.cause for entry in result.kept}


def test_an_overflow_on_tvm_is_cured_in_few_compiles_and_the_page_shows_it(precision, open_page):
    model = network("overflow", {1}, depth=2)
    result = precision(model, "fp16", 0.02, "tvm", samples())
    assert causes(result) == dict.fromkeys(["square1", "mean1", "root1"], "overflow")
    assert result.met and result.minimal and result.plain_error > 0.02 > result.error
    assert all(entry.error_if_dropped > 0.02 for entry in result.kept)
    assert result.compiles["b"] == 5  # plain, each node alone, switchable, result, float32
    assert (result.samples.searched, result.samples.held_out) == (5, 3)
    assert result.seconds.before > 0 and result.seconds.after > 0
    assert result.bytes.after == (result.out / result.result).stat().st_size
    readers = {name: node.op_type for node in saved(result).graph.node for name in node.input}
    assert readers["square1"] == "ReduceMean" and readers["mean1"] == "Sqrt"  # no Cast between kept nodes
    page = open_page(result.out / "report.html")
    assert page.locator("#chart .trial").count() == len(result.trials) > 5
    assert page.locator("#kept tr").count() == 4
    assert not page.locator("#code").count()  # as a converter's node_block_list, these nodes would still overflow


def test_two_weak_places_are_both_found_and_the_error_is_the_written_models(precision):
    model, inputs = network("overflow", {0, 2}), samples()
    result = precision(model, "fp16", 0.02, ROUNDS, inputs)
    assert set(result.keep) == {f"{op}{n}" for op in ("square", "mean", "root") for n in (0, 2)}
    mixed = onnx.reference.ReferenceEvaluator(saved(result))
    pairs = [(on_ort(model, feeds), mixed.run(None, feeds)[0]) for feeds in inputs]
    errors = [np.abs(a - b).max() / np.abs(a).max() for a, b in pairs]
    assert result.error == pytest.approx(max(errors), rel=0.01)
    assert result.unseen_error == pytest.approx(max(errors[1::3]), rel=0.01)
    assert 0.9999 < result.outputs[0].cosine_similarity < 1
    assert result.narrow_weights == 1 and 0.8 < result.narrow_arithmetic < 1


def test_top_suspects_that_the_limit_can_bear_are_dropped(precision):
    """Every element of y errs a little, which ranks first. One element of z errs by too much."""
    text = """g (float[8,16] x0) => (float[8,16] y, float[8,16] z) {
        raised = Add(x0, even)  y = Sub(raised, even)  spiked = Add(x0, spike)  z = Sub(spiked, spike) }"""
    inputs, spike = samples(1), np.zeros((8, 16))
    inputs[0]["x0"][0, 0], spike[0, 0] = 0.1, 256
    result = precision(parsed(text, even=70, spike=spike), "fp16", 0.02, ROUNDS, inputs)
    assert result.keep == ("spiked", "z") and max(point.kept for point in result.trials) == 4


def test_an_overflow_that_onnx_runtime_hides_is_found_all_the_same(precision):
    model, inputs = network("overflow", {1}, depth=2), samples()
    result = precision(model, "fp16", 0.02, "ort", inputs)
    assert result.met and result.keep == ("square1", "mean1", "root1") and "skips some rounding" in result.notes[0]
    assert misses(model, really_rounding(saved(result)), inputs, 0.02) == 0


def test_a_kept_node_reads_a_shared_constant_unrounded(precision):
    text = """g (float[8,16] x0) => (float[8,16] y) { tiny = Constant<value_float=1e-9>()
        small = Mul(x0, tiny)  back = Div(small, tiny)  shifted = Add(x0, tiny)  y = Add(back, shifted) }"""
    result = precision(parsed(text), "fp16", 0.01, ROUNDS, samples())
    assert causes(result) == {"small": "underflow", "back": "underflow"} and result.error < 0.002


def test_bodies_are_converted_and_an_op_without_float16_is_listed(precision):
    text = """g (float[8,16] x0) => (float[8,16] y) {
        three = Constant<value_int=3>()  zero = Constant<value_float=0.0>()  one = Constant<value_float=1.0>()
        wave = Sin(x0)
        looped = Loop(three, , x0) <body = step (int64 i, bool go, float[8,16] v) => (bool on, float[8,16] w) {
            on = Identity(go)  w = Add(v, wave) }>
        top = ReduceMax<keepdims=0>(wave)  steps = Range(zero, top, one)  y = Add(looped, steps) }"""
    result = precision(parsed(text), "fp16", 0.01, EXACT, samples())
    assert result.met and causes(result) == {"steps": "unsupported"}
    loop = next(node for node in saved(result).graph.node if node.op_type == "Loop")
    assert loop.attribute[0].g.output[1].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def test_a_slow_backend_that_lacks_a_narrow_op_with_samples_of_two_shapes(precision, monkeypatch):
    monkeypatch.setitem(registry.folders(), "nohalftanh", "no_half_tanh:NoHalfTanh")
    text = "g (float[N,16] x0) => (float[N,16] y) { t = Tanh(x0)  sq = Mul(x0, x0)  r = Sqrt(sq)  y = Add(t, r) }"
    small, large = samples(1)[0], {"x0": samples(1, shape=(3, 16))[0]["x0"] * 1000}
    result = precision(parsed(text), "fp16", 0.01, "nohalftanh", [small, samples(2)[1], large])
    assert (
        result.error < 0.01
        and result.minimal
        and causes(result) == {"t": "unsupported", "sq": "overflow", "r": "overflow"}
    )
    assert "no float16 Tanh" in result.kept[0].why and any("both formats" in note for note in result.notes)


def test_a_faster_rehearsal_that_gives_other_values_is_given_up(precision, monkeypatch):
    model, inputs = network("overflow", {0}, depth=1), samples(2)
    asked = []
    monkeypatch.setattr(search, "rehearsing_spec", lambda *_: asked.append(EXACT) or parse_spec(EXACT))
    result = precision(model, "fp16", 0.02, "tvm", inputs)
    assert asked == [EXACT] and result.minimal and any("both formats" in note for note in result.notes)


def test_int8_outliers_are_kept_and_the_printed_arguments_make_the_model(precision, tmp_path, monkeypatch):
    from onnxruntime import quantization

    model, inputs = network("outlier", {0, 2}, opset=11), samples(8)
    result = precision(model, "int8", 0.05, EXACT, inputs)
    assert causes(result) == {"back0": "outlier", "back2": "outlier"} and "channel 5 " in result.kept[0].why
    assert result.met and result.minimal and result.plain_error > 0.1 and "per-channel" in result.recipe
    assert (result.samples.held_out, result.samples.joined) == (3, 0)

    monkeypatch.chdir(result.out)
    quantization.quantize_static(result.named_model, tmp_path / "again.onnx", **printed_arguments(result))
    again = onnx.load(tmp_path / "again.onnx")
    for feeds in samples(12)[8:]:
        np.testing.assert_array_equal(on_ort(again, feeds), on_ort(saved(result), feeds))


def test_both_ops_that_quantise_one_tensor_are_kept(precision):
    gain = np.where(np.arange(16) == 5, 2000, 1)
    text = "g (float[1,16,8] x0) => (float[1,16,8] y) { a = Conv(x0, up)  b = Conv(a, down)  y = Conv(b, same) }"
    weights = {k: np.diag(v)[..., None] for k, v in (("up", gain), ("down", 1 / gain), ("same", gain * 0 + 1))}
    result = precision(parsed(text, **weights), "int8", 0.05, EXACT, samples(shape=(1, 16, 8)))
    assert result.met and result.keep == ("a", "b")
    assert result.narrow_arithmetic == pytest.approx(1 / 3) == result.narrow_weights


def test_int8_on_tvm_rehearses_on_onnx_runtime_and_proves_on_tvm(precision):
    result = precision(network("outlier", {0}, depth=1), "int8", 0.05, "tvm", samples())
    assert result.keep == ("back0",) and result.met and result.minimal
    assert result.compiles["b"] <= 6 < sum(point.is_rehearsal for point in result.trials) + len(result.recipes)


def test_weights_only_leaves_every_activation_in_float32(precision):
    result = precision(network("outlier", {1}), "int8", 0.02, EXACT, samples(), weights_only=True)
    op_types = [node.op_type for node in saved(result).graph.node]
    assert op_types.count("DequantizeLinear") == op_types.count("MatMul") and "QuantizeLinear" not in op_types
    assert result.met and result.narrow_weights > 0.99 and result.narrow_arithmetic == 0


SQUARES = "g (float[8,16] x0) => (float[8,16] y) { square = Mul(x0, x0)  root = Sqrt(square)  y = Neg(root) }"


def test_unseen_samples_that_miss_join_the_search_and_the_others_test_the_result(precision):
    inputs = samples(12)
    inputs[4]["x0"] *= 1000
    result = precision(parsed(SQUARES), "fp16", 0.01, ROUNDS, inputs)
    assert result.met and causes(result) == {"square": "overflow", "root": "overflow"}
    assert (result.samples.searched, result.samples.held_out, result.samples.joined) == (10, 2, 2)
    assert any("joined the search" in warning for warning in result.warnings)


def test_a_tensor_that_nearly_overflows_stays_in_float32(precision):
    model, inputs = parsed(SQUARES), [{"x0": feeds["x0"] * 125} for feeds in samples(9)]
    result = precision(model, "fp16", 0.01, ROUNDS, inputs[:8])
    assert result.met and causes(result) == {"square": "overflow", "root": "overflow"}
    assert misses(model, really_rounding(saved(result)), [{"x0": inputs[8]["x0"] * 1.1}], 0.01) == 0


def test_samples_of_many_shapes_share_a_compile_and_a_dim_of_one_size_is_named(precision):
    text = "g (float[B,N,16] x0) => (float[B,N,16] y) { y = MatMul(x0, w) }"
    inputs = [samples(1, shape=(1, n, 16))[0] for n in range(1, 13)]
    result = precision(parsed(text, w=np.eye(16)), "int8-dynamic", 0.05, "ort", inputs)
    assert result.met and result.compiles["b"] < len(inputs)
    assert "Every sample has B=1. If you run other sizes, add samples of those." in result.notes


def test_a_miss_on_the_last_unseen_samples_is_a_miss(precision):
    inputs = samples(8)
    inputs[7]["x0"] *= 1000
    result = precision(parsed(SQUARES), "fp16", 0.01, ROUNDS, inputs)
    assert result.exit_code == 1 and result.unseen_error == math.inf and "on the unseen" in result.reason


@pytest.mark.parametrize(("inputs", "said"), [(None, "generated"), (samples(7), "With 7"), (samples(4) * 3, "With 4")])
def test_generated_few_or_repeated_samples_prove_nothing(precision, inputs, said):
    result = precision(parsed(SQUARES), "fp16", 0.01, EXACT, inputs)
    assert result.met is None and result.exit_code == 3 and said in result.reason and saved(result)
    assert output.headline(result).startswith("Unproven")
    with pytest.raises(TypeError, match=r"result\.met"):
        bool(result)


def test_int8_from_eight_samples_holds_on_new_ones(precision):
    model, rng = network(depth=3), np.random.default_rng(2)
    inputs = [{"x0": rng.normal(size=(4, 16)).astype(np.float32)} for _ in range(68)]
    result = precision(model, "int8", 0.03, EXACT, inputs[:8])
    assert result.met and result.narrow_weights > 0.6
    assert misses(model, partial(on_ort, saved(result)), inputs[8:], 0.03) <= 2


def test_int8_keeps_scores_beside_boxes_and_the_bounds_of_a_clip(precision):
    text = """g (float[8,16] x0) => (float[8,64] y) { h = MatMul(x0, w)  boxes = Mul(h, side)  scores = Sigmoid(h)
        wide = Mul(h, two)  raised = Clip(wide, one, six)  capped = Clip(h, zero, two)
        y = Concat<axis=1>(boxes, scores, raised, capped) }"""
    w = np.random.default_rng(0).normal(size=(16, 16)) / 4
    model, inputs = parsed(text, w=w, side=160, zero=0, one=1, two=2, six=6), samples(9)
    result = precision(model, "int8", 0.1, EXACT, inputs[:8])
    expected, got = (on_ort(each, inputs[8]) for each in (model, saved(result)))
    assert result.met and causes(result)["raised"] == "unsupported" and np.abs(expected - got)[:, 16:32].max() < 0.1
    assert got[:, 32:48].min() == 1 and on_ort(saved(result), {"x0": inputs[8]["x0"] * 3})[:, 48:].max() <= 2.01


def test_integer_outputs_stay_exact(precision):
    text = "g (float[8,16] x0) => (int64[8,16] y, float[8,16] z) { s = Mul(x0, k)  y = Cast<to=7>(s)  z = Tanh(x0) }"
    result = precision(parsed(text, k=3000), "fp16", 0.01, "ort", samples())
    assert result.met and result.keep == ("s", "y")


def branching(condition):
    """Both branches call their weight `k`, and the second overflows."""
    text = f"""g (float[8,16] x0{", bool flag" * (not condition)}) => (float[8,16] y) {{ {condition}
        h = MatMul(x0, w)  t = Relu(h)  only = Neg(h)
        chosen = If(flag) <then_branch = a () => (float[8,16] p) <float k = {{2}}> {{ p = Mul(t, k) }},
            else_branch = b () => (float[8,16] q) <float k = {{1e5}}> {{ big = Mul(only, k)  q = Div(big, k) }}>
        y = MatMul(chosen, w) }}"""
    return parsed(text, w=np.random.default_rng(0).normal(size=(16, 16)) / 4, zero=0)


@pytest.mark.parametrize("to", ["fp16", "int8"])
def test_a_branch_behind_a_boolean_input_is_run_too(precision, to):
    model, inputs = branching(""), [feeds | {"flag": np.array(True)} for feeds in samples()]
    result = precision(model, to, 0.05, "ort", inputs)
    assert result.met and result.samples.searched == 5 and ("chosen" in result.keep) == (to == "fp16")
    run = really_rounding(saved(result)) if to == "fp16" else partial(on_ort, saved(result))
    assert misses(model, run, [inputs[1] | {"flag": np.array(False)}], 0.05) == 0


def test_what_only_a_branch_that_no_sample_runs_could_test_stays_in_float32(precision):
    result = precision(
        branching("top = ReduceMax<keepdims=0>(x0)  flag = Greater(top, zero)"), "fp16", 0.01, "ort", samples()
    )
    assert result.met and causes(result) == dict.fromkeys(["only", "chosen", "y"], "untested")


def test_dynamic_int8_is_what_the_printed_arguments_make_and_stores_a_shared_weight_once(precision, tmp_path):
    from onnxruntime import quantization

    text = """g (float[8,16] x0, int64[8] ids) => (float[8,64] y) { found = Gather(table, ids)  wide = MatMul(x0, up)
        back = MatMul(wide, down)  a = Gemm<transB=1>(back, w, bias)  b = Add(a, found)
        c = MatMul(b, shared)  y = MatMul(c, shared) }"""
    rng, gain = np.random.default_rng(0), np.where(np.arange(16) == 5, 2000, 1)
    shapes = {"table": (100, 64), "w": (64, 16), "bias": (64,), "shared": (64, 64)}
    stored = {name: rng.normal(size=shape) / 4 for name, shape in shapes.items()}
    model = parsed(text, up=np.diag(gain), down=np.diag(1 / gain), **stored)
    inputs = [feeds | {"ids": rng.integers(0, 100, 8)} for feeds in samples()]
    result = precision(model, "int8-dynamic", 0.06, "ort", inputs)
    assert result.met and causes(result) == {"back": "outlier"} and result.bytes.after < 0.45 * result.bytes.before
    assert sum(tensor.dims == [64, 64] for tensor in saved(result).graph.initializer) == 1
    quantization.quantize_dynamic(model, tmp_path / "again.onnx", **printed_arguments(result))
    again = onnx.load(tmp_path / "again.onnx")
    np.testing.assert_array_equal(on_ort(again, inputs[1]), on_ort(saved(result), inputs[1]))


def test_the_printed_arguments_keep_a_gemm_in_float32(precision, tmp_path):
    from onnxruntime import quantization

    rng, text = np.random.default_rng(0), "g (float[8,16] x0) => (float[8,16] y) { t = Gemm(x0, u)  y = Gemm(t, v) }"
    is_ignored = np.arange(16) == 0  # this feature takes all of int8's range
    model = parsed(text, u=rng.normal(size=(16, 16)) * ~is_ignored[:, None], v=rng.normal(size=(16, 16)))
    inputs = [{"x0": np.where(is_ignored, np.float32(500), feeds["x0"])} for feeds in samples()]
    result = precision(model, "int8-dynamic", 0.05, "ort", inputs)
    assert result.keep == ("t",)
    quantization.quantize_dynamic(model, tmp_path / "again.onnx", **printed_arguments(result))
    again = onnx.load(tmp_path / "again.onnx")
    np.testing.assert_array_equal(on_ort(again, inputs[0]), on_ort(saved(result), inputs[0]))


def test_arguments_that_make_another_model_are_not_printed(precision):
    """The function takes a Constant for no weight, and leaves its MatMul in float32."""
    model = parsed("g (float[8,16] x0) => (float[8,16] y) { y = MatMul(x0, w) }")
    weight = onnx.numpy_helper.from_array(np.random.default_rng(0).standard_normal((16, 16), "f"))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    result = precision(model, "int8-dynamic", 0.05, "ort", samples())
    assert result.met and result.quantize_dynamic is None and not printed_arguments(result)
    assert any(note.startswith("No arguments for quantize_dynamic") for note in result.notes)


def test_bfloat16_has_the_range_that_float16_lacks(precision):
    result = precision(network("overflow", {1}, depth=2), "bf16", 0.05, ROUNDS, samples())
    assert result.met and not result.keep and result.narrow_arithmetic == 1 and result.error > 0.002
    assert {tensor.data_type for tensor in saved(result).graph.initializer} == {onnx.TensorProto.BFLOAT16}


def test_a_backend_that_cannot_compute_in_bfloat16_gets_the_weights_in_it(precision):
    result = precision(network(), "bf16", 0.05, "ort", samples())
    assert result.met and result.weights_only and result.narrow_weights > 0.99 and result.narrow_arithmetic == 0
    assert any("only the weights" in warning for warning in result.warnings)


def test_the_users_metric_decides_what_is_kept(precision, tmp_path):
    text = """g (float[8,16] x0) => (float[8,16] y, float[8,16] z) {
        s = Add(x0, k)  y = Sub(s, k)  t = Add(x0, k)  z = Sub(t, k) }"""
    (tmp_path / "task.py").write_text(
        "def error(expected, got, inputs):\n    return abs(got['z'] - inputs['x0']).max()"
    )
    result = precision(parsed(text, k=1000), "fp16", 0.01, ROUNDS, samples(), metric=f"{tmp_path}/task.py:error")
    assert (
        result.met and result.keep == ("t", "z") and result.metric == "task.py:error" and result.outputs[0].error > 0.1
    )


@pytest.mark.parametrize(
    ("metric", "said"),
    [
        ("task.py", "as task.py:error"),
        ("missing.py:error", "does not exist"),
        (lambda expected, got, inputs: got["logits"], r"KeyError\('logits'\) at line \d+ of test_precision.py.*'y'"),
        (lambda expected, got, inputs: got["y"], "one number"),
        (lambda expected, got, inputs: 1.0, "lower is better"),
    ],
)
def test_a_metric_that_is_no_use_is_refused(precision, metric, said):
    with pytest.raises(UsageError, match=said):
        precision(parsed(SQUARES), "fp16", 0.01, EXACT, samples(), metric=metric)


def error_between(expected, got, declared="float[N,M] y", **feeds):
    """The worst over the samples, which are the first axis."""
    inputs = ", ".join(f"int64[N,S] {name}" for name in feeds)
    graph = Graph(
        text_model(f"g (float[1] x{', ' * bool(feeds)}{inputs}) => ({declared}) {{ y = Identity(x) }}"), Path()
    )
    examples = [JudgedSample("", feeds, {"y": np.float32(each)}) for each in expected]
    error_measure = ErrorMeasure(graph, examples)
    return max(error_measure.errors(example, {"y": np.float32(y)})[0] for example, y in zip(examples, got, strict=True))


@given(st.integers(0, 99), st.floats(16, 1e6), st.sampled_from([(1, 6), (50, 6), (1, 6, 40)]))
@settings(max_examples=25)
def test_scores_count_beside_boxes_of_any_size_and_noise_makes_no_parts(seed, side, shape):
    rng = np.random.default_rng(seed)
    expected = rng.uniform(0, 1, (8, *shape))
    assert error_between(expected - 0.5, expected - 0.499) < 0.005
    expected[:, :, :4] *= side
    wiped = expected.copy()
    wiped[:, :, 4:] = 0
    assert error_between(expected, wiped) > 0.9 and error_between(expected, expected * 1.01) < 0.0101


@pytest.mark.parametrize("mask", [-100, -1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_masked_logits_do_not_set_the_scale(mask):
    rng = np.random.default_rng(0)
    logits, is_masked = rng.normal(size=(8, 2, 20)), rng.random((8, 2, 20)) < 0.3
    expected = np.where(is_masked, mask + logits, logits)
    assert error_between(expected, np.where(is_masked, expected, 0)) == 1


@pytest.mark.parametrize(
    ("declared", "other", "is_padding"),
    [
        ("float[N,S,4] y", "ids", True),
        ("float[N,T,4] y", "ids", True),
        ("float[N,6,4] y", "ids", False),
        ("float[N,T,4] y", "decoder_input_ids", False),
    ],
)
def test_padding_is_left_out_only_along_the_masks_own_tokens(declared, other, is_padding):
    mask, expected = np.array([[1, 1, 1, 1, 0, 0]]), np.ones((1, 1, 6, 4))
    feeds = {"attention_mask": mask, other: mask}
    assert error_between(expected, expected * mask[..., None], declared, **feeds) == (0 if is_padding else 1)
    assert error_between(expected, expected * mask[:, ::-1, None], declared, **feeds) == 1


def test_a_report_of_version_1_opens_and_no_field_of_it_is_gone(precision):
    folder = FIXTURES / "precision-v1"
    result = precision(parsed(SQUARES), "fp16", 0.01, EXACT, samples())
    assert outcome_in(folder, "precision") == outcome_in(result.out, "precision") is not None
    old, today = (json.loads((each / "report.json").read_text()) for each in (folder, result.out))
    assert old.keys() < today.keys() and (old["schema_version"], today["schema_version"]) == (1, 2)


def test_a_result_that_gains_nothing_says_so_in_its_first_line(precision):
    result = precision(parsed(SQUARES), "fp16", 0.01, EXACT, samples())
    assert output.headline(replace(result, seconds=BeforeAndAfter(1, 0.95))).endswith("neither smaller nor faster")
    assert output.headline(replace(result, seconds=BeforeAndAfter(1, 0.5))).endswith("kept in float32")


def test_a_limit_that_cannot_be_met_gives_the_best_model_and_the_reason(precision):
    result = precision(network(), "int8", 1e-5, EXACT, samples())
    assert result.exit_code == 1 and "Raise --max-error" in result.reason and not result.minimal
    assert 1e-5 < result.samples.searched_error < result.plain_error / 2
    assert any(node.op_type == "DequantizeLinear" for node in saved(result).graph.node)


def test_a_backend_that_is_wrong_in_float32_too_is_named_as_the_reason(precision):
    model = parsed("g (float[8,16] x0) => (float[8,16] y) { t = Tanh(x0)  s = Sin(t)  y = MatMul(s, w) }", w=np.eye(16))
    result = precision(model, "int8", 0.05, "planted:faults=Sin.values", samples())
    assert result.exit_code == 1 and "Even the float32 model errs by 0.25" in result.reason


def test_a_result_that_is_nearly_all_float32_says_so(precision):
    text = "g (float[8,16] x0) => (float[8,16] y) { h = MatMul(x0, up)  s = MatMul(h, down)  y = Neg(s) }"
    result = precision(parsed(text, up=np.eye(16) * 1e6, down=np.eye(16) / 1e6), "fp16", 0.01, ROUNDS, samples())
    assert result.met and any("nearly all float32" in warning for warning in result.warnings)


def test_an_output_that_could_show_no_error_is_pointed_out(precision):
    text = "g (float[8,16] x0) => (float[8,16] y, float[8,16] z) { y = Sub(x0, x0)  z = Tanh(x0) }"
    result = precision(parsed(text), "fp16", 0.01, EXACT, samples())
    assert result.met and result.warnings[-1].startswith("Every value of 'y' in")


def test_ctrl_c_keeps_the_best_model_so_far(tmp_path):
    signals = [signal.SIGINT]

    def interrupt(progress):
        if progress.stage == "drop nodes" and signals:  # once, since each compile reports the stage again
            signal.getsignal(signal.SIGINT)(signals.pop(), None)  # the command's own tests send real signals

    with pytest.raises(KeyboardInterrupt):
        model = network("overflow", {1})
        bisect_nn.precision(model, "fp16", b=ROUNDS, inputs=samples(), out=tmp_path, progress=interrupt)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["met"] and not report["minimal"] and "interrupted" in report["stopped"]
    assert {"square1", "mean1", "root1"} <= set(report["keep"]) and (tmp_path / report["result"]).exists()


def test_a_spent_budget_gives_no_claim_that_was_not_measured(precision):
    result = precision(network("overflow", {1}), "fp16", 0.02, ROUNDS, samples(), budget=1e-6)
    assert result.exit_code == 1 and "the budget ran out" in result.reason and not result.keep
    assert "misses" not in output.headline(result)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("g (float16[2] x) => (float16[2] y) { y = Relu(x) }", "low precision: it has float16 tensors"),
        ("g (float[2] x, float s) => (uint8[2] y) { y = QuantizeLinear(x, s) }", "low precision: it has Quantize"),
        ("g (double[2] x) => (double[2] y) { y = Relu(x) }", "no float32"),
        ("g (float[2] x) => (float[2] y) { y = Sin(x) }", "no nodes outside bodies that can be int8"),
    ],
)
def test_a_model_with_nothing_to_narrow_is_refused(precision, tmp_path, text, said):
    with pytest.raises(UsageError, match=said):
        precision(parsed(text), "int8", 0.05, EXACT)
    assert not (tmp_path / "out").exists()


def test_the_command_names_unnamed_nodes_and_leaves_the_users_files_alone(cli, tmp_path):
    model = network("overflow", {1})
    for node in model.graph.node:
        node.name = "" if node.op_type != "Sqrt" else "\x1b[2J"
    (tmp_path / "in").mkdir()
    onnx.save(model, tmp_path / "in/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    before = {path: path.read_bytes() for path in (tmp_path / "in").iterdir()}
    done = cli("precision", "in/m.onnx", "--to", "fp16", "--b", ROUNDS, "--out", "out")
    assert done.returncode == 3 and "with 3 nodes kept in float32" in done.stdout and "\x1b" not in done.stdout
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert set(report["keep"]) < {node.name for node in onnx.load(tmp_path / "out/float32.onnx").graph.node}
    assert "block_list" not in done.stdout
    assert before == {path: path.read_bytes() for path in (tmp_path / "in").iterdir()}


@settings(max_examples=40)
@given(st.lists(st.floats(-1e6, 1e6), min_size=1), st.sampled_from([math.nan, math.inf]))
def test_a_nan_or_an_infinity_on_one_side_never_passes(values, bad):
    a = np.array(values)
    b = np.array([bad, *values[1:]])
    assert relative_errors(a, b)[0] == relative_errors(b, a)[0] == math.inf
    assert relative_errors(b, b.copy())[0] == 0
