"""A model whose value_info is no longer true, as after an edit of its inputs or ops."""

import numpy as np
import onnx
import pytest

from bisect_nn import UsageError
from bisect_nn.backends.spec import parse_spec
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.diagnose.annotations import find_stale
from bisect_nn.onnx_search.probe.pair import Pair
from tests.conftest import run_script
from tests.models import text_model

FEEDS = {name: np.random.default_rng(0).normal(size=(n, 4)).astype(np.float32) for name, n in (("x", 2), ("past", 3))}


def growing_cache(joined="seq"):
    return text_model(f"""m (float[seq,4] x, float[old,4] past) => (float[1,4] y)
        <float[seq,4] a, float[seq,4] t, float[{joined},4] k, float[{joined},4] s, int64[1] axes = {{0}}>
        {{ a = Cos(x)  t = Sin(a)  k = Concat <axis = 0> (past, t)  s = Softmax(k)  u = Softmax(s)
           y = ReduceMean(u, axes) }}""")


def test_stale_annotations_are_named_and_a_mended_model_is_handed_over(bisect):
    report = bisect(growing_cache(), FEEDS, a="ort", b="reference")
    (finding,) = report.findings
    assert (report.exit_code, report.rest_agrees, finding.blame) == (1, True, "undecided")
    assert "'k' is declared [seq=2, 4], and is [5, 4]; 's' is declared" in finding.notes[0]
    assert run_script(report.out / finding.repro).returncode == 1
    mended = onnx.load(report.out / "without-stale-annotations.onnx")
    assert [entry.name for entry in mended.graph.value_info] == ["a", "t"]
    assert bisect(mended, FEEDS, a="ort", b="reference").verdict == "agree"


def test_a_stale_size_that_is_folded_into_wrong_values(bisect):
    model = text_model("""m (float[n,4] x) => (int64[2] y) <float[7,4] t> { t = Cos(x)  y = Shape(t) }""")
    (finding,) = bisect(model, {"x": FEEDS["x"]}, a="ort:opt=off", b="ort").findings
    assert "'t' is declared [7, 4], and is [2, 4]" in finding.notes[0]


def test_they_are_named_when_neither_side_runs_the_model(bisect):
    model = text_model("m (float[2,4] x) => (float[2,4] y) <float16[2,4] t> { t = Cos(x)  y = Neg(t) }")
    with pytest.raises(UsageError, match="'t' is declared float16, and is float"):
        bisect(model, a="ort:opt=off", b="ort")


@pytest.mark.parametrize("joined", ["all", "9"], ids=["true", "false but harmless"])
def test_annotations_are_not_blamed_for_a_backends_fault(runner, joined):
    pair = Pair(runner, parse_spec("reference"), parse_spec("planted:faults=Cos.error"), Tolerance())
    whole = pair.judge(Case(growing_cache(joined), FEEDS, runner.scratch))
    assert (whole.mismatch.kind, find_stale(whole, pair)) == ("error", None)
