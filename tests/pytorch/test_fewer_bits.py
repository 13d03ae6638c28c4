"""A module against itself in 16 bits."""

import runpy

import pytest

import bisect_nn
from tests.pytorch.models import built, marked, places, small

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

HALF, BRAIN, AUTO = "pytorch:dtype=float16", "pytorch:dtype=bfloat16", "pytorch:autocast=bfloat16"
BLOCKS = """
import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.register_buffer("speeds", torch.rand(16))

    def mixed(self, x):
        {lines}

    def forward(self, x):
        return x + self.down(self.up(self.mixed(x)).tanh())


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), Block(), Block()).eval(), (torch.randn(2, 6, 8),)
"""
SQUARE = "x = x * 400\nsquare = x * x  # here\nreturn x * square.mean(-1, keepdim=True).rsqrt()"
EPSILON = "x = x.relu() + 1e-9  # here\nreturn x.log() / 10"
POSITIONS = (
    "at = torch.arange(900, 900 + x.shape[1]).to(x.dtype)  # here\nreturn x * at.float().cos()[:, None].to(x.dtype)"
)
BUFFER = "angles = self.speeds.float() * 3000  # here\nreturn x * angles.cos().to(x.dtype)"
MASK = "hidden = torch.arange(16) > 8\nx = x.masked_fill(hidden, -1e9)  # here\nreturn x.softmax(-1)"
LIMIT = "x = x * 1e-3\nsize = x.abs().mean() + torch.finfo(x.dtype).eps  # here\nreturn x / size"


def blocks(lines):
    return BLOCKS.format(lines=lines.replace("\n", "\n        "))


@pytest.mark.parametrize("side", [HALF, BRAIN, AUTO])
def test_a_healthy_module_is_noise_with_its_error(search, side):
    report = search(blocks("return F.layer_norm(x, (16,))"), b=side)
    assert (report.verdict, report.exit_code) == ("noise", 0) and 1e-4 < report.noise.observed < 0.04


@pytest.mark.parametrize(
    ("lines", "side", "title", "values"),
    [
        (SQUARE, HALF, "Overflow", "65,504"),
        (EPSILON, HALF, "Underflow", "1e-09, which becomes 0"),
        (POSITIONS, BRAIN, "Too few digits", "both become 90"),
        (BUFFER, BRAIN, "Too few digits", "bfloat16"),
        ("x = x.relu().clamp(min=1e-10)  # here\nreturn x.log() / 10", HALF, "Underflow", "1e-10"),
        (MASK, HALF, "fails in float16", "overflow"),
        (LIMIT, HALF, "limit", "torch.finfo"),
    ],
    ids=["square", "epsilon", "positions", "buffer", "clamp", "mask", "limit"],
)
def test_the_line_is_where_the_answer_is_lost(search, lines, side, title, values):
    report = search(source := blocks(lines), b=side)
    (finding,) = report.findings
    assert places(report) == [("precision", *marked(source))] and finding.pytorch.module == "1"
    assert title in finding.title and values in finding.notes[0]


def test_two_causes_are_both_found(search):
    lines = SQUARE.replace("return", "x =") + "\nx = x.sin().cos().sin().neg().add(0.7)\n" + EPSILON
    assert places(search(source := blocks(lines), b=HALF)) == [("precision", line) for line in marked(source)]


def test_a_formula_whose_ops_each_lose_a_share(search):
    lines = """t = x * 1000  # here
speeds = torch.exp(-9.21034 * torch.arange(8, dtype=x.dtype) / 8)
angles = t[:, None] * speeds
return self.head(torch.cat([angles.sin(), angles.cos()], -1))"""
    report = search(source := small(lines, "{}", "net.head = nn.Linear(16, 4)", "torch.rand(8)"), b=BRAIN)
    assert report.verdict == "diverges" and {line - marked(source)[0] for _, line in places(report)} <= {0, 1, 2}
    assert "the inputs must stay in float32" in report.findings[0].notes[-1]


def test_a_gradient_that_overflows_is_named_at_its_forward_line(search):
    source = small("y = x * 0.001\ny = y.abs().add(1e-3).reciprocal()  # here\nreturn y", "{}")
    assert search(source, b=HALF).exit_code == 0
    report = search(source, b=HALF, grad=True)
    assert places(report) == [("precision", *marked(source))] and "gradient" in report.findings[0].title


def test_a_pick_at_a_near_tie_is_noise_with_its_margin(search):
    lines = "scores = torch.stack([x.sin(), x.sin() + 1e-5], -1)\nreturn T([0.0, 9.0]).to(x.dtype)[scores.argmax(-1)]"
    report = search(small(lines, "{}"), b=HALF)
    assert report.verdict == "noise" and "1e-05 apart" in report.noise.summary


def test_both_sides_draw_the_same_numbers(search):
    assert search(small("return x + torch.randn_like(x)", "{}"), b=HALF).verdict == "noise"


def test_the_module_is_left_as_it_was(tmp_path):
    given = built(blocks(SQUARE), tmp_path / "model.py")
    before = {name: each.clone() for name, each in given["model"].state_dict().items()}
    bisect_nn.fix(**given, b=HALF, out=tmp_path / "out")
    torch.testing.assert_close(dict(given["model"].state_dict()), before, rtol=0, atol=0)
    assert not any(name in vars(each) for each in given["model"].modules() for name in ("forward", "mixed"))


@pytest.mark.parametrize(
    ("lines", "side"),
    [
        (SQUARE, HALF),
        (BUFFER, BRAIN),
        (POSITIONS, AUTO),
        (MASK, HALF),
        ("return self.down(self.up(x * 300) * 900).div(1e5).tanh()", HALF),
    ],
    ids=["square", "buffer", "autocast", "error", "between layers"],
)
def test_fix_keeps_few_parts_in_float32(tmp_path, lines, side):
    given = built(blocks(lines), tmp_path / "model.py")
    report = bisect_nn.fix(**given, b=side, out=tmp_path / "out")
    assert report.fix.status == "fixed" and report.fix.proof.new_inputs and "your own code" in report.fix.notes[1]
    model, x = given["model"], torch.randn(3, 5, 8)
    expected, fixed = model(x), runpy.run_path(report.out / "fixed/apply.py")["apply"](model)
    assert (fixed(x).float() - expected).abs().max() < 0.03 * expected.abs().max()
    assert fixed[0].weight.element_size() == (4 if side == AUTO else 2)


def test_a_module_in_16_bits_can_be_set_against_its_float32(search):
    source = blocks(SQUARE).replace(".eval(), (torch.randn(2, 6, 8),)", ".half(), (torch.randn(2, 6, 8).half(),)")
    report = search(source, a="pytorch:dtype=float32", b="pytorch")
    assert places(report) == [("precision", *marked(source))] and report.findings[0].blame == "b"


def test_what_both_sides_lose_alike_is_no_finding(search):
    assert search(blocks(SQUARE), a=HALF, b=f"{HALF},compile=eager").verdict == "agree"


def test_check_says_what_the_search_says(tmp_path):
    verdicts = [
        bisect_nn.check(**built(blocks(lines), tmp_path / "model.py"), b=HALF).verdict for lines in ("return x", SQUARE)
    ]
    assert verdicts == ["noise", "diverges"]


def test_a_gradient_that_is_lost_only_in_a_larger_batch(search):
    lines = "h = self.first(x)\nreturn self.last(torch.sqrt(h * h + 1e-10))  # here"
    source = small(lines, "{}", "net.first, net.last = nn.Linear(16, 16), nn.Linear(16, 4)", "R(4, 16)")
    report = search(source, b=HALF, grad=True)
    assert places(report) == [("precision", *marked(source))] and "Underflow" in report.findings[0].title
