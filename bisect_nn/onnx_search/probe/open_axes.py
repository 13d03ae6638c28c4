"""The axes of inner tensors that follow the model's dynamic dims. A slice keeps them so: a fault may need that."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bisect_nn.backends.abilities import MOST_SHOWN_ELEMENTS
from bisect_nn.backends.spec import Spec
from bisect_nn.core.sample import Sample
from bisect_nn.core.store import TENSOR, LazyValue, fetch, fetch_tensor, identity
from bisect_nn.graph.case import AtAnyShape, Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.sizes import dynamic_dims
from bisect_nn.graph.slicing import SHAPE_OF, declare, showing_shapes, untyped, whole
from bisect_nn.onnx_search.probe.other_sizes import other_sizes
from bisect_nn.workers.runner import Runner


@dataclass(frozen=True)
class OpenAxes:
    names: Mapping[str, Mapping[int, str]] = field(default_factory=dict)  # axes that change alike share a name
    varying: frozenset[str] = frozenset()  # what follows from shapes, and changes with them
    is_strict: bool = False  # a side takes the names for symbols, so they must not meet a frozen size

    def applied_to(self, case: Case) -> Case:
        """Changes a new slice. One that holds a size as a constant fits no other, and is left at its exact sizes."""
        graph = case.model.graph
        if self.varying.isdisjoint(tensor.name for tensor in graph.initializer):
            for entry in (*graph.input, *graph.output):
                dims = entry.type.tensor_type.shape.dim
                for axis, name in self.names.get(entry.name, {}).items() if dims else ():
                    dims[axis].dim_param = name
        elif self.is_strict:
            for entry in (entry for entry in graph.input if entry.name in case.feeds):
                entry.CopyFrom(declare(entry.name, case.feeds[entry.name], entry))
        return case


def find_open_axes(graph: Graph, values: Mapping[str, LazyValue], runner: Runner, spec: Spec) -> OpenAxes:
    """By runs at other sizes, since ONNX's inference loses most dims at the first Reshape."""
    feeds = {name: values[name] for name in graph.inputs}
    others = other_sizes(graph, Sample(feeds, "", ()), runner, spec, most=1)
    computed = graph.producer.keys() - graph.constant
    inner = {name: value for name, value in values.items() if name in computed and isinstance(value, TENSOR)}
    if not others or not inner:
        return OpenAxes()
    sizes = [name for name in inner if name in graph.static and inner[name].size <= MOST_SHOWN_ELEMENTS]
    model = showing_shapes(whole(graph, feeds), inner).model
    model.graph.output.extend(untyped(name) for name in sizes if name not in graph.output_names)
    result = runner.run(spec, AtAnyShape(model, others[0].feeds, graph.folder))
    if result.failure:
        return OpenAxes()
    dims, new = dynamic_dims(graph, feeds), others[0].dims or {}
    labels = {(dim.size, new[dim.label]): dim.label for dim in reversed(dims) if dim.label.isidentifier()}
    names: dict[str, dict[int, str]] = {}
    for name, value in inner.items():
        shape = fetch_tensor(result.outputs[name + SHAPE_OF]).tolist()
        for axis, both in enumerate(zip(value.shape, shape, strict=True) if len(shape) == len(value.shape) else ()):
            if both[0] != both[1]:
                names.setdefault(name, {})[axis] = labels.setdefault(both, f"inner_dim_{len(labels)}")
    changed = {name for name in sizes if identity(fetch(inner[name])) != identity(fetch(result.outputs[name]))}
    return OpenAxes(names, frozenset(changed | (graph.static & names.keys())))
