"""Tells what a file is when it is not what was asked for, and how to get there."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from bisect_nn.core.interface import setting

_HEAD_BYTES = 1024


@dataclass(frozen=True)
class Format:
    name: str
    step: str  # that gets an ONNX file from it; {file} stands for its path
    magic: bytes = b""  # a pattern for its first bytes
    suffixes: str = ""  # for a format that has no such mark
    is_archive: bool = False

    def step_for(self, path: Path) -> str:
        return self.step.replace("{inputs}", setting("inputs")).replace("{file}", shlex.quote(str(path)))


_ZIP = rb"PK\x03\x04"
_TARS = ".tar.gz .tgz .tar.bz2 .tar.xz .tar.zst"
_FROM_TORCH = (
    "Loading it can run code, so bisect-nn does not. Write a function that loads it and returns (module, args), and "
    "run `bisect-nn FILE.py:FUNCTION`. Or write an ONNX file with torch.onnx.export."
)
_FROM_KERAS = 'Load it in Keras, and write an ONNX file with model.export("model.onnx", format="onnx").'
_FROM_SOURCE = "It cannot be turned back: give the ONNX file that it was made from."
_FROM_HUB = "For a Hugging Face model, run `optimum-cli export onnx --model FOLDER OUT`."
NUMPY = Format("a NumPy file", "Give it as {inputs}, after the model.", rb"\x93NUMPY|" + _ZIP + rb".{26}[^\0]*\.npy")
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
