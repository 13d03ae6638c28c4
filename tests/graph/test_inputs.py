import base64
import io
import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bisect_nn import UsageError
from bisect_nn.backends.spec import parse_spec
from bisect_nn.core.shapes import parse_shapes
from bisect_nn.graph.inputs import resolve_inputs
from bisect_nn.graph.load import load_graph
from tests.models import Builder, text_model

X, IDS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([[1, 2]])
ONE = "m (float[n,3] x) => (float[n,3] y) { y = Neg(x) }"
TWO = """m (float[n,3] x, int64[1,k] "ids:0") => (float[n,3] y, float[1,k] z)
    <float[5] table = {1,2,3,4,5}> { y = Neg(x)  z = Gather(table, "ids:0") }"""


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, inputs=None, shapes=None, seed=0: resolve_inputs(
        load_graph(text_model(text), tmp_path), inputs, shapes, seed
    )


def polygraphy(array):
    content = io.BytesIO()
    np.save(content, array)
    return {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}


def test_every_format_of_a_lone_input(resolve, tmp_path):
    np.savez("named.npz", x=X)
    np.savez("unnamed.npz", X)
    np.save("x.npy", X)
    X.tofile("x.bin")
    (tmp_path / "bare.json").write_text(json.dumps({"x": polygraphy(X)}))
    for source in "named.npz", "unnamed.npz", "x.npy", "x.bin", "x=x.npy", "x=x.bin", "bare.json", X, {"x": X}:
        np.testing.assert_array_equal(resolve(ONE, source)[0].feeds["x"], X)


def test_named_files_are_converted_with_a_note(resolve):
    np.save("x.npy", X.astype(np.float64))
    np.save("i.npy", IDS.astype(np.int32))
    (sample,) = resolve(TWO, ["ids:0=i.npy", "x=x.npy"])
    assert [(name, value.dtype) for name, value in sample.feeds.items()] == [("x", np.float32), ("ids:0", np.int64)]
    assert "float64 to float32" in " ".join(sample.notes)


def test_test_data_binds_by_number_and_each_set_is_a_sample(tmp_path):
    b = Builder()
    graph = load_graph(b.model(b.op("Sum", *(b.input((1,)) for _ in range(12)))), tmp_path)
    for number in 0, 2, 10:
        (folder := tmp_path / f"test_data_set_{number}").mkdir()
        for k in range(12):
            onnx.save_tensor(numpy_helper.from_array(np.array([k + number], np.float32)), folder / f"input_{k}.pb")
    samples = resolve_inputs(graph, tmp_path, None, 0)
    assert [value[0] for value in samples[2].feeds.values()] == list(range(10, 22))
    assert samples[2].source == "sample 3 of 3, test_data_set_10"


def test_generated_inputs_are_seeded_and_accepted(resolve):
    (sample,) = resolve(TWO)
    assert 0 <= sample.feeds["ids:0"].min() < sample.feeds["ids:0"].max() < 5
    assert "--shapes x:1x3,ids:0:1x16" in sample.notes[0]
    assert np.array_equal(sample.feeds["x"], resolve(TWO)[0].feeds["x"])
    assert not np.array_equal(sample.feeds["x"], resolve(TWO, seed=1)[0].feeds["x"])


def test_a_generated_mask_is_ones_and_shares_named_dims(resolve):
    text = "m (int64[b,s] ids, int64[b,s] attention_mask) => (int64[b,s] y) { y = Mul(ids, attention_mask) }"
    np.testing.assert_array_equal(resolve(text, {"ids": IDS})[0].feeds["attention_mask"], [[1, 1]])


@pytest.mark.parametrize("given", ["a:0:1x3,b:4", ["a:0:[1,3]", "b:[4]"], "'a:0':1x3 b:4", "a:0:[1, 3],b:[4]"])
def test_shape_spellings(given):
    assert parse_shapes(given) == {"a:0": (1, 3), "b": (4,)}


@pytest.mark.parametrize(
    ("inputs", "shapes", "message"),
    [
        ({"y": X}, None, "no input of the model. The inputs are 'x', 'ids:0'"),
        ({"x": X.T}, None, r"shape \[3, 2\], and the model needs \[n, 3\]"),
        ({"ids:0": X[:1]}, None, "float32, and the model needs int64"),
        ({"x": X.astype(float) * 1e300}, None, "do not fit"),
        ({"x": X}, "x:5x3", "different shapes"),
        (X, None, "has no name"),
        ("x=short.bin", None, "has 7 bytes.*a multiple of 12"),
        ("pickled.npz", None, "never unpickles"),
        ("cut.npz", None, "truncated"),
        ("torch.json", None, "PyTorch"),
        ("missing.npz", None, "No such file"),
        (None, "x:1000000000x3", "limit is 1 GiB"),
        (None, "x:-1x3", "Cannot read the shape"),
    ],
)
def test_bad_inputs_name_the_cause(resolve, tmp_path, inputs, shapes, message):
    (tmp_path / "short.bin").write_bytes(bytes(7))
    np.savez("pickled.npz", x=np.array([{}], object))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "pickled.npz").read_bytes()[:50])
    (tmp_path / "torch.json").write_text(json.dumps([{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]))
    with pytest.raises(UsageError, match=message):
        resolve(TWO, inputs, shapes)


def nested(depth):
    body = "y0 = Neg(x)"
    for k in range(depth):
        branch = f"g () => (float y{k}) {{ {body} }}"
        body = f"y{k + 1} = If(c) <then_branch = {branch}, else_branch = e () => (float z{k}) {{ z{k} = Abs(x) }}>"
    return f'<ir_version: 9, opset_import: ["" : 18]> m (float x, bool c) => (float y{depth}) {{ {body} }}'.encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", text_model(TWO).SerializeToString()[:60], "truncated"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.onnx", text_model("m (float x) => (float y) { y = Add(x, t)  t = Neg(y) }").SerializeToString(), "cycle"),
        ("m.onnx", text_model("m (float x) => (float y) { y = Neg(t) }").SerializeToString(), "nothing in it defines"),
        ("m.onnxtxt", b"hello (", "not valid ONNX text"),
        ("m.onnxtxt", nested(26), "more than 24 deep"),
        ("m.onnxtxt", nested(2000), "more than 24 deep"),
    ],
    ids=range(8),
)
def test_bad_models_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load_graph(tmp_path / name, tmp_path)


@pytest.mark.parametrize(
    ("location", "message"),
    [("gone.bin", "is missing"), ("../secret.bin", "outside"), ("link.bin", "outside"), ("short.bin", "truncated")],
)
def test_bad_weight_files_name_the_cause(tmp_path, location, message):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "secret.bin").write_bytes(bytes(20))
    (folder / "link.bin").symlink_to(tmp_path / "secret.bin")
    (folder / "short.bin").write_bytes(bytes(3))
    model = text_model(TWO)
    model.graph.initializer[0].CopyFrom(helper.make_tensor("table", 1, [5], bytes(20), raw=True))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match=message):
        load_graph(folder / "m.onnx", tmp_path)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tensorrt", "The backends are 'ort', 'tvm'"),
        ("ort:level=1", "Its options are 'opt'"),
        ("ort:opt=max", "valid values are 'off'"),
        ("ort:opt", "needs exactly one value"),
        ("ort:threads=many", "whole number"),
        ("tvm:pipeline=fast", "FILE.py:FUNCTION"),
        ("tvm:python=nowhere/python", "no interpreter"),
        ("cmd", "needs a program"),
        ("dump:path=x.npz", "bisect-nn compare"),
    ],
)
def test_bad_specs_list_what_is_valid(spec, message):
    with pytest.raises(UsageError, match=message):
        parse_spec(spec)
