"""The slow tests run IREE 3.14, from the extra or under the Python that IREE_PYTHON names."""

import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from bisect_nn import UsageError
from bisect_nn.backends.spec import parse_spec
from tests.conftest import run_script
from tests.models import cnn, text_model

PYTHON = os.environ.get("IREE_PYTHON") or (find_spec("iree") and sys.executable)
SIDE = f"iree:python={PYTHON}"


def real(test):
    return pytest.mark.slow(pytest.mark.skipif(not PYTHON, reason="IREE is not installed")(test))


def only_finding(bisect, text, feeds=None, **flags):
    report = bisect(text_model(text), feeds, b=SIDE, shrink=False, **flags)
    (finding,) = report.findings
    assert finding.blame == "b" and [node.outputs for node in finding.nodes] == [("y",)]
    assert "### What happened?" in (report.out / finding.repro / "issue.md").read_text()
    assert run_script(report.out / finding.repro, python=sys.executable).returncode == 1
    return finding


def test_a_stage_without_its_optional_work_overrides_the_sides_own_flags():
    flags = parse_spec("iree:disable=codegen").backend.flags
    assert [flag for flag in flags if "target-cpu" in flag] == ["--iree-llvmcpu-target-cpu=generic"]
    with pytest.raises(UsageError, match="no pass flow to disable"):
        parse_spec("iree:disable=flow")


@real
def test_a_healthy_model_agrees(bisect):
    assert bisect(*cnn(), b=SIDE).verdict == "agree"


@real
def test_a_compile_error_names_its_stage(bisect):
    finding = only_finding(bisect, "g (float[5] x) => (float[3] y) <int64[2] p = {-1, -1}> { y = Pad(x, p) }")
    assert "fails in the stage input: 'tensor.pad'" in finding.mismatch.failure.message


@real
def test_demoted_float64_is_put_down_to_its_stage(bisect):
    finding = only_finding(bisect, "g (double[5] x) => (double[5] y) <int64 k = {0}> { y = CumSum(x, k) }")
    assert "--iree-input-demote-f64-to-f32=false" in finding.workaround
    assert "The cause is the stage input, which demotes float64." in finding.notes


@real
def test_wrong_values_that_no_setting_ends(bisect):
    text = """g (float[1,1,3,2] x) => (float[1,1,2,4] y)
        <float[1,2,4,2] grid = {-1,-1, -0.5,-0.5, -0.2,-0.2, 0,0, 0,0, -0.2,-0.2, 0.5,0.5, 1,1}> {
        y = GridSample<mode="nearest">(x, grid) }"""
    finding = only_finding(bisect, text, {"x": np.arange(6, dtype=np.float32).reshape(1, 1, 3, 2)})
    assert (finding.kind, finding.origin) == ("values", "importer or kernel")
