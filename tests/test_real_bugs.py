"""The benchmark of reported bugs must not rot, though CI installs no old release."""

import numpy as np
import onnx
import pytest

from benchmarks.real_bugs import plain_run
from benchmarks.real_bugs.__main__ import save_right_values
from benchmarks.real_bugs.cases import build_case, read_bugs
from bisect_nn.backends.spec import parse_spec


@pytest.mark.parametrize("bug", read_bugs(), ids=lambda bug: bug.name)
def test_a_case_is_a_valid_model_on_a_named_release(bug, tmp_path):
    case = build_case(bug)
    onnx.checker.check_model(case.model, full_check=True)
    save_right_values(case, tmp_path)
    assert np.isfinite(np.load(tmp_path / "right.npz")[case.model.graph.output[0].name]).all()
    assert parse_spec(bug.side).release
    assert case.is_exact([case.culprit]) and not case.is_exact(case.parts)
    assert not case.is_exact([case.culprit, case.model.graph.node[0].name])


def test_the_check_tells_a_wrong_value_from_rounding():
    right = np.float32([1, np.nan])
    assert plain_run.agrees(right, right + 1e-6) and not plain_run.agrees(right, right + 1e-3)
    assert not plain_run.agrees(right, np.float32([1, 0])) and not plain_run.agrees(right, right[None])
