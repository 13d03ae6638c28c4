import bz2
import gzip
import importlib.util
import io
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from bisect_nn import UsageError
from bisect_nn.backends.spec import parse_spec
from bisect_nn.core.store import fetch
from bisect_nn.graph import weights
from bisect_nn.graph.inputs import resolve_inputs
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.slicing import whole
from tests.models import text_model

WEIGHT = np.random.default_rng(0).normal(size=(128, 128)).astype(np.float32)
X = np.ones((1, 128), np.float32)


def matmul():
    model = text_model("g (float[1,128] x) => (float[1,128] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return model


MODEL = matmul().SerializeToString()


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, MODEL)
    return content.getvalue()


def tarred(mode="w"):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"), io.BytesIO())
    return content.getvalue()


OTHER_FILES = {
    "my model.onnx.gz": (gzip.compress(MODEL), r"with gzip.*gzip -dc '.*my model.onnx.gz' > "),
    "gzip.onnx": (gzip.compress(MODEL), "with gzip"),
    "m.bz2": (bz2.compress(MODEL), "bzip2 -dc"),
    "m.xz": (lzma.compress(MODEL), "xz -dc"),
    "m.zip": (zipped("model.onnx"), "unzip"),
    "m.tar": (tarred(), "tar -xf"),
    "m.tar.gz": (tarred("w:gz"), "tar -xf"),
    "pytorch_model.bin": (zipped("archive/data.pkl", "archive/version"), "PyTorch checkpoint.*torch.onnx.export"),
    "legacy.ckpt": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint"),
    "m.pt2": (zipped("m/archive_format"), "PyTorch file"),
    "m.pkl": (pickle.dumps({"weights": [1]}), "pickle"),
    "m.tflite": (b"\x1c\0\0\0TFL3" + bytes(40), "TFLite.*tf2onnx"),
    "m.safetensors": (b'\x08\x01\0\0\0\0\0\0{"w":{}}', "no graph.*optimum-cli"),
    "page.onnx": (b"<!doctype html>\n<html>", "web page.*/resolve/"),
    "text.onnx": (onnx.printer.to_text(matmul()).encode(), "suffix .onnxtxt"),
    "inputs.npz": (zipped("x.npy"), "--inputs"),
    "saved_model.pb": (b"\x08\x01\x12\x02\n\0", "TensorFlow"),
    "m.pdmodel": (b"\n\xff\xff", "paddle2onnx"),
    "m.onnx_data": (WEIGHT.tobytes(), "weights. Give the .onnx file"),
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_another_format_is_named_with_the_step_to_onnx(tmp_path, name):
    content, message = OTHER_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load_graph(tmp_path / name, tmp_path)


def test_a_real_ort_file_is_named(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    ort.InferenceSession(MODEL, options)
    with pytest.raises(UsageError, match=r"own \.ort format"):
        load_graph((tmp_path / "m.ort").rename(tmp_path / "m.onnx"), tmp_path)


@pytest.mark.parametrize("name", ["m.pt", "m.onnx.gz", "saved_model.pb"])
def test_an_onnx_file_reads_under_any_name(tmp_path, name):
    (tmp_path / name).write_bytes(MODEL)
    assert load_graph(tmp_path / name, tmp_path).outputs == ["y"]


@pytest.mark.parametrize(("name", "message"), [("x.pt", "PyTorch checkpoint.*numpy.savez"), ("x.npy.gz", "gzip -dc")])
def test_arrays_in_another_format_are_named(tmp_path, name, message):
    (tmp_path / name).write_bytes(zipped("x/data.pkl") if name == "x.pt" else gzip.compress(b"1"))
    with pytest.raises(UsageError, match=message):
        resolve_inputs(load_graph(matmul(), tmp_path), tmp_path / name, None, 0)


def hub_cache(cache, shared=()):
    """The model's path in a snapshot. The `shared` blobs link on, into the store that newer caches have."""
    blobs, snapshot = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/main/onnx"
    blobs.mkdir(parents=True), snapshot.mkdir(parents=True)
    onnx.save(matmul(), snapshot / "m.onnx", save_as_external_data=True, location="m.data")
    for blob, name in ("1", "m.onnx"), ("2", "m.data"):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
        if name in shared:
            (cache / f"blobs/0{blob}").mkdir(parents=True)
            (cache / "blobs/.huggingface-shared-blobs").write_text("1\n")
            (blobs / blob).rename(cache / f"blobs/0{blob}/{blob}")
            (blobs / blob).symlink_to(f"../../blobs/0{blob}/{blob}")
    return snapshot / "m.onnx"


@pytest.mark.parametrize(
    ("spec", "shared"),
    [
        *((spec, ()) for spec in ("ort", "tvm", "reference", "openvino")),
        *(("ort", shared) for shared in (["m.onnx"], ["m.data"], ["m.onnx", "m.data"])),
    ],
)
def test_the_hub_cache_loads_on_every_backend(runner, tmp_path, spec, shared):
    if spec == "openvino" and not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    graph = load_graph(hub_cache(tmp_path, shared), tmp_path)
    result = runner.run(parse_spec(spec + ":precision=f32" * (spec == "openvino")), whole(graph, {"x": X}))
    assert result.failure is None
    np.testing.assert_allclose(fetch(result.outputs["y"]), X @ WEIGHT, atol=1e-4)


@pytest.mark.parametrize("place", ["outside", "models--a--b/blobs/inner/2", "blobs/02/2"])
@pytest.mark.parametrize("link", ["models--a--b/snapshots/main/onnx/m.data", "models--a--b/blobs/2"])
def test_a_link_that_leaves_the_hub_cache_is_refused(tmp_path, place, link):
    model = hub_cache(tmp_path)
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / place).write_bytes(WEIGHT.tobytes())
    (tmp_path / link).unlink()
    (tmp_path / link).symlink_to(tmp_path / place)
    with pytest.raises(UsageError, match="links out of it"):
        load_graph(model, tmp_path)


def test_tvm_gets_the_same_weights_whether_they_can_be_mapped_or_not(bisect, tmp_path):
    """Kernels need aligned data, and NumPy has no bfloat16."""
    model = text_model("""m (float[2,80] x) => (float[2,160] y) {
        a = MatMul(x, aligned)  b = MatMul(a, shifted)  wide = Cast<to=1>(narrow)  y = MatMul(b, wide) }""")
    rng, content = np.random.default_rng(0), b""
    for name, columns, dtype, gap in ("aligned", 80, 1, 0), ("narrow", 160, 16, 0), ("shifted", 80, 1, 4):
        array = rng.normal(size=(80, columns)).astype(onnx.helper.tensor_dtype_to_np_dtype(dtype))
        tensor, content = onnx.numpy_helper.from_array(array, name), content + bytes(gap)
        onnx.external_data_helper.set_external_data(tensor, "weights.bin", len(content), array.nbytes)
        content += tensor.raw_data
        tensor.ClearField("raw_data")
        model.graph.initializer.append(tensor)
    (tmp_path / "weights.bin").write_bytes(content)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    mapped = weights.mapped_initializers(model, tmp_path, 64)
    mapped["aligned"][:] = 0
    assert (list(mapped), (tmp_path / "weights.bin").read_bytes()) == (["aligned"], content)
    assert bisect(tmp_path / "model.onnx").verdict == "agree"
