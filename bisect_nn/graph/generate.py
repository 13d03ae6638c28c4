"""Makes seeded input values that a model accepts."""

import math
import re
import zlib
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from bisect_nn.core.errors import UsageError
from bisect_nn.core.interface import setting
from bisect_nn.core.sample import Axis, Fill, Recipe
from bisect_nn.core.shapes import Shapes
from bisect_nn.core.store import Value
from bisect_nn.core.tolerance import is_float
from bisect_nn.graph.index import Graph

MAX_GENERATED_BYTES = 1 << 30
DEFAULT_LENGTH, DEFAULT_IMAGE_SIDE = 16, 224
_KEEPS_VALUES = {"Cast", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Slice", "Expand"}


def tensor_inside(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The type of the tensor, or of the tensors inside a sequence or an optional."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type


def tensor_type(entry: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    if (declared := tensor_inside(entry.type)).elem_type not in helper.get_all_tensor_dtypes():
        raise UsageError(f"The input {entry.name!r} is not a tensor of a known type, so it cannot be fed.")
    return declared


def dtype_of(entry: onnx.ValueInfoProto) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(tensor_type(entry).elem_type))


def dims_of(entry: onnx.ValueInfoProto) -> list[int | str] | None:
    """A number for each fixed dim and a name, perhaps empty, for each dynamic one. None without a rank."""
    declared = tensor_type(entry)
    if not declared.HasField("shape"):
        return None
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in declared.shape.dim]


def show_dims(dims: list[int | str] | None) -> str:
    return "any shape" if dims is None else f"[{', '.join(str(d) or '?' for d in dims)}]"


def choose_shapes(graph: Graph, known: Shapes) -> tuple[Shapes, tuple[Axis, ...]]:
    """A shape for every input, and the axes that needed a default. Dims of one name get one size."""
    sizes: dict[str, int] = {}
    for name, shape in known.items():
        dims = dims_of(graph.inputs[name]) or []
        sizes |= {d: n for d, n in zip(dims, shape, strict=False) if isinstance(d, str) and d}
    shapes, given, defaulted = dict(known), set(sizes), []
    _add_up_past_and_new(graph, sizes)
    for name in (name for name in graph.inputs if name not in known):
        declared = dims_of(graph.inputs[name])
        if declared is None:
            raise UsageError(
                f"The input {name!r} declares no shape. Give one with {setting('shapes')}, or give {setting('inputs')}."
            )
        shapes[name] = tuple(_size(d, axis, len(declared), sizes) for axis, d in enumerate(declared))
        defaulted += [(name, axis) for axis, d in enumerate(declared) if isinstance(d, str) and d not in given]
    return shapes, tuple(defaulted)


def _add_up_past_and_new(graph: Graph, sizes: dict[str, int]) -> None:
    """A decoder with a cache needs past + new = total. Where the names show that, no run has to find it out."""
    lasts = [dims[-1] for dims in map(dims_of, graph.inputs.values()) if dims and len(dims) == 2]
    names = {d for entry in graph.inputs.values() for d in dims_of(entry) or () if isinstance(d, str) and "+" not in d}
    past, total = ([d for d in names if word in d.lower()] for word in ("past", "total"))
    new = list(set(lasts) - {*past, *total})
    if len(past) == len(total) == len(new) == 1 and past != total:
        sizes.setdefault(total[0], sum(_size(dim, 1, 2, sizes) for dim in (past[0], new[0])))


def _size(dim: int | str, axis: int, rank: int, sizes: dict[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    if dim in sizes:
        return sizes[dim]
    if "+" in dim:  # as in "past_sequence_length + 1"
        terms = [term.strip() for term in dim.split("+")]
        return sum(int(term) if term.isdecimal() else _size(term, axis, rank, sizes) for term in terms)
    if "batch" in dim.lower() or (axis == 0 and rank > 1):
        size = 1
    elif "channel" in dim.lower() and rank == 4:
        size = 3
    else:
        is_image = rank == 4 and not re.search("seq|len|past", dim.lower())
        size = DEFAULT_IMAGE_SIDE if is_image else DEFAULT_LENGTH
    return sizes.setdefault(dim, size) if dim else size


def generate(graph: Graph, shapes: Shapes, names: Sequence[str], seed: int) -> dict[str, Value]:
    return generate_by(graph, Recipe(tuple(names), shapes, (), seed))


def generate_by(graph: Graph, recipe: Recipe) -> dict[str, Value]:
    names, shapes = recipe.names, recipe.shapes
    total = sum(math.prod(shapes[name]) * dtype_of(graph.inputs[name]).itemsize for name in names)
    if total > MAX_GENERATED_BYTES:
        raise UsageError(
            f"Generated inputs would take {total / 2**30:.3g} GiB, and the limit is 1 GiB. "
            f"Give smaller sizes with {setting('shapes')}, or give {setting('inputs')}."
        )
    values: dict[str, Value] = {}
    for name in names:
        rng = np.random.default_rng([recipe.seed, zlib.crc32(name.encode())])
        declared = graph.inputs[name].type
        declared = declared.optional_type.elem_type if declared.HasField("optional_type") else declared
        is_sequence = declared.HasField("sequence_type")
        tensors = [_tensor(graph, name, recipe, rng) for _ in range(3 if is_sequence else 1)]
        values[name] = list(tensors) if is_sequence else tensors[0]
    return values


def _tensor(graph: Graph, name: str, recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    shapes, shape, dtype, hint = recipe.shapes, recipe.shapes[name], dtype_of(graph.inputs[name]), name.lower()
    values: object
    if name in recipe.fills:
        values = _filled(shape, recipe.fills[name], rng)
    elif dtype.kind == "O":
        values = rng.choice(["one", "two", "three"], shape)
    elif "mask" in hint:
        values = np.ones(shape, dtype)
    elif dtype.kind == "b":
        values = rng.integers(0, 2, shape, np.uint8)
    elif is_float(dtype) or dtype.kind == "c":
        # A few lone floats are usually scales or rates, which must be positive.
        is_setting = len(shape) <= 1 and math.prod(shape) <= 3
        values = rng.uniform(0.5, 1, shape) if is_setting else rng.standard_normal(shape, np.float32)
    elif rows := _smallest_table(graph, name):
        values = rng.integers(0, min(rows, 1 << 8 * dtype.itemsize - 1), shape)
    elif "position" in hint and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif "len" in hint and len(shape) <= 1:
        values = np.full(shape, min((s[1] for s in shapes.values() if len(s) > 1), default=1))
    elif dtype.kind in "iu" and dtype.itemsize == 1:
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    else:
        values = rng.integers(1, 3, shape, np.uint8)  # safe as a size or a divisor
    return np.array(values).astype(dtype)


def _filled(shape: tuple[int, ...], fill: Fill, rng: np.random.Generator) -> np.ndarray:
    if isinstance(fill, tuple):
        return np.resize(fill, shape)
    if fill == "counting":
        return np.resize(np.arange(shape[-1] if shape else 1), shape)
    return rng.integers(0, 2, shape) if fill == "bits" else rng.uniform(0, 1, shape)


def show_fill(fill: Fill) -> str:
    if isinstance(fill, tuple):
        return f"only {fill[0]}" if len(fill) == 1 else str(list(fill))
    return {"bits": "0 or 1 at random", "counting": "0, 1, 2 and so on", "fractions": "numbers from 0 to 1"}[fill]


def _smallest_table(graph: Graph, name: str) -> int | None:
    """The number of rows in the smallest table that this input indexes."""
    rows, aliases = [], [name]
    for alias in aliases:
        for node in (graph.nodes[i] for i in graph.consumers.get(alias, ())):
            if node.op_type in _KEEPS_VALUES and node.input[0] == alias:
                aliases.append(node.output[0])
            elif node.op_type in ("Gather", "GatherElements") and node.input[1:2] == [alias]:
                axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
                dims = _table_dims(graph, node.input[0])
                if -len(dims) <= axis < len(dims) and isinstance(size := dims[axis], int):
                    rows.append(size)
    return min(rows, default=None)


def _table_dims(graph: Graph, name: str) -> list[int | str]:
    while name in graph.producer and graph.nodes[graph.producer[name]].op_type in ("DequantizeLinear", "Cast"):
        name = graph.nodes[graph.producer[name]].input[0]
    if (table := graph.literal(name)) is not None:
        return list(table.dims)
    return (dims_of(graph.inputs[name]) or []) if name in graph.inputs else []
