"""Models as Python source. Whatever a name holds, it ends up inside a string literal."""

import keyword
import re
import textwrap
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bisect_nn.graph import edit, walk
from bisect_nn.report.repro import array_source, string

MOST_INLINE_CHARACTERS = 4000
# A maintainer may have an onnx as old as 1.16. Its parser knows types up to int4, and reads values of only these.
_LAST_OLD_TYPE = TensorProto.INT4
_OLD_VALUE_TYPES = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1)} - {TensorProto.FLOAT16}


def model_source(model: onnx.ModelProto) -> str | None:
    """Spells the model in ONNX's text syntax. None when it is long or would not read back the same."""
    if model.ByteSize() > MOST_INLINE_CHARACTERS or not _suits_old_parsers(model):
        return None
    try:
        text = "\n".join(line.rstrip() for line in onnx.printer.to_text(model).splitlines())
        head, _, rest = text.partition("\n>\n")
        text = "<" + " ".join(head[1:].split()) + ">\n" + _respelled(rest)
        is_faithful = _comparable(onnx.parser.parse_model(text)) == _comparable(model)
    except Exception:  # the printer and the parser each miss parts of ONNX
        return None
    is_plain = text.isascii() and text.replace("\n", "").isprintable() and "\\" not in text and '"""' not in text
    if not is_faithful or len(text) > MOST_INLINE_CHARACTERS:
        return None
    return f'"""\n{text}\n"""' if is_plain else ascii(text)


def _suits_old_parsers(model: onnx.ModelProto) -> bool:
    """They take no node names, no quoted names, and an omitted operand only between two others."""
    nodes, graphs = list(edit.all_nodes(model)), edit.graphs(model)
    ends = [entry for graph in graphs for entry in (*graph.input, *graph.output, *graph.value_info)]
    names = [part.name for part in (*graphs, *ends, *(t for graph in graphs for t in graph.initializer))]
    for row in (row for node in nodes for row in (node.input, node.output)):
        names += [*row[:1], *filter(None, row[1:-1]), *row[-1:]]
    return (
        all(name.isascii() and name.isidentifier() for name in names)
        and not any(node.name for node in nodes)
        and all(tensor.data_type in _OLD_VALUE_TYPES for tensor in walk.tensors(model))
        and all(entry.type.tensor_type.elem_type <= _LAST_OLD_TYPE for entry in ends)
    )


def _respelled(text: str) -> str:
    """Old parsers need a blank for an omitted operand, and read `alpha: float = 2` into two fields."""

    def with_points(attribute: re.Match[str]) -> str:
        return re.sub(r"(?<![\w.+-])(-?\d+)(?![\w.])", r"\1.0", attribute[0])

    text = re.sub(r": float = -?\d+(?=[,>])|: floats = \[[^\]]*\]", with_points, text)
    return re.sub(r'(?<=, )""(?=,[^\[\]<>\n]*(\)| = ))', "", text).replace("=  {", "= {")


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


def graph_source(graph: onnx.GraphProto, feeds: Mapping[str, np.ndarray]) -> str | None:
    """Calls of `onnx.helper` that build the graph, with Constant nodes for its weights and the shapes of `feeds`.

    None when it is long, or holds what has no short spelling.
    """
    try:
        source = _graph_source(graph, feeds) if graph.ByteSize() <= MOST_INLINE_CHARACTERS else None
    except _NoSpelling:
        return None
    return source if source and len(source) <= MOST_INLINE_CHARACTERS else None


class _NoSpelling(Exception):
    pass


def _graph_source(graph: onnx.GraphProto, feeds: Mapping[str, np.ndarray]) -> str:
    if graph.sparse_initializer:
        raise _NoSpelling
    weights = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
    given = [entry for entry in graph.input if entry.name not in {tensor.name for tensor in graph.initializer}]
    parts = [
        listed(map(_node_source, [*weights, *graph.node])),
        string(graph.name),
        "inputs=" + listed(_entry_source(entry, feeds.get(entry.name)) for entry in given),
        "outputs=" + listed(_entry_source(entry, None) for entry in graph.output),
    ]
    return "helper.make_graph" + listed(parts, "()")


def listed(items: Iterable[str], brackets: str = "[]") -> str:
    """Lists the items on one line if that is short, or else one to a line."""
    items = list(items)
    if len(line := ", ".join(items)) <= 80 and "\n" not in line:
        return brackets[0] + line + brackets[1]
    return f"{brackets[0]}\n" + textwrap.indent("".join(f"{item},\n" for item in items), "    ") + brackets[1]


def _entry_source(entry: onnx.ValueInfoProto, fed: np.ndarray | None) -> str:
    declared = entry.type.tensor_type
    if not declared.elem_type:
        raise _NoSpelling
    dims = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in declared.shape.dim]
    shape = dims if declared.HasField("shape") else None if fed is None else list(fed.shape)
    element = TensorProto.DataType.Name(declared.elem_type)
    return f"helper.make_tensor_value_info({string(entry.name)}, TensorProto.{element}, {shape})"


def _node_source(node: onnx.NodeProto) -> str:
    parts = [string(node.op_type), listed(map(string, node.input)), listed(map(string, node.output))]
    parts += [f"domain={string(node.domain)}"] if node.domain else []
    for attribute in node.attribute:
        if not attribute.name.isidentifier() or keyword.iskeyword(attribute.name):
            raise _NoSpelling
        parts.append(f"{attribute.name}={_value_source(helper.get_attribute_value(attribute))}")
    return "helper.make_node" + listed(parts, "()")


def _value_source(value: object) -> str:
    if isinstance(value, onnx.GraphProto):
        return _graph_source(value, {})
    if isinstance(value, TensorProto) and (array := array_source(numpy_helper.to_array(value))):
        return f"onnx.numpy_helper.from_array({array})"
    if isinstance(value, list) and value:
        return listed(map(_value_source, value))
    if isinstance(value, bytes):
        return string(value.decode(errors="replace"))
    if isinstance(value, int | float):
        return str(value) if isinstance(value, int) else re.sub("nan|inf", r"np.\g<0>", str(np.float32(value)))
    raise _NoSpelling
