"""Which values and sizes are the same for all input data, and which dims must be pinned for that.

A recorded value is only what one run gave. It counts as known when ONNX's shape inference, with constants folded
as they appear, derives it from the weights and the declared sizes alone.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
from onnx import numpy_helper

from bisect_nn.graph import ops, walk
from bisect_nn.graph.edit import INVALID
from bisect_nn.graph.generate import dims_of
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import declare
from bisect_nn.scope import raise_if_stopped
from bisect_nn.tensors.store import TENSOR, Held, fetch_tensor
from bisect_nn.workflows.fix.dims import Dim, pinned

# A tensor's name, and an axis for its size there, or None for its value.
Fact = tuple[str, int | None]
Pins = frozenset[Dim]
# Inference reads only operands such as shapes, axes and pads.
MOST_OPERAND_ELEMENTS = 256


@dataclass(frozen=True)
class Known:
    values: set[str]
    sizes: dict[str, list[int | None]]

    def size(self, name: str, axis: int) -> int | None:
        return self.sizes[name][axis] if name in self.sizes else None

    def holds(self, fact: Fact) -> bool:
        name, axis = fact
        return name in self.values or (axis is not None and self.size(name, axis) is not None)


class Knowledge:
    def __init__(self, graph: Graph, values: Mapping[str, Held], dims: Sequence[Dim]) -> None:
        """`values` holds every tensor of one run, and `dims` are those that may be pinned."""
        self.graph, self.values, self.dims = graph, values, dims
        self._known: dict[Pins, Known] = {}

    @cached_property
    def made_names(self) -> list[str]:
        """The names that may come from an earlier patch."""
        names = [name for node in walk.nested_nodes(self.graph.nodes) for name in (*node.input, *node.output)]
        return [name for name in (*names, *self.graph.initializers) if "/fix" in name]

    def held(self, name: str) -> Held:
        """None for a tensor that the run did not record."""
        return self.values[name] if name in self.values else self.graph.literal_value(name)

    def pins_for(self, facts: Collection[Fact], spent: Pins = frozenset()) -> Pins | None:
        """Dims that make the facts hold, none of them spare. None when a fact depends on the data.

        Dims that are `spent` are pinned already, so the others are the first to be let go.
        """
        facts = [fact for fact in facts if fact[0] not in self.graph.constant]
        if any(axis is None and name not in self.graph.static for name, axis in facts):
            return None

        def suffices(pins: Pins) -> bool:
            return all(self.under(pins).holds(fact) for fact in facts)

        if suffices(frozenset()):
            return frozenset()
        if not suffices(pins := frozenset(self.dims)):
            return None
        for dim in sorted(self.dims, key=lambda dim: dim in spent):
            pins = pins - {dim} if suffices(pins - {dim}) else pins
        return pins

    def under(self, pins: Pins) -> Known:
        if pins not in self._known:
            self._known[pins] = self._derive(pins)
        return self._known[pins]

    def _derive(self, pins: Pins) -> Known:
        graph = self.graph
        header = onnx.ModelProto(ir_version=max(4, graph.model.ir_version), opset_import=graph.model.opset_import)
        header.graph.input.extend(graph.inputs.values())
        header.functions.extend(graph.model.functions)
        header, values = pinned(header, pins), set(graph.constant)
        while True:
            raise_if_stopped()
            pending = [i for i, names in enumerate(graph.writes) if not values.issuperset(names)]
            known, before = Known(values, self._infer(header, pending, values)), len(values)
            for i in pending:
                if self._follows(i, known):
                    values.update(graph.writes[i])
            if len(values) == before:
                return known

    def _infer(self, header: onnx.ModelProto, nodes: list[int], known: set[str]) -> dict[str, list[int | None]]:
        """The model's own `value_info` may be stale, or true of one run, so it counts only for ops with no schema."""
        graph, model = self.graph, onnx.ModelProto()
        model.CopyFrom(header)
        model.graph.node.extend(graph.nodes[i] for i in nodes)
        for name in dict.fromkeys(name for i in nodes for name in graph.reads[i] if name in known):
            if (literal := graph.initializers.get(name)) is not None:
                model.graph.initializer.append(literal)
            elif isinstance(value := self.held(name), TENSOR) and value.size <= MOST_OPERAND_ELEMENTS:
                model.graph.initializer.append(numpy_helper.from_array(fetch_tensor(value), name))
            elif value is not None:
                model.graph.input.append(declare(name, value))
        foreign = (i for i in nodes if graph.nodes[i].domain and not ops.schema_of(graph.nodes[i], model))
        model.graph.value_info.extend(
            graph.declared[n] for i in foreign for n in graph.writes[i] if n in graph.declared
        )
        with suppress(*INVALID):
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        sizes = {}
        for entry in (*model.graph.input, *model.graph.value_info):
            seen = self.values.get(entry.name)
            dims = dims_of(entry) if entry.type.tensor_type.elem_type else None
            if isinstance(seen, TENSOR) and dims is not None and len(dims) == len(seen.shape):
                sizes[entry.name] = [n if d == n else None for d, n in zip(dims, seen.shape, strict=True)]
        return sizes

    def _follows(self, index: int, known: Known) -> bool:
        graph, node = self.graph, self.graph.nodes[index]
        if index in graph.random:
            return False
        if known.values.issuperset(graph.reads[index]):
            return True
        axes = self._axes_read(node, known)
        return axes is not None and all(known.holds((axes[0], int(axis))) for axis in axes[1].flat)

    def _axes_read(self, node: onnx.NodeProto, known: Known) -> tuple[str, np.ndarray] | None:
        """For a Shape or Size, or a pick from a Shape: the tensor, and the axes whose sizes make the result."""
        if node.domain not in ("", "ai.onnx") or not node.input:
            return None
        source = node.input[0]
        if node.op_type in ops.READS_SHAPE_ONLY and isinstance(value := self.values.get(source), TENSOR):
            limits = {attribute.name: attribute.i for attribute in node.attribute}
            return source, np.arange(len(value.shape))[limits.get("start") : limits.get("end")]
        parent = self.graph.nodes[self.graph.producer[source]] if source in self.graph.producer else None
        if node.op_type not in ("Gather", "Slice") or parent is None or parent.op_type != "Shape":
            return None
        whole, operands = self._axes_read(parent, known), [name for name in node.input[1:] if name]
        if whole is None or not known.values.issuperset(operands):
            return None
        picks = [fetch_tensor(self.held(name)) for name in operands]
        if node.op_type == "Gather":
            return whole[0], np.asarray(whole[1][picks[0]])
        is_plain = len(picks) >= 2 and (len(node.input) < 5 or not node.input[4] or picks[-1][0] == 1)
        return (whole[0], whole[1][picks[0][0] : picks[1][0]]) if is_plain else None
