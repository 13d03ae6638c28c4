"""What `compare` concludes from dumps and copies as real tools write them."""

import io
import re

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from rich.console import Console

import bisect_nn
from bisect_nn.commands.compare import output, sides
from bisect_nn.commands.compare.measuring import halving_tensors, span_of
from bisect_nn.core.scope import Scope
from bisect_nn.graph.index import Graph
from bisect_nn.report.terminal import show
from tests.commands.compare.test_compare import tensors_of, with_scaled_weight
from tests.models import cnn, text_model

rng = np.random.default_rng(0)
X = {"x": rng.normal(size=(4, 8)).astype(np.float32)}
WEIGHTS = {name: rng.normal(size=(8, 8)).astype(np.float32) for name in "uvw"}


def model(body, outputs="float[4,8] y", opset=18, **constants):
    built = text_model(f"g (float[4,8] x) => ({outputs}) {{ {body} }}")
    built.opset_import[0].version = opset
    used = {name for node in built.graph.node for name in node.input}
    arrays = {name: np.asarray(v, getattr(v, "dtype", "f4")) for name, v in (WEIGHTS | constants).items()}
    built.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in arrays.items() if name in used)
    return built


@pytest.fixture
def compare(warm, tmp_path, monkeypatch, capsys):
    """The public function on warm workers. A dict as `dump` is saved as an .npz file."""
    monkeypatch.chdir(tmp_path)

    def run(model, dump=None, inputs=X, a="ort:opt=off", **arguments):
        if isinstance(dump, dict):
            np.savez("dump.npz", **dump)
        if dump is not None:
            arguments["b"] = f"dump:path={dump if isinstance(dump, str) else 'dump.npz'}"
        comparison = bisect_nn.compare(model, a, inputs=inputs, out="out", **arguments)
        show(output.describe(comparison))
        return comparison, capsys.readouterr().out

    return run


def row(comparison, name):
    return next(row for row in comparison.tensors if row.tensor == name)


def test_agree_needs_every_output(compare, tmp_path):
    both = model("t = MatMul(x, u)  y = Tanh(t)  z = Sin(t)  s = Shape(t)", "float[4,8] y, float[4,8] z, int64[2] s")
    right = tensors_of(both, X)
    assert compare(both, right)[0].verdict == "agree"
    for dumped, lacking in ("t", "3 outputs of the model: 'y', 'z', 's'"), ("tys", "1 output of the model: 'z'"):
        comparison, _ = compare(both, {name: right[name] for name in dumped})
        assert (comparison.verdict, comparison.exit_code) == ("unresolved", 3)
        assert f"the dump of side b lacks {lacking}." in comparison.unfinished
    assert compare(both, {"t": right["t"] * 2})[0].verdict == "diverges"
    comparison, _ = compare(both, model_b=model("t = MatMul(x, u)  y = Tanh(t)"))
    assert comparison.exit_code == 3 and "the second model lacks 2 outputs" in comparison.unfinished


def test_a_lost_transpose_is_not_taken_for_a_layout(compare, tmp_path):
    text = "g (float[1,3,3,3] x) => (float[1,3,3,3] y) {{ t = Neg(x)  y = {}(t) }}"
    original, lost = (text_model(text.format(op)) for op in ("Transpose<perm=[0,3,1,2]>", "Identity"))
    feeds = {"x": rng.normal(size=(1, 3, 3, 3)).astype("f")}
    assert compare(original, inputs=feeds, model_b=lost)[0].exit_code != 0
    assert "'y' of side b fits both layouts" in compare(original, {"y": -feeds["x"]}, feeds)[0].unfinished
    for layout, verdict in ("", "unresolved"), ("NHWC", "agree"), ("NCHW", "diverges"):
        (tmp_path / "map.csv").write_text(f"tensor,source,layout\ny,y,{layout}\n")
        assert compare(original, {"y": -feeds["x"]}, feeds, map="map.csv")[0].verdict == verdict


def test_a_dump_of_inputs_alone_is_refused(compare):
    with pytest.raises(bisect_nn.UsageError, match="holds only the model's inputs"):
        compare(model("y = Neg(x)"), X)


@pytest.mark.parametrize("path", ["expected.npy", "unnamed.npz", "logits.npz", "folder"])
def test_a_lone_array_stands_for_the_lone_output(compare, tmp_path, path):
    y = np.float64(X["x"] @ WEIGHTS["w"])
    (tmp_path / "folder").mkdir()
    for value, verdict in (y, "agree"), (y * 1.01, "diverges"):
        np.save("expected.npy", value), np.save("folder/0.npy", value)
        np.savez("unnamed.npz", value), np.savez("logits.npz", logits=value)
        assert compare(model("y = MatMul(x, w)"), path)[0].verdict == verdict


def test_unnamed_arrays_go_by_position_or_by_shape_and_are_never_guessed(compare):
    three = model("y = Neg(x)  z = Abs(x)  t = Transpose(x)", "float[4,8] y, float[4,8] z, float[8,4] t")
    x = X["x"]
    assert compare(three, {"arr_0": -x, "arr_1": abs(x), "arr_2": x.T})[0].output_errors == dict.fromkeys("yzt", 0)
    assert compare(three, {"arr_0": x.T})[0].output_errors == {"t": 0}
    with pytest.raises(bisect_nn.UsageError, match="could be any of the outputs 'y', 'z'"):
        compare(three, {"arr_0": x})
    with pytest.raises(bisect_nn.UsageError, match=r"float32 \[3, 8\], which fits no output: 'y' is float32 \[4, 8\]"):
        compare(three, {"arr_0": x[:3]})


def test_following_the_advice_leads_from_the_outputs_to_the_wrong_node(compare):
    right, feeds = cnn(blocks=3, channels=4, size=8)
    values = tensors_of(with_scaled_weight(right, "Conv_8", 1.1), feeds)
    names, sizes = [right.graph.output[0].name], []
    while True:
        comparison, printed = compare(right, {name: values[name] for name in names}, feeds)
        sizes.append(len(comparison.span.nodes))
        assert "Conv_8" in [node.name for node in comparison.span.nodes]
        assert ("somewhere in the span" in printed, ", from " in printed) == (sizes[-1] > 1, sizes[-1] == 1)
        if not comparison.span.dump_next:
            break
        assert comparison.span.dump_next[0] in printed
        names += comparison.span.dump_next
    assert (sizes[0], sizes[-1]) == (len(right.graph.node), 1) and len(sizes) <= 7


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=5, max_size=40))
def test_the_tensors_to_dump_leave_no_span_much_over_half(reaches):
    nodes = [
        helper.make_node("Add", [f"t{max(0, k + 1 - n)}" for n in (1, *r)], [f"t{k + 1}"])
        for k, r in enumerate(reaches)
    ]
    first, last = (helper.make_tensor_value_info(f"t{k}", 1, [1]) for k in (0, len(nodes)))
    graph = Graph(helper.make_model(helper.make_graph(nodes, "g", [first], [last])), None)
    names = {*halving_tensors(graph, span_of(graph, last.name, ()), ()), last.name}
    assert max(len(span_of(graph, name, names)) for name in names) <= 0.7 * len(nodes)


LAYERS = "c = MatMul(x, u)  r = Relu(c)  d = MatMul(r, v)  e = Tanh(d)  y = MatMul(e, w)"


@pytest.mark.parametrize("has_fault", [False, True])
def test_a_name_that_means_the_value_before_a_folded_batchnorm(compare, has_fault):
    values = tensors_of(model(LAYERS, v=WEIGHTS["v"] * (1.1 if has_fault else 1)), X)
    comparison, printed = compare(model(LAYERS), values | {"c": (values["c"] - 1) / 3})
    assert (comparison.exit_code, comparison.first_divergent) == ((1, "d") if has_fault else (0, None))
    assert row(comparison, "c").misnamed and "left out   c:" in printed and "c" not in comparison.ranking
    assert row(comparison, "r").local_error < 1e-6


def test_a_scale_that_was_moved_from_one_layer_to_the_next(compare):
    moved = model(LAYERS, u=WEIGHTS["u"] * 4, v=WEIGHTS["v"] / 4)
    comparison, _ = compare(model(LAYERS), tensors_of(moved, X))
    assert (comparison.verdict, [row.tensor for row in comparison.tensors if row.harmless]) == ("agree", ["c", "d"])


def test_two_wrong_nodes_in_a_row_are_both_divergent(compare):
    body = "c = MatMul(x, u)  d = MatMul(c, v)  y = Neg(d)"
    comparison, _ = compare(model(body), tensors_of(model(body, u=WEIGHTS["u"] * 1.2, v=WEIGHTS["v"] * 1.1), X))
    assert [row.tensor for row in comparison.tensors if row.divergent] == ["c", "d"]


def test_a_label_that_agrees_does_not_excuse_the_floats_behind_it(compare):
    body, label = "c = MatMul(x, u)  r = Relu(c)  y = ArgMax<axis=1>(r)", "int64[4,1] y"
    comparison, _ = compare(model(body, label), tensors_of(model(body, label, u=WEIGHTS["u"] * 2), X))
    assert (comparison.first_divergent, comparison.output_errors) == ("c", {"y": 0})


def test_a_mask_is_harmless_and_the_ranking_goes_by_effect(compare):
    body = """below = Less(x, limit)  ones = Cast<to=1>(below)  mask = Mul(ones, lowest)
        s = MatMul(x, u)  m = Add(s, mask)  p = Softmax(m)  side = MatMul(x, v)  faint = Mul(side, tiny)
        t = MatMul(p, w)  y = Add(t, faint)"""
    right = model(body, limit=0, lowest=-3e38, tiny=0.01)
    scaled = {"v": WEIGHTS["v"] * 1.3, "u": WEIGHTS["u"] * 1.1}
    comparison, printed = compare(right, model_b=model(body, limit=0, lowest=-1e4, tiny=0.01, **scaled))
    assert row(comparison, "mask").local_error > row(comparison, "side").local_error > row(comparison, "s").local_error
    assert (comparison.first_divergent, comparison.ranking[:2]) == ("s", ("s", "side"))
    assert row(comparison, "mask").harmless and row(comparison, "mask").output_effect == 0
    y = tensors_of(right, X)["y"]
    alone = tensors_of(model(body, limit=0, lowest=-3e38, tiny=0.01, v=scaled["v"]), X)["y"]
    assert row(comparison, "side").output_effect == pytest.approx(abs(alone - y).max() / abs(y).max(), rel=0.05)
    assert f"'y' has a relative error of {comparison.output_errors['y']:.3g}" in printed


@pytest.mark.parametrize("kind", ["FLOAT8E4M3FN", "FLOAT8E5M2"])
def test_a_float8_copy_is_dequantised(compare, kind):
    def rounded(name):
        return f"{name}q = QuantizeLinear({name}, step, zero)  {name}d = DequantizeLinear({name}q, step, zero)"

    body = f"{rounded('u')}  c = MatMul(x, ud)  {rounded('c')}  y = Relu(cd)"
    zero = np.zeros((), helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind)))
    original, copy = model("c = MatMul(x, u)  y = Relu(c)", opset=19), model(body, opset=19, step=0.05, zero=zero)
    comparison, _ = compare(original, model_b=copy)
    a, b = tensors_of(original, X)["c"], X["x"] @ ((WEIGHTS["u"] / 0.05).astype(zero.dtype).astype("f4") * 0.05)
    assert row(comparison, "c").local_error == pytest.approx(abs(a - b).max() / max(abs(a).max(), abs(b).max()), 1e-3)
    assert comparison.verdict == "agree" and 0 < comparison.weights[0].accumulated_error < 0.125
    assert "rounding of 'c'" in row(comparison, "y").note


def test_a_side_that_fails_on_the_untouched_model_does_not_agree(compare):
    stale = model("c = Neg(x)  y = Abs(c)")
    stale.graph.value_info.append(helper.make_tensor_value_info("c", onnx.TensorProto.INT64, [4, 8]))
    comparison, printed = compare(stale, b="reference")
    assert (comparison.exit_code, "Side a fails to compile the model as it is" in printed) == (3, True)


def test_inputs_that_the_model_refuses_are_replaced(compare):
    text = "g (float[b,i] x, float[b,j] c, float[b,k] m) => (float[b,k] y) { t = Concat<axis=1>(c, x) y = Mul(t, m) }"
    comparison, printed = compare(text_model(text), inputs=None, b="reference")
    assert comparison.verdict == "agree" and "k=32" in printed


HANGS_LATE = "c = Sin(x)  r = Relu(c)  d = Neg(r)  y = Cos(d)"


@pytest.mark.parametrize(("faults", "exit_code", "first"), [("", 3, None), ("+Sin.values", 1, "c")])
def test_a_stop_keeps_the_table_so_far_and_never_agrees(compare, monkeypatch, faults, exit_code, first):
    monkeypatch.setattr(sides, "SLOW_PART_NODES", 3)
    with Scope(grace=60) as scope:
        comparison, printed = compare(
            model(HANGS_LATE),
            tensors_of(model(HANGS_LATE), X),
            a=f"slowplanted:faults=Cos.hang{faults}",
            progress=lambda progress: progress.nodes_left == 1 and scope.stop("it was cancelled"),
        )
    assert (comparison.exit_code, comparison.first_divergent) == (exit_code, first)
    assert [row.tensor for row in comparison.tensors] == ["c", "r", "d"] and "It was cancelled." in printed


def test_the_budget_ends_a_side_that_hangs(compare, tmp_path):
    comparison, _ = compare(model(HANGS_LATE), b="planted:faults=Cos.hang", budget=1)
    assert (comparison.verdict, comparison.unfinished) == ("unresolved", "the budget ran out")
    assert (tmp_path / "out/report.html").exists()


def test_every_sample_counts_and_a_dump_takes_one(compare):
    small, large = {"x": np.full((4, 8), 0.5, "f")}, {"x": np.full((4, 8), 5, "f")}
    original, clipped = model("y = Relu(x)"), model("y = Clip(x, low, high)", low=0, high=1)
    comparison, _ = compare(original, inputs=[small, large, small], model_b=clipped)
    assert (comparison.verdict, comparison.inputs) == ("diverges", "sample 2 of 3, given arrays")
    with pytest.raises(bisect_nn.UsageError, match="A dump is of one run"):
        compare(original, {"y": small["x"]}, [small, large])
    with pytest.raises(TypeError, match="verdict"):
        bool(comparison)


def test_no_op_is_blamed_for_a_dump_of_other_inputs(compare):
    values = tensors_of(model(LAYERS), X)
    unknown, printed = compare(model(LAYERS), values, None, seed=1)
    assert (unknown.verdict, unknown.first_divergent) == ("unresolved", None) and "--inputs" in printed
    known, printed = compare(model(LAYERS), values | X, {"x": -X["x"]})
    assert (known.verdict, known.first_divergent) == ("unresolved", None) and "holds other inputs" in printed


def nhwc(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(("dims", "size"), [("n,3,h,w", (5, 7)), ("n,3,h,w", (3, 3)), ("n,c,h,w", (5, 3))])
def test_an_nhwc_dump_of_a_model_with_dynamic_dims(compare, tmp_path, dims, size):
    def net(gain=1):
        built = text_model(
            f"g (float[{dims}] x) => (float[] y) {{ [conv] c = Conv<pads=[1,1,1,1]>(x, k) y = Tanh(c) }}"
        )
        built.graph.initializer.append(numpy_helper.from_array(kernel * np.float32(gain), "k"))
        return built

    kernel, x = rng.normal(0, 0.2, (3, 3, 3, 3)).astype("f"), rng.normal(size=(1, 3, *size)).astype("f")
    right, wrong = ({k: nhwc(v) for k, v in tensors_of(net(gain), {"x": x}).items()} for gain in (1, 1.02))
    healthy = "unresolved" if size == (3, 3) else "agree"  # the shape of y must show its layout
    assert compare(net(), right | {"x": nhwc(x)}, None)[0].verdict == healthy
    assert compare(net(), wrong | {"x": nhwc(x)}, None)[0].first_divergent == "c"

    (tmp_path / "device").mkdir()
    for name, value in ("conv_input", nhwc(x)), ("conv_output", right["c"]):
        value.tofile(f"device/{name}_0_shape_{'_'.join(map(str, value.shape))}_Float32_NCHW.bin")
    comparison, _ = compare(net(), "device", None)
    assert (comparison.verdict, row(comparison, "c").share_over_tolerance) == ("unresolved", 0)  # it lacks y

    nhwc(x).tofile("x.bin")
    raw = {"inputs": "x.bin", "shapes": {"x": x.shape}}
    comparison, printed = compare(net(), right, **raw)
    assert (comparison.verdict, comparison.inputs) == (healthy, "x.bin, read as NHWC")
    assert compare(net(), right, **raw, input_layout="NHWC")[0].verdict == healthy
    comparison, printed = compare(net(), right, **raw, input_layout="NCHW")
    assert comparison.verdict == "diverges" and "misread" in printed


def test_all_that_is_wrong_with_a_map_is_said_at_once(compare, tmp_path):
    (tmp_path / "map.csv").write_text("tensor,source,layout\nc,nothing,\nr,short,\nd,d,sideways\nghost,e,\ny,y,\n")
    with pytest.raises(bisect_nn.UsageError) as refusal:
        compare(model(LAYERS), tensors_of(model(LAYERS), X) | {"short": np.ones(3, "f")}, map="map.csv")
    assert re.findall(r"line (\d)", str(refusal.value)) == ["2", "3", "4", "5"]
    assert (tmp_path / "out/mapping.csv").read_text().count(",wrong,") == 3


def dynamic(body, rows="n", **constants):
    built = model(body, f"float[{rows},8] y", **constants)
    built.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [rows, 8]))
    return built


def test_a_copy_that_is_right_at_one_size_only(compare):
    original, one = dynamic("s = Sin(x)  y = Softmax<axis=1>(s)"), {"x": X["x"][:1]}
    body = "s = Sin(x)  f = Reshape(s, flat)  m = Softmax<axis=1>(f)  y = Reshape(m, rows_of_8)"
    mixes_rows = dynamic(body, flat=np.int64([1, -1]), rows_of_8=np.int64([-1, 8]))
    comparison, printed = compare(original, inputs=one, model_b=mixes_rows)
    assert (comparison.verdict, comparison.first_divergent, comparison.dims) == ("diverges", "y", {"n": 3})
    assert "agree, but at n=3" in printed and np.load("out/inputs/inputs.npz")["x"].shape == (3, 8)
    assert compare(original, inputs=one, model_b=mixes_rows, shapes={"x": (1, 8)})[0].verdict == "agree"

    frozen = "s = Sin(x)  f = Reshape(s, one_row)  y = Softmax<axis=1>(f)"
    comparison, printed = compare(original, inputs=one, model_b=dynamic(frozen, one_row=np.int64([1, 8])))
    assert comparison.verdict == "diverges" and "at n=3 side b fails" in printed
    comparison, printed = compare(original, inputs=None, model_b=dynamic(frozen, 2, one_row=np.int64([2, 8])))
    assert comparison.verdict == "agree" and "takes only n=2" in printed
    comparison, _ = compare(original, inputs=one, b="ort")
    assert (comparison.verdict, [each.dims["n"] for each in comparison.tried]) == ("agree", [1, 3, 2])


def test_a_branch_that_the_first_inputs_do_not_take(compare):
    def net(positive, negative):
        branches = f"then_branch = t () => (float[2] p) {{ p = {positive}(x) }}, "
        branches += f"else_branch = e () => (float[2] q) {{ q = {negative}(x) }}"
        return text_model(f"g (float[2] x, bool c) => (float[2] y) {{ y = If<{branches}>(c) }}")

    for copy in net("Sin", "Tan"), net("Tan", "Cos"):
        assert compare(net("Sin", "Cos"), inputs=None, model_b=copy)[0].first_divergent == "y"


def test_two_sizes_for_one_dim_get_a_message(compare):
    added = text_model("g (float[n] p, float[n] q) => (float[n] y) { y = Add(p, q) }")
    with pytest.raises(bisect_nn.UsageError, match="'n' is 2 in 'p' and 3 in 'q'"):
        compare(added, inputs={"p": np.ones(2, "f"), "q": np.ones(3, "f")}, b="ort")
    assert "'n' is 2 in 'p'" in compare(added, inputs={"p": np.ones(2, "f"), "q": np.ones(1, "f")}, b="ort")[1]


@pytest.mark.parametrize("side", "ab")
def test_a_raw_input_gets_its_layout_from_a_mapped_dump_on_either_side(compare, tmp_path, side):
    net = text_model("g (float[1,3,H,W] x) => (float[1,3,H,W] y) { s = Softmax<axis=1>(x)  y = Sin(s) }")
    image = rng.normal(size=(1, 3, 4, 10)).astype("f")
    values = tensors_of(net, {"x": image})
    np.savez("d.npz", **{f"blob_{name}": values[name].transpose(0, 2, 3, 1) for name in "sy"})
    image.transpose(0, 2, 3, 1).tofile("x.bin")
    (tmp_path / "map.csv").write_text("side,tensor,source,layout\nb,s,blob_s,NHWC\nb,y,blob_y,NHWC\n")
    sides = {"a": "ort", "b": "ort", side: "dump:path=d.npz"}
    comparison, _ = compare(net, inputs="x.bin", shapes="x:1x3x4x10", map="map.csv", **sides)
    assert (comparison.verdict, comparison.inputs) == ("agree", "x.bin, read as NHWC")


def test_a_folder_around_the_arrays_is_left_out_unless_it_starts_their_names(compare, tmp_path):
    for number, prefix in enumerate(["", "net/"]):
        net = model(f'"{prefix}t" = Sin(x)  "{prefix}y" = Exp("{prefix}t")', f'float[4,8] "{prefix}y"')
        (folder := tmp_path / f"dump{number}" / "run" / prefix).mkdir(parents=True)
        (tmp_path / f"dump{number}/log.txt").write_text("done")
        np.save(folder / "t.npy", np.sin(X["x"]))
        np.save(folder / "y.npy", np.exp(np.sin(X["x"])))
        comparison, _ = compare(net, f"dump{number}")
        assert (comparison.verdict, comparison.mapping["b"].matched) == ("agree", 2)


def test_an_input_that_the_dump_holds_under_another_name_can_be_mapped(compare, tmp_path):
    net = model("t = Sin(x)  y = Exp(t)")
    dump = {"data": X["x"], "t": np.sin(X["x"]), "y": np.exp(np.sin(X["x"]))}
    assert compare(net, dump, None, seed=1)[0].verdict == "unresolved"
    written = (tmp_path / "out/mapping.csv").read_text()
    (tmp_path / "map.csv").write_text(written.replace("b,x,,", "b,x,data,"))
    comparison, _ = compare(net, dump, None, seed=1, map="map.csv")
    assert (comparison.verdict, comparison.inputs, comparison.mapping["b"].unused) == ("agree", "those in the dump", ())
    assert "b,x,data," in (tmp_path / "out/mapping.csv").read_text()
    with pytest.raises(bisect_nn.UsageError, match="holds only the model's inputs"):
        compare(net, X)


def test_scores_get_their_top_1_agreement_and_a_tensor_its_module(compare, tmp_path):
    net, name = model("linear_2 = MatMul(x, u)  y = Softmax(linear_2)"), "encoder.layers.11." + "long_name." * 9 + "fc"
    net.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", name, "linear_2"]))
    dump = tensors_of(net, X)
    dump["linear_2"], dump["y"] = (np.vstack([dump[each][:3], np.roll(dump[each][3], 1)]) for each in ("linear_2", "y"))
    comparison, printed = compare(net, dump)
    assert comparison.top1_agreement == {"y": 0.75} and "75.0% of its rows" in printed
    assert f"'linear_2' in {name}" in printed and f"linear_2 in {name}" in printed
    show(output.describe(comparison), terminal := Console(file=io.StringIO(), force_terminal=True, width=80))
    table = terminal.file.getvalue().partition("Worst tensors")[2]
    assert table.count("long_") == table.count("name.") == 9
    assert '<a href="./mapping.csv"' in (tmp_path / "out/report.html").read_text()


def test_no_op_is_blamed_for_an_input_that_the_dump_lacks(compare):
    net = text_model("g (float[4,8] x, float gain) => (float[4,8] y) { s = Sin(x)  m = Mul(s, gain)  y = Exp(m) }")
    dump = X | tensors_of(net, X | {"gain": np.array(0.7, "f")})
    comparison, _ = compare(net, dump, None)
    assert comparison.verdict == "unresolved" and "generated for 'gain'" in comparison.unfinished
    assert (
        compare(net, dump | {"x": X["x"], "s": dump["s"] + 1, "m": (dump["s"] + 1) * 0.7}, None)[0].first_divergent
        == "s"
    )
    comparison, _ = compare(net, dump, {"gain": np.array(0.7, "f")})
    assert (comparison.verdict, comparison.inputs) == ("agree", "given arrays and those in the dump")
    assert compare(net, dump, {"x": 2 * X["x"], "gain": np.array(0.7, "f")})[0].verdict == "unresolved"

    inner, other = {name: dump[name] for name in "smy"}, {"x": 2 * X["x"], "gain": np.array(0.3, "f")}
    for held in {"gain": np.array(0.7, "f")}, {"first": X["x"], "second": np.array(0.7, "f")}:
        assert compare(net, inner | held, other)[0].verdict == "unresolved"
    right = X | {"gain": np.array(0.7, "f")}
    wrong = {"s": 2 * inner["s"], "m": 2 * inner["m"], "y": inner["y"] ** 2, "spare": X["x"]}
    assert compare(net, wrong, right)[0].first_divergent == "s"


def test_outputs_that_show_nothing_do_not_clear_a_second_model(compare):
    original, other = (model(f"t = {op}(x)  y = Mul(t, zero)", zero=0) for op in ("Sin", "Cos"))
    assert compare(original, model_b=other)[0].verdict == "unresolved"


@pytest.mark.parametrize("name", ["x", "input_1"])
def test_a_layout_that_the_wrong_sample_suggests_blames_no_op(compare, name):
    net = text_model("g (float[1,4,4,4] x) => (float[1,4,4,4] y) { s = Sin(x)  c = Cos(s)  y = Exp(c) }")
    x = rng.normal(size=(1, 4, 4, 4)).astype("f")
    other = {"x": x.transpose(0, 3, 1, 2) + rng.normal(0, 0.2, x.shape).astype("f")}
    comparison, _ = compare(net, {name: x} | tensors_of(net, {"x": x}), other)
    assert (comparison.verdict, comparison.first_divergent) == ("unresolved", None)


def test_inputs_that_were_swapped_blame_no_op(compare):
    net = text_model("g (float[4,8] p, float[4,8] q) => (float[4,8] y) { s = Sin(p)  y = Sub(s, q) }")
    p, q = X["x"], X["x"] ** 2
    dump = {"in0": p, "in1": q} | tensors_of(net, {"p": p, "q": q})
    assert compare(net, dump, {"p": q, "q": p})[0].verdict == "unresolved"
