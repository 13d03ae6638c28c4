"""What an export takes from its example is found and put to the test, and what is harmless still agrees."""

import pytest

from bisect_nn.report.text import ranges_sentence
from tests.pytorch.models import SEQ, TRACED_SEQ, marked, places, small

pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("ignore")]

NARROW = "R(4, 4).clamp(-1, 1)"
EXPERTS = "net.gate, net.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))"
FROZEN = {
    "timestep": small("step = t.item()  # here\nreturn x * torch.linspace(1, 9, 10)[step]", t="T([3])"),
    "late timestep": small("if t.item() > 500:  # here\n    x = x * 2\nreturn x + t", t="T([3])"),
    "one timestep": small("k = int(t)  # here\nreturn (x * 2 if k == 777 else x) + t", t="T(3)"),
    "lengths": small("return torch.stack([x[i, :n].mean(0) for i, n in enumerate(n.tolist())])  # here", n="T([5, 3])"),
    "count": small(
        "n = int(mask.sum())  # here\nreturn (x * mask[..., None]).sum(1) / n", mask="torch.ones(2, 5).long()"
    ),
    "expert": small("return self.experts[self.gate(x).mean((0, 1)).argmax().item()](x)  # here", setup=EXPERTS),
    "filter": small("keep = np.nonzero(x.numpy()[:, 0] > -3)[0]  # here\nreturn x[T(keep)].sum(0)", x=NARROW),
    "none kept": small(
        "y = x[x[:, 0] > -4]\nif len(y) == 0:  # here\n    return x.new_ones(4)\nreturn y.sum(0)", x=NARROW
    ),
    "nan": small("if x.isnan().any():  # here\n    x = x.nan_to_num()\nreturn x * 2"),
    "huge": small("if x.abs().max() > 1e7:  # here\n    x = x.clamp(-1e7, 1e7)\nreturn x * 2"),
    "batch": small("y = x[:, torch.arange(len(x[0]))]  # here\nreturn x + y", TRACED_SEQ, x="R(2, 1, 4)"),
    "window": small("if x.shape[1] > 64:  # here\n    x = x[:, -64:]\nreturn x.mean(1)", SEQ),
    "area": small(
        "if (x.shape[1] // 4) * (x.shape[2] // 4) == 49:  # here\n    x = x + 1\nreturn x.mean((1, 2))",
        "dict(dynamo=False, input_names=['x'], dynamic_axes={'x': {1: 'height', 2: 'width'}})",
        x="R(2, 8, 8)",
    ),
    "keys and values": small(
        "if x.shape[1] > 64:  # here\n    x = x * 2\nreturn (x * y).sum(1)",
        "dict(dynamo=False, input_names=['x', 'y'], dynamic_axes={'x': [1], 'y': [1]})",
        y="R(2, 5, 4)",
    ),
    "min": small("n = min(x.shape[1], 300)  # here\nreturn x[:, -n:].mean(1)", TRACED_SEQ),
    "multiple": small(
        "if x.size(1) % 16:  # here\n    x = F.pad(x, (0, 0, 0, 16 - x.size(1) % 16))\nreturn x.mean(1)", TRACED_SEQ
    ),
    "chunks": small("return torch.cat([part.softmax(1) for part in x.split(128, 1)], 1)  # here", SEQ),
    "steps": small(
        "return torch.cat([x[:, k : k + 64].softmax(1) for k in range(0, x.size(1), 64)], 1)  # here", TRACED_SEQ
    ),
    "two": small("x = x * t.item()  # here\nif x.shape[1] > 64:  # here\n    x = -x\nreturn x", TRACED_SEQ, t="T([3])"),
    "tenth call": small("self.n += 1\nreturn x * (2 if self.n > 10 else 1)  # here", setup="net.n = 0"),
    "first call": small(
        "self.c = x.mean(0) if self.c is None else self.c\nreturn x - self.c  # here", setup="net.c = None"
    ),
    "one mask twice": small("return x * a + b  # here", "{}", "m = torch.ones(4).long()", a="m", b="m"),
    "stock layer": small(
        "y = self.layer(x)  # here\nreturn y * 2",
        TRACED_SEQ,
        "net.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)",
    ),
}


@pytest.mark.parametrize("source", FROZEN.values(), ids=FROZEN)
def test_what_was_frozen_is_named_at_its_line(search, source):
    assert sorted(places(search(source))) == [("capture", line) for line in marked(source)]


CHECKS = """assert x.isfinite().all()
if ids.max().item() >= 10 or x.shape[1] > 512:
    raise ValueError
if x.abs().max() > 100:
    print(x.abs().max().item())
self.calls += 1
return x * self.gain.item() / int(x.shape[2]) + ids[:, None, None]"""
COND = "return torch.cond(x.sigmoid().max() > 2, lambda x: {}, lambda x: x.cos(), (x,))  # here"
HARMLESS = {
    "checks": small(CHECKS, TRACED_SEQ, "net.calls, net.gain = 0, nn.Parameter(T(1.5))", ids="T([1, 2])"),
    "first input dropped": small("return torch.zeros_like(x) + ids.sum() * y", ids="T([1, 2])", y="R(2, 5, 4)"),
    "packed": small(
        "return self.rnn(nn.utils.rnn.pack_padded_sequence(x * 2, n, True, enforce_sorted=False))[1]",
        "dict(dynamo=False, input_names=['x', 'n'], dynamic_axes={'x': {0: 'batch'}, 'n': {0: 'batch'}})",
        "net.rnn = nn.GRU(4, 4, 2, batch_first=True, bidirectional=True)",
        n="T([3, 5])",
    ),
    "ties in zeros": small("return x.topk(2, -1)", "{}"),
    "traced index": small("return x[:, :n].sum(1) + torch.arange(n).sum()", n="T(3)"),
    "item in a graph": small("return x * t.item()", "{}", t="T([3])"),
    "declared": small(
        "return x[:, -64:] if x.shape[1] > 64 else x + 1", "dict(dynamic_shapes=({1: Dim('n', max=64)},))"
    ),
    "slice": small("return x[:, -300:].mean(1)", SEQ),
    "cond": small(COND.format("x.sin()"), "{}"),
}


@pytest.mark.parametrize("source", HARMLESS.values(), ids=HARMLESS)
def test_what_is_harmless_agrees(search, source):
    assert search(source).verdict == "agree"


ATTENTION = "y = (x @ x.transpose(1, 2)).softmax(-1) @ x"
UNTESTED = {
    "value": small("if x.sigmoid().max() > 2:  # here\n    x = x + 1\nreturn x * 2"),
    "size": small(f"{ATTENTION}\nif x.shape[1] > 100_000:  # here\n    y = y * 2\nreturn y", TRACED_SEQ),
    "wrong arm": small(COND.format("F.avg_pool2d(x, 3, 1, 1, divisor_override=4)"), "{}"),
}


@pytest.mark.parametrize("source", UNTESTED.values(), ids=UNTESTED)
def test_what_no_input_reaches_is_unresolved_with_its_line(search, source):
    report = search(source)
    assert report.verdict == "unresolved" and f"model.py:{marked(source)[0]}" in report.unresolved.reason


def test_only_declared_sizes_are_tried_and_the_range_is_shown(search):
    report = search(small("return x + 1", "dict(dynamic_shapes=({1: Dim('n', min=3, max=40)},))"))
    assert ranges_sentence(report) == "n: 3 to 40, tried 3 to 40"


def test_a_shift_that_is_longer_than_a_small_dim(search):
    report = search(source := small("return torch.roll(x, 3, 1)  # here", TRACED_SEQ, x="R(1, 8, 4)"))
    assert places(report) == [("translation", *marked(source))] and report.findings[0].dims == {"seq": 2}


def test_a_difference_in_a_row_that_is_all_padding_is_named(search):
    lines = "return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], mask[:, None, None])"
    report = search(small(lines, "{}", mask="torch.ones(2, 5, dtype=torch.bool)"))
    assert report.verdict == "agree" and "its mask hides whole" in report.notes[0]
