"""A few of the generated modules. `python -m benchmarks.generated_modules` runs 300."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("onnxscript")

from tests.pytorch.generated import case, truth
from tests.pytorch.scoring import judged

pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("seed", [1, 3, 5, 9, 12, 15])
def test_a_generated_module_gets_no_false_answer(tmp_path, seed):
    made = case(seed)
    wrong = truth(made, tmp_path)
    assert bool(wrong) == bool(made.faults), f"The case is not as planted: {wrong}\n{made.source}"
    outcome, answer = judged(made, wrong, tmp_path)
    assert outcome not in ("false agree", "false finding", "crash"), f"{answer}\n{wrong}\n{made.source}"
