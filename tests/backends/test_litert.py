"""The slow tests run onnx2tf 2.6.9, under the Python that LITERT_PYTHON names. It cannot share our environment."""

import os

import pytest

from bisect_nn.backends.litert.backend import with_plain_ends
from bisect_nn.backends.litert.layouts import channel_axes
from bisect_nn.core.errors import CannotRun
from tests.conftest import named, run_script
from tests.models import Builder, cnn, text_model

PYTHON = os.environ.get("LITERT_PYTHON")
# With its simplifier, each conversion starts three more processes.
SIDE = f"litert:python={PYTHON},simplify=off"
OFFLINE = """import sys
def refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        import os; os._exit(9)
sys.addaudithook(refuse)
"""


def real(test):
    return pytest.mark.slow(pytest.mark.skipif(not PYTHON, reason="LITERT_PYTHON is not set")(test))


def test_the_ends_get_plain_names_inside_branches_too():
    model = text_model("""g (float[N] "in/x:0", bool c) => (float[N] "out/y:0") {
        "out/y:0" = If<then_branch = t () => (float[N] a) { a = Neg("in/x:0") },
                       else_branch = e () => (float[N] b) { b = Abs("in/x:0") }>(c) }""")
    graph = with_plain_ends(model, {"in/x:0": (3,)}).graph
    assert [entry.name for entry in (*graph.input, *graph.output)] == ["feed0", "feed1", "result0"]
    assert [branch.g.node[0].input[0] for branch in graph.node[0].attribute] == ["feed0", "feed0"]
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3


def test_the_channels_are_followed_until_an_op_mixes_axes():
    ops = [
        ("CONV_2D", ["x", "w"], ["conv"], None),
        ("TRANSPOSE", ["conv", "perm"], ["back"], [0, 3, 1, 2]),
        ("ADD", ["back", "x"], ["sum"], None),
        ("ADD", ["conv", "x"], ["mixed"], None),
        ("BATCH_MATMUL", ["conv", "conv"], ["product"], None),
        ("NEG", ["w"], ["constant"], None),
    ]
    axes = channel_axes(ops, dict.fromkeys(["x", "w", *(op[2][0] for op in ops)], 4), {"x": 1}, True)
    assert axes == {"x": 1, "conv": 3, "back": 1, "sum": 1, "mixed": None, "product": None}


@real
def test_a_healthy_model_agrees_at_the_converters_defaults(bisect):
    report = bisect(*cnn(), b=f"litert:python={PYTHON}")
    assert report.verdict == "agree" and ", after onnx2tf " in report.backends["b"].version


@real
@pytest.mark.parametrize(
    "text",
    [
        "g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Softmax<axis=1>(x) }",
        "g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = MaxPool<kernel_shape=[1,1]>(x) }",
        "g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Transpose<perm=[0,3,1,2]>(x) }",
        "g (float[2,3,4] x) => (float[2,3,4] y, int64[3] s) { y = Neg(x)  s = Shape(x) }",
        "g () => (float[2] y) <float[2] w = {-1, 2}> { y = Abs(w) }",
        "g (float[2] unused, float16[1,3,2,5] x) => (float16[1,3,2,5] y) { y = Abs(x) }",
    ],
)
def test_what_the_converter_does_on_purpose_is_no_fault(bisect, text):
    assert bisect(text_model(text), b=SIDE).verdict == "agree"


@real
def test_a_lost_transpose_is_not_taken_for_a_layout(bisect):
    """onnx2tf drops the last node. Moving the output's channels would make up for that."""
    body = "t = Transpose<perm=[0,2,3,1]>(x)  r = Relu(t)  y = Transpose<perm=[0,2,3,1]>(r)"
    report = bisect(text_model(f"g (float[1,4,4,4] x) => (float[1,4,4,4] y) {{ {body} }}"), b=SIDE, shrink=False)
    (finding,) = report.findings
    assert (finding.kind, finding.blame) == ("values", "b")
    assert run_script(report.out / finding.repro, OFFLINE, python=PYTHON).returncode == 1


@real
def test_an_output_whose_layout_does_not_show_cannot_agree(bisect):
    body = "p = MaxPool<kernel_shape=[1,1]>(x)  r = Relu(p)  y = MatMul(p, r)"
    with pytest.raises(CannotRun, match="does not show where the channels of 'y' are"):
        bisect(text_model(f"g (float[1,4,4,4] x) => (float[1,4,4,4] y) {{ {body} }}"), b=SIDE)


@real
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Hardmax", {}),  # it takes the last axis of the channels-last tensor
        ("Elu", {"alpha": 2.0}),
        ("LpPool", {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_a_real_fault_is_named_and_its_script_needs_no_network(bisect, op_type, attributes):
    b = Builder()
    x = b.conv(b.input((1, 3, 5, 6)), 3, 4)
    model = b.model(b.conv(b.op(op_type, x, name="culprit", **attributes), 4, 2))
    report = bisect(model, b.feeds, b=SIDE, shrink=False)
    (finding,) = report.findings
    assert (named(report), finding.kind, finding.blame) == ([["culprit"]], "values", "b")
    assert "### onnx2tf version number\n\n2." in (report.out / finding.repro / "issue.md").read_text()
    done = run_script(report.out / finding.repro, OFFLINE, python=PYTHON)
    assert (done.returncode, done.stdout.split()[-1]) == (1, "REPRODUCED")
