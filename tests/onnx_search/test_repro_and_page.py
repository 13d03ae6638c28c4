import shutil
import zipfile

import onnx
import pytest
from markdown_it import MarkdownIt

from bisect_nn.core.errors import without_local_paths
from bisect_nn.core.results import Retained
from bisect_nn.report.summary import describe
from bisect_nn.report.terminal import show
from tests.conftest import named, run_script
from tests.models import Builder, chain, fault, text_model

HOSTILE = '\'"""\n</script><img src=x onerror=alert(1)>[red]\x1b[2J{{7*7}}```|\\ ../名前\u202e'


def secret_model():
    b = Builder()
    x = b.conv(b.input((2, 6, 9, 9), "secret_input"), 6, 8, name="secret_conv")
    model = b.model(b.op("Tanh", x))
    model.doc_string = model.graph.node[0].doc_string = "secret"
    return model, b.feeds


def test_weights_and_attributes_shrink_with_the_dims_and_nothing_private_is_left(bisect, tmp_path):
    report = bisect(*secret_model(), b="planted:faults=Conv.values")
    (finding,) = report.findings
    folder = report.out / finding.repro
    (conv,) = onnx.load(folder / "model.onnx").graph.node
    assert (len(conv.input), len(conv.attribute), finding.repro_elements <= 4) == (2, 0, True)
    assert finding.retained == Retained((), (), (), names=False)
    archive = zipfile.ZipFile(folder / "repro.zip")
    attached = b"".join(map(archive.read, archive.namelist())) + (folder / "issue.md").read_bytes()
    assert b"secret" not in attached and str(tmp_path).encode() not in attached
    assert onnx.load(folder / "unshrunk/model.onnx").graph.node[0].name == "secret_conv"


def test_no_shrink_keeps_the_slice_and_says_what_it_holds(bisect):
    report = bisect(*secret_model(), b="planted:faults=Conv.values", shrink=False)
    settings = ("Conv.kernel_shape", "Conv.pads")
    assert report.findings[0].retained == Retained(("weight0", "weight1"), ("secret_input",), settings, names=True)
    assert run_script(report.out / "finding-1").returncode == 1  # too large to stand inline


def test_a_shape_operand_follows_the_dims(bisect):
    model = text_model("""m (float[6,20] x) => (float[6,4,5] y) <int64[3] s = {6,4,5}> { y = Reshape(x, s) }""")
    assert bisect(model, b="planted:faults=Reshape.values").findings[0].repro_elements <= 8


@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ("float[5,2,6] x, float[1,96,6] w, float[1,96,32] r", "GRU <hidden_size = 32> (x, w, r)"),
        ("float[1,48,2,2] x, float[4,12,1,1] w", "Conv <group = 4> (x, w)"),
        ("float[2,2,300,2] x", "Slice(x, start, end, axis)"),
    ],
)
def test_sizes_that_keep_a_ratio_shrink_together(bisect, inputs, node):
    bounds = "<int64[1] start = {200}, int64[1] end = {260}, int64[1] axis = {2}>"
    model = text_model(f"m ({inputs}) => (float[a,b,c,d] y) {bounds} {{ y = {node} }}")
    op_type = model.graph.node[0].op_type
    assert bisect(model, b=f"planted:faults={op_type}.values").findings[0].repro_elements <= 16


def test_the_script_runs_alone_and_the_issue_follows_tvms_template(bisect, tmp_path):
    folder = bisect(*fault("resize_fractional_linear")).out / "finding-1"
    (tmp_path / "empty").mkdir()
    shutil.copy(folder / "repro.py", tmp_path / "empty")
    done = run_script(tmp_path / "empty")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "REPRODUCED")
    assert "expected, from ONNX Runtime" in done.stdout
    assert run_script(folder, "import sys; sys.modules['tvm'] = None; ").returncode == 2
    assert (folder / "model.onnx").stat().st_size < 200
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_0/output_0.pb"))
    assert expected.ravel()[1] == pytest.approx(1.5 / 1.3 - 0.5)
    issue = (folder / "issue.md").read_text()
    assert issue.startswith("# [Bug] Resize (mode=linear, scales) gives wrong values on TVM")
    headings = [line[4:] for line in issue.splitlines() if line.startswith("### ")]
    assert headings == ["Expected behavior", "Actual behavior", "Environment", "Steps to reproduce", "Test", "Triage"]


def test_the_issue_follows_onnx_runtimes_template(bisect):
    issue = (bisect(*fault("ort_divmul_rank"), b="ort:opt=off").out / "finding-1/issue.md").read_text()
    assert all(part in issue for part in ("### Describe the issue", "### Execution Provider", "['DivMulFusion']"))


@pytest.mark.parametrize("shrink", [True, False])
def test_hostile_names_stay_plain_text_everywhere(bisect, open_page, capsys, shrink):
    b = Builder()
    model = b.model(b.op("Neg", b.op("Sin", b.input((2, 3), HOSTILE + "in"), name=HOSTILE), name=HOSTILE + "2"))
    report = bisect(model, b.feeds, b="slowplanted:faults=Sin.values", shrink=shrink)
    assert named(report) == [[HOSTILE]]
    show(describe(report))
    printed = capsys.readouterr().out
    assert "[red]\\x1b[2J" in printed and "\x1b" not in printed and "\u202e" not in printed
    page = open_page(report.out / "report.html")
    assert "<img src=x onerror=alert(1)>" in page.inner_text("body") and not page.query_selector("img")
    issue = MarkdownIt().render((report.out / "finding-1/issue.md").read_text())
    assert "<img" not in issue and issue.count("<h3>") == 4


def test_the_page_has_its_parts_and_stays_small_at_10000_nodes(bisect, open_page):
    report = bisect(*chain(10_000, {7000: "Sin"}, shape=(4, 5)), a="ort:opt=off", b="slowplanted:faults=Sin.values")
    page = open_page(report.out / "report.html")
    assert page.inner_text("body").startswith(page.inner_text("#verdict"))
    assert page.locator(".box .op").all_text_contents() == ["Neg", "Sin", "Neg"]
    assert page.locator(".box.culprit").count() == 1
    assert page.locator(".heat rect").count() > 10 and page.locator(".worst tr").count() == 9
    assert page.locator(".chart .local").count() > 100 and page.locator("#steps tr").count() > 1
    assert page.locator("*").count() < 2000


def test_paths_of_this_machine_are_cut_from_messages_and_tensor_names_are_not(tmp_path):
    assert without_local_paths(f"{tmp_path}/a.cc:3 at /layer/Add_0") == "a.cc:3 at /layer/Add_0"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "bool"])
def test_a_repro_in_other_dtypes(bisect, dtype):
    """TVM has no Loop, so each script must get this dtype through ONNX Runtime first."""
    model = text_model(f"""m ({dtype}[5] x) => ({dtype}[5] y) <int64 n = {{1}}, bool c = {{1}}> {{
        [loop] y = Loop(n, c, x) <body = g (int64 i, bool go, {dtype}[5] s) => (bool on, {dtype}[5] next) {{
            on = Identity(go)  next = Identity(s) }}> }}""")
    assert named(bisect(model, shrink=False)) == [["loop"]]
