"""Causes that no excerpt shows by itself: a failed export, a finished file, annotations, and errors of our own."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import bisect_nn
from bisect_nn.search import method
from tests.pytorch.models import SEQ, TRACED, TRACED_SEQ, built, marked, places, small

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("ignore")]

ENCODER = "net.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)"
PADDING = "T([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]]).bool()"
POOL = "F.avg_pool2d(x, 2, divisor_override=3)"
UNSUPPORTED = "x = torch.special.bessel_j0(x)  # here\nx = x.tanh() + 2\nreturn torch.lgamma(x)  # here"
BIASED = """q, at = x.view(2, -1, 2, 2).transpose(1, 2), torch.arange(x.shape[1])
y = F.scaled_dot_product_attention(q, q, q, self.bias((at[:, None] - at).abs()).permute(2, 0, 1)[None])
return y.transpose(1, 2).contiguous().reshape(2, x.shape[1], -1)  # here"""
PACKED = """packed, _ = self.rnn(nn.utils.rnn.pack_padded_sequence(x.tanh(), n, batch_first=True))
y, _ = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True, padding_value=-9.0)  # here
return y.sum(1)"""
CAUSES = {
    "unsupported, traced": (small(UNSUPPORTED), "translation"),
    "unsupported": (small(UNSUPPORTED, "{}"), "translation"),
    "behind the capture": (small(BIASED, SEQ, "net.bias = nn.Embedding(32, 2)"), "translation"),
    "packed": (small(PACKED, setup="net.rnn = nn.LSTM(4, 5, batch_first=True)", n="T([5, 3])"), "translation"),
    "behind a label": (small(f"y = {POOL}  # here\nreturn y.flatten(1).argmax(1)"), "translation"),
    "fast path": (
        small("return self.encoder(x, src_key_padding_mask=pad)  # here", "{}", ENCODER, pad=PADDING),
        "mode",
    ),
    "behind a fast path": (
        small(f"x = self.encoder(x, src_key_padding_mask=pad)\nreturn {POOL}  # here", "{}", ENCODER, pad=PADDING),
        "translation",
    ),
    "overflow": (
        small("y = x * x  # here\nreturn x * y.mean(-1, True).rsqrt()", "{}", x="T([[400.0, 1, 2, 3]]).half()"),
        "precision",
    ),
    "no kernel": (
        small(
            "y = self.mix(x)  # here\nreturn y.relu()  # here",
            setup="net.mix = nn.Linear(4, 4).bfloat16()",
            x="R(2, 4).bfloat16()",
        ),
        "runtime",
    ),
}


@pytest.mark.parametrize(("source", "stage"), CAUSES.values(), ids=CAUSES)
def test_the_stage_and_the_line(search, source, stage):
    assert places(search(source, shrink=False)) == [(stage, line) for line in marked(source)]


@pytest.mark.parametrize("options", [TRACED, "{}"])
def test_an_object_among_the_outputs_gets_advice(search, options):
    (finding,) = search(small("return x * 2, type('Cache', (), {'keys': x})()", options)).findings
    assert "a Cache" in finding.title and "wrapper" in finding.workaround


def test_one_line_in_many_layers_is_searched_once(search):
    lines = "for f in self.layers:\n    y = f(x).tanh() / 9\n    y.view(-1).mul_(2)  # here\n    x = x + y\nreturn x"
    report = search(source := small(lines, setup="net.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(120))"))
    assert places(report) == [("translation", *marked(source))] and report.rest_agrees
    assert sum(report.compiles.values()) < 200


def test_a_second_fault_in_one_of_those_layers_is_not_covered_up(search):
    lines = (
        "for k in range(6):\n    y = x.tanh()\n    if k == 4:\n        y = torch.roll(y, -11, 1)  # here\n"
        "    y = y.sin() / 9\n    y.view(-1).mul_(2)  # here\n    x = x + y\nreturn x"
    )
    report = search(source := small(lines))
    assert sorted(line for _, line in places(report)) == marked(source)


def test_annotations_that_the_exporter_froze(tmp_path):
    setup = "net.rnn, net.head = nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)"
    given = built(source := small("y = self.rnn(x)[0]  # here\nreturn self.head(y)", SEQ, setup), tmp_path / "model.py")
    report = bisect_nn.fix(**given, out=tmp_path / "out")
    assert places(report) == [("translation", *marked(source))] and report.fix.status == "fixed"
    assert not onnx.load(report.out / "without-stale-annotations.onnx").graph.value_info


LAYERS = "net.words, net.mix = nn.Embedding(50, 16), nn.Linear(16, 16)"
SCORES = "y = self.mix(self.words(x))  # here\ny = F.gelu(y)\nreturn y"


@pytest.fixture
def against(search, tmp_path):
    def run(exported, source, change=None):
        given, file = built(exported, tmp_path / "other.py"), tmp_path / "given.onnx"
        torch.onnx.export(given["model"], given["inputs"], file, dynamo=False)
        if change:
            change(file, file)
        return search(source, onnx=file)

    return run


def classifier(lines=SCORES, setup=""):
    return small(lines, setup=LAYERS + setup, x="T([[3, 1, 4]])")


def test_a_file_with_other_weights_behind_a_label(against):
    lines = f"{SCORES}.argmax(-1)"
    report = against(classifier(lines), source := classifier(lines, "; net.mix.weight.data *= 1.01"))
    assert places(report) == [("weights", *marked(source))]
    assert against(classifier(lines), classifier(lines)).verdict == "agree"


def test_a_file_with_other_rows_that_no_input_reads(against):
    (finding,) = against(classifier(), classifier(setup="; net.words.weight.data[40] += 1")).findings
    assert finding.stage == "weights" and "words.weight" in finding.title


def test_a_quantised_file(against):
    report = against(classifier(), source := classifier(), quantize_dynamic)
    assert set(places(report)) == {("weights", *marked(source))} and "quantised" in report.findings[0].title


def test_a_file_from_other_code(against):
    source = classifier("y = self.mix(self.words(x))\ny = F.gelu(y * 3)  # here\nreturn y + 1")
    assert places(against(source.replace("F.gelu(y * 3)", "F.silu(y * 3)"), source)) == [("model", *marked(source))]


@pytest.mark.parametrize("error", [KeyError("t3"), bisect_nn.UsageError("The weight file is missing.")])
def test_an_error_of_our_own_keeps_the_findings_and_is_not_the_users(search, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(method.RouteSearch, "_add_what_else_was_kept", fail)
    report = search(source := small("return x * t.item()  # here", t="T([3])"))
    assert places(report) == [("capture", *marked(source))]
    assert "no fault of yours" in report.unresolved.reason and "Traceback" in (report.out / "backends.log").read_text()


PACKED = """packed = nn.utils.rnn.pack_padded_sequence(x, n, batch_first=True)
y = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]  # here
return y.mean(1)"""
CAUSAL = """q, seen = x[:, None], mask[:, None, None] & torch.ones(5, 5).bool().tril()
y = F.scaled_dot_product_attention(q, q, q, attn_mask=seen)  # here"""
BATCH = "dict(dynamic_shapes=({0: 'batch'},))"
ON_OTHER_VALUES = {
    "a row of zeros": (small("return x / (x.abs().sum(-1, keepdim=True) + 1e-9)  # here", "{}"), "optimiser"),
    "a zero and another size": (
        small("return torch.atan2(x, y)  # here", TRACED_SEQ, y="-R(1, 1, 4).abs()"),
        "translation",
    ),
    "repeated ids": (
        small('return torch.zeros(6).scatter_reduce(0, i, x, "mean")  # here', "{}", x="R(4)", i="torch.arange(4)"),
        "translation",
    ),
    "left padding": (small(f"{CAUSAL}\nreturn y.mean(2)", "{}", mask="torch.ones(2, 5).bool()"), "translation"),
    "other times": (
        small(
            'return torch.div(x, 3600, rounding_mode="trunc")  # here', BATCH, x="1_700_000_000 + T([5, 9001, 70001])"
        ),
        "translation",
    ),
    "quiet": (small("y = torch.log1p(x * x)  # here\nreturn y / y.max()"), "translation"),
    "short rows": (small(PACKED, setup="net.rnn = nn.GRU(4, 4, batch_first=True)", n="T([5, 3])"), "translation"),
}


@pytest.mark.parametrize(("source", "stage"), ON_OTHER_VALUES.values(), ids=ON_OTHER_VALUES)
def test_a_fault_that_needs_values_which_the_example_lacks(search, source, stage):
    assert places(search(source)) == [(stage, *marked(source))]


def test_an_old_file_that_is_wrong_at_other_sizes_too_has_frozen_none(search, tmp_path):
    old = built(small("return x.exp()", TRACED_SEQ), tmp_path / "old.py")
    torch.onnx.export(old["model"], old["inputs"], file := tmp_path / "old.onnx", **old["export_options"])
    source = small("x = x.clamp(max=4)  # here\nreturn x.exp()", TRACED_SEQ)
    (tmp_path / "model.py").write_text(source)
    np.savez(tmp_path / "large.npz", x=np.linspace(0, 9, 56, dtype="f").reshape(2, 7, 4))
    report = bisect_nn.bisect(
        f"{tmp_path / 'model.py'}:build", inputs=tmp_path / "large.npz", onnx=file, out=tmp_path / "out"
    )
    assert places(report) == [("model", *marked(source))]


def test_a_difference_at_padded_positions_alone_gets_a_note(search):
    report = search(small(f"{CAUSAL}\nreturn y", "{}", mask="torch.ones(2, 5).bool()"))
    assert report.verdict == "agree" and "only there" in report.notes[0]


def test_a_file_with_another_bound_that_the_example_never_reaches(against):
    old, new = (small(f"return x.clamp(max={bound}).tanh() + x.clamp(max={bound})  # here") for bound in (100, 1000))
    assert places(against(old, new)) == [("model", *marked(new))]


def test_check_says_what_the_search_says_on_those_values(tmp_path):
    wrong, tied = (
        built(small(line, "{}"), tmp_path / "model.py")
        for line in ("return x / (x.sum(2, True) + 1e-9)", "return x.sort()")
    )
    assert bisect_nn.check(**wrong).mismatch.kind == "nonfinite" and bisect_nn.check(**tied).verdict == "agree"


def test_a_file_with_another_window_that_the_examples_length_divides(search, tmp_path):
    old, new = (
        small(
            f"return self.e(x)[:, -{n}:].mean(1)  # here",
            TRACED_SEQ,
            "net.e = nn.Embedding(9, 4)",
            "T([[3, 1, 2, 5, 4]])",
        )
        for n in (50, 100)
    )
    given = built(old, tmp_path / "old.py")
    torch.onnx.export(given["model"], given["inputs"], file := tmp_path / "old.onnx", **given["export_options"])
    assert search(new, onnx=file).exit_code


def test_a_file_that_masks_another_id(against):
    old, new = (small(f"return (x != {n}) * x.float().sqrt()  # here", x="T([[2023, 1037, 2742]])") for n in (103, 102))
    assert places(against(old, new)) == [("model", *marked(new))]
