"""Reads arrays from the files that users have. Nothing here unpickles."""

import base64
import io
import json
import lzma
import re
import shlex
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from bisect_nn.errors import UsageError
from bisect_nn.tensors.store import Value

Reader = Callable[[], np.ndarray]
_SAVE_PLAIN_ARRAYS = "Save plain arrays with numpy.savez(path, NAME=array)."
# RuntimeError is zipfile's for a password or an unknown compression, and TokenError NumPy's for a damaged header.
_UNREADABLE = (
    *(OSError, ValueError, EOFError, MemoryError, RuntimeError, SyntaxError, TokenError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)
_HEAD_BYTES = 1024


def require_content(path: Path, what: str) -> None:
    """Refuse a file that is missing, empty, or a stand-in left by Git LFS."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if not start:
        raise UsageError(f"The {what} {path} is empty. Export or download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"The {what} {path} is a Git LFS pointer, not the data. Run `git lfs pull` there.")


def refuse_other_format(path: Path) -> None:
    """For a file that was given as arrays, and is known to be something else."""
    other = by_content(path)
    if other and other is not NUMPY:
        step = other.step_for(path) if other.is_archive else _SAVE_PLAIN_ARRAYS
        raise UsageError(f"{path} is {other.name}. {step}")


@contextmanager
def _reading_numpy(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        if "pickle" in str(error):
            raise UsageError(
                f"{path} holds pickled objects, and bisect-nn never unpickles. {_SAVE_PLAIN_ARRAYS}"
            ) from None
        raise UsageError(f"{path} is truncated or is no NumPy file ({error}). Save it again.") from None


def read_npy(path: Path) -> np.ndarray:
    require_content(path, "file")
    refuse_other_format(path)
    with _reading_numpy(path), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def npz_members(path: Path) -> Iterator[tuple[str, Reader]]:
    """Each array's name, and a function that reads it while the iteration lasts."""
    require_content(path, "file")
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        refuse_other_format(path)
    with _reading_numpy(path):
        archive = zipfile.ZipFile(path)

    def read(member: str) -> np.ndarray:
        with _reading_numpy(path), archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with archive:
        yield from ((member.removesuffix(".npy"), partial(read, member)) for member in archive.namelist())


def read_npz(path: Path) -> dict[str, np.ndarray]:
    return {name: read() for name, read in npz_members(path)}


def read_json(path: Path) -> Any:
    require_content(path, "file")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Save it again.") from None


def polygraphy_array(entry: object, where: str) -> np.ndarray:
    if isinstance(entry, dict) and entry.get("polygraphy_class") == "Tensor":
        raise UsageError(f"{where} is a pickled PyTorch tensor, which is never loaded. Save NumPy arrays instead.")
    if not isinstance(entry, dict) or not isinstance(entry.get("array"), str):
        raise UsageError(f"{where} is not an array as Polygraphy saves it. Use `polygraphy run --save-inputs`.")
    try:
        loaded = np.load(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]]
    except _UNREADABLE as error:
        raise UsageError(f"{where} cannot be decoded ({error}). Save it again as a plain array.") from None


def read_polygraphy_inputs(path: Path) -> list[dict[str, np.ndarray]]:
    content = read_json(path)
    samples = content if isinstance(content, list) else [content]
    if not samples or not all(isinstance(sample, dict) for sample in samples):
        raise UsageError(f"{path} holds no samples. Write it with `polygraphy run --save-inputs`.")
    return [{name: polygraphy_array(v, f"{name!r} in {path}") for name, v in sample.items()} for sample in samples]


def numbered(folder: Path, pattern: str) -> list[Path]:
    """The entries whose names match, in the order of the number that `pattern` captures."""
    matches = [(int(m[1]), p) for p in folder.iterdir() if (m := re.fullmatch(pattern, p.name))]
    return [path for _, path in sorted(matches)]


def array_files(folder: Path) -> list[Path]:
    """Its .npz files, or else its .npy or .json files, with 2 before 10. Hidden files are an archiver's leftovers."""

    def order(path: Path) -> list[str]:
        return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]

    paths = sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=order)
    kinds = ([path for path in paths if path.suffix.lower() == suffix] for suffix in (".npz", ".npy", ".json"))
    return next(filter(None, kinds), [])


def read_proto_value(path: Path, declared: onnx.TypeProto) -> Value:
    try:
        content = path.read_bytes()
        if declared.HasField("sequence_type"):
            return numpy_helper.to_list(onnx.SequenceProto.FromString(content))
        if declared.HasField("optional_type"):
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(content))
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        return numpy_helper.to_array(tensor)
    except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{path} is not a readable ONNX value ({error}). Save it again.") from None


def write_proto_value(path: Path, value: Value, declared: onnx.ValueInfoProto) -> None:
    proto: onnx.OptionalProto | onnx.SequenceProto | onnx.TensorProto
    if value is None or declared.type.HasField("optional_type"):
        proto = numpy_helper.from_optional(value, declared.name)
    elif isinstance(value, list):
        proto = numpy_helper.from_list(value, declared.name)
    else:
        proto = numpy_helper.from_array(value, declared.name)
    path.write_bytes(proto.SerializeToString())


@dataclass(frozen=True)
class Format:
    name: str
    step: str  # that gets an ONNX file from it; {file} stands for its path
    magic: bytes = b""  # a pattern for its first bytes
    suffixes: str = ""  # for a format that has no such mark
    is_archive: bool = False

    def step_for(self, path: Path) -> str:
        return self.step.replace("{file}", shlex.quote(str(path)))


_ZIP = rb"PK\x03\x04"
_TARS = ".tar.gz .tgz .tar.bz2 .tar.xz .tar.zst"
_FROM_TORCH = (
    "Loading it can run code, so bisect-nn does not. Write a function that loads it and returns (module, args), and "
    "run `bisect-nn FILE.py:FUNCTION`. Or write an ONNX file with torch.onnx.export."
)
_FROM_KERAS = 'Load it in Keras, and write an ONNX file with model.export("model.onnx", format="onnx").'
_FROM_SOURCE = "It cannot be turned back: give the ONNX file that it was made from."
_FROM_HUB = "For a Hugging Face model, run `optimum-cli export onnx --model FOLDER OUT`."
NUMPY = Format("a NumPy file", "Give it as --inputs, after the model.", rb"\x93NUMPY|" + _ZIP + rb".{26}[^\0]*\.npy")
# The first that fits is taken.
_FORMATS = (
    Format("compressed with gzip", "Unpack it: `gzip -dc {file} > FILE`.", rb"\x1f\x8b\x08", is_archive=True),
    Format("compressed with bzip2", "Unpack it: `bzip2 -dc {file} > FILE`.", rb"BZh\d1AY", is_archive=True),
    Format("compressed with xz", "Unpack it: `xz -dc {file} > FILE`.", rb"\xfd7zXZ\0", is_archive=True),
    Format("compressed with zstd", "Unpack it: `zstd -dc {file} > FILE`.", rb"\x28\xb5\x2f\xfd", is_archive=True),
    Format("a 7-Zip archive", "Unpack it: `7z x {file}`.", rb"7z\xbc\xaf\x27\x1c", is_archive=True),
    Format("a RAR archive", "Unpack it: `unrar x {file}`.", rb"Rar!\x1a\x07", is_archive=True),
    Format("a tar archive", "Unpack it: `tar -xf {file}`.", rb".{257}ustar(\0|  \0)", _TARS, is_archive=True),
    Format(
        "a web page, not the file that it shows",
        "Download the raw file. In a Hugging Face address, write /resolve/ for /blob/.",
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
    ),
    Format("a PyTorch checkpoint", _FROM_TORCH, _ZIP + rb".{26}[^\0]*/data\.pkl|\x80.{1,10}\x8a\nl\xfc\x9cF"),
    Format("a PyTorch file", _FROM_TORCH, suffixes=".pt .pth .pt2 .ptl"),
    Format("a Keras model", _FROM_KERAS, _ZIP + rb".{26}metadata\.json.*keras_version", ".keras"),
    Format("an HDF5 file, as Keras saves", _FROM_KERAS, rb"\x89HDF\r\n"),
    NUMPY,
    Format("a zip archive", "Unpack it: `unzip {file}`.", _ZIP, is_archive=True),
    Format("in ONNX Runtime's own .ort format", _FROM_SOURCE, rb".\0\0\0ORTM"),
    Format(
        "a TFLite model",
        "Convert it: `python -m tf2onnx.convert --tflite {file} --output model.onnx`.",
        rb".\0\0\0TFL3",
    ),
    Format("an ExecuTorch program", "Export the original PyTorch model with torch.onnx.export.", rb".\0\0\0ET\d\d"),
    Format("a safetensors file, which holds weights and no graph", _FROM_HUB, rb'.{4}\0{4}\{"'),
    Format("a GGUF file, which holds weights and no graph", f"Start from the original. {_FROM_HUB}", rb"GGUF"),
    Format("an OpenVINO IR model", _FROM_SOURCE, rb"<\?xml.*<net\b"),
    Format(
        "a Python pickle, which bisect-nn never loads",
        "Load it yourself and export it, with torch.onnx.export or skl2onnx.",
        rb"\x80[\x02-\x05][\x95c}\](]",
    ),
    Format("ONNX text", "Give it the suffix .onnxtxt.", rb"(\xef\xbb\xbf)?\s*<\s*ir_version\s*:"),
    Format(
        "ONNX as JSON or as protobuf text",
        'Convert it: onnx.save(onnx.load(PATH, format="json"), "model.onnx"), or with format="textproto".',
        rb'\s*(\{\s*"ir_?[vV]ersion"|ir_version:)',
    ),
    Format(
        "a TensorFlow model",
        "Convert it with `python -m tf2onnx.convert`, and --saved-model FOLDER or --graphdef FILE.",
        suffixes="saved_model.pb graph.pb frozen.pb .pbtxt",
    ),
    Format("a Paddle model", "Convert it with `paddle2onnx`.", suffixes=".pdmodel .pdiparams .pdparams"),
    Format("a MindSpore model", 'Export it with mindspore.export(..., file_format="ONNX").', suffixes=".mindir"),
    Format("a Core ML model", "Export an ONNX file from the framework that it came from.", suffixes=".mlmodel"),
    Format("a model compiled for a device", _FROM_SOURCE, suffixes=".engine .plan .trt .ms .om .mnn .rknn .dlc .ort"),
    Format("an ONNX model's weights", "Give the .onnx file beside it.", suffixes=".onnx_data .onnx.data"),
)


def by_content(path: Path) -> Format | None:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    found = next((known for known in _FORMATS if known.magic and re.match(known.magic, head, re.DOTALL)), None)
    return (by_suffix(path) or found) if found and found.is_archive else found  # a suffix tells what is inside


def by_suffix(path: Path) -> Format | None:
    """Only for a file that has failed to read, since a name proves nothing."""
    return next((known for known in _FORMATS if path.name.lower().endswith(tuple(known.suffixes.split()))), None)
