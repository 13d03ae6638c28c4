"""Reads a model file, and refuses a bad one with a message that names the fix."""

import re
import tempfile
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bisect_nn.core import formats
from bisect_nn.core.errors import UsageError
from bisect_nn.core.files import require_content
from bisect_nn.graph import walk, weights
from bisect_nn.graph.index import Graph

# Protobuf stops decoding at about 32 nested bodies.
MAX_NESTING = 24
_TOO_DEEP = f"nests If, Loop, Scan or function bodies more than {MAX_NESTING} deep, which is the limit. Flatten it."


def load_graph(source: str | Path | onnx.ModelProto, scratch: Path) -> Graph:
    """Read and check a model. Large weights stay in its own weight files, or move to a file under `scratch`."""
    if isinstance(source, onnx.ModelProto):
        model, path, label = walk.copy_of(source), None, "The model"
    else:
        path = Path(source)
        model, label = parse_model(path), f"The model {path}"
    if not model.graph.output or not model.opset_import or not model.ir_version:
        if path:
            _refuse_as(formats.by_suffix(path), path)
        raise UsageError(f"{label} has no outputs or no opset: it is truncated or not ONNX. Export it again.")
    if _nesting(model) > MAX_NESTING:
        raise UsageError(f"{label} {_TOO_DEEP}")
    _require_text_names(model, label)
    folder = path.absolute().parent if path else Path.cwd()
    weights.check_and_inline_small(model, folder, path)
    folder = weights.follow_links(model, folder)
    if not weights.external_tensors(model):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        model = weights.spill(model, folder / "weights.bin")
    return Graph(model, folder)


def parse_model(path: Path) -> onnx.ModelProto:
    if (path / "saved_model.pb").is_file():
        _refuse_as(formats.by_suffix(path / "saved_model.pb"), path)
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give one .onnx or .onnxtxt file, or use `bisect-nn triage`.")
    if re.search(r"\.py(:\w*)?$", path.name):
        raise UsageError(
            f"{path} is Python, and this takes an ONNX file. `bisect-nn fix FILE.py:FUNCTION` writes a checked one."
        )
    require_content(path, "model")
    if path.suffix.lower() in (".onnxtxt", ".onnxtext"):
        return _parse_text(path)
    _refuse_as(formats.by_content(path), path)
    try:
        return onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise UsageError(f"The model {path} {_TOO_DEEP}") from None
        _refuse_as(formats.by_suffix(path), path)
        raise UsageError(f"The model {path} is truncated or not ONNX. Export or download it again.") from None


def _refuse_as(other: formats.Format | None, path: Path) -> None:
    if other:
        raise UsageError(f"bisect-nn reads ONNX files, and {path} is {other.name}. {other.step_for(path)}") from None


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        text = path.read_text(encoding="utf-8-sig")
        depth = 0
        for character in text:  # ONNX's parser recurses without a limit
            depth += (character in "{(") - (character in "})")
            if depth > MAX_NESTING + 8:
                raise UsageError(f"The model {path} {_TOO_DEEP}")
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise UsageError(f"The model {path} is not valid ONNX text: {' '.join(detail.split())[:300]}") from None


def _nesting(model: onnx.ModelProto) -> int:
    """Counts one level past the limit at most, so a function that calls itself ends too."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    level, depth = list(model.graph.node), -1
    while level and depth <= MAX_NESTING:
        called = {(n.domain, n.op_type, n.overload) for n in level} & functions.keys()
        level = [inner for node in level for body in walk.subgraphs(node) for inner in body.node]
        level += [inner for key in called for inner in functions[key].node]
        depth += 1
    return depth


def _require_text_names(model: onnx.ModelProto, label: str) -> None:
    """Protobuf hands back bytes for a name that is not UTF-8."""
    names = [x for n in walk.nested_nodes(model.graph.node) for x in (n.name, n.op_type, *n.input[:], *n.output[:])]
    names += [entry.name for entry in (*model.graph.input, *model.graph.output)]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{label} has a name that is not UTF-8, so the file is damaged. Export it again.")
