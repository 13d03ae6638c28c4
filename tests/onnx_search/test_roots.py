"""Import errors that begin at one node and surface at another, on the real TVM."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_nn.backends.spec import parse_spec
from bisect_nn.core.results import Failure, Mismatch, Source
from bisect_nn.graph.metadata import exported_from
from bisect_nn.onnx_search.probe.symptom import Symptom
from tests.conftest import named
from tests.models import FIXTURES, Builder, text_model

SITE = Path(importlib.util.find_spec("tvm").origin).parents[1]


def ranged(b, x, limit=None, between=(), name="range"):
    """TVM loses the length of a Range whose limit is a dim, and the Reshape far below needs it."""
    limit = limit or b.op("Squeeze", b.op("Shape", x, start=1))
    positions = b.op("Range", b.const(0, np.int64), limit, b.const(1, np.int64), name=name)
    y = b.op("Add", x, b.op("Cast", b.op("Unsqueeze", positions, b.const([0], np.int64)), to=1))
    for op_type in between:
        y = b.op("MatMul", y, b.const(np.eye(4))) if op_type == "MatMul" else b.op(op_type, y)
    return b.op("Reshape", y, b.const([2, -1], np.int64))


@pytest.fixture(scope="module")
def long_chain():
    b = Builder()
    x = b.input((1, 4))
    model = b.model(
        b.op("Neg", ranged(b, x, between=["Tanh", "Softmax", "Neg", "Abs", "Sqrt", "Exp"])), ranged(b, x, name="again")
    )
    root = next(node for node in model.graph.node if node.name == "range")
    root.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'encoder', 'encoder.secret_block', 'arange']")
    return model, b.feeds


def test_the_root_and_its_source_are_named_and_the_repro_is_short(bisect, long_chain):
    report = bisect(*long_chain)
    (finding,) = report.findings
    assert (finding.root.name, len(finding.places), report.rest_agrees) == ("range", 2, True)
    assert finding.title == "Range loses its shape, so Reshape fails to import on TVM"
    lines = (SITE / finding.source.file).read_text().splitlines()[finding.source.line - 1 :]
    assert (finding.source.symbol, "def _impl_v12" in "".join(lines[:2])) == ("Range._impl_v12", True)
    assert any(frame.symbol.startswith("Reshape.") for frame in finding.mismatch.failure.traceback)
    assert not any(frame.file.startswith("/") for frame in finding.mismatch.failure.traceback)
    repro = onnx.load(report.out / finding.repro / "model.onnx")
    op_types = [node.op_type for node in repro.graph.node]
    assert (op_types[:3], len(op_types) <= 6 < len(finding.nodes)) == (["Shape", "Squeeze", "Range"], True)
    assert finding.exported_from == ("module encoder.secret_block",)
    assert not any(b"secret_block" in path.read_bytes() for path in (report.out / finding.repro).rglob("*.*"))


def test_bisection_finds_the_same_root_with_more_probes(bisect, long_chain):
    auto, plain = (bisect(*long_chain, strategy=strategy, shrink=False) for strategy in ("auto", "bisect"))
    assert [(f.nodes, f.root, f.fingerprint) for f in auto.findings] == [
        (f.nodes, f.root, f.fingerprint) for f in plain.findings
    ]
    assert len(auto.steps) < len(plain.steps)


def test_two_bugs_with_the_same_words_stay_apart(bisect):
    """No importer can know a run-time limit. There the Reshape that cannot cope is the source."""
    b = Builder()
    x = b.input((1, 4))
    model = b.model(ranged(b, x), ranged(b, x, limit=b.input(np.array(4)), name="dynamic"))
    first, second = bisect(model, b.feeds, shrink=False).findings
    assert first.mismatch.failure.message == second.mismatch.failure.message
    assert [(f.root.name, f.source.symbol.partition(".")[0]) for f in (first, second)] == [
        ("range", "Range"),
        ("dynamic", "Reshape"),
    ]
    assert first.fingerprint != second.fingerprint


def test_the_nodes_in_between_make_no_second_bug(bisect):
    model = text_model("""m (float[1,3,28,28] x) => (int64[1] y, int64[1] z) <int64 p = {14}, int64[1] flat = {-1}> {
        h = Shape <start = 2, end = 3> (x)  h0 = Squeeze(h)  h1 = Div(h0, p)  h2 = Mul(h1, p)
        [one] y = Reshape(h2, flat)
        w = Shape <start = 3> (x)  w0 = Squeeze(w)  [two] z = Reshape(w0, flat) }""")
    report = bisect(model)
    (finding,) = report.findings
    assert ([place[-1].name for place in finding.places], finding.root.name) == (["one", "two"], "one")
    assert len(onnx.load(report.out / finding.repro / "model.onnx").graph.node) == 3


def test_a_fused_kernel_that_rewords_an_error_is_not_the_finding(bisect):
    b = Builder()
    b.nodes.append(onnx.helper.make_node("DynamicQuantizeLinear", [b.input((2, 3, 4))], ["q", "s", "z"]))
    weight, zero = b.const(b.rng.integers(-50, 50, (2, 4, 5)), np.int8), b.const(np.zeros(5), np.int8)
    product = b.op("Cast", b.op("MatMulInteger", "q", weight, "z", zero, name="matmul"), to=1)
    report = bisect(
        b.model(b.op("Mul", product, b.op("Mul", "s", b.const([0.01] * 5)))), b.feeds, b="reference", shrink=False
    )
    assert named(report) == [["matmul"]]
    assert report.findings[0].source.file.endswith(".cc")


@pytest.mark.parametrize(
    ("message", "source"),
    [
        (
            "Fail: /src/onnxruntime/core/graph/model.cc:181 void onnxruntime::Model::Load(int) bad IR",
            Source("onnxruntime/core/graph/model.cc", 181, "onnxruntime::Model::Load"),
        ),
        (
            "Status Message: matmul_helper.h:59 Compute MatMul dimension mismatch",
            Source("matmul_helper.h", 59, "Compute"),
        ),
        ("InvalidArgument: indices element out of data bounds", None),
    ],
)
def test_onnx_runtimes_source_line_is_read_from_its_error(message, source):
    assert parse_spec("ort").backend.raised_at(Failure("error", "run", message)) == source


def test_openvinos_source_line_is_the_innermost_in_its_error():
    message = "Exception from src/inference/src/cpp/core.cpp:97: Check 'x' failed at src/frontends/op/conv.cpp:36: bad"
    found = parse_spec("openvino").backend.raised_at(Failure("error", "import", message))
    assert found == Source("src/frontends/op/conv.cpp", 36, "conv")


def test_openvinos_errors_are_told_apart_by_the_reason_of_their_first_op():
    def failure(reason):
        message = (
            "RuntimeError: Exception from src/core.cpp:105: Check 'false' failed at src/report.cpp:150: FrontEnd API "
            "failed with OpConversionFailure: Model wasn't fully converted. Failed operations detailed log: "
            f"-- Conv-16 with a message: While validating ONNX node 'n': Check 'c' failed at src/conv.cpp:36: {reason} "
            "-- ReduceMean-16 with a message: Check 'd' failed at src/reduce.cpp:131: Unsupported input type"
        )
        return Failure("error", "import", message)

    rank, kernel = failure("The rank has to be known"), failure("The kernel is larger than the data")
    assert parse_spec("openvino").backend.raised_at(rank) == Source("src/conv.cpp", 36, "conv")
    assert not Symptom("error", "b", rank).matches_failure(kernel)
    alone = rank.message.partition(" -- ReduceMean")[0] + " Summary: -- Conversion is failed for: Conv-16"
    assert Symptom("error", "b", rank).matches_failure(Failure("error", "import", alone))


# As PyTorch exports squeeze(-1) of a dynamic dim. OpenVINO cannot know the rank of the result.
SQUEEZED = """h = Relu(x)  s = Shape(h)  n = Gather(s, last)  is_one = Equal(n, one)
    [squeeze] q = If(is_one) <then_branch = a () => (float[?,?] p) { p = Squeeze(h, last) },
                              else_branch = b () => (float[?,?,?] r) { r = Identity(h) }>
    u = Unsqueeze(q, last)  [conv] v = Conv(u, w)  [mean] z = ReduceMean(v)"""
IN_A_BRANCH = f"""[outer] y = If(c) <then_branch = g () => (float[?,?,?] z) {{ {SQUEEZED} }},
                                     else_branch = k () => (float[?,?,?] e) {{ e = Neg(x) }}>"""


@pytest.mark.parametrize("nodes", [f"{SQUEEZED}  y = Neg(z)", IN_A_BRANCH], ids=["top level", "in a branch"])
def test_errors_that_need_a_dynamic_dim_are_named(bisect, nodes):
    model = text_model(f"""m (bool c, float[1,2,frames] x) => (float[?,?,?] y)
        <int64[1] last = {{-1}}, int64[1] one = {{1}}, float[1,2,1] w = {{1, 2}}> {{ {nodes} }}""")
    report = bisect(model, {"c": np.array(True), "x": np.float32([[[1], [2]]])}, b="openvino", shrink=False)
    found = {(f.nodes[0].name, f.nodes[-1].name, f.mismatch.failure.stage, f.source.symbol) for f in report.findings}
    assert found == {("squeeze", "squeeze", "compile", "node"), ("squeeze", "conv", "import", "conv")}
    assert (len(report.findings), report.rest_agrees) == (2, True)
    assert {finding.root.name for finding in report.findings} == {"squeeze"}


@pytest.mark.parametrize("then", ["p = Neg(h)", "t = Squeeze(h)  p = Unsqueeze(t, first)"], ids=["values", "error"])
def test_a_fault_that_only_a_new_output_brings_about_is_no_finding(bisect, then):
    """With Det pinned, `h` is an output of the rest. Only then does OpenVINO get the If wrong, or refuse it."""
    model = text_model(f"""m (bool c, float[1,2,2] x) => (float[1] z, float[1,2,2] y) <int64[1] first = {{0}}> {{
        h = Abs(x)  [lacking] z = Det(h)
        y = If(c) <then_branch = a () => (float[1,2,2] p) {{ {then} }},
                   else_branch = b () => (float[1,2,2] r) {{ r = Identity(h) }}> }}""")
    report = bisect(model, {"c": np.array(True)}, b="openvino", shrink=False)
    assert (named(report), report.rest_agrees) == ([["lacking"]], True)


def test_what_pytorchs_exporters_leave_on_a_node():
    node = onnx.helper.make_node("Range", [], [], doc_string="/home/me/net.py(12): forward\n/home/me/run.py(3): main\n")
    assert exported_from(node) == ("/home/me/run.py:3 in main", "/home/me/net.py:12 in forward")
    trace = '  File "/v/site-packages/t5.py", line 7, in forward\n    x = torch.arange(n)'
    node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    assert exported_from(node) == ("t5.py:7 in forward: x = torch.arange(n)",)


def test_the_same_fault_is_the_same_words_with_names_and_numbers_aside():
    def error(message, stage="import"):
        return Mismatch("error", "b", failure=Failure("error", stage, message))

    symptom = Symptom.of(error("ValueError: node gelu expects the rank of lv to be 3, got (1, 2)"), {"gelu"})
    assert symptom.matches(error("ValueError: node relu expects the rank of lv7 to be 4, got ()"), {"relu"})
    assert not symptom.matches(error("ValueError: node gelu expects the dtype of lv to be 3, got (1, 2)"))
    assert not symptom.matches(error(symptom.failure.message, stage="run"))
    assert symptom.phrase == "expects the rank of"
    assert Symptom("values").matches(Mismatch("shape")) and not Symptom("values").matches(
        Mismatch("shape"), same_kind=True
    )


def test_an_error_that_only_pinning_brings_about_is_no_finding(bisect):
    """TVM adds a dim to the Range's result, but cannot add it to the constant that stands in for that."""
    b = Builder()
    x = b.input((1, 4))
    y = ranged(b, x)
    shifted = b.op("Add", "range_out", b.op("Squeeze", b.op("Shape", x, end=1)))
    report = bisect(b.model(y, shifted), b.feeds, shrink=False)
    assert ([finding.root.name for finding in report.findings], report.rest_agrees) == (["range"], True)
    assert [step.answer for step in report.steps if step.stage == "bisect"][:2] == ["fails", "fails"]


def test_a_real_export_keeps_the_error_that_an_op_further_up_mimics_once_cut(bisect):
    """An earlier Expand imports in the model, but fails in the same words when its shape is cut short."""
    report = bisect(FIXTURES / "gpt2-tiny.onnx", shrink=False)
    assert [(f.root.op_type, f.nodes[-1].op_type) for f in report.findings] == [
        ("Reshape", "Reshape"),
        ("Range", "Expand"),
    ]
    assert report.rest_agrees
    assert len(report.findings[1].nodes) == 11  # 8 more are needed until others have gone


def test_a_chain_is_minimised_with_about_one_import_for_each_node_beside_its_path(bisect):
    b = Builder(seed=1)
    report = bisect(b.model(ranged(b, b.input((1, 4)), between=["Tanh", "Neg"] * 20)), b.feeds, shrink=False)
    assert (len(report.findings[0].nodes), report.compiles["b"] < 25) == (47, True)


def test_a_root_whose_size_fits_nothing_below_it_still_gives_a_short_repro(bisect):
    model = text_model("""m (float[5] x, float[2,3] w) => (float[6] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] from = {1}, int64[1] to = {4}, int64[1] flat = {-1}> {
        s = Shape(x)  n = Squeeze(s)  r = Range(zero, n, one)  f = Cast<to=1>(r)  twice = Concat<axis=0>(f, f)
        part = Slice(twice, from, to)  sum = Add(w, part)  y = Reshape(sum, flat) }""")
    report = bisect(model)
    repro = onnx.load(report.out / report.findings[0].repro / "model.onnx")
    assert "Concat" not in [node.op_type for node in repro.graph.node]
    assert report.findings[0].root.op_type == "Range"


def test_two_ops_that_cannot_take_a_run_time_shape_are_two_bugs(bisect):
    b = Builder()
    x = b.input((1, 4))
    counted = b.op("Range", b.const(0, np.int64), b.input(np.array(3)), b.const(1, np.int64))
    spread = b.op("Add", b.input((1, 2, 3)), b.op("Cast", counted, to=1))
    model = b.model(ranged(b, x, limit=b.input(np.array(4))), b.op("Resize", spread, "", b.const([1, 1, 2])))
    findings = bisect(model, b.feeds, shrink=False).findings
    assert sorted(f.source.symbol.partition(".")[0] for f in findings) == ["Reshape", "Resize"]


def test_a_title_names_the_op_that_made_the_shape(bisect):
    model = text_model("""m (float[2,3] x) => (float[4,3] y) <int64[1] two = {2}, int64[1] one = {1}> {
        times = Concat<axis=0>(two, one)  y = Tile(x, times) }""")
    assert [f.title for f in bisect(model, shrink=False).findings] == [
        "Tile of a shape from Concat fails to import on TVM"
    ]


def test_an_error_that_a_branch_has_only_once_it_is_taken_out_is_no_finding(bisect):
    """At the top level TVM refuses a shape before Size sees it. In a branch, Size itself raises."""
    model = text_model("""m (bool c, float[2,3] x) => (int64 y) {
        [outer] y = If(c) <then_branch = g () => (int64 p) { s = Shape(x)  p = Size(s) },
                           else_branch = h () => (int64 q) { q = Size(x) }> }""")
    report = bisect(model, {"c": np.array(True)}, shrink=False)
    assert (named(report), report.rest_agrees) == ([["outer"]], True)
    assert report.findings[0].source.symbol == "ONNXGraphImporter._convert_subgraph"


@pytest.mark.parametrize(("dtype", "to"), [("float", 1), ("int32", 6), ("float16", 10)])
def test_a_python_number_from_tvm_has_the_dtype_that_tvm_declares(bisect, dtype, to):
    model = text_model(f"""m (float[2,3] x) => ({dtype} y, float[2,3] z) <int64 one = {{1}}> {{
        s = Shape(x)  d = Gather(s, one)  y = Cast<to={to}>(d)  z = Neg(x) }}""")
    assert bisect(model).verdict == "agree"


def test_a_python_number_that_tvm_declares_wrongly_is_a_finding(bisect):
    model = text_model("""m (float[2,3] x) => (float y) <int64 one = {1}, float half = {0.5}> {
        s = Shape(x)  d = Gather(s, one)  f = Cast<to=1>(d)  [scale] y = Mul(f, half) }""")
    (finding,) = bisect(model).findings
    assert (finding.kind, finding.mismatch.difference.b, finding.root.name) == ("dtype", "float64", "scale")
