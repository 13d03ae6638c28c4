"""Builds new nodes in a graphsurgeon graph, in the forms that the model's opset has."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import defs, helper
from onnx_graphsurgeon import Tensor

from bisect_nn.commands.fix.lengths import AxisSize, Element, Formula, Length, Unknown
from bisect_nn.commands.fix.patch import key_of
from bisect_nn.graph import walk

# In a new constant. It is checked before a broadcast view is copied.
MOST_ELEMENTS = 1 << 24
_GIVE_BOOL = {"Less", "Greater", "Equal", "IsNaN", "Not", "And", "Or"}
_GIVE_INT64 = {"Shape", "ArgMax", "ArgMin"}
_PLAIN_CONSTANTS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
_ON_POSITIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: np.sign(a) * (np.abs(a) // b),
    "Less": np.less,
    "Greater": np.greater,
    "And": np.logical_and,
    "Where": np.where,
}


class NotApplicable(Exception):
    """The rewrite has nothing to offer for this node."""


def require(condition: object) -> None:
    if not condition:
        raise NotApplicable


class Builder:
    def __init__(self, opset: int, prefix: str) -> None:
        """Every new name starts with `prefix`."""
        self.opset, self._prefix = opset, prefix
        self._building = gs.Graph(opset=opset)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._counted: dict[Length | Unknown, Tensor] = {}
        self._serial = itertools.count()

    def tensor(self, name: str) -> Tensor:
        """The model's own tensor of this name."""
        raise NotImplementedError

    def fresh(self) -> str:
        return f"{self._prefix}{next(self._serial)}"

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        require(np.size(value) <= MOST_ELEMENTS)
        return gs.Constant(self.fresh(), np.array(value, dtype, order="C"))

    def op(self, op_type: str, *inputs: Any, **settings: Any) -> Tensor:
        """Add a node. A number takes the dtype of the tensor beside it. A setting takes the opset's form."""
        return self.several(op_type, 1, *inputs, **settings)[0]

    def several(self, op_type: str, count: int, *inputs: Any, **settings: Any) -> list[Tensor]:
        try:
            schema = defs.get_schema(op_type, self.opset)
        except defs.SchemaError:
            raise NotApplicable from None
        tensors = [x for x in inputs[op_type == "Where" :] if isinstance(x, Tensor)]
        dtype = tensors[0].dtype if tensors else None
        operands = {k: self._operand(x, dtype) for k, x in enumerate(inputs) if x is not None}
        formals, attributes = [formal.name for formal in schema.inputs], {}
        for name, value in settings.items():
            if value is not None and name in schema.attributes:
                require(not has_formula(value))
                attributes[name] = value.tolist() if isinstance(value, np.ndarray) else value
            elif value is not None:
                require(name in formals)
                operands[formals.index(name)] = value if isinstance(value, Tensor) else self._setting(value)
        dtype = dtype or next((x.dtype for k, x in operands.items() if k or op_type != "Where"), None)
        dtype = np.dtype(bool) if op_type in _GIVE_BOOL else np.dtype(np.int64) if op_type in _GIVE_INT64 else dtype
        outputs = [gs.Variable(self.fresh(), dtype) for _ in range(count)]
        listed = [operands.get(k) or gs.Variable.empty() for k in range(max(operands, default=-1) + 1)]
        self._building.nodes.append(gs.Node(op_type, outputs[0].name, attributes, listed, outputs))
        return outputs

    def _operand(self, value: Any, dtype: Any) -> Tensor:
        if isinstance(value, Formula):
            return self.numbers(np.array(value, object), dtype or np.int64)
        return value if isinstance(value, Tensor) else self.constant(value, getattr(value, "dtype", dtype))

    def _setting(self, value: Any) -> Tensor:
        if has_formula(value):
            return self.sizes(value)
        array = np.asarray(value)
        return self.constant(array, np.float32 if array.dtype.kind == "f" and array.size else np.int64)

    def cast(self, tensor: Tensor | np.ndarray, dtype: Any) -> Tensor:
        result = self.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        result.dtype = np.dtype(dtype)
        return result

    def reshape(self, tensor: Tensor | np.ndarray, shape: Sequence[Length]) -> Tensor:
        """Add a Reshape. A plain 0 copies a dim. A formula that comes to 0 is a size, where the opset allows."""
        is_literal = self.opset >= 14 and has_formula(shape) and not {0, -1} & set(shape)
        return self.op("Reshape", tensor, shape=list(shape), allowzero=1 if is_literal else None)

    def take(self, tensor: Tensor, indices: Tensor | np.ndarray, axis: int) -> Tensor:
        picks = indices if isinstance(indices, Tensor) else np.asarray(indices, np.int64)
        return self.op("Gather", tensor, picks, axis=axis)

    def along(self, values: Any, axis: int, rank: int) -> Any:
        """A vector, shaped to broadcast along one axis."""
        after = rank - 1 - axis % rank
        if isinstance(values, Tensor):
            return self.op("Unsqueeze", values, axes=list(range(1, after + 1))) if after else values
        return np.reshape(values, [math.prod(np.shape(values))] + [1] * after)

    # Sizes that are known only at run time. They are worked out one by one, from single dims, since compilers
    # follow that form. They lose track of arithmetic on a whole shape, and of the length of a Range.

    def sizes(self, lengths: Sequence[Length]) -> Tensor:
        """The lengths as a vector, for an operand that is a shape."""
        pieces = [
            self.op("Unsqueeze", self._count(n), axes=[0]) if isinstance(n, Formula) else self.constant([n], np.int64)
            for n in lengths
        ]
        return self.op("Concat", *pieces, axis=0) if pieces[1:] else pieces[0]

    def numbers(self, lengths: np.ndarray, dtype: Any) -> Tensor:
        """The lengths as data. After a Cast, a compiler takes sizes for a tensor like any other."""
        flat = self.cast(self.sizes(lengths.ravel().tolist()), dtype)
        return flat if lengths.ndim == 1 else self.reshape(flat, lengths.shape)

    def positions(self, count: Length) -> Any:
        """The positions 0, 1, and so on. An array, when their number is known now."""
        if not isinstance(count, Formula):
            return np.arange(count)
        ones = self.op("ConstantOfShape", self.sizes([count]), value=self.constant([1], np.int64))
        return self.op("CumSum", ones, np.array(0), exclusive=1)

    def compute(self, op_type: str, *operands: Any) -> Any:
        """Arithmetic on positions. An array, unless an operand is known only at run time."""
        is_late = any(isinstance(x, Tensor | Formula) for x in operands)
        return self.op(op_type, *operands) if is_late else _ON_POSITIONS[op_type](*operands)

    def _count(self, length: Length | Unknown) -> Tensor:
        if length not in self._counted:
            self._counted[length] = self._newly_counted(length)
        return self._counted[length]

    def _newly_counted(self, length: Length | Unknown) -> Tensor:
        if isinstance(length, int | np.integer):
            return self.constant(length, np.int64)
        if isinstance(length, AxisSize):
            return self.take(self.op("Shape", self.tensor(length.tensor)), np.array(length.axis), 0)
        if isinstance(length, Element):
            return self.take(self.tensor(length.tensor), np.array(length.position), 0)
        if not isinstance(length, Formula):
            return self.op("Div", self._count(length.top), self._count(length.bottom))
        terms = (factors if factors and n == 1 else (*factors, n) for factors, n in length.terms)
        return self.chain("Add", [self.chain("Mul", [*map(self._count, term)]) for term in terms])

    def chain(self, op_type: str, operands: Sequence[Tensor]) -> Tensor:
        return reduce(lambda a, b: self.op(op_type, a, b), operands)

    def splice(self, body: onnx.GraphProto, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Copy in a graph's nodes under new names. They stay protos, since graphsurgeon would lose captures."""
        self._export()
        for tensor in inputs:
            if isinstance(tensor, gs.Constant):
                self._constants[tensor.name] = onnx.numpy_helper.from_array(tensor.values, tensor.name)
        names = {entry.name: tensor.name for entry, tensor in zip(body.input, inputs, strict=True)}
        copy = onnx.GraphProto(node=body.node, initializer=body.initializer, output=body.output)
        self._rename(copy, names)
        self._nodes += copy.node
        self._constants |= {tensor.name: tensor for tensor in copy.initializer}
        return [gs.Variable(entry.name) for entry in copy.output]

    def _rename(self, body: onnx.GraphProto, outer: dict[str, str]) -> None:
        own = [*(e.name for e in (*body.input, *body.initializer)), *(x for n in body.node for x in n.output if x)]
        names = outer | {name: self.fresh() for name in own}
        for entry in (*body.input, *body.initializer, *body.output, *body.value_info):
            entry.name = names.get(entry.name, entry.name)
        for node in body.node:
            node.input[:], node.output[:] = ([names.get(x, x) for x in xs] for xs in (node.input, node.output))
            node.name = key_of(node.output)
            if node.op_type == "Constant" and node.attribute[0].name in _PLAIN_CONSTANTS:  # few importers take these
                plain = node.attribute.pop()
                value = np.array(helper.get_attribute_value(plain), _PLAIN_CONSTANTS[plain.name])
                node.attribute.append(helper.make_attribute("value", onnx.numpy_helper.from_array(value)))
            for inner in walk.subgraphs(node):
                self._rename(inner, names)

    def _export(self) -> None:
        exported = gs.export_onnx(self._building, do_type_check=False).graph
        self._nodes += exported.node
        self._constants |= {tensor.name: tensor for tensor in exported.initializer}
        self._building = gs.Graph(opset=self.opset)


def has_formula(value: Any) -> bool:
    return any(isinstance(item, Formula) for item in (value if isinstance(value, list | tuple) else [value]))
