import json
import math
import os
import signal

import numpy as np
import onnx
import onnx.reference
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bisect_nn
from bisect_nn import UsageError, runtimes
from bisect_nn.workflows.precision import output
from bisect_nn.workflows.precision.quality import relative_errors
from tests.models import text_model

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


def samples(count=4, name="x0", shape=(8, 16)):
    rng = np.random.default_rng(1)
    return [{name: rng.uniform(-2, 2, shape).astype(np.float32)} for _ in range(count)]


@pytest.fixture
def precision(warm, tmp_path):
    def run(model, to, limit, b, inputs=None, weights_only=False, listener=None, **settings):
        flags = {"max_error": limit, "weights_only": weights_only, "progress": listener, **settings}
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


def causes(result):
    return {entry.node.name: entry.cause for entry in result.kept}


def test_an_overflow_on_tvm_is_cured_in_few_compiles_and_the_page_shows_it(precision, open_page):
    model = network("overflow", {1}, depth=2)
    result = precision(model, "fp16", 0.02, "tvm", samples())
    assert causes(result) == dict.fromkeys(["square1", "mean1", "root1"], "overflow")
    assert result.met and result.minimal and result.plain_error > 0.02 > result.error
    assert all(entry.error_if_dropped > 0.02 for entry in result.kept)
    assert result.compiles["b"] == 5  # plain, each node alone, switchable, result, float32
    assert (result.samples.searched, result.samples.held_out) == (3, 1)
    assert result.float32.seconds > 0 and result.mixed.seconds > 0
    readers = {name: node.op_type for node in saved(result).graph.node for name in node.input}
    assert readers["square1"] == "ReduceMean" and readers["mean1"] == "Sqrt"  # no Cast between kept nodes
    page = open_page(result.out / "report.html")
    assert page.locator("#chart .trial").count() == len(result.trials) > 5
    assert page.locator("#kept tr").count() == 4
    assert page.inner_text("#code") == "node_block_list=['square1', 'mean1', 'root1']"


def test_two_weak_places_are_both_found_and_the_error_is_the_written_models(precision):
    model, inputs = network("overflow", {0, 2}), samples()
    result = precision(model, "fp16", 0.02, ROUNDS, inputs)
    assert set(result.keep) == {f"{op}{n}" for op in ("square", "mean", "root") for n in (0, 2)}
    mixed = onnx.reference.ReferenceEvaluator(saved(result))
    pairs = [(on_ort(model, feeds), mixed.run(None, feeds)[0]) for feeds in inputs]
    assert result.error == pytest.approx(max(np.abs(a - b).max() / np.abs(a).max() for a, b in pairs), rel=0.01)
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


def test_onnx_runtime_hides_an_overflow_and_the_report_warns_of_it(precision):
    result = precision(network("overflow", {1}), "fp16", 0.02, "ort")
    assert result.met and not result.keep
    said = " ".join(result.warnings)
    assert "'square1'" in said and "65504" in said and "inputs were generated" in said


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
    monkeypatch.setitem(runtimes.folders(), "nohalftanh", "no_half_tanh:NoHalfTanh")
    text = "g (float[N,16] x0) => (float[N,16] y) { t = Tanh(x0)  sq = Mul(x0, x0)  r = Sqrt(sq)  y = Add(t, r) }"
    small, large = samples(1)[0], {"x0": samples(1, shape=(3, 16))[0]["x0"] * 1000}
    result = precision(parsed(text), "fp16", 0.01, "nohalftanh", [small, large, small])
    assert result.met and result.minimal and causes(result) == {"t": "unsupported", "sq": "overflow", "r": "overflow"}
    assert "no float16 Tanh" in result.kept[0].why and any("switchable" in note for note in result.notes)


def test_int8_outliers_are_kept_and_the_printed_arguments_make_the_same_model(precision, tmp_path):
    from onnxruntime import quantization

    model, inputs = network("outlier", {0, 2}, opset=11), samples(8)
    result = precision(model, "int8", 0.05, EXACT, inputs)
    assert causes(result) == {"back0": "outlier", "back2": "outlier"} and "channel 5 " in result.kept[0].why
    assert result.met and result.minimal and result.plain_error > 0.1 and "per-channel" in result.recipe
    assert (result.samples.held_out, result.samples.joined) == (2, 0)

    class Reader(quantization.CalibrationDataReader):
        searched = iter(inputs[:3] + inputs[4:7])

        def get_next(self):
            return next(self.searched, None)

    pasted = eval(f"dict({output.code(result)})", {"CalibrationMethod": quantization.CalibrationMethod})
    quantization.quantize_static(result.out / result.named_model, tmp_path / "again.onnx", Reader(), **pasted)
    np.testing.assert_array_equal(
        on_ort(onnx.load(tmp_path / "again.onnx"), inputs[7]), on_ort(saved(result), inputs[7])
    )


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


def test_a_held_out_sample_that_misses_joins_the_search_and_is_reported(precision):
    text = "g (float[8,16] x0) => (float[8,16] y) { square = Mul(x0, x0)  root = Sqrt(square)  y = Neg(root) }"
    inputs = samples(8)
    inputs[3]["x0"] *= 1000
    result = precision(parsed(text), "fp16", 0.01, ROUNDS, inputs)
    assert result.met and causes(result) == {"square": "overflow", "root": "overflow"}
    assert (result.samples.searched, result.samples.held_out, result.samples.joined) == (7, 1, 1)
    assert any("joined the search" in warning for warning in result.warnings)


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
    assert result.met and [warning.split(" in ")[0] for warning in result.warnings] == ["Every value of 'y'"]


def test_ctrl_c_keeps_the_best_model_so_far(tmp_path):
    def interrupt(progress):
        if progress.stage == "drop nodes":
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        model = network("overflow", {1})
        bisect_nn.precision(model, "fp16", b=ROUNDS, inputs=samples(), out=tmp_path, progress=interrupt)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["met"] and not report["minimal"] and "interrupted" in report["stopped"]
    assert {"square1", "mean1", "root1"} <= set(report["keep"]) and (tmp_path / report["result"]).exists()


def test_a_spent_budget_gives_no_claim_that_was_not_measured(precision):
    result = precision(network("overflow", {1}), "fp16", 0.02, ROUNDS, samples(), budget=1e-6)
    assert result.exit_code == 1 and "the budget ran out" in result.reason and not result.keep


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("g (float16[2] x) => (float16[2] y) { y = Relu(x) }", "already narrow: it has float16 tensors"),
        ("g (float[2] x, float s) => (uint8[2] y) { y = QuantizeLinear(x, s) }", "already narrow: it has Quantize"),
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
    assert done.returncode == 0 and "with 3 nodes kept in float32" in done.stdout and "\x1b" not in done.stdout
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert set(report["keep"]) < {node.name for node in onnx.load(tmp_path / "out/float32.onnx").graph.node}
    assert (
        eval(next(line for line in done.stdout.splitlines() if "block_list" in line).partition("=")[2])
        == report["keep"]
    )
    assert before == {path: path.read_bytes() for path in (tmp_path / "in").iterdir()}


@settings(max_examples=40)
@given(st.lists(st.floats(-1e6, 1e6), min_size=1), st.sampled_from([math.nan, math.inf]))
def test_a_nan_or_an_infinity_on_one_side_never_passes(values, bad):
    a = np.array(values)
    b = np.array([bad, *values[1:]])
    assert relative_errors(a, b)[0] == relative_errors(b, a)[0] == math.inf
    assert relative_errors(b, b.copy())[0] == 0
