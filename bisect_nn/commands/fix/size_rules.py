"""What the ops of shape arithmetic make of lengths. ONNX's own inference has names for sizes, but no sums of them."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bisect_nn.commands.fix.lengths import Formula, Length, exact_quotient, least, product, quotient, seen

Dims = list[Length | None]  # None where the rule cannot tell
# Exporters write such a number for "to the end".
ENDLESS = 2**31 - 1


class Underivable(Exception):
    """An operand is not known, or the answer is no polynomial."""


@dataclass(frozen=True)
class Operands:
    node: onnx.NodeProto
    dims_of: Callable[[str], list[Length] | None]
    lengths_of: Callable[[str], np.ndarray | None]  # an integer tensor's values, as an array of objects
    never_zero: Collection[Length]  # or the model would not run

    def dims(self, slot: int = 0) -> list[Length]:
        return _or_underivable(self.dims_of(self.node.input[slot]))

    def value(self, slot: int = 0) -> np.ndarray:
        return _or_underivable(self.lengths_of(self.node.input[slot]))

    @property
    def values(self) -> list[np.ndarray]:
        return [self.value(slot) for slot in range(len(self.node.input))]

    def setting(self, name: str, slot: int | None = None, default: Any = None) -> Any:
        """An attribute, or the operand that took its place in later opsets."""
        if slot is not None and any(self.node.input[slot : slot + 1]):
            return self.value(slot).tolist()
        return next((helper.get_attribute_value(a) for a in self.node.attribute if a.name == name), default)

    def windows(self) -> list[tuple[int, Length, Length, int]]:
        """Each axis of a Slice, with its start, end and step."""
        starts, ends = self.setting("starts", 1), self.setting("ends", 2)
        axes, steps = self.setting("axes", 3, range(len(starts))), self.setting("steps", 4, [1] * len(starts))
        return list(zip(_numbers(axes), starts, ends, _numbers(steps), strict=True))


def _or_underivable(found: Any) -> Any:
    if found is None:
        raise Underivable
    return found


def _numbers(lengths: Any) -> Any:
    if any(isinstance(length, Formula) for length in np.ravel(np.array(lengths, object))):
        raise Underivable
    return lengths


def _each(function: Callable[..., Any]) -> Callable[[Operands], Any]:
    return lambda x: np.frompyfunc(function, len(x.node.input), 1)(*x.values)


def _is_less(a: Length, b: Length) -> bool:
    return _or_underivable(True if least(b - a) > 0 else False if least(a - b) >= 0 else None)


def _is_equal(a: Length, b: Length) -> bool:
    return _or_underivable(True if a == b else False if max(least(a - b), least(b - a)) > 0 else None)


def _sliced(x: Operands) -> np.ndarray:
    value = x.value()
    for axis, start, end, step in _numbers(x.windows()):
        start = max(start, -value.shape[axis])  # Python clamps a backward start in another way
        value = value.take(np.arange(value.shape[axis])[start:end:step], axis)
    return value


def _cast(x: Operands) -> np.ndarray:
    return _or_underivable(x.value() if x.setting("to") in (onnx.TensorProto.INT64, onnx.TensorProto.INT32) else None)


def _product(x: Operands) -> Length:
    is_whole = x.value().ndim == 1 and not x.setting("noop_with_empty_axes")
    return _or_underivable(product(x.value()) if is_whole else None)


# The elements of the first output. They are given its recorded shape, which is known to be fixed.
VALUE_RULES: dict[str, Callable[[Operands], Any]] = {
    "Shape": lambda x: x.dims()[x.setting("start") : x.setting("end")],
    "Size": lambda x: product(x.dims()),
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"), Operands.value),
    "Cast": _cast,
    "Concat": lambda x: np.concatenate(x.values, x.setting("axis")),
    "Gather": lambda x: x.value().take(_numbers(x.value(1)).astype(int), x.setting("axis", default=0)),
    "Slice": _sliced,
    "Transpose": lambda x: x.value().transpose(x.setting("perm")),
    "Add": _each(operator.add),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Neg": _each(operator.neg),
    "Div": _each(quotient),
    "ReduceProd": _product,
    "Equal": _each(_is_equal),
    "Less": _each(_is_less),
    "Greater": _each(lambda a, b: _is_less(b, a)),
    "Where": _each(lambda condition, a, b: a if condition else b),
}


def _reshaped(x: Operands) -> Dims:
    target, copies = x.setting("shape", 1), not x.setting("allowzero")
    target = [x.dims()[k] if n == 0 and copies else n for k, n in enumerate(target)]
    source = x.dims_of(x.node.input[0])
    # A formula that can be negative may mean "the rest" at some size, and one that can be 0 may copy a dim.
    dims = [None if least(n) < 0 or (copies and _may_copy(x, target, k)) else n for k, n in enumerate(target)]
    if source is not None and -1 in target and dims.count(None) == 1:
        dims[target.index(-1)] = exact_quotient(product(source), product(n for n in target if n != -1))
    return dims


def _may_copy(x: Operands, target: list[Length], k: int) -> bool:
    """Whether `target[k]` can be 0 while the source's dim is not, in a model that then still runs."""
    if least(n := target[k]) != 0 or n in x.never_zero:
        return False
    if (source := x.dims_of(x.node.input[0])) is None:
        return True
    if k >= len(source) or n == source[k] or exact_quotient(source[k], n) is not None:
        return False
    is_empty_then = exact_quotient(product(source), n) is not None
    return not is_empty_then or any(least(other) <= 0 for other in target[:k] + target[k + 1 :])


def refused_at_zero(x: Operands) -> list[Length]:
    """The open sizes of a Reshape that stand where a 0 would have no dim to copy."""
    beyond = [] if x.setting("allowzero") else x.setting("shape", 1)[len(x.dims()) :]
    return [n for n in beyond if isinstance(n, Formula)]


def broadcast(a: Sequence[Length], b: Sequence[Length]) -> Dims:
    def joined(m: Length, n: Length) -> Length | None:
        fixed = [k for k in (m, n) if not isinstance(k, Formula) and k != 1]
        return m if n in (1, m) else n if m == 1 else fixed[0] if fixed else None

    rank = max(len(a), len(b))
    return [joined(m, n) for m, n in zip([1] * (rank - len(a)) + [*a], [1] * (rank - len(b)) + [*b], strict=True)]


def _concat_dims(x: Operands) -> Dims:
    columns = list(zip(*map(x.dims, range(len(x.node.input))), strict=True))
    axis = x.setting("axis") % len(columns)
    return [sum(c) if k == axis else min(c, key=lambda n: isinstance(n, Formula)) for k, c in enumerate(columns)]


def range_length(start: Length, limit: Length, delta: Length) -> Length | None:
    if isinstance(delta, Formula) or least(distance := (limit - start) * (1 if delta > 0 else -1)) < 0:
        return None
    return quotient(distance + abs(delta) - 1, abs(delta))


def slice_position(index: Length, size: Length) -> Length | None:
    """Where a forward Slice starts or ends, when no size makes it clamp."""
    if not isinstance(index, Formula) and abs(index) >= ENDLESS:
        return size if index > 0 else 0
    position = index if least(index) >= 0 else size + index if least(-index) > 0 else None
    return position if position is not None and min(least(position), least(size - position)) >= 0 else None


def _slice_dims(x: Operands) -> Dims:
    dims: Dims = [*x.dims()]
    for axis, start, end, step in x.windows():
        size = x.dims()[axis]
        if not any(isinstance(n, Formula) for n in (size, start, end)):
            dims[axis] = len(range(seen(size))[max(seen(start), -seen(size)) : seen(end) : step])
        else:
            first, last = slice_position(start, size), slice_position(end, size)
            dims[axis] = None if step < 0 or first is None or last is None else range_length(first, last, step)
    return dims


def _flattened(x: Operands) -> Dims:
    axis = x.setting("axis", default=1)
    return [product(x.dims()[:axis]), product(x.dims()[axis:])]


def _resized(x: Operands) -> Dims:
    is_plain = not x.setting("axes") and x.setting("keep_aspect_ratio_policy", default=b"stretch") == b"stretch"
    return _or_underivable(x.setting("sizes", 3) if is_plain else None)


# The dims of the first output.
SHAPE_RULES: dict[str, Callable[[Operands], Dims]] = {
    "Reshape": _reshaped,
    "Expand": lambda x: broadcast(x.dims(), x.value(1).tolist()),
    "ConstantOfShape": lambda x: x.value().tolist(),
    "Concat": _concat_dims,
    "Range": lambda x: [range_length(*(value.item() for value in x.values))],
    "Slice": _slice_dims,
    "Flatten": _flattened,
    "Tile": lambda x: [n * k for n, k in zip(x.dims(), x.value(1).tolist(), strict=True)],
    "Resize": _resized,
}
