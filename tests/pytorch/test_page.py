"""The pictures of report.html, on each route."""

import re

import pytest

import bisect_nn
from tests.models import FIXTURES

pytest.importorskip("torch")
pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("ignore")]

PORT = f"pytorch:model={FIXTURES}/demo_port.py:port"
DEMOS = {
    "demo_export.py:build": (None, ["if x.shape[1] > self.window:"]),
    "demo_torch.py:build": (None, ["return torch.log(F.relu(x) + 1e-9)"]),
    "demo_half.py:build": ("pytorch:dtype=float16", ["squares = x * x"]),
    "demo_port.py:reference": (
        PORT,
        ["y = F.scaled_dot_product_attention(q, k, v)", "scores = scores / math.sqrt(x.shape[-1])"],
    ),
}


def errors_along_the_calls(page):
    return [float(each.replace("∞", "inf")) for each in re.findall(r": ([^:<]+)</title></circle>", page.read_text())]


@pytest.mark.parametrize("demo", DEMOS)
def test_a_demo_shows_the_lines_around_its_fault_and_the_error_behind_it(demo, open_page, tmp_path):
    side, lines = DEMOS[demo]
    bisect_nn.bisect(f"{FIXTURES}/{demo}", b=side, shrink=False, out=tmp_path)
    page = open_page(tmp_path / "report.html")
    assert [each.strip() for each in page.locator(".excerpt .fault .code").all_inner_texts()] == lines
    assert page.locator(".excerpt tr").count() > 8 * len(lines)
    first, *_, last = errors_along_the_calls(tmp_path / "report.html")
    assert last > 0.05 and (first < 0.005 or side == PORT)
