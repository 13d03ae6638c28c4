import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bisect_nn.backends.spec import parse_spec
from bisect_nn.core.results import Failure, Mismatch, Node, Precision, Source
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.repro import literals
from bisect_nn.report import text
from bisect_nn.report.bisect_page import FindingPicture, write_page
from bisect_nn.report.summary import describe
from bisect_nn.report.terminal import show
from tests.models import fault, text_model

# What TVM's frontend suite gives a test. Unlike repro.py, it imports without shapes, and with weights as parameters.
SUITE = """
import numpy as np, onnx, onnxruntime, tvm
from onnx import TensorProto, helper
from tvm.relax.frontend.onnx import from_onnx

def check_correctness(model, inputs, ir_version, opset, atol=1e-5, check_dtypes=False):
    model.ir_version, model.opset_import[0].version = ir_version, opset
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    module = from_onnx(model, opset=opset, keep_params_in_input=True)
    machine = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())
    actual = machine["main"](*map(tvm.runtime.tensor, inputs.values())).numpy()
    print("differs" if not np.allclose(actual, expected, atol=atol, equal_nan=True) else "agrees")
"""
SINE = "m (float[3] x) => (float[3] y) { t = Neg(x) [wave] y = Sin(t) }"


def issue_of(report):
    return (report.out / "finding-1/issue.md").read_text()


def headings(issue):
    return re.findall(r"(?m)^### (.*)", issue)


def test_the_test_for_tvms_suite_shows_the_fault(bisect, runner, tmp_path):
    issue = issue_of(bisect(*fault("resize_fractional_linear")))
    test = issue.partition("### Test")[2].partition("```python\n")[2].partition("```")[0]
    assert "helper.make_node(" in test and "check_correctness(model, inputs, ir_version=9, opset=18" in test
    cured = test.replace("1.3", "2")  # TVM is right for a whole scale
    (tmp_path / "suite.py").write_text(f"{SUITE}\n{test}\ntest_resize_values()\n{cured}\ntest_resize_values()\n")
    _, printed = runner.script(tmp_path / "suite.py", 120)
    assert re.findall("differs|agrees", printed) == ["differs", "agrees"]


def test_nan_handling_is_said_to_be_contested(bisect, capsys):
    report = bisect(*fault("relu_nan"))
    show(describe(report))
    assert "maintainers contest" in capsys.readouterr().out and "maintainers contest" in issue_of(report)


def test_a_limit_that_tvm_admits_is_a_feature_request_in_the_importer(bisect, capsys):
    model = text_model("m (float[2] x, int64[2] pads) => (float[?] y) { y = Pad(x, pads) }")
    report = bisect(model, {"x": np.float32([1, 2]), "pads": np.int64([1, 1])})
    issue, (finding,) = issue_of(report), report.findings
    assert issue.startswith("# [Feature Request] Pad") and "Requested behavior" in headings(issue)
    assert "It lies in the importer. " in issue.replace("\n", " ") and finding.origin == "importer or kernel"
    assert 'File "tvm/relax/frontend/onnx/onnx_frontend.py", line' in issue and "site-packages" not in issue
    assert f"{finding.source.file}:{finding.source.line}" in issue
    show(describe(report))
    assert "issue.md is a feature request" in capsys.readouterr().out
    two_nodes = replace(finding, nodes=finding.nodes * 2)
    assert not parse_spec("tvm").backend.issue_form.is_feature_request(two_nodes)


def test_a_backend_without_a_form_gets_a_plain_one(bisect):
    request, bug = (issue_of(bisect(text_model(SINE), b=f"planted:faults=Sin.{k}")) for k in ("unsupported", "error"))
    assert request.startswith("# [Feature request] Sin") and bug.startswith("# Sin")
    assert headings(bug) == ["Expected behavior", "Actual behavior", "Environment", "Steps to reproduce"]


def test_the_summary_and_the_page_show_origin_warnings_and_next_steps(bisect, capsys, open_page, tmp_path):
    model = text_model(SINE)
    report = bisect(model, b="planted:faults=Sin.values")
    reason = "x" * 1500 + " the zero point must be a scalar"
    finding = replace(
        report.findings[0],
        root=Node("start", "Neg", ("t",)),
        source=Source("planted/ops.py", 12, "Neg.convert"),
        exported_from=("module encoder.block", "train.py:7 in forward"),
        mismatch=Mismatch("error", "b", failure=Failure("error", "run", reason)),
    )
    report = replace(report, findings=(finding,), warnings=("Read this first.",))
    show(describe(report))
    write_page(tmp_path / "page.html", report, Graph(model, tmp_path), [], [FindingPicture((1,), None)])
    for shown in capsys.readouterr().out, open_page(tmp_path / "page.html").inner_text("body"):
        assert shown.startswith("Read this first.") and "bisect-nn precision" not in shown
        parts = ["Neg 'start'", "planted/ops.py:12, in Neg.convert", *finding.exported_from, reason, "bisect-nn fix"]
        assert [part for part in parts if part not in shown] == []

    def commands(**changes):
        return [command.strip("`").split()[1] for command, _ in text.next_steps(replace(report, **changes))]

    lossy = (replace(finding, precision_loss=Precision(0.0, 0.1)),)
    assert commands(findings=lossy, is_narrow=True) == ["fix", "precision"]
    assert commands(findings=lossy) == commands(is_narrow=True) == ["fix"]
    assert (commands(findings=(), verdict="noise"), commands(findings=(), verdict="agree")) == (["precision"], [])


def one_node(node, *weights):
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2])] for name in "xy"]
    return helper.make_model(helper.make_graph([node], "g", *ends, weights))


@pytest.mark.parametrize(
    ("node", "spelling"),
    [
        (helper.make_node("Elu", ["x"], ["y"], alpha=2.0), "alpha: float = 2.0>"),
        (helper.make_node("Scaler", ["x"], ["y"], scale=[-3.0, 0.5, 1e-5]), "[-3.0, 0.5, 1e-05]"),
        (helper.make_node("Clip", ["x", "", "x"], ["y"]), "(x, , x)"),
        (helper.make_node("Loop", ["x", "", "x"], ["y"], body=helper.make_graph([], "b", [], [])), "(x, , x) <"),
        (helper.make_node("Clip", ["x", ""], ["y"]), None),
        (helper.make_node("Abs", ["x"], ["y"], name="named"), None),
        (helper.make_node("Constant", [], ["y"], value=numpy_helper.from_array(np.float16([1, 2]))), None),
    ],
)
def test_a_models_text_is_one_that_old_parsers_read(node, spelling):
    """None means that the script reads model.onnx instead."""
    source = literals.model_source(one_node(node))
    assert source is None if spelling is None else spelling in source
