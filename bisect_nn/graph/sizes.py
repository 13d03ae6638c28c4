"""A model's open dims: those that it declares dynamic and `--shapes` does not pin. A sample can be resized in them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from bisect_nn.core.shapes import show_shapes
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.core.tolerance import is_float
from bisect_nn.graph import ops, walk
from bisect_nn.graph.generate import Axis, dims_of, generate
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import NO_NAMES, Sample


@dataclass(frozen=True, order=True)
class Dim:
    label: str  # its name in the model, or INPUT[AXIS] when it has none of its own
    size: int
    axes: tuple[Axis, ...]


def dynamic_dims(graph: Graph, feeds: Mapping[str, LazyValue]) -> list[Dim]:
    named: dict[str, dict[Axis, int]] = defaultdict(dict)
    for name, entry in graph.inputs.items():
        if entry.type.HasField("tensor_type") and isinstance(value := feeds[name], TENSOR):
            for k, (dim, size) in enumerate(zip(dims_of(entry) or [""] * len(value.shape), value.shape, strict=False)):
                if isinstance(dim, str):
                    named[f"{name}[{k}]" if dim in NO_NAMES else dim][name, k] = size
    for label in [label for label, sizes in named.items() if len(set(sizes.values())) > 1]:
        # Some exporters give unrelated dims one name.
        named |= {f"{name}[{k}]": {(name, k): size} for (name, k), size in named.pop(label).items()}
    return [Dim(label, min(sizes.values()), tuple(sizes)) for label, sizes in named.items()]


def open_dims(graph: Graph, sample: Sample) -> list[Dim]:
    return [dim for dim in dynamic_dims(graph, sample.feeds) if sample.pinned.isdisjoint(n for n, _ in dim.axes)]


def pinning_flag(graph: Graph, sample: Sample) -> str:
    """The flag that leaves no dim of this sample open."""
    names = dict.fromkeys(name for dim in dynamic_dims(graph, sample.feeds) for name, _ in dim.axes)
    return "--shapes " + show_shapes({name: fetch_tensor(sample.feeds[name]).shape for name in names})


def declaring(model: onnx.ModelProto, dims: Iterable[Dim]) -> onnx.ModelProto:
    """A copy that declares these sizes, so that a runtime refuses any other."""
    model, sizes = walk.copy_of(model), {}
    inputs = {entry.name: entry.type for entry in model.graph.input}
    for dim in dims:
        sizes[dim.label] = dim.size
        for name, axis in dim.axes:
            declared = inputs[name].tensor_type.shape.dim
            declared.extend([onnx.TensorShapeProto.Dimension()] * (axis + 1 - len(declared)))
            declared[axis].dim_value = dim.size
    for entry in (*model.graph.output, *model.graph.value_info):
        for each in entry.type.tensor_type.shape.dim:
            if each.dim_param in sizes:
                each.dim_value = sizes[each.dim_param]
    return model


def as_shipped(graph: Graph, sample: Sample, others: Sequence[Sample] = ()) -> Graph:
    """With only its open dims left dynamic. One that shares its name with unrelated dims loses the name.

    Dims without a name share one if they are equal in all the `others` too: the model may need them to be.
    """
    dims, still_open = dynamic_dims(graph, sample.feeds), open_dims(graph, sample)
    model = declaring(graph.model, [dim for dim in dims if dim not in still_open])
    inputs = {entry.name: entry.type.tensor_type.shape.dim for entry in model.graph.input}
    for label, (name, axis) in ((dim.label, axis) for dim in still_open for axis in dim.axes):
        inputs[name].extend([onnx.TensorShapeProto.Dimension()] * (axis + 1 - len(inputs[name])))
        if inputs[name][axis].dim_param not in ("", label):
            inputs[name][axis].Clear()
    alike: dict[object, list[onnx.TensorShapeProto.Dimension]] = defaultdict(list)
    for dim in still_open:
        sizes = (dim.size, *(other.dims[dim.label] for other in others if other.dims))
        alike[sizes] += [inputs[name][axis] for name, axis in dim.axes if not inputs[name][axis].dim_param]
    for k, group in enumerate(group for group in alike.values() if len(group) > 1):
        for each in group:
            each.dim_param = f"shared_dim_{k}"
    return graph if model == graph.model else Graph(model, graph.folder, graph.inside)


def cannot_grow(graph: Graph) -> set[str]:
    """The inputs that say where a scatter writes. Repeating their values would leave its result undefined."""
    indices = [node.input[1] for node in graph.nodes if node.op_type in ops.SCATTERS and not ops.reduces(node)]
    return graph.inputs_behind(indices)


def resized(graph: Graph, sample: Sample, sizes: Mapping[Dim, int]) -> Sample:
    """Its own values, cropped or repeated, so that ids, masks and ranges stay valid."""
    feeds, dims = dict(sample.feeds), open_dims(graph, sample)
    new = {axis: size for dim, size in sizes.items() for axis in dim.axes}
    open_axes = {axis for dim in dims for axis in dim.axes}
    for name in {name for name, _ in new}:
        value = fetch_tensor(feeds[name])
        shape = tuple(new.get((name, k), size) for k, size in enumerate(value.shape))
        if not value.size:
            shapes = {key: each.shape for key, each in feeds.items() if isinstance(each, TENSOR)}
            feeds |= generate(graph, shapes | {name: shape}, [name], 0)
            continue
        for axis in reversed(range(value.ndim)):
            value = _along(value, axis, shape[axis], may_roll=(name, value.ndim - 1) in open_axes)
        feeds[name] = value
    for name, held in feeds.items():
        feeds[name] = _with_lengths_followed(name, held, sizes)
    labelled = {dim.label: sizes.get(dim, dim.size) for dim in dims}
    shown = ", ".join(f"{dim.label}={size}" for dim, size in sizes.items() if size != dim.size)
    return replace(sample, feeds=feeds, source=f"{sample.source}, resized to {shown}", recipe=None, dims=labelled)


def _along(value: np.ndarray, axis: int, size: int, may_roll: bool) -> np.ndarray:
    old = value.shape[axis]
    if size <= old:
        head, tail = (value.take(np.arange(start, start + size), axis) for start in (0, old - size))
        is_padding = _is_mask(value) and head.any(axis).sum() < tail.any(axis).sum()
        return tail if is_padding else head
    if value.dtype.kind in "iu" and old > 1 and (np.diff(value, axis=axis) == 1).all():  # positions go on counting
        steps = np.arange(size).reshape([-1 if k == axis else 1 for k in range(value.ndim)])
        return (value.take([0], axis) + steps).astype(value.dtype)
    may_roll = axis < value.ndim - 1 and (may_roll or value.dtype.itemsize == 1 or is_float(value.dtype))
    copies = [_varied(value, k, may_roll) for k in range(-(-size // old))]
    return np.concatenate(copies, axis).take(np.arange(size), axis)


def _varied(value: np.ndarray, turn: int, may_roll: bool) -> np.ndarray:
    """Equal rows would hide a fault that mixes them up."""
    if not turn or value.dtype.kind in "OUS" or _is_mask(value):
        return value
    if is_float(value.dtype) and not np.array_equal(value, np.floor(value), equal_nan=True):
        return (value * (1 - 0.07 * (1 + (turn - 1) % 7))).astype(value.dtype)
    is_counting = value.shape[-1] > 1 and (np.diff(value) == 1).all()
    return np.roll(value, turn, -1) if may_roll and not is_counting else value


def _is_mask(value: np.ndarray) -> bool:
    return value.dtype.kind in "biuf" and bool(((value == 0) | (value == 1)).all())


def _with_lengths_followed(name: str, held: LazyValue, sizes: Mapping[Dim, int]) -> LazyValue:
    """An input that holds the length of each row, or a shape, has to change with that dim."""
    if not isinstance(held, TENSOR) or held.dtype.kind not in "iu" or len(held.shape) > 1 or not held.size:
        return held
    value, is_named = fetch_tensor(held), any(word in name.lower() for word in ("len", "size", "shape"))
    lengths = {dim.size: size for dim, size in sizes.items() if any(k and own != name for own, k in dim.axes)}
    if not is_named or not lengths:
        return held
    longest = min((old for old in lengths if old >= value.max()), default=None)
    limit = lengths[longest] if longest and "len" in name.lower() else value.max()
    return np.array([lengths.get(n, min(n, limit)) for n in value.ravel().tolist()], value.dtype).reshape(value.shape)
