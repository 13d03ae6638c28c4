"""A rewrite is a pattern, a condition and a replacement. A site is one node as a rewrite sees it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper
from onnx_graphsurgeon import Tensor

from bisect_nn.commands.fix.building import Builder, NotApplicable, require
from bisect_nn.commands.fix.known import RANK, VALUE, Fact, Knowledge, Known, Pins
from bisect_nn.commands.fix.lengths import AxisSize, Formula, Length
from bisect_nn.commands.fix.patch import Patch, key_of
from bisect_nn.core.store import TENSOR, fetch_tensor
from bisect_nn.graph import ops, walk

Built: TypeAlias = Tensor | Sequence[Tensor | None]
Condition: TypeAlias = Callable[["Site"], object]
# Runs the node on the side that is right, with this as its first input. Returns its first output.
Evaluate = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Rewrite:
    name: str
    summary: str
    op_types: frozenset[str]  # empty for any op
    condition: Condition  # under which the replacement is the same function, given the site's `facts`
    replacement: Callable[["Site"], Built]
    widens: bool = False  # it computes 16-bit floats in float32, since its steps could overflow where the op does not

    def suits(self, node: onnx.NodeProto) -> bool:
        return not self.op_types or (node.op_type in self.op_types and node.domain in ("", "ai.onnx"))

    def apply(self, site: "Site") -> Patch:
        """The patch that replaces the site's node. Raises NotApplicable."""
        site.widens = self.widens
        require(self.condition(site))
        return site.patch(self.replacement(site))


def always(_: "Site") -> bool:
    return True


def rewrite(
    summary: str, op_types: Iterable[str] | str = (), *, when: Condition, widens: bool = False
) -> Callable[[Callable[["Site"], Built]], Rewrite]:
    """Makes a rewrite, named after the function. A string of op types is split at its spaces."""
    listed = frozenset(op_types.split() if isinstance(op_types, str) else op_types)
    return lambda replacement: Rewrite(replacement.__name__, summary, listed, when, replacement, widens)


class Site(Builder):
    """One node as a rewrite sees it. Asking for a rank, size or value adds to `facts`, which must always hold."""

    def __init__(
        self,
        knowledge: Knowledge,
        index: int,
        spent: Pins = frozenset(),
        evaluate: Evaluate | None = None,
        may_pin: bool = False,
    ) -> None:
        """The dims that are `spent` are pinned already. With `may_pin`, a length is a number wherever it can be."""
        self.knowledge, self.graph, self.index = knowledge, knowledge.graph, index
        self.node = self.graph.nodes[index]
        prefix = f"{key_of(self.node.output)}/fix"
        while any(name.startswith(prefix) for name in knowledge.made_names):
            prefix += "_"
        super().__init__(walk.opset_of(self.graph.model), prefix)
        self.op_type, self.schema = self.node.op_type, ops.schema_of(self.node, self.graph.model)
        self.given = {a.name: _plain(a) for a in self.node.attribute}
        self.facts: set[Fact] = set()
        self.widens = self.has_learnt = self.met_open_size = False
        self._spent, self._evaluate, self._may_pin = spent, evaluate, may_pin
        self._tensors: dict[str, Tensor] = {}
        self._halves: dict[str, np.dtype] = {}  # the true dtypes of the tensors that are shown as float32

    @property
    def known(self) -> Known:
        return self.knowledge.under(self._spent)

    def tensor(self, name: str) -> Tensor:
        """The tensor of this name. There is one object for each, or graphsurgeon prints a warning."""
        if name not in self._tensors:
            found = self._tensors[name] = self._recorded(name)
            if self.widens and found.dtype and found.dtype.name in ("float16", "bfloat16"):
                self._halves[name], found.dtype = found.dtype, np.dtype(np.float32)
        return self._tensors[name]

    def _recorded(self, name: str) -> Tensor:
        literal, value = self.graph.initializers.get(name), self.knowledge.values.get(name)
        if literal is not None:  # a weight may be large, so it is not read
            return gs.Variable(name, helper.tensor_dtype_to_np_dtype(literal.data_type), tuple(literal.dims))
        value = self.knowledge.held(name) if value is None else value
        return gs.Variable(name, value.dtype, value.shape) if isinstance(value, TENSOR) else gs.Variable(name)

    def optional(self, slot: int) -> Tensor | None:
        return self.tensor(self.node.input[slot]) if any(self.node.input[slot : slot + 1]) else None

    def input(self, slot: int = 0) -> Tensor:
        found = self.optional(slot)
        if found is None or found.dtype is None:
            raise NotApplicable
        return found

    @property
    def inputs(self) -> list[Tensor]:
        return [self.input(slot) for slot, name in enumerate(self.node.input) if name]

    @property
    def operands(self) -> list[Tensor | None]:
        """The inputs by slot, with None for an omitted one."""
        return [self.optional(slot) for slot in range(len(self.node.input))]

    def output(self, slot: int = 0) -> Tensor:
        require(any(self.node.output[slot : slot + 1]) and (found := self.tensor(self.node.output[slot])).dtype)
        return found

    def uses(self, slot: int) -> bool:
        return any(name in self.graph.used_writes(self.index) for name in self.node.output[slot : slot + 1])

    def rank(self, tensor: Tensor) -> int:
        self.facts.add((tensor.name, RANK))
        return len(tensor.shape)

    def size(self, tensor: Tensor, axis: int) -> int:
        self.facts.add((tensor.name, axis % self.rank(tensor)))
        return int(tensor.shape[axis])

    def shape(self, tensor: Tensor, start: int = 0) -> list[int]:
        return [self.size(tensor, axis) for axis in range(start, self.rank(tensor))]

    def length(self, tensor: Tensor, axis: int) -> Length:
        """A size as a number or a formula. Unlike `size` it pins no dim: an open size is read at run time."""
        axis %= self.rank(tensor)
        pins = self._spent | self.knowledge.pinnable if self._may_pin else self._spent
        if self.knowledge.under(pins).holds((tensor.name, axis)):
            return self.size(tensor, axis)
        self.met_open_size = True
        return Formula.of(AxisSize(tensor.name, axis, int(tensor.shape[axis])))

    def lengths(self, tensor: Tensor, start: int = 0) -> list[Length]:
        return [self.length(tensor, axis) for axis in range(start, self.rank(tensor))]

    def value(self, tensor: Tensor) -> np.ndarray:
        fact = tensor.name, VALUE
        require(tensor.dtype and self.knowledge.pins_for([fact], self._spent) is not None)
        self.facts.add(fact)
        return fetch_tensor(self.knowledge.held(tensor.name)).astype(tensor.dtype, copy=False)

    def setting(self, name: str, default: Any = None) -> Any:
        """An attribute or its default, or the value of the operand that has this name in later opsets."""
        if name in self.given or self.schema is None:
            return self.given.get(name, default)
        if name in self.schema.attributes and (fallback := self.schema.attributes[name].default_value).name:
            return _plain(fallback)
        slots = [k for k, formal in enumerate(self.schema.inputs) if formal.name == name and self.optional(k)]
        return self.value(self.input(slots[0])).tolist() if slots else default

    def axis_of(self, tensor: Tensor) -> int:
        """The setting `axis`, counted from the front of this tensor."""
        return self.setting("axis") % self.rank(tensor)

    def evaluate(self, first: np.ndarray) -> np.ndarray:
        if self._evaluate is None:
            raise NotApplicable
        self.has_learnt = True
        return self._evaluate(first)

    def again(self, *inputs: Tensor | None, **changes: Any) -> list[Tensor]:
        """The same op with these inputs, or with its own. A setting of None is left out."""
        require(self.schema and not self.node.domain.removeprefix("ai.onnx") and not walk.subgraphs(self.node))
        assert self.schema is not None
        operands = list(inputs or self.operands)
        for slot, formal in enumerate(self.schema.inputs[: len(operands)]):
            operands[slot] = None if formal.name in changes else operands[slot]
        settings = {name: value for name, value in self.given.items() if value != []} | changes
        outputs = self.several(self.op_type, len(self.node.output), *operands, **settings)
        for new, name in zip(outputs, self.node.output, strict=True):
            new.dtype = self.tensor(name).dtype
        return outputs

    def patch(self, built: Built) -> Patch:
        """The patch in which `built` writes the node's outputs. Its last node takes over the name and metadata."""
        results = [built] if isinstance(built, Tensor) else list(built)
        require(all(k < len(results) and results[k] for k in range(len(self.node.output)) if self.uses(k)))
        self._export()
        made, names = {name for node in self._nodes for name in node.output}, {}
        for name, result in zip(self.node.output, results, strict=False):
            if name and result is not None:
                if self.tensor(name).name in self._halves:
                    result = self.cast(result, self._halves[name])
                elif isinstance(result, gs.Constant) and self.opset >= 9:  # before that, Constant held floats only
                    result = self.op("Constant", value=result)
                elif result.name not in made or result.name in names:
                    result = self.op("Identity", result)
                names[result.name] = name
        self._export()
        wide = {name: self.fresh() for name in walk.reads(self.node) if name in self._halves}
        renamed = names | wide
        for node in walk.nested_nodes(self._nodes):
            node.input[:], node.output[:] = ([renamed.get(x, x) for x in xs] for xs in (node.input, node.output))
        casts = [helper.make_node("Cast", [old], [new], new, to=onnx.TensorProto.FLOAT) for old, new in wide.items()]
        nodes = walk.needed_nodes(casts + self._nodes, names.values())
        nodes[-1].name, nodes[-1].doc_string = self.node.name, self.node.doc_string
        nodes[-1].metadata_props.extend(self.node.metadata_props)
        require(len(nodes) > 1 or _meaning(nodes[0]) != _meaning(self.node))
        read = {name for node in nodes for name in walk.reads(node)}
        return Patch(key_of(self.node.output), tuple(nodes), tuple(t for n, t in self._constants.items() if n in read))


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _meaning(node: onnx.NodeProto) -> object:
    return node.op_type, list(node.input), list(node.output), {a.name: _plain(a) for a in node.attribute}
