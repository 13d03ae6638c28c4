"""Which values, sizes and ranks are the same for all inputs, and which dims must be pinned for that.

A recorded value is only what one run gave. It counts as known when it is derived from the weights and the declared
sizes alone. A size that is not known is a formula of other sizes, or else an unknown of its own.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_nn.commands.fix.lengths import AxisSize, Formula, Length, seen
from bisect_nn.commands.fix.size_rules import SHAPE_RULES, VALUE_RULES, Dims, Operands, Underivable, refused_at_zero
from bisect_nn.core.sample import Dim
from bisect_nn.core.scope import raise_if_stopped
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.graph import ops, walk
from bisect_nn.graph.edit import INVALID
from bisect_nn.graph.generate import dims_of
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import declare, empty_like

# A tensor's name, and an axis for its size there, or one of these.
Fact = tuple[str, int]
VALUE, RANK = -1, -2
Pins = frozenset[Dim]
# Inference reads only operands such as shapes, axes and pads.
MOST_OPERAND_ELEMENTS = 256
# The rank of any other op's result follows from the ranks of its operands.
_RANK_MAY_VARY = {"Squeeze", "Unsqueeze", "Reshape", "Expand", "ConstantOfShape", "If", "Loop", "Scan", "Col2Im"}


class Knowledge:
    def __init__(
        self,
        graph: Graph,
        values: Mapping[str, LazyValue],
        dims: Sequence[Dim] = (),
        pinnable: Pins = frozenset(),
        outer: "Knowledge | None" = None,
    ) -> None:
        """`values` holds every tensor of one run. For an opened body, `outer` is of the graph around it."""
        self.graph, self.values, self.dims, self.pinnable, self.outer = graph, values, dims, pinnable, outer
        self._known: dict[Pins, Known] = {}

    @cached_property
    def made_names(self) -> list[str]:
        """The names that may come from an earlier patch."""
        names = [name for node in walk.nested_nodes(self.graph.nodes) for name in (*node.input, *node.output)]
        return [name for name in (*names, *self.graph.initializers) if "/fix" in name]

    @cached_property
    def needed(self) -> set[str]:
        """The tensors that lead to an output. A runtime may skip the others."""
        return set(self.graph.tensors_before(self.graph.outputs))

    def held(self, name: str) -> LazyValue:
        """A tensor's recorded or literal value. None for one that the run did not record."""
        return self.values[name] if name in self.values else self.graph.literal_value(name)

    def pins_for(self, facts: Collection[Fact], spent: Pins = frozenset()) -> Pins | None:
        """Dims that make the facts hold: those that are `spent` already, and no spare one. None when no pin helps."""

        def suffices(pins: Pins) -> bool:
            return all(fact[0] in self.graph.constant or self.under(pins).holds(fact) for fact in facts)

        if suffices(spent):
            return spent
        if not suffices(pins := spent | self.pinnable):
            return None
        for dim in sorted(pins - spent):
            pins = pins - {dim} if suffices(pins - {dim}) else pins
        return pins

    def under(self, pins: Pins) -> "Known":
        if pins not in self._known:
            self._known[pins] = Known(self, pins)
        return self._known[pins]


class Known:
    """What follows, node by node, while these dims are pinned."""

    def __init__(self, knowledge: Knowledge, pins: Pins) -> None:
        self._knowledge, self._graph = knowledge, knowledge.graph
        self._never_zero: set[Length] = set()
        self._derive_all(pins)
        if self._never_zero:  # what a late node refuses also tells of the earlier ones
            self._derive_all(pins)

    def _derive_all(self, pins: Pins) -> None:
        self.values = set(self._graph.constant)  # the recorded value is the only one
        self.formulas: dict[str, np.ndarray] = {}  # the elements of integer tensors that follow from open sizes
        self._dims: dict[str, list[Length]] = {}
        self._start(pins)
        for index, names in enumerate(self._graph.writes):
            raise_if_stopped()
            if index not in self._graph.random and self.values.issuperset(self._graph.reads[index]):
                self.values.update(names)
            else:
                self._derive(index)

    def dims(self, name: str) -> list[Length] | None:
        """A tensor's sizes, as numbers or formulas. None when even the rank may vary."""
        if name not in self.values:
            return self._dims.get(name)
        if (literal := self._graph.literal(name)) is not None:  # a weight may be large, so it is not read
            return list(literal.dims)
        return list(value.shape) if isinstance(value := self._knowledge.held(name), TENSOR) else None

    def holds(self, fact: Fact) -> bool:
        name, axis = fact
        if name in self.values or axis == VALUE:
            return name in self.values
        return name in self._dims and (axis == RANK or not isinstance(self._dims[name][axis], Formula))

    def lengths(self, name: str) -> np.ndarray | None:
        """The elements of a small integer tensor, as numbers or formulas."""
        value = self._small_value(name)
        return value.astype(object) if value is not None and value.dtype.kind in "ib" else self.formulas.get(name)

    def declared_name(self, length: Formula) -> str:
        """What the model calls a size, if that is a dim of an input."""
        size = next(iter(length.unknowns))
        if not isinstance(size, AxisSize) or size.tensor not in self._graph.inputs:
            return ""
        dims = dims_of(self._graph.inputs[size.tensor])
        return str(dims[size.axis]) if dims else ""

    def _small_value(self, name: str) -> np.ndarray | None:
        dims = self.dims(name) if name in self.values else None
        is_small = dims is not None and np.prod(np.array(dims)) <= MOST_OPERAND_ELEMENTS
        return fetch_tensor(self._knowledge.held(name)) if is_small else None

    def _start(self, pins: Pins) -> None:
        knowledge = self._knowledge
        outer = knowledge.outer.under(pins) if knowledge.outer else None
        first_axes = {(name, k): dim.axes[0] for dim in knowledge.dims for name, k in dim.axes}
        pinned = {axis for dim in pins for axis in dim.axes}
        for name, entry in self._graph.inputs.items():
            value = knowledge.values.get(name)
            if outer and knowledge.outer and name in knowledge.outer.graph.consumers:  # the body captures it
                self.values.update({name} & outer.values)
                self._learn(name, outer.dims(name))
            elif outer and isinstance(value, TENSOR):  # a carried value may have another shape in each iteration
                self._learn(name, [None] * len(value.shape))
            elif isinstance(value, TENSOR):
                declared = dims_of(entry) or [""] * len(value.shape)
                self._dims[name] = list(value.shape)
                for k, n in enumerate(value.shape):
                    if isinstance(declared[k], str) and (name, k) not in pinned:
                        tensor, axis = first_axes.get((name, k), (name, k))
                        self._dims[name][k] = Formula.of(AxisSize(tensor, axis, n))

    def _learn(self, name: str, dims: Sequence[Length | None] | None) -> None:
        """Whatever the recorded run contradicts is left unknown."""
        value = self._knowledge.values.get(name)
        if isinstance(value, TENSOR) and dims is not None and len(dims) == len(value.shape):
            self._dims[name] = [
                length if length is not None and seen(length) == n else Formula.of(AxisSize(name, k, n))
                for k, (length, n) in enumerate(zip(dims, value.shape, strict=True))
            ]

    def _derive(self, index: int) -> None:
        node = self._graph.nodes[index]
        op_type = node.op_type if node.domain in ("", "ai.onnx") else ""
        operands, first = Operands(node, self.dims, self.lengths, self._never_zero), self._graph.writes[index][0]
        if op_type == "Reshape" and first in self._knowledge.needed:
            with suppress(Underivable):
                self._never_zero.update(refused_at_zero(operands))
        if op_type in SHAPE_RULES:
            with suppress(Underivable):
                self._learn(first, SHAPE_RULES[op_type](operands))
        if first not in self._dims:
            inferred = self._inferred(index)
            for name in self._graph.writes[index]:
                self._learn(name, inferred[name] if name in inferred else self._of_a_fixed_rank(index, name))
        if op_type in VALUE_RULES and not any(isinstance(n, Formula) for n in self._dims.get(first, ())):
            with suppress(Underivable):
                self._learn_elements(first, np.array(VALUE_RULES[op_type](operands), object))

    def _learn_elements(self, name: str, lengths: np.ndarray) -> None:
        value = self._knowledge.values.get(name)
        if name not in self._dims or not isinstance(value, TENSOR) or value.size != lengths.size:
            return
        if fetch_tensor(value).ravel().tolist() == [seen(length) for length in lengths.flat]:
            if any(isinstance(length, Formula) for length in lengths.flat):
                self.formulas[name] = lengths.reshape(value.shape)
            else:
                self.values.add(name)

    def _of_a_fixed_rank(self, index: int, name: str) -> Dims | None:
        """The model's own `value_info` may be true of one run only, so it counts where nothing else can tell."""
        graph, node, value = self._graph, self._graph.nodes[index], self._knowledge.values.get(name)
        declared = dims_of(graph.declared[name]) if name in graph.declared else None
        is_foreign = not ops.schema_of(node, graph.model) and not graph.function_of(node)
        if declared is not None and (is_foreign or graph.has_body(index)):
            return [n if is_foreign and isinstance(n, int) else None for n in declared]
        may_vary = node.op_type in _RANK_MAY_VARY or graph.function_of(node) is not None
        may_vary = may_vary or (node.op_type.startswith("Reduce") and not self.values.issuperset(node.input[1:]))
        if may_vary or not isinstance(value, TENSOR) or any(self.dims(x) is None for x in graph.reads[index]):
            return None
        return [None] * len(value.shape)

    def _inferred(self, index: int) -> dict[str, Dims]:
        """By ONNX's shape inference on this node alone, with a name for each formula."""
        graph, model = self._graph, empty_like(self._graph)
        model.ir_version = max(model.ir_version, 4)
        model.graph.node.append(graph.nodes[index])
        if graph.has_body(index):
            model.functions.extend(graph.model.functions)
            self._forget_declared_sizes(model.graph.node[0])
        names: dict[Length, str] = {}
        for name in graph.reads[index]:
            literal, dims = graph.literal(name), self.dims(name)
            if (value := self._small_value(name)) is not None:
                model.graph.initializer.append(numpy_helper.from_array(value, name))
            elif literal is not None:
                model.graph.input.append(helper.make_tensor_value_info(name, literal.data_type, literal.dims))
            elif isinstance(held := self._knowledge.held(name), TENSOR):
                labels = [names.setdefault(n, f"#{len(names)}") if isinstance(n, Formula) else n for n in dims or ()]
                shape = None if dims is None else labels
                element = helper.np_dtype_to_tensor_dtype(held.dtype)
                model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
            else:
                model.graph.input.append(declare(name, held, graph.declared.get(name)))
        with suppress(*INVALID):
            model = onnx.shape_inference.infer_shapes(model, data_prop=graph.has_body(index))
        formulas = {label: length for length, label in names.items()}
        return {
            entry.name: [n if isinstance(n, int) else formulas.get(n) for n in found]
            for entry in model.graph.value_info
            if entry.type.HasField("tensor_type") and (found := dims_of(entry)) is not None
        }

    def _forget_declared_sizes(self, node: onnx.NodeProto) -> None:
        if node.op_type == "If" and (condition := self._small_value(node.input[0])) is not None:
            arms = {attribute.name: attribute.g for attribute in node.attribute}
            taken, idle = ("then_branch", "else_branch")[:: 1 if condition.all() else -1]
            arms[idle].CopyFrom(arms[taken])
        for body in (body for inner in walk.nested_nodes([node]) for body in walk.subgraphs(inner)):
            del body.value_info[:]
            for entry in body.output:
                for dim in entry.type.tensor_type.shape.dim:
                    dim.Clear()
