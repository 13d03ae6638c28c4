"""Real faults of PyTorch's exporters, of their optimiser and of TVM's importer: the stage, the line and the repro."""

import json
import textwrap

import numpy as np
import pytest

import bisect_nn
from tests.pytorch.models import (
    ANY_SIZE,
    LOG,
    POOL,
    RELAX,
    TRACED,
    TRACED_AT_ANY_SIZE,
    built,
    image,
    marked,
    net,
    places,
)

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(
    "source",
    [
        net("x = x.clone()\nx[:, :2].mul_(2)\nx.add_(1).relu_()", ANY_SIZE),
        net("x = F.one_hot(x.argmax(1), 4).permute(0, 3, 1, 2).float()", TRACED_AT_ANY_SIZE),
    ],
    ids=["in place", "argmax"],
)
def test_a_sound_export_agrees_at_other_sizes(search, source):
    report = search(source)
    assert (report.verdict, set(report.stages.values())) == ("agree", {"agrees"})
    assert len({each.dims["batch"] for each in report.tried}) >= 3


ADAPTIVE = "y = F.adaptive_avg_pool2d(x, 2)  # here\nx = x + y.amax((2, 3), True)"
WITH_A_REPRO = {
    "divisor": (net(POOL), "translation", "avg_pool2d"),
    "roll": (net("x = torch.roll(x, -11, 2)  # here", TRACED), "translation", "roll"),
    "floor": (net("n = (x * 3).long()\nx = (n // -2).float()  # here", TRACED), "translation", "floor_divide"),
    "view": (net("x = x.clone()\ny = x[:, :2]\ny.mul_(3)  # here\nx = x + 1", TRACED), "translation", "mul_"),
    "open dims": (net(ADAPTIVE, ANY_SIZE), "translation", "adaptive_avg_pool2d"),
    "no such op": (net("x = torch.cummax(x, 2).values  # here", TRACED), "translation", "cummax"),
    "clamps": (net("x = x.clamp(-3.0, -1.0)  # here\nx = x.clamp(1.0, 2.0)"), "optimiser", "clamp"),
    "if": (net("if x.abs().max() > 40:  # here\n    x = x / 40"), "capture", "is_nonzero"),
}


@pytest.mark.parametrize(("source", "stage", "op"), WITH_A_REPRO.values(), ids=WITH_A_REPRO)
def test_a_tools_fault_gets_its_line_and_a_private_repro(search, tmp_path, source, stage, op):
    report = search(source)
    (finding,) = report.findings
    assert (places(report), finding.pytorch.module) == ([(stage, *marked(source))], "mix")
    assert finding.pytorch.op.split(".")[1] == op
    shared = "".join((report.out / finding.repro / name).read_text() for name in ("repro.py", "issue.md"))
    assert not any(word in shared for word in ("Confidential", "model.py", str(tmp_path)))
    assert json.loads((report.out / "report.json").read_text())["findings"][0]["pytorch"]["line"] in marked(source)


EXPORT_ONLY = "if torch.onnx.is_in_onnx_export():\n    x = x.sigmoid()  # here"
IN_A_HELPER = f"def helper(x):\n{textwrap.indent(EXPORT_ONLY, '    ')}\n    return x\nx = helper(x)"
IN_THE_CODE = {
    "export only": (net(EXPORT_ONLY), "capture"),
    "size": (net("x = x * 8 / int(x.shape[2])  # here", TRACED_AT_ANY_SIZE), "capture"),
    "size refused": (net("x = x * 8 / len(range(x.shape[2]))  # here", ANY_SIZE), "capture"),
    "size fixed": (
        net("x = x * 8 / int(x.shape[2])  # here", "dict(dynamic_shapes={'x': {2: torch.export.Dim('rows')}})"),
        "capture",
    ),
    "loop": (net("x = torch.stack([x[k] * k for k in range(len(x))])  # here", TRACED_AT_ANY_SIZE), "capture"),
    "in a helper": (net(IN_A_HELPER), "capture"),
    "packed weights": (
        net("x = self.dense(x)  # here", TRACED, "net.mix.dense = torch.ao.nn.quantized.dynamic.Linear(8, 8)"),
        "translation",
    ),
    "halving": (net("if x.shape[2] > 12:  # here\n    x = x / 2", TRACED_AT_ANY_SIZE), "capture"),
    "counter": (net("self.n = getattr(self, 'n', 0) + 1\nx = x * self.n  # here", TRACED), "capture"),
    "history": (net("self.seen.append(x)\nx = x / len(self.seen)  # here", TRACED, "net.mix.seen = []"), "capture"),
    "ties": (net("x = x + x.relu().topk(3, 1).indices.sum(1, True)  # here", TRACED), "translation"),
    "dropout": (net("x = F.dropout(x, 0.5, self.training)  # here", TRACED, "net.mix.train()"), "mode"),
    "random": (net("x = x + torch.randn_like(x)  # here", TRACED), "mode"),
}


@pytest.mark.parametrize(("source", "stage"), IN_THE_CODE.values(), ids=IN_THE_CODE)
def test_a_fault_in_the_users_code_gets_its_line_and_advice(search, source, stage):
    report = search(source)
    assert places(report) == [(stage, *marked(source))]
    assert report.findings[0].workaround and not report.findings[0].repro


@pytest.mark.parametrize(
    "lines",
    [
        "x = x / x.abs().max().item()  # here",
        "x = x + torch.from_numpy(x.detach().numpy().clip(0, 1))  # here",
        "if x.abs().max() > 40:  # here\n    x = x / x.abs().max()",
    ],
    ids=["item", "numpy", "branch"],
)
def test_an_export_that_is_right_for_its_example_alone_does_not_agree(search, lines):
    report = search(source := net(lines, TRACED))
    assert places(report) == [("capture", *marked(source))]
    assert np.load(report.out / "other-inputs.npz")["x"].shape == (2, 3, 8, 8)


def test_a_fault_that_a_later_one_hides_is_found_too(search):
    report = search(source := net(f"{POOL}\n{LOG}"))
    assert places(report) == list(zip(["translation", "optimiser"], marked(source), strict=True))
    assert report.findings[1].passes == ("no_op.Add",)
    assert report.rest_agrees


def test_random_values_do_not_vouch_for_the_line_before_them(search):
    report = search(source := net("x = torch.roll(x, -11, 2)  # here\nx = x + torch.randn_like(x)", TRACED))
    assert f"model.py:{marked(source)[0]} in mix is right" in report.unresolved.reason


def test_batch_norm_in_training_mode_leaves_the_module_as_it_was(tmp_path):
    arguments = built(net(options=TRACED, setup="net.train()"), tmp_path / "model.py")
    (finding,) = bisect_nn.bisect(**arguments, out=tmp_path / "out").findings
    assert (finding.stage, finding.pytorch.module) == ("mode", "norm")
    assert arguments["model"].training and not arguments["model"].norm.running_mean.any()


@pytest.mark.parametrize(("line", "stage"), [(POOL, "translation"), ("x = x / x.max().item()  # here", "capture")])
def test_a_finished_export_needs_no_metadata_nor_its_exporter_named(search, tmp_path, line, stage):
    arguments = built(source := net(line), tmp_path / "model.py")
    torch.onnx.export(arguments["model"], arguments["inputs"], tmp_path / "given.onnx", dynamo=False)
    assert places(search(source, onnx=tmp_path / "given.onnx")) == [(stage, *marked(source))]


def test_a_finished_export_from_another_checkpoint(search, tmp_path):
    arguments = built(net(options=TRACED), tmp_path / "model.py")
    torch.onnx.export(arguments["model"], arguments["inputs"], tmp_path / "given.onnx", dynamo=False)
    (finding,) = search(net("pass", TRACED, "net.head.weight.data *= 1.1"), onnx=tmp_path / "given.onnx").findings
    assert (finding.stage, finding.pytorch.module) == ("weights", "head")
    assert "head.weight" in finding.title


MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
PREPARED = {
    "BGR": lambda x: x[:, ::-1],
    "NHWC in place of NCHW": lambda x: x.transpose(0, 2, 3, 1),
    "0-255": lambda x: x * 255,
    "ImageNet": lambda x: x * DEVIATION + MEAN,
    "float64": lambda x: x.astype(np.float64),
    "not by layout": lambda x: image(*x.shape, seed=5),
}


@pytest.mark.parametrize("said", PREPARED)
def test_a_deployed_input_is_explained(tmp_path, said):
    arguments = built(net(options=TRACED), tmp_path / "model.py")
    deployed = {"x": PREPARED[said](arguments["inputs"][0].numpy())}
    (finding,) = bisect_nn.bisect(**arguments, b_inputs=deployed, out=tmp_path / "out").findings
    assert finding.stage == "input" and said in finding.title


DECODER = """
import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x, past):
        keys = torch.cat([past, self.project(x)], 1)
        return x + torch.softmax(x @ keys.transpose(1, 2) / 8, -1) @ keys, keys


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(20, 8), Layer()

    def forward(self, ids, *, cache, scale=1.0):
        x, first = self.layer(self.embed(ids) * scale, cache[0])
        x, second = self.layer(x, cache[1])
        {line}
        return {{"hidden": x, "cache": (first, second)}}


def build():
    torch.manual_seed(0)
    kwargs = dict(cache=[torch.randn(2, 5, 8), torch.randn(2, 5, 8)], scale=2.0)
    sizes = dict(ids={{1: "new"}}, cache=[{{1: "past"}}] * 2, scale=None)
    return Decoder().eval(), (torch.randint(20, (2, 3)),), dict(kwargs=kwargs, dynamic_shapes=sizes)
"""


def test_keywords_a_cache_a_layer_called_twice_and_a_dict_of_outputs(search):
    report = search(DECODER.format(line="pass"))
    assert report.verdict == "agree" and {"new", "past"} == report.tried[0].dims.keys()
    source = DECODER.format(line="x = torch.log(x.relu() + 1e-9)  # here")
    assert places(search(source)) == [("optimiser", *marked(source))]


def test_a_dataclass_of_outputs(search):
    source = net(POOL).replace("return self.head(self.sound(x).square().mean((2, 3)))", "return Out(x, x.sum(1))")
    made = "import dataclasses\nOut = dataclasses.make_dataclass('Out', ['maps', 'sums'])\n"
    source += made + "torch.export.register_dataclass(Out, serialized_type_name='tests.Out')\n"
    assert places(search(source)) == [("translation", *marked(source))]


def test_tvms_own_importer(search):
    report = search(source := net("x = torch.add(x, x.flip(1), alpha=3)  # here"), b=RELAX)
    assert places(report) == [("translation", *marked(source))]
    assert (report.out / "finding-1/issue.md").read_text().startswith("# [Bug] ")


def test_a_runtimes_fault_gets_the_users_line(search):
    lines = 'x = x + F.interpolate(x, scale_factor=0.8, mode="bilinear").amax((2, 3), True)  # here'
    report = search(source := net(lines, TRACED), b="tvm")
    assert places(report) == [("runtime", *marked(source))]
    assert (report.out / "finding-1/model.onnx").is_file()


@pytest.mark.parametrize("line", ["self.gain.data.mul_(0.5)  # here", "self.gain.data = self.gain.data * 0.5  # here"])
def test_a_weight_that_forward_changes_is_state_and_is_left_as_it_was(tmp_path, line):
    source = net(f"{line}\nx = x * self.gain", TRACED, "net.mix.gain = nn.Parameter(torch.ones(8))")
    given = built(source, tmp_path / "model.py")
    report = bisect_nn.bisect(**given, out=tmp_path / "out")
    assert places(report) == [("capture", *marked(source))]
    assert given["model"].mix.gain.tolist() == [1] * 8
