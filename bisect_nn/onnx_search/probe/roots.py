"""An error often surfaces far below its root: the first node at which an importer parts from the recording."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from bisect_nn.backends.abilities import MOST_SHOWN_ELEMENTS, View
from bisect_nn.backends.spec import Spec
from bisect_nn.core.results import Failure
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.graph.slicing import cut
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.workers.runner import Runner

# Fingerprints hold these words.
LOST_SHAPE, LOST_VALUE = "loses its shape", "loses its value"
RUN_TIME_SHAPE = "has a run-time shape"  # it depends on the data, so no importer can know it


@dataclass(frozen=True)
class Root:
    node: int
    op_type: str
    loss: str

    @property
    def bug(self) -> tuple[str, str]:
        """Equal for the places of one bug, whatever fails below them."""
        return self.op_type, self.loss


@dataclass(frozen=True)
class ImportTrace:
    graph: Graph
    values: Mapping[str, LazyValue]
    views: Mapping[str, View]
    errors: Mapping[int, Failure]  # in graph order
    last: int
    is_symbolic: bool = False  # the importer then rightly lacks sizes, and all that follows from them
    _losses: dict[str, str | None] = field(default_factory=dict, init=False, repr=False)

    @property
    def raising(self) -> int:
        """For a minimal set that fails. When the import went well, a later stage failed on the last node."""
        return next(iter(self.errors), self.last)

    def loss(self, name: str) -> str | None:
        """How the importer's view of a tensor parts from the recording."""
        if name not in self._losses:
            self._losses[name] = self._find_loss(name)
        return self._losses[name]

    def _find_loss(self, name: str) -> str | None:
        view, value = self.views.get(name), self.values.get(name)
        if view is None or not isinstance(value, TENSOR) or view.form == "sequence":
            return None
        if view.dtype not in (None, value.dtype.name):
            return "gets a wrong dtype"
        if view.shape is None:
            return LOST_SHAPE
        if len(view.shape) != len(value.shape) or any(
            n not in (None, m) for n, m in zip(view.shape, value.shape, strict=True)
        ):
            return "gets a wrong shape"
        if None in view.shape and not self.is_symbolic:
            return LOST_SHAPE
        if view.value is not None and not np.allclose(
            view.value, fetch_tensor(value).astype(np.float64).ravel(), 1e-2, equal_nan=True
        ):
            return "gets a wrong value"
        is_needed = name in self.graph.static and value.size <= MOST_SHOWN_ELEMENTS and not self.is_symbolic
        return LOST_VALUE if is_needed and not view.knows_value else None

    def unusual_form(self, name: str) -> str | None:
        """Such as a shape or a scalar. A slice would feed an ordinary tensor in its place."""
        view = self.views.get(name)
        return view.form if view and view.form not in ("tensor", "constant", "sequence") else None

    def unusual_inputs(self, node: int) -> tuple[tuple[int, str], ...]:
        forms = ((slot, self.unusual_form(name)) for slot, name in enumerate(self.graph.nodes[node].input))
        return tuple((slot, form) for slot, form in forms if form)

    def roots(self, node: int) -> list[Root]:
        """Where the losses in what this node reads began, in graph order."""
        first = (i for i in self._above([node], lossy=True) if i != node and not self._parents(i, lossy=True))
        return [self._root(i) for i in sorted(first)]

    def first_wrong(self) -> Root | None:
        """The first node whose result the importer has wrong, rather than lost."""
        wrong = (self.graph.producer[n] for n in self.views if self.loss(n) not in (None, LOST_SHAPE, LOST_VALUE))
        return next(map(self._root, wrong), None)

    def chain(self, node: int) -> Nodes:
        """With every node above it whose result a slice would hold in another way."""
        return tuple(sorted(self._above([node], lossy=True, unusual=True)))

    def path(self, root: int, node: int) -> Nodes:
        """The shortest way from the root to the node, with what makes the operands of both unusual."""
        child, way = self._above([node], lossy=True), [root]
        while way[-1] != node:
            way.append(child[way[-1]])
        return tuple(sorted({*way, *self._above([root, node], unusual=True)}))

    def _parents(self, node: int, lossy: bool = False, unusual: bool = False) -> list[int]:
        names = (n for n in self.graph.reads[node] if (lossy and self.loss(n)) or (unusual and self.unusual_form(n)))
        return [self.graph.producer[name] for name in names]

    def _above(self, nodes: list[int], lossy: bool = False, unusual: bool = False) -> dict[int, int]:
        """These nodes and their ancestors by such tensors, each with the child that it was first reached from."""
        queue, child = list(nodes), {node: node for node in nodes}
        for node in queue:
            for parent in self._parents(node, lossy, unusual):
                if parent not in child:
                    child[parent] = node
                    queue.append(parent)
        return child

    def _root(self, node: int) -> Root:
        name, loss = next((name, loss) for name in self.graph.writes[node] if (loss := self.loss(name)))
        is_unknowable = loss == LOST_SHAPE and not self._has_static_shape(node, name)
        return Root(node, self.graph.nodes[node].op_type, RUN_TIME_SHAPE if is_unknowable else loss)

    def _has_static_shape(self, node: int, name: str) -> bool:
        if name in self.graph.static:
            return True
        fed = set(self.graph.reads[node]) - self.graph.static
        alone = cut(self.graph, [node], self.values, [name], fed, typed_outputs=False).model
        inferred = onnx.shape_inference.infer_shapes(alone).graph.output[0].type.tensor_type
        return inferred.HasField("shape") and all(dim.HasField("dim_value") for dim in inferred.shape.dim)


def follow_import(
    graph: Graph, nodes: Iterable[int], recording: Recording, runner: Runner, spec: Spec
) -> ImportTrace | None:
    """Of the slice of `nodes`. None when this side's importer cannot be followed."""
    inside, values = sorted(nodes), recording.values
    recorded = {name: values[name] for i in inside for name in graph.writes[i] if name in values}
    followed = runner.follow_import(spec, recording.slice(graph, inside), recorded, graph.static & recorded.keys())
    if followed is None:
        return None
    views, errors = followed
    known = {graph.producer[name]: failure for name, failure in errors.items() if name in graph.producer}
    shown = {name: view for name, view in views.items() if name in recorded}
    return ImportTrace(graph, values, shown, known, inside[-1], spec.is_symbolic)
