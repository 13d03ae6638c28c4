"""The slow tests run the real MindSpore Lite 2.0.0, under the Python 3.7 that MINDSPORE_PYTHON names."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.backends.mslite.backend import CONVERTER, LIBRARY
from bisect_nn.backends.mslite.calls import checked, fit_ends
from bisect_nn.backends.spec import parse_spec
from bisect_nn.core.store import fetch
from bisect_nn.graph.case import Case
from tests.conftest import named
from tests.models import Builder, cnn, dims, dtype, text_model

PYTHON = (GIVEN := os.environ.get("MINDSPORE_PYTHON")) and os.path.abspath(GIVEN)  # some tests change the folder
AWKWARD = {
    "unused input": "g (float[2] u, float[1,3,2,4] x) => (float[1,3,2,4] y) { y = Relu(x) }",
    "one tensor as three outputs": """g (float[3] x) => (float[3] z, float[3] y, float[3] w, float[3] same) {
        y = Relu(x) z = Identity(y) w = Dropout(z) same = Identity(x) }""",
    "no kernel": "g (int64[3] k) => (int64[3] m) { m = Cast<to=7>(k) }",
    "no input": "g () => (float[2] y) <float[2] w = {-1, 2}> { y = Relu(w) }",
    "narrowed types": """g (float[2,6] x, int64[3] k, float16[2] h) => (int64[2,2] at, float[2,2] top, int64[3] m,
        float16[2] twice) <int64[1] two = {2}> { top, at = TopK(x, two) m = Add(k, k) twice = Add(h, h) }""",
    "inputs that look the same in either layout": """g (float[1,3,3,3] x, int64[1,2,2,2] k) => (float[1,3,3,3] y,
        int64[1,2,2,2] m) { y = Relu(x) m = Add(k, k) }""",
    "layout": """g (float[1,3,4,5] x) => (float[1,3,3,4] y, float[1,3,3,4] pooled) {
        pooled = MaxPool<kernel_shape=[2,2]>(x) y = Relu(pooled) }""",
}


def real(test):
    return pytest.mark.slow(pytest.mark.skipif(not PYTHON, reason="MINDSPORE_PYTHON is not set")(test))


def awkward(name):
    model, rng = text_model(AWKWARD[name], opset=13), np.random.default_rng(0)
    feeds = {entry.name: (4 * rng.normal(size=dims(entry))).astype(dtype(entry)) for entry in model.graph.input}
    return model, feeds, ort.InferenceSession(model.SerializeToString()).run(None, feeds)


def package(folder, converter):
    for part in CONVERTER, LIBRARY:
        (folder / part).parent.mkdir(parents=True)
        (folder / part).touch(0o755)
    (folder / CONVERTER).write_text(converter)
    return folder


@pytest.mark.parametrize("name", AWKWARD)
def test_fitting_the_ends_keeps_every_output(name):
    model, feeds, expected = awkward(name)
    wanted = fit_ends(model, {key: value.shape for key, value in feeds.items()})
    read = {each for node in model.graph.node for each in node.input}
    assert model.graph.input and all(entry.name in read for entry in model.graph.input)
    held = {"spare_input": np.zeros(1, np.float32), **feeds}
    session = ort.InferenceSession(model.SerializeToString())
    outputs = session.run(None, {entry.name: held[entry.name] for entry in model.graph.input})
    assert not any(np.array_equal(p, q) for p, q in itertools.combinations([*feeds.values(), *outputs], 2))
    held |= zip((entry.name for entry in model.graph.output), outputs, strict=True)
    np.testing.assert_equal([held[holder] for holder, _ in wanted], expected)


def test_the_cause_is_the_first_error_that_means_something(tmp_path):
    lines = ["IsConvNode] prim is nullptr", "Parse] bad pads", "Convert] failed"]
    log = "\n".join(f"[ERROR] LITE(1,2,python):2026-01-01 [lite/a.cc:3] {line}" for line in lines)
    with pytest.raises(RuntimeError, match=r"^Parse: bad pads$"):
        checked([sys.executable, "-c", f"raise SystemExit({log!r})"], tmp_path)


def test_a_bad_set_up_gets_one_message(runner, tmp_path):
    broken = package(tmp_path / "broken", "#!/bin/sh\necho wrong architecture >&2; exit 1")
    for options, message in {
        "opt=all": "'none', 'general'",
        "interpreter=/missing/python": "no interpreter",
        f"release={tmp_path}": "has no tools/converter",
        f"release={broken},interpreter={sys.executable}": "not both",
        f"release={broken}": "cannot run one Relu.*wrong architecture",
        f"interpreter={sys.executable}": "No module named 'mindspore_lite'.*interpreter=",
    }.items():
        with pytest.raises(UsageError, match=message):
            runner.version(parse_spec(f"mslite:{options}"))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A stand-in for a release package, around the converter and the runtime of the real wheel."""
    converter = f"""#!{PYTHON}
import sys, mindspore_lite as lite
flags, converter = dict(flag[2:].split("=") for flag in sys.argv[1:]), lite.Converter()
converter.save_type, converter.optimize = lite.ModelType[flags["saveType"]], flags["optimize"]
converter.input_format = lite.Format[flags["inputDataFormat"]]
converter.convert(lite.FmkType[flags["fmk"]], flags["modelFile"], flags["outputFile"])
"""
    folder = package(tmp_path_factory.mktemp("lite") / "mindspore-lite-2.0.0-linux-x64", converter)
    wheel = checked([PYTHON, "-c", "import mindspore_lite as lite; print(lite.__path__[0])"], folder).strip()
    flags = ["-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0", "-shared", "-fPIC", f"-I{wheel}", f"-L{wheel}/lib"]
    link = ["-lmindspore_converter", f"-Wl,--disable-new-dtags,-rpath,{wheel}/lib", "-o", folder / LIBRARY]
    subprocess.run(["g++", *flags, Path(__file__).with_name("mslite_c_api.cc"), *link], check=True)
    return folder


@pytest.fixture(params=["interpreter", "release"])
def side(request):
    return f"mslite:{request.param}={PYTHON if request.param == 'interpreter' else request.getfixturevalue('release')}"


@real
def test_its_habits_are_no_faults(runner, side, tmp_path):
    assert runner.version(parse_spec(side)).startswith("2.0.0")
    for name in AWKWARD:
        model, feeds, expected = awkward(name)
        result = runner.run(parse_spec(side), Case(model, feeds, tmp_path))
        assert result.failure is None, name
        for value, right in zip(map(fetch, result.outputs.values()), expected, strict=True):
            np.testing.assert_array_equal(value, right, name, strict=True)
    model, feeds, expected = awkward("layout")
    result = runner.run(parse_spec(f"{side},layout=NCHW"), Case(model, feeds, tmp_path))
    np.testing.assert_array_equal(fetch(result.outputs["y"]), expected[0])
    too_wide = Case(awkward("no kernel")[0], {"k": np.array([0, 1, 1 << 40])}, tmp_path)
    assert runner.run(parse_spec(side), too_wide).failure.kind == "unsupported"


def around(build):
    b = Builder(opset=13)
    return b.model(b.op("Relu", build(b, b.op("Relu", b.conv(b.input((1, 3, 6, 6)), 3, 4))))), b.feeds


@real
def test_a_kernel_fault_is_found_and_its_repro_runs(bisect, side):
    pooling = {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}
    report = bisect(*around(lambda b, x: b.op("AveragePool", x, name="pool", **pooling)), b=side, shrink=False)
    assert named(report) == [["pool"]]
    assert (report.findings[0].blame, report.findings[0].origin) == ("b", "importer or kernel")
    folder = report.out / report.findings[0].repro
    done = subprocess.run([sys.executable, "repro.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1 and "REPRODUCED" in done.stdout


@real
def test_a_fusion_fault_is_told_from_a_kernel_fault(bisect):
    def reshapes(b, x):
        first = b.op("Reshape", x, b.const([2, 8, 9], np.int64), name="first")
        return b.op("Reshape", first, b.const([0, 0, -1], np.int64), name="second")

    report = bisect(*around(reshapes), b=f"mslite:interpreter={PYTHON}", shrink=False)
    assert named(report) == [["first", "second"]]
    assert report.findings[0].origin == "optimiser" and 'optimize = "none"' in report.findings[0].workaround


@real
def test_a_missing_op_is_named(bisect):
    report = bisect(*around(lambda b, x: b.op("Softsign", x, name="soft")), b=f"mslite:interpreter={PYTHON}")
    assert named(report) == [["soft"]] and report.findings[0].kind == "unsupported"


@real
def test_a_dump_of_the_real_kernels_is_read(release, tmp_path, monkeypatch):
    model, feeds = cnn()
    (tmp_path / "dump").mkdir()
    monkeypatch.setenv("DUMP_TO", str(tmp_path / "dump"))
    job = bisect_nn.Job(model, tmp_path, {"input": feeds["input"].shape}, print, print, tmp_path)
    parse_spec(f"mslite:release={release}").backend.compile(job)(feeds)
    comparison = bisect_nn.compare(model, b=f"dump:path={tmp_path / 'dump'}", out=tmp_path / "out")
    assert comparison.verdict == "agree" and not comparison.skipped and "dump" in comparison.inputs
    assert comparison.mapping["b"].share > 0.5 and comparison.tensors[-1].tensor == model.graph.output[0].name
