"""A tool that rewrites the model before a runtime: real faults of the pinned tools, and who gets the blame."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.backends import rewritten
from bisect_nn.backends.protocol import Job
from bisect_nn.backends.rewriter import rewriter_names
from bisect_nn.backends.spec import parse_spec
from tests.conftest import run_script
from tests.models import cnn, fault, text_model

f32, PLAIN = np.float32, "ort:opt=off"
IMAGE = np.random.default_rng(0).normal(size=(1, 2, 2, 2)).astype(f32)
CONV = "w = Constant<value = float[2,2,1,1] {1, -2, 3, 0.5}>()  a = Conv(h, w)"


def needs(tool):
    return pytest.mark.skipif(not find_spec(tool), reason=f"{tool} is not installed")


def between_healthy_nodes(body, x, result="float[?,?,?,?]", **weights):
    """`body` turns h into q."""
    model = text_model(f"g (float{list(x.shape)} x) => ({result} y) {{ h = Neg(x)  {body}  y = Neg(q) }}", opset=20)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    return model, {"x": x}


def row_scale():
    return between_healthy_nodes(f"{CONV}  q = Mul(a, k)", IMAGE, k=f32([2, -3]).reshape(1, 1, 2, 1))


FAULTS = {
    "a scale of the rows is folded as one of the channels": ("onnxslim", "values", "FusionConvMul", row_scale()),
    "the tool raises at a scale with more dims": (
        "onnxslim",
        "error",
        "FusionConvMul",
        between_healthy_nodes(
            f"{CONV}  q = Mul(a, k)", IMAGE, "float[?,?,?,?,?]", k=f32([2, -3]).reshape(1, 1, 2, 1, 1)
        ),
    ),
    "the tool raises at a Resize of some axes": (
        "onnxslim",
        "error",
        "shape_inference",
        between_healthy_nodes('q = Resize<axes=[2,3]>(h, "", "", sizes)', IMAGE, sizes=np.int64([4, 3])),
    ),
    "two ranges that do not meet": (
        "onnxscript",
        "values",
        "FuseSuccessiveClip",
        between_healthy_nodes("a = Clip(h, k0, k1)  q = Clip(a, k2, k3)", IMAGE, **{f"k{k}": f32(k) for k in range(4)}),
    ),
    "an epsilon is dropped": (
        "onnxscript",
        "nonfinite",
        "no_op.Add",
        between_healthy_nodes("a = Add(h, k)  q = Log(a)", f32([0, -1, -2]), "float[3]", k=f32(1e-9)),
    ),
    "a scatter that adds becomes a copy": (
        "onnxscript",
        "values",
        "ScatterAllStatic",
        between_healthy_nodes(
            'q = ScatterND<reduction="add">(x, k, h)', f32([1, 2, 3]), "float[3]", k=np.int64([[0], [1], [2]])
        ),
    ),
    "a scale with more dims loses them": (
        "onnxsim",
        "shape",
        "fuse_mul_into_conv",
        between_healthy_nodes(
            f"{CONV}  q = Mul(a, k)", IMAGE, "float[?,?,?,?,?]", k=f32([2, -3]).reshape(1, 1, 2, 1, 1)
        ),
    ),
    "the tool raises at a Softmax with the default axis": (
        "onnxsim",
        "error",
        "fuse_consecutive_log_softmax",
        between_healthy_nodes("a = Softmax(h)  q = Log(a)", IMAGE),
    ),
    "the pads outgrow the window": (
        "onnxsim",
        "error",
        "fuse_pad_into_pool",
        between_healthy_nodes(
            "a = Pad(h, k)  q = AveragePool<kernel_shape=[2,2]>(a)", IMAGE, k=np.int64([0, 0, 2, 2] * 2)
        ),
    ),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(FAULTS[name][0])) for name in FAULTS])
def test_a_tools_fault_is_put_down_to_its_pass(bisect, name):
    tool, kind, step, (model, feeds) = FAULTS[name]
    (finding,) = bisect(model, feeds, a=PLAIN, b=f"ort:rewrite={tool}", shrink=False).findings
    assert (finding.kind, finding.blame, finding.origin, finding.passes) == (kind, "b", "rewriter", (step,))
    assert any("q" in node.outputs for node in finding.nodes) and f" on {tool}" in finding.title
    assert bisect(model, feeds, a=PLAIN, b=f"ort:rewrite={tool},rewrite.disable={step}").verdict == "agree"


@needs("onnxslim")
def test_the_repro_and_the_issue_are_for_the_tools_project_whatever_runtime_follows(bisect, warm):
    reports = [bisect(*row_scale(), a=PLAIN, b=f"{runtime}:rewrite=onnxslim") for runtime in ("ort", "reference")]
    (finding,), (other,) = (report.findings for report in reports)
    assert finding.fingerprint == other.fingerprint
    assert "skip_fusion_patterns=['FusionConvMul']" in finding.workaround

    folder = reports[0].out / finding.repro
    issue = (folder / "issue.md").read_text()
    assert issue.startswith("# Conv + Mul gives wrong values on onnxslim") and "after onnxslim 0." in issue
    assert "Execution Provider" not in issue
    done = run_script(folder)
    assert (done.returncode, done.stdout.split()[-1]) == (1, "REPRODUCED")
    assert bisect_nn.check(folder).same_fault


@needs("onnxslim")
def test_a_runtimes_fault_stays_its_own_behind_a_tool(bisect):
    model, feeds = fault("ort_transpose_matvec")
    report = bisect(model, feeds, a=PLAIN, b="ort:rewrite=onnxslim", shrink=False)
    (finding,) = report.findings
    assert (finding.blame, finding.origin, finding.passes) == ("b", "optimiser", ("MatmulTransposeFusion",))
    assert "Execution Provider" in (report.out / finding.repro / "issue.md").read_text()


@needs("onnxslim")
def test_a_valid_rewrite_that_the_runtime_lacks_is_not_the_tools_fault_but_can_be_avoided(bisect):
    model = text_model("""g (int32[2,2] x) => (int32[2,2] y) <int32[2,2] w = {1, 2, 3, 4}, int32[2] k = {5, 6}> {
        a = MatMul(x, w)  y = Add(a, k) }""")
    (finding,) = bisect(model, a=PLAIN, b="ort:rewrite=onnxslim", shrink=False).findings
    assert (finding.kind, finding.origin) == ("unsupported", "importer or kernel")
    assert finding.workaround == "leave out onnxslim"


@pytest.mark.parametrize("tool", [pytest.param(tool, marks=needs(tool)) for tool in rewriter_names()])
def test_a_healthy_model_agrees(bisect, tool):
    report = bisect(*cnn(), b=f"ort:rewrite={tool}")
    assert report.verdict == "agree" and f", after {tool} " in report.backends["b"].version


@needs("onnxsim")
def test_the_passes_of_onnxsim_are_all_listed_before_its_first_use():
    code = "from bisect_nn.rewriters import named; print(*named('onnxsim').passes())"
    assert "fuse_mul_into_conv" in subprocess.check_output([sys.executable, "-c", code], text=True)


@needs("onnxslim")
def test_the_weights_of_a_large_result_stay_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(rewritten, "_MOST_INLINE_ELEMENTS", 1000)
    model, w = text_model("g (float[1,80] x) => (float[1,80] y) { y = MatMul(x, w) }"), np.eye(80, dtype=f32) * 2
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    backend = parse_spec("ort:rewrite=onnxslim").backend
    job = Job(model, tmp_path, {"x": (1, 80)}, print, print, tmp_path)
    np.testing.assert_array_equal(backend.compile(job)({"x": np.ones((1, 80), f32)})[0], np.full((1, 80), 2))
    assert list(tmp_path.glob("*/weights"))
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(onnx.load(backend.rewritten(job)).graph.initializer[0]), w)


def test_a_script_switches_off_the_telemetry_of_the_runtime_that_the_tool_uses():
    assert "ORT_DISABLE_TELEMETRY" in parse_spec("reference:rewrite=onnxsim").backend.script(cnn()[0]).setup


@pytest.mark.parametrize("spec", ["ort:rewrite=slim", "ort:rewrite.disable=FusionConvMul"])
def test_the_rewriters_are_listed_when_none_is_named(spec):
    with pytest.raises(UsageError, match="'onnxscript', 'onnxsim'"):
        parse_spec(spec)


@needs("onnxslim")
def test_a_pass_that_the_tool_lacks_is_refused(bisect):
    with pytest.raises(UsageError, match="onnxslim has no pass FusionConvMull"):
        bisect(*cnn(), b="ort:rewrite=onnxslim,rewrite.disable=FusionConvMull")
