"""The commands on a PyTorch module: `bisect-nn FILE.py:FUNCTION`, `fix`, `check`, `triage` and `assert_agree`."""

import json
import runpy
import sys
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import onnx
import onnxruntime
import pytest

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.graph.load import load_graph
from tests.models import FIXTURES, ROOT, chain, save
from tests.pytorch.models import ANY_SIZE, LOG, POOL, RELAX, TRACED, TRACED_AT_ANY_SIZE, built, image, marked, net

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("ignore")]
DEMO = FIXTURES / "demo_torch.py"
ROLL = "x = torch.roll(x, -11, 2)  # here"


def test_the_demo_and_check_of_its_script(cli, tmp_path, open_page):
    done = cli(f"{DEMO}:build")
    assert done.returncode == 1, done.stderr
    assert "torch.log(F.relu(x) + 1e-9)" in done.stdout and "no_op.Add" in done.stdout
    assert "torch.log(F.relu(x) + 1e-9)" in open_page(tmp_path / "bisect-nn-out/report.html").inner_text("body")
    with pytest.raises(UsageError, match="runs only one that you name"):
        bisect_nn.check(tmp_path / "bisect-nn-out/finding-1")
    checked = bisect_nn.check(tmp_path / "bisect-nn-out/finding-1/repro.py")
    assert (checked.exit_code, checked.backends["b"].name) == (1, "onnxscript")


def test_a_function_may_import_from_its_own_package(tmp_path):
    (package := tmp_path / "project" / "nets").mkdir(parents=True)
    for folder in package, package.parent:
        (folder / "__init__.py").touch()
    (package / "types.py").write_text("from torch.nn import Linear")  # named like a module of the standard library
    (package / "model.py").write_text(
        "import torch\nfrom project.nets import types\nfrom .types import Linear\n"
        "def build():\n    return Linear(2, 2), (torch.ones(1, 2),), {'dynamo': False}\n"
    )
    assert bisect_nn.check(f"{package / 'model.py'}:build").exit_code == 0


def test_an_error_in_the_function_shows_its_traceback(cli, tmp_path):
    (tmp_path / "model.py").write_text("def build():\n    return open('best.ckpt')\n")
    done = cli("model.py:build")
    assert done.returncode == 2
    assert 'model.py", line 2, in build' in done.stderr and "bisect_nn/" not in done.stderr
    assert len(done.stderr.splitlines()) > 3


@pytest.mark.parametrize(
    ("command", "model", "flags", "said"),
    [
        ("bisect", "model.py", {}, "Name the function"),
        ("bisect", "gone.py:build", {}, "does not exist"),
        ("bisect", "model.py:build", {"a": "ort"}, "Leave out --a"),
        ("bisect", "model.py:build", {"b": RELAX, "onnx": "model.pt"}, "without ONNX"),
        ("bisect", "model.pt", {}, "FILE.py:FUNCTION"),
        ("bisect", "model.onnx", {"onnx": "other.onnx"}, "goes with a PyTorch module"),
        ("fix", "model.py:build", {"b": RELAX}, "takes none"),
        ("check", "model.py", {}, "no repro script"),
        ("releases", "model.py:build", {}, "repro.py"),
        ("precision", "model.py:build", {"to": "fp16"}, "takes an ONNX file"),
        ("triage", "listed.toml", {}, "a manifest cannot"),
    ],
)
def test_bad_usage_runs_none_of_the_users_code(tmp_path, monkeypatch, command, model, flags, said):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text("open('ran', 'w')")
    Path("listed.toml").write_text('[[models]]\npath = "model.py:build"')
    torch.save({}, "model.pt")
    with pytest.raises(UsageError, match=said):
        getattr(bisect_nn, command)(model, **flags)
    assert not Path("ran").exists()


def test_a_file_that_is_named_like_a_function_is_never_run(tmp_path):
    """As an upload to `serve` could be."""
    (tmp_path / "m.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "m.py:build").write_bytes((DEMO.parent / "demo.onnx").read_bytes())
    for load in bisect_nn.bisect, lambda path: load_graph(path, tmp_path):
        with pytest.raises(UsageError, match="takes an ONNX file"):
            load(tmp_path / "m.py:build")
    assert not (tmp_path / "ran").exists()


def test_assert_agree_names_the_line(tmp_path):
    bisect_nn.assert_agree(**built(net(options=TRACED), tmp_path / "sound.py"), out=tmp_path / "out")
    with pytest.raises(AssertionError, match=rf"(?s)model.py:{marked(net(ROLL))[0]}.*repro.py"):
        bisect_nn.assert_agree(**built(net(ROLL, TRACED), tmp_path / "model.py"), out=tmp_path / "out")


def test_check_of_a_module_tries_other_sizes(tmp_path):
    def check(lines):
        arguments = built(net(lines, TRACED_AT_ANY_SIZE), tmp_path / "model.py")
        return bisect_nn.check(**arguments)

    assert check("pass").agrees
    assert check("x = x / int(x.shape[2])").dims["rows"] != 8


@pytest.mark.parametrize(
    ("lines", "options", "changes"),
    [
        (f"{POOL}\n{LOG}", ANY_SIZE, ["decomposed", "without_rule"]),
        (ROLL, TRACED_AT_ANY_SIZE, ["other_exporter"]),
    ],
    ids=["two stages", "traced"],
)
def test_fix_writes_a_file_that_matches_the_module_at_any_size(tmp_path, lines, options, changes):
    arguments = built(net(lines, options), tmp_path / "model.py")
    report = bisect_nn.fix(**arguments, out=tmp_path / "out")
    assert (report.fix.status, [change.rewrite for change in report.fix.changes]) == ("fixed", changes)
    x = image(3, 3, 13, 8, seed=9)
    (got,) = onnxruntime.InferenceSession(report.out / report.fix.parts[0].model).run(None, {"x": x})
    np.testing.assert_allclose(got, arguments["model"](torch.tensor(x)).detach(), atol=1e-4)


def test_fix_of_a_finished_export_keeps_its_names_and_open_dims(tmp_path):
    old = built(net(options=TRACED), tmp_path / "old.py")
    names = {"input_names": ["image"], "output_names": ["scores"], "dynamic_axes": {"image": {0: "n"}}}
    torch.onnx.export(old["model"], old["inputs"], tmp_path / "given.onnx", dynamo=False, **names)
    new = built(net("pass", TRACED, "net.head.weight.data *= 1.1"), tmp_path / "model.py")
    report = bisect_nn.fix(**new, onnx=tmp_path / "given.onnx", out=tmp_path / "out")
    graph = onnx.load(report.out / report.fix.parts[0].model).graph
    assert (report.fix.status, graph.input[0].name, graph.output[0].name) == ("fixed", "image", "scores")
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param


def test_fix_mends_a_right_export_for_the_runtime(tmp_path):
    lines = 'x = x + F.interpolate(x, scale_factor=0.8, mode="bilinear").amax((2, 3), True)'
    report = bisect_nn.fix(**built(net(lines, TRACED), tmp_path / "model.py"), b="tvm", out=tmp_path / "out")
    assert (report.fix.status, report.fix.changes[0].nodes[0].op_type) == ("fixed", "Resize")


def test_fix_says_what_to_change_in_the_code(tmp_path):
    source = net("x = x / x.abs().max().item()  # here", TRACED)
    report = bisect_nn.fix(**built(source, tmp_path / "model.py"), out=tmp_path / "out")
    assert (report.exit_code, report.fix.parts) == (1, ())
    assert f"model.py:{marked(source)[0]}" in report.fix.uncured[0] and ".item()" in report.fix.uncured[0]


@hypothesis.given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 2), st.booleans(), st.integers(5, 12))
def test_pooling_with_a_divisor_is_decomposed_exactly(kernel, stride, padding, ceil_mode, size):
    from bisect_nn.pytorch.hosted.decompositions import table_for

    x, pool = torch.tensor(image(1, 2, size, 7)), torch.ops.aten.avg_pool2d.default
    arguments = x, [kernel], [stride, 2], [min(padding, kernel // 2)], ceil_mode, False, 3
    torch.testing.assert_close(table_for(["avg_pool2d"])[pool](*arguments), pool(*arguments))


def test_triage_follows_listed_functions_from_night_to_night(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def night(lines, **flags):
        Path("model.py").write_text(net(lines, TRACED))
        return bisect_nn.triage(["model.py:build"], b="ort", jobs=1, **flags)

    first = night(f"x = (x + torch.randn_like(x)).sin()\n{ROLL}", out="first")
    assert sorted((bug.status, bool(bug.repro)) for bug in first.bugs) == [("new", False), ("new", True)]
    second = night(ROLL, out="second", baseline="first")
    assert sorted((bug.status, "roll" in bug.title) for bug in second.bugs) == [("fixed", False), ("known", True)]
    assert second.exit_code == json.loads(Path("second/triage.json").read_text())["exit_code"] == 0
    assert "PyTorch against ort" in Path("second/summary.md").read_text()


def test_a_runtimes_bug_stays_known_when_its_function_leaves_the_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(net("x = x + (x.transpose(2, 3) @ torch.arange(1.0, 9.0))[..., None]", TRACED))
    save(*chain(1, {}), tmp_path, "healthy")
    (bug,) = bisect_nn.triage(["model.py:build"], b="ort", jobs=1, out="first").bugs
    for baseline, out in ("first", "second"), ("second", "third"):
        (later,) = bisect_nn.triage(["healthy.onnx"], b="ort", jobs=1, out=out, baseline=baseline).bugs
        assert (later.fingerprint, later.status) == (bug.fingerprint, "known")


@pytest.mark.slow
def test_releases_of_onnxscript(tmp_path):
    report = bisect_nn.bisect(f"{DEMO}:build", out=tmp_path / "out")
    history = bisect_nn.releases(report.out / "finding-1/repro.py", python=sys.executable, out=tmp_path / "history")
    assert history.package == "onnxscript" and history.first_bad
    assert "### Releases" in (report.out / "finding-1/issue.md").read_text()


def test_the_manuals_decoder_with_a_cache_agrees_from_an_empty_cache_on(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 100}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    step, example, options = runpy.run_path(str(ROOT / "docs/examples/decoder_with_cache.py"))["build"](
        tmp_path / "tiny"
    )
    report = bisect_nn.assert_agree(step, inputs=example, export_options=options)
    assert report.verdict == "agree" and any(each.dims.get("past") == 0 for each in report.tried)
