"""Models and arrays as Python source. Whatever a name holds, it ends up inside a string literal."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_nn.graph import walk

MOST_INLINE_ELEMENTS = 200
MOST_INLINE_CHARACTERS = 4000


def string(text: str) -> str:
    plain = text.isascii() and text.isprintable()
    return json.dumps(text) if plain else ascii(text)


def model_source(model: onnx.ModelProto) -> str | None:
    """The model in ONNX's text syntax, as a literal. None when it is long or would not read back the same."""
    if model.ByteSize() > MOST_INLINE_CHARACTERS:
        return None
    try:
        text = "\n".join(line.rstrip() for line in onnx.printer.to_text(model).splitlines())
        head, _, rest = text.partition("\n>\n")
        text = "<" + " ".join(head[1:].split()) + ">\n" + rest.replace("=  {", "= {")
        is_faithful = _comparable(onnx.parser.parse_model(text)) == _comparable(model)
    except Exception:  # the printer and the parser each miss parts of ONNX
        return None
    is_plain = text.isascii() and text.replace("\n", "").isprintable() and "\\" not in text and '"""' not in text
    if not is_faithful or len(text) > MOST_INLINE_CHARACTERS:
        return None
    return f'"""\n{text}\n"""' if is_plain else ascii(text)


def _comparable(model: onnx.ModelProto) -> object:
    model = walk.copy_of(model)
    for tensor in walk.tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)))
    graph = model.graph
    nodes = [
        (n.op_type, n.domain, list(n.input), list(n.output), [_attribute(a) for a in n.attribute]) for n in graph.node
    ]
    ends = [(entry.name, entry.type) for entry in (*graph.input, *graph.output)]
    return nodes, ends, list(graph.initializer), len(graph.sparse_initializer), len(model.functions)


def _attribute(attribute: onnx.AttributeProto) -> object:
    if attribute.HasField("g"):
        return attribute.name, _comparable(onnx.ModelProto(graph=attribute.g))
    return attribute.name, attribute.type, helper.get_attribute_value(attribute)


def array_source(array: object) -> str | None:
    """None for what is too long, or has no short spelling."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub" or array.dtype.isbuiltin != 1:
        return None
    dtype, flat = f"np.{array.dtype.name}" if array.dtype.kind != "b" else "bool", array.reshape(-1)
    if not flat.size:
        return f"np.zeros({array.shape}, {dtype})"
    if flat.size > 4 and (flat == flat[0]).all():
        return f"np.full({array.shape}, {_number(flat[0])}, {dtype})"
    if flat.size > MOST_INLINE_ELEMENTS:
        return None
    if not array.ndim:
        return f"np.array({_number(flat[0])}, {dtype})"
    reshape = f".reshape{array.shape}" if array.ndim > 1 else ""
    return f"np.array([{', '.join(map(_number, flat))}], {dtype}){reshape}"


def _number(value: np.generic) -> str:
    text = str(value)
    return (
        text.replace("nan", "np.nan").replace("inf", "np.inf")
        if text == "-0.0" or not text.endswith(".0")
        else text[:-2]
    )
