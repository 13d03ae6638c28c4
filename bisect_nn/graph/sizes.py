"""A model's open dims: those that it declares dynamic and `--shapes` does not pin."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import onnx

from bisect_nn.core.interface import setting
from bisect_nn.core.sample import Axis, Dim, Sample
from bisect_nn.core.shapes import show_shapes
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.graph import ops, walk
from bisect_nn.graph.generate import dims_of
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import NO_NAMES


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
    return setting("shapes", show_shapes({name: fetch_tensor(sample.feeds[name]).shape for name in names}))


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
