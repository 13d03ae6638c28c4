"""A module against another implementation of it."""

import sys

import pytest

import bisect_nn
from bisect_nn.core.errors import UsageError
from tests.pytorch.models import built

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

SOURCE = """
import math

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o, self.up = (nn.Linear(12, 12) for _ in range(5))
        self.norm = nn.LayerNorm(12)

    def forward(self, x):
        q, k, v = (2 * each(x).unflatten(2, (3, 4)).transpose(1, 2) for each in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(y.transpose(1, 2).flatten(2))
        return x + F.gelu(3 * self.up(self.norm(x)))


class Block(nn.Module):
    def __init__(self, own):
        super().__init__()
        self.fused = nn.Parameter(torch.cat([own.q.weight, own.k.weight, own.v.weight]).T)
        self.shift = nn.Parameter(torch.cat([own.q.bias, own.k.bias, own.v.bias]))
        self.out, self.mlp = own.o, own.up

    def forward(self, x):
        q, k, v = (2 * (x @ self.fused + self.shift)).unflatten(2, (3, 3, 4)).unbind(2)
        scores = torch.einsum("bqhd,bkhd->bqkh", q, k)
        scores = scores / math.sqrt(4)
        scores = scores.masked_fill(torch.ones(x.shape[1], x.shape[1]).triu(1)[..., None] > 0, -math.inf)
        shares = scores.softmax(2)
        y = torch.einsum("bqkh,bkhd->bqhd", shares, v)
        y = y.flatten(2)
        x = x + self.out(y)
        spread = x.var(-1, keepdim=True, unbiased=False)
        y = (x - x.mean(-1, keepdim=True)) / (spread + 1e-5).sqrt()
        y = 3 * self.mlp(y)
        y = F.gelu(y)
        return x + y


def layers():
    torch.manual_seed(0)
    return nn.Embedding(30, 12), [Layer() for _ in range(3)], nn.Linear(12, 30)


def build():
    words, own, head = layers()
    return nn.Sequential(words, *own, head).eval(), (torch.randint(30, (2, 5)),)


def port():
    words, own, head = layers()
    net = nn.Sequential(words, *map(Block, own), head).eval()
    pass
    return net
"""
SLIPS = {
    "scale": ("math.sqrt(4)", "math.sqrt(12)"),
    "mask": (".triu(1)", ".triu(2)"),
    "axis": ("softmax(2)", "softmax(1)"),
    "heads": ("y = y.flatten(2)", "y = y.transpose(2, 3).flatten(2)"),
    "variance": ("unbiased=False", "unbiased=True"),
    "epsilon": ("spread + 1e-5", "spread + 1e-2"),
    "gelu": ("y = F.gelu(y)", "y = F.gelu(y, approximate='tanh')"),
}
LOOP = """
def looping(net, late=lambda k: 0):
    def generate(ids):
        for k in range(9):
            scores = net(ids)[:, -1]
            scores = scores + late(k) * torch.arange(30)  # here
            ids = torch.cat([ids, scores.argmax(-1, keepdim=True)], 1)
        return ids

    return generate


def build():
    net, example = plain()
    return looping(net), example
"""


@pytest.fixture
def against(tmp_path):
    """The first module runs in this process. The port's source is the same file, with some pieces replaced."""

    def run(*changes, source=SOURCE, function="port", call=bisect_nn.bisect, **flags):
        given, changed = built(source, tmp_path / "model.py"), source
        for old, new in changes:
            assert changed.count(old) == 1
            changed = changed.replace(old, new)
        (tmp_path / "port.py").write_text(changed)
        side = f"pytorch:model={tmp_path / 'port.py'}:{function}{flags.pop('more', '')}"
        return call(**given, b=side, out=tmp_path / "out", **flags)

    return run


def line_of(text, source=SOURCE):
    return source[: source.index(text)].count("\n") + 1


def places(report):
    return [(each.stage, each.pytorch_b and each.pytorch_b.line) for each in report.findings]


def test_a_right_port_agrees_with_its_gradients(against):
    report = against(grad=True)
    assert report.verdict == "agree" and report.tried and "gradients were not compared" in report.notes[0]


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_has_its_line_on_both_sides(against, slip):
    report = against(SLIPS[slip])
    assert places(report) == [("model", line_of(SLIPS[slip][0]))] and report.rest_agrees
    assert line_of("class Layer") < report.findings[0].pytorch.line < line_of("class Block")


def test_two_slips_in_every_layer_are_both_found(against):
    report = against(SLIPS["scale"], SLIPS["variance"])
    assert places(report) == [("model", line_of(SLIPS[name][0])) for name in ("scale", "variance")]
    page = (report.out / "report.html").read_text()
    assert "scaled_dot_product_attention(q, k, v" in page and "math.sqrt(12)" in page


@pytest.mark.parametrize(
    ("change", "name", "how"),
    [
        ("net[2].out.weight.data = net[2].out.weight.data.T", "2.out.weight", "transposed"),
        ("net[2].mlp.bias.data.zero_()", "2.mlp.bias", "never loaded"),
        ("net[1].fused.data[:, 12:24].normal_()", "1.fused", "not loaded"),
    ],
)
def test_other_weights_are_told_from_other_code(against, change, name, how):
    (finding,) = against(("    pass\n", f"    {change}\n")).findings
    assert finding.stage == "weights" and name in finding.title and how in finding.notes[0]


def test_a_port_without_the_weights_is_told_so(against):
    report = against(("    pass\n", "    [w.data.normal_() for w in net.parameters()]\n"))
    assert [each.title for each in report.findings] == ["The two modules share no weight"]


def test_outputs_that_cannot_be_paired_are_both_described(against):
    with pytest.raises(UsageError, match=r"Side a returns float32\[2, 5, 30\]. Side b returns mean: float32\[2\]"):
        against(("    return net\n", "    return lambda ids: {'mean': net(ids).mean((1, 2))}\n"))


def test_what_only_one_side_returns_is_named(against):
    report = against(("    return net\n", "    return lambda ids: {'ids': ids, 'logits': net(ids)}\n"))
    assert report.verdict == "agree" and "Only side b returns ids: int64[2, 5]" in report.notes[0]


def test_a_loop_gives_the_first_pass_that_differs(against):
    source = SOURCE.replace("def build", "def plain") + LOOP
    report = against(("lambda k: 0", "lambda k: 1e-3 * (k > 5)"), source=source, function="build")
    assert places(report) == [("model", line_of("  # here", source))] and report.findings[0].loop_pass == 7


def test_a_token_that_flips_at_a_near_tie_is_noise(against):
    tied = LOOP.replace("scores + late(k) * torch.arange(30)", "scores.clamp(max=0.1) + late(k) * torch.arange(30)")
    report = against(
        ("lambda k: 0", "lambda k: 1e-7"), source=SOURCE.replace("def build", "def plain") + tied, function="build"
    )
    assert report.verdict == "noise" and "near tie" in report.noise.summary


def test_a_slip_is_found_beneath_the_rounding_of_16_bits(against):
    report = against(SLIPS["gelu"], more=",dtype=bfloat16")
    assert places(report) == [("model", line_of(SLIPS["gelu"][0]))]


def test_another_interpreter_gets_the_random_weights(tmp_path):
    """The interpreter has another seed, as one has whose library draws in another order."""
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nOTHER=1 exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    source = SOURCE.replace("manual_seed(0)", "manual_seed(len(os.environ.get('OTHER', '')))")
    source = source.replace("F.gelu(3", "(F.relu if 'OTHER' in os.environ else F.gelu)(3")
    (tmp_path / "model.py").write_text(source.replace("import math", "import os"))
    report = bisect_nn.bisect(f"{tmp_path / 'model.py'}:build", b=f"pytorch:python={python}", out=tmp_path / "out")
    assert places(report) == [("model", line_of("F.gelu(3"))] and "random weights were copied" in report.notes[0]


CACHED = """
import torch
import torch.nn.functional as F
from torch import nn


class Again(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places, self.norm = nn.Embedding(40, 8), nn.Embedding(9000, 8), nn.BatchNorm1d(8)
        self.q, self.k, self.v, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 40)
        self.norm.running_mean.normal_()

    def forward(self, ids):
        for _ in range(4):
            x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
            y = x + F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x), is_causal=True)
            ids = torch.cat([ids, self.head(self.norm(y[:, -1])).argmax(-1, keepdim=True)], 1)
        return ids


class Cached(Again):
    def forward(self, ids):
        keys, values, new = [], [], ids
        for _ in range(4):
            x = self.words(new) + self.places(torch.arange(ids.shape[1] - new.shape[1], ids.shape[1]))
            keys, values = [*keys, self.k(x)], [*values, self.v(x)]
            shares = (self.q(x[:, -1:]) @ torch.cat(keys, 1).mT / 8**0.5).softmax(-1)
            y = x[:, -1] + (shares @ torch.cat(values, 1))[:, 0]
            new = self.head(self.norm(y)).argmax(-1, keepdim=True)
            ids = torch.cat([ids, new], 1)
        return ids


def build():
    return Again().eval(), (torch.randint(40, (2, 3)),)


def port():
    net = Cached().eval()
    return net
"""


def test_a_cache_is_set_against_a_loop_that_computes_all_again(against):
    old = "torch.arange(ids.shape[1] - new.shape[1], ids.shape[1])"
    report = against((old, "torch.arange(new.shape[1])"), source=CACHED)
    assert places(report) == [("model", line_of(old, CACHED))] and report.findings[0].loop_pass == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [("net.norm.reset_running_stats()", "norm.running_mean"), ("net.k, net.v = net.v, net.k", "k.weight")],
)
def test_statistics_and_swapped_layers_are_weights(against, change, named):
    report = against(("    return net\n", f"    {change}\n    return net\n"), source=CACHED)
    assert [each.stage for each in report.findings] == ["weights"] and named in report.findings[0].notes[0]


SHUFFLED = """
import torch
import torch.nn.functional as F
from torch import nn


def shuffled(x):
    x = x.unflatten(1, (2, 2, 2)).permute(0, 1, 4, 2, 5, 3)
    return x.flatten(4).flatten(2, 3)


class Net(nn.Module):
    def __init__(self, shuffle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.shuffle, self.last = nn.Conv2d(3, 8, 1), shuffle, nn.Conv2d(2, 2, 3)

    def forward(self, x):
        x = self.first(x)
        gate = F.relu(x)
        x = x + gate.sin()
        size = x.abs().mean().detach()
        return self.last(self.shuffle(x / size))


def build():
    return Net(nn.PixelShuffle(2)), (torch.randn(2, 3, 5, 6),)


def port():
    return Net(shuffled)
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [("(0, 1, 4, 2, 5, 3)", "(0, 3, 4, 1, 5, 2)"), (".mean().detach()", ".mean()"), ("F.relu(x)", "F.relu_(x)")],
)
def test_a_slip_that_shows_only_behind_its_line(against, old, new):
    assert places(against((old, new), source=SHUFFLED, grad="detach" in old)) == [("model", line_of(old, SHUFFLED))]


def test_a_write_in_place_is_the_slip_and_not_the_line_that_reads_it(against):
    old = "        size = x.abs()"
    report = against((old, f"        x[-1, -2] = 0\n        x = x.abs() * x.sign()\n{old}"), source=SHUFFLED)
    assert places(report) == [("model", line_of(old, SHUFFLED))]


def test_a_fused_bias_is_set_against_a_bias(against):
    (finding,) = against(("    pass\n", "    net[1].shift.data[24:] = 0.5\n")).findings
    assert finding.title.endswith(": 1.shift") and "1.v.bias" in finding.workaround


ACTIVATIONS = """
import torch
from torch import nn


def net(*activations):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), each) for each in activations)).eval()


def build():
    return net(*(nn.GELU() for _ in range(4))), (torch.randn(2, 16),)


def port():
    return net(nn.GELU(), nn.ReLU(), nn.GELU(), nn.SiLU())
"""


def test_other_slips_at_one_line_of_side_a_are_each_found(against):
    assert [each.pytorch_b.short_op for each in against(source=ACTIVATIONS).findings] == ["relu", "silu"]
