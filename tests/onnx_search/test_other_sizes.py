"""`agree` covers the model as it is declared: other sizes, symbolic dims, second runs and hidden faults."""

import io
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bisect_nn import UsageError
from bisect_nn.graph.inputs import resolve_inputs
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.sizes import as_shipped, open_dims
from bisect_nn.onnx_search.probe.other_sizes import other_sizes
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.search.resizing import resized
from tests.conftest import run_script
from tests.models import Builder, text_model

f32 = np.float32
BELIEVED = Believed.beside([]).spec
POOL = """g (float[1,2,L] x) => (float[1,2,M] y) {
    r = Neg(x)  y = MaxPool<auto_pad="SAME_LOWER", kernel_shape=[3], strides=[3]>(r) }"""
# The first line keeps its telemetry from being imported.
ASKS_OPENVINO = """import sys; sys.modules["openvino.tools.ovc"] = None
import openvino; print(openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT"))"""
ENCODER = """g (int64[batch,seq] ids, int64[batch,seq] mask, int64[batch,seq] position, int64[batch] lengths)
    => (int64[batch,seq] y) { y = Add(ids, mask) }"""


def said_by_python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def ops_of(report):
    return [[node.op_type for node in finding.nodes] for finding in report.findings]


def sizes_for(text, runner, shapes=None, inputs=None):
    graph = load_graph(text_model(text), runner.scratch)
    sample = resolve_inputs(graph, inputs, shapes, 0)[0]
    return [other.dims for other in other_sizes(graph, sample, runner, BELIEVED)]


@settings(max_examples=60)
@given(st.integers(1, 4), st.integers(3, 9), st.integers(1, 7), st.integers(1, 30), st.booleans())
def test_a_resized_sample_keeps_ids_masks_positions_and_lengths_valid(tmp_path, batch, seq, rows, length, pads_left):
    graph, rng = load_graph(text_model(ENCODER), tmp_path), np.random.default_rng(seq)
    lengths = np.append(seq, rng.integers(1, seq + 1, batch - 1))
    mask = (np.arange(seq) < lengths[:, None]).astype(np.int64)[:, :: -1 if pads_left else 1]
    ids, position = rng.integers(100, 200, (batch, seq)), np.tile(np.arange(seq), (batch, 1))
    (sample,) = resolve_inputs(graph, {"ids": ids, "mask": mask, "position": position, "lengths": lengths}, None, 0)
    other = resized(sample, dims := open_dims(graph, sample), dict(zip(dims, (rows, length), strict=True)))
    feeds = other.feeds
    assert other.dims == {"batch": rows, "seq": length}
    assert feeds["ids"].shape == feeds["mask"].shape == (rows, length) and np.isin(feeds["ids"], ids).all()
    assert np.isin(feeds["mask"], (0, 1)).all() and feeds["mask"].any(1).all()
    assert (feeds["position"] == np.arange(length)).all()
    assert feeds["lengths"].max() == length and feeds["lengths"].min() >= 1


def test_the_rows_of_a_larger_batch_differ(tmp_path):
    graph = load_graph(text_model("g (float[N,4] x) => (float[N,4] y) { y = Abs(x) }"), tmp_path)
    (sample,) = resolve_inputs(graph, None, None, 0)
    rows = resized(sample, dims := open_dims(graph, sample), dict.fromkeys(dims, 3)).feeds["x"]
    assert len(np.unique(rows, axis=0)) == 3


def test_sizes_are_odd_even_unequal_and_one_but_leave_no_window_overhanging(runner):
    free = sizes_for("g (float[N,1,H,W] x) => (float[N,1,H,W] y) { y = Abs(x) }", runner)
    odd, even, least = ({name: dims[name] for name in "NHW"} for dims in free[:3])
    assert odd["N"] == 3 and odd["H"] % 2 == odd["W"] % 2 == 1 and odd["H"] != odd["W"]
    assert even["H"] % 2 == 0 and {224 % 3, odd["H"] % 3, even["H"] % 3} == {0, 1, 2} and set(least.values()) == {1}
    pool = "g (float[1,1,L] x) => (float[1,1,M] y) { y = MaxPool<kernel_shape=[3], strides=[2]>(x) }"
    assert min(dims["L"] for dims in sizes_for(pool, runner)) == 4


def test_sizes_that_the_model_refuses_or_that_are_pinned_are_left_out(runner):
    blocks = "g (float[N,1,H,W] x, float[K] z) => (float[N,64,A,B] y) { y = SpaceToDepth<blocksize=8>(x) }"
    found = sizes_for(blocks, runner, "z:5")
    assert len(found) >= 3 and all(dims["H"] % 8 == dims["W"] % 8 == 0 and "K" not in dims for dims in found)
    assert found[0]["N"] == 3 and found[0]["H"] != found[0]["W"]


def test_a_decoders_mask_stays_as_long_as_its_cache_and_its_new_tokens(runner):
    decoder = """g (float[batch,seq] x, float[batch,past] cache, float[batch,total] mask) => (float[batch,total] y) {
        all = Concat<axis=1>(cache, x)  y = Mul(all, mask) }"""
    found = sizes_for(decoder, runner)
    assert all(dims["total"] == dims["past"] + dims["seq"] for dims in found)
    assert 1 in {dims["seq"] for dims in found} and 0 in {dims["past"] for dims in found}


def test_pinned_dims_are_written_into_the_model_that_is_compiled_for_all_sizes(tmp_path):
    graph = load_graph(text_model("g (float[N,2] x, float[N,L] z) => (float[N,L] y) { y = Abs(z) }"), tmp_path)
    shipped = as_shipped(graph, resolve_inputs(graph, None, "x:4x2", 0)[0])
    assert onnx.printer.to_text(shipped.model).count("[4,L]") == 2


@pytest.mark.parametrize("unnamed", ["", "None"])
def test_dims_without_names_that_must_be_equal_are_no_fault_of_a_symbolic_compile(bisect, unnamed):
    model = text_model("g (float[?,?] x, float[?,1] z) => (float[?,?] y) { s = Add(x, z)  y = Softmax(s) }")
    for dim in (dim for entry in model.graph.input for dim in entry.type.tensor_type.shape.dim if not dim.dim_value):
        dim.dim_param = unnamed
    report = bisect(model, {"x": np.eye(2, dtype=f32), "z": f32([[1], [2]])})
    assert (report.verdict, report.tried[-1].dims) == ("agree", "symbolic")
    assert report.tried[1].dims["x[0]"] == report.tried[1].dims["z[0]"] != report.tried[1].dims["x[1]"]


def test_a_large_model_is_tried_at_a_size_of_one_and_with_an_empty_cache(bisect):
    chain = " ".join(f"t{k + 1} = Neg(t{k})" for k in range(44))
    decoder = f"""g (float[batch,seq] x, float[batch,past] cache, float[batch,total] mask) => (float[batch,total] y) {{
        t0 = Concat<axis=1>(cache, x)  {chain}  y = Mul(t44, mask) }}"""
    tried = [each.dims for each in bisect(text_model(decoder), b="ort:opt=off").tried]
    assert {"batch": 1, "seq": 1, "past": 1, "total": 2} in tried and 0 in {dims["past"] for dims in tried}


def test_the_sizes_that_a_large_model_runs_at_in_its_symbolic_compile_are_listed(bisect):
    chain = " ".join(f"t{k + 1} = Neg(t{k})" for k in range(44))
    report = bisect(text_model(f"g (float[L] t0) => (float[L] t44) {{ {chain} }}"), {"t0": f32([1, 2, 3])})
    assert [each.dims for each in report.tried] == [{"L": 3}, {"L": 13}, {"L": 8}, {"L": 1}, "symbolic"]
    assert report.compiles["b"] == 3


def test_a_fault_at_another_length_is_found_unless_the_length_is_pinned(bisect):
    feeds = {"x": np.random.default_rng(0).normal(size=(1, 2, 15)).astype(f32)}
    report = bisect(text_model(POOL), feeds, shrink=False)
    (finding,) = report.findings
    assert ops_of(report) == [["MaxPool"]] and finding.dims["L"] % 3
    assert "--shapes x:1x2x15" in finding.notes[-1] and report.tried[0].error == 0
    pinned = bisect(text_model(POOL), feeds, shapes="x:1x2x15")
    assert (pinned.verdict, pinned.compiles["b"]) == ("agree", 1)


def test_an_op_that_does_not_compile_with_symbolic_dims_is_named_with_a_repro_that_keeps_them(bisect):
    model = text_model("g (float[N,L] x) => (float[N,L] y) { a = Abs(x)  b = Neg(a)  h = Hardmax(b)  y = Add(h, a) }")
    report = bisect(model, {"x": np.arange(10, dtype=f32).reshape(2, 5)})
    (finding,) = report.findings
    assert (ops_of(report), finding.dims) == ([["Hardmax"]], "symbolic")
    dims = onnx.load(report.out / finding.repro / "model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert not dims[-1].HasField("dim_value")


def test_a_healthy_dynamic_model_agrees_at_each_size(bisect):
    report = bisect(text_model("g (float[N,L] x) => (float[N,L] y) { y = Softmax(x) }"))
    assert report.verdict == "agree" and len(report.tried) >= 5 and report.tried[-1].dims == "symbolic"
    assert 0 <= max(each.error for each in report.tried) < 1e-5


def test_a_fault_that_needs_a_dynamic_batch_is_one_node_and_keeps_its_dim(bisect):
    if not find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    model = text_model("""g (float[N,1,6,6] x) => (float[N,1,12,12] y) <float[1,1,3,3] w = {1,2,3,4,5,6,7,8,9}> {
        a = Tanh(x)  b = Abs(a)  y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(b, w) }""")
    report = bisect(model, b="openvino", shrink=False)
    assert ops_of(report) == [["ConvTranspose"]]
    batch = onnx.load(report.out / "finding-1/model.onnx").graph.input[0].type.tensor_type.shape.dim[0]
    assert not batch.HasField("dim_value") and "needs a dynamic dim" in report.findings[0].notes[0]


def test_a_sides_choice_of_fewer_bits_is_one_finding_after_the_faults(bisect):
    if not find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    if not said_by_python(ASKS_OPENVINO).count("bfloat16"):
        pytest.skip("OpenVINO computes in float32 on this CPU")
    b = Builder()
    x = b.op("MatMul", b.conv(b.input((1, 3, 8, 8)), 3, 3), b.const(b.rng.normal(size=(8, 8))))
    model = b.model(x, b.op("ConvTranspose", x, b.const(np.ones((3, 1, 3, 3))), auto_pad="SAME_UPPER", strides=[2, 2]))
    for entry in (*model.graph.input, *model.graph.output):
        entry.type.tensor_type.shape.dim[0].dim_param = "N"
    report = bisect(model, b.feeds, b="openvino", shrink=False)
    fault, setting = report.findings
    assert (fault.nodes[0].op_type, fault.precision_loss) == ("ConvTranspose", None)
    assert "loses precision" in setting.title and "f32" in setting.workaround
    assert [place[0].op_type for place in setting.places] == ["Conv", "MatMul"]


def test_nodes_that_fail_together_with_symbolic_dims_leave_no_doubt_about_themselves(bisect):
    joined = "g (float[A] x, float[B] z, float[C] m) => (float[C] y) { k = Concat<axis=0>(x, z)  y = Mul(k, m) }"
    report = bisect(text_model(joined), {"x": f32([1, 2]), "z": f32([3]), "m": f32([4, 5, 6])}, shrink=False)
    assert (ops_of(report), report.findings[0].dims, report.rest_agrees) == ([["Concat", "Mul"]], "symbolic", True)


def test_infinity_against_a_number_is_no_noise(bisect):
    model = text_model("g (float[4] x) => (float[4] y) { s = Sigmoid(x)  y = Log(s) }")
    report = bisect(model, {"x": f32([-30, -3, 0, 5])}, shrink=False)
    (finding,) = report.findings
    assert (ops_of(report), finding.kind, finding.blame) == ([["Sigmoid", "Log"]], "nonfinite", "a")


def test_an_infinity_that_a_later_op_turns_into_a_number_is_no_noise(bisect):
    model = text_model("""g (float[4] x) => (float[4] y) <float least = {-50}> {
        s = Sigmoid(x)  l = Log(s)  y = Max(l, least) }""")
    assert ops_of(bisect(model, {"x": f32([-30, -3, 0, 5])}, shrink=False)) == [["Sigmoid", "Log"]]


@pytest.mark.parametrize("backend", ["planted", "slowplanted"])
def test_a_fault_that_a_later_op_hides_on_generated_inputs_is_not_passed(bisect, backend):
    text = "g (float[64] x) => (float[64] y) <float c = {%d}> { s = %s(x)  d = Sub(s, c)  r = Relu(d)  y = Add(r, x) }"
    always = bisect(text_model(text % (100, "Sin")), b=f"{backend}:faults=Sin.values")
    assert (always.verdict, always.unresolved.nodes[0].op_type) == ("unresolved", "Sin")
    until_larger = bisect(text_model(text % (10, "Abs")), b=f"{backend}:faults=Abs.values", shrink=False)
    assert ops_of(until_larger) == [["Abs"]] and "times 10" in until_larger.inputs


def test_a_few_generated_values_are_drawn_again(bisect):
    report = bisect(text_model("g (float[8] x) => (float[8] y) { y = Shrink<lambd=-0.5, bias=0.25>(x) }"), shrink=False)
    assert ops_of(report) == [["Shrink"]] and "draw" in report.inputs


def test_a_fault_that_only_the_blank_first_inputs_reach_is_not_passed(bisect):
    model = text_model("""g (float[4,4] x) => (float[4,4] y) <float c = {100}> {
        s = Shrink<lambd=-0.5, bias=0.25>(x)  d = Sub(s, c)  y = Relu(d) }""")
    report = bisect(model)
    assert (report.exit_code, report.unresolved.nodes[0].op_type) == (3, "Shrink")


def test_given_inputs_that_agree_are_changed_to_reach_the_other_branch(bisect):
    text = """g (float[4] x) => (float[4] y) <float limit = {%s}> {
        m = ReduceMean<keepdims=0>(x)  c = Greater(m, limit)
        y = If(c) <then_branch = t () => (float[4] a) { a = Abs(x) },
                   else_branch = e () => (float[4] b) { b = Sin(x) }> }"""
    given, faulty = {"x": f32([1, 2, 3, 4])}, "planted:faults=Sin.values"
    report = bisect(text_model(text % 0), given, b=faulty, shrink=False)
    assert report.exit_code == 1 and "made negative" in report.inputs and "given inputs agree" in report.notes[0]
    assert bisect(text_model(text % 0), given, b="planted").notes == ()
    out_of_reach = bisect(text_model(text % -1e9), given, b=faulty, shrink=False)
    assert ops_of(out_of_reach) == [["Sin"]] and "made to take it" in out_of_reach.notes[0]
    assert bisect(text_model(text % -1e9), given, b="planted").verdict == "agree"


def test_a_side_that_is_right_only_on_its_first_run_is_not_repeatable(bisect):
    model = text_model("g (float[8] x) => (float[8] y) { a = Abs(x)  s = Sin(a)  y = Neg(s) }")
    report = bisect(model, {"x": np.arange(8, dtype=f32)}, b="racing")
    (finding,) = report.findings
    assert (ops_of(report), finding.kind, finding.blame) == ([["Sin"]], "nondeterministic", "b")
    assert "threads=1" in finding.workaround and run_script(report.out / finding.repro).returncode == 1


def test_two_sizes_for_one_dim_get_a_message(bisect, tmp_path):
    added = text_model("g (float[N] x, float[N] z) => (float[N] y) { y = Add(x, z) }")
    clash = "dim 'N' is 3 in 'x' and 4 in 'z'"
    with pytest.raises(UsageError, match=clash):
        resolve_inputs(load_graph(added, tmp_path), None, "x:3,z:4", 0)
    feeds = {"x": f32([1, 2, 3]), "z": f32([1, 2, 3, 4])}
    with pytest.raises(UsageError, match=clash):
        bisect(added, feeds, b="planted")
    joined = text_model("g (float[N] x, float[N] z) => (float[M] y) { y = Concat<axis=0>(x, z) }")
    report = bisect(joined, feeds)
    assert report.verdict == "agree" and clash in report.warnings[0]


def test_a_folder_of_npz_files_is_a_sample_each(tmp_path):
    graph = load_graph(text_model("g (float[1] x) => (float[1] y) { y = Abs(x) }"), tmp_path)
    (folder := tmp_path / "set").mkdir()
    for k in 10, 2:
        np.savez(folder / f"s{k}.npz", x=f32([k]))
    (folder / "._s2.npz").write_bytes(b"resource fork")
    (folder / "README.txt").write_text("calibration set")
    assert [sample.feeds["x"].item() for sample in resolve_inputs(graph, folder, None, 0)] == [2, 10]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_damage_anywhere_in_an_npz_is_harmless_or_gets_a_message(method, tmp_path):
    graph = load_graph(text_model("g (float[32] x) => (float[32] y) { y = Abs(x) }"), tmp_path)
    array, archive, refused = io.BytesIO(), io.BytesIO(), 0
    np.save(array, np.arange(32, dtype=f32))
    with zipfile.ZipFile(archive, "w", method) as writing:
        writing.writestr("x.npy", array.getvalue())
    for place in range(len(archive.getvalue())):
        damaged = bytearray(archive.getvalue())
        damaged[place] ^= 0x55
        (tmp_path / "in.npz").write_bytes(damaged)
        try:
            feeds = resolve_inputs(graph, tmp_path / "in.npz", None, 0)[0].feeds
        except UsageError:
            refused += 1
        else:
            assert feeds["x"].tolist() == list(range(32)), place
    assert refused > 100


@pytest.mark.slow
def test_a_real_race_is_named_with_the_setting_that_ends_it(bisect):
    model = text_model("""g (float[4,8] d, int64[200000,1] i, float[200000,8] u) => (float[4,8] y) {
        y = ScatterND<reduction="add">(d, i, u) }""")
    indices = np.random.default_rng(0).integers(0, 4, (200000, 1))
    feeds = {"d": np.zeros((4, 8), f32), "i": indices, "u": np.ones((200000, 8), f32)}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    if any(session.run(None, feeds)[0].sum() == feeds["u"].sum() for _ in range(5)):
        pytest.skip("in plain runs the threads do not always meet on this machine")
    report = bisect(model, feeds, a="tvm", b="ort")
    assert ops_of(report) == [["ScatterND"]] and "threads=1" in report.findings[0].workaround
