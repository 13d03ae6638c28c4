"""Every place where a case stores values: inputs, weights, constants and attributes, at any depth."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from bisect_nn.graph import edit, walk
from bisect_nn.graph.case import Case

_SCALARS = {
    AttributeProto.FLOAT: ("f", np.float32),
    AttributeProto.INT: ("i", np.int64),
    AttributeProto.STRING: ("s", object),
}
_LISTS = {
    AttributeProto.FLOATS: ("floats", np.float32),
    AttributeProto.INTS: ("ints", np.int64),
    AttributeProto.STRINGS: ("strings", object),
}


@dataclass(frozen=True)
class Holding:
    key: str  # a tensor's name, or OP.ATTRIBUTE. Holdings with one key are replaced together.
    size: int
    read: Callable[[], np.ndarray]
    write: Callable[[np.ndarray], None]
    is_sparse: bool = False
    is_fed: bool = False
    node: onnx.NodeProto | None = None  # set for an attribute, unless it is a Constant's value
    attribute: str = ""


def holdings(case: Case) -> list[Holding]:
    """Of a case that is in memory, to be read only. `with_values` writes to a copy."""
    return list(_holdings(case.model, dict(case.feeds)))


def with_values(case: Case, change: Callable[[Holding], np.ndarray | None]) -> Case | None:
    """A copy in which each holding has the values that `change` gives it. None leaves it as it is."""
    model, feeds = walk.copy_of(case.model), {name: _own_lists(value) for name, value in case.feeds.items()}
    for holding in list(_holdings(model, feeds)):
        if (values := change(holding)) is not None:
            holding.write(values)
    return edit.with_same_shapes(model, feeds, case)


def attributes_of(node: onnx.NodeProto) -> Iterator[Holding]:
    is_constant = node.op_type == "Constant" and len(node.output) == 1
    for attribute in node.attribute:
        for part in _parts(attribute):
            if is_constant:
                yield Holding(node.output[0], *part)
            else:
                yield Holding(f"{node.op_type}.{attribute.name}", *part, node=node, attribute=attribute.name)


def _own_lists(value: object) -> object:
    return [_own_lists(item) for item in value] if isinstance(value, list) else value


def _holdings(model: onnx.ModelProto, feeds: dict) -> Iterator[Holding]:
    for name in feeds:
        yield from _fed(name, feeds, name)
    for graph in edit.graphs(model):
        yield from (Holding(tensor.name, *_dense(tensor)) for tensor in graph.initializer)
        yield from (Holding(sparse.values.name, *_sparse(sparse)) for sparse in graph.sparse_initializer)
    for node in edit.all_nodes(model):
        yield from attributes_of(node)
    for function in model.functions:
        call = onnx.NodeProto(op_type=function.name, domain=function.domain)
        for default in function.attribute_proto:
            key = f"{function.name}.{default.name}"
            yield from (Holding(key, *part, node=call, attribute=default.name) for part in _parts(default))


def _fed(name: str, container: dict | list, place: str | int) -> Iterator[Holding]:
    value = container[place]  # type: ignore[index]
    if isinstance(value, list):
        for k in range(len(value)):
            yield from _fed(name, value, k)
    elif value is not None:
        yield Holding(name, value.size, lambda: value, partial(container.__setitem__, place), is_fed=True)


_Part = tuple[int, Callable[[], np.ndarray], Callable[[np.ndarray], None], bool]


def _dense(tensor: onnx.TensorProto) -> _Part:
    def write(values: np.ndarray) -> None:
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))

    def read() -> np.ndarray:
        if tensor.data_type == onnx.TensorProto.STRING:  # to_array insists on UTF-8
            return _decoded(tensor.string_data).reshape(tensor.dims)
        return numpy_helper.to_array(tensor)

    return math.prod(tensor.dims), read, write, False


def _sparse(sparse: onnx.SparseTensorProto) -> _Part:
    """Where the values sit is the user's too, so new values fill the first places."""
    size, read, write_values, _ = _dense(sparse.values)

    def write(values: np.ndarray) -> None:
        write_values(values)
        sparse.indices.CopyFrom(numpy_helper.from_array(np.arange(values.size, dtype=np.int64)))

    return size, read, write, True


def _scalar(attribute: AttributeProto, field: str, dtype: type) -> _Part:
    def write(values: np.ndarray) -> None:
        setattr(attribute, field, _as_list(values)[0])

    return 1, lambda: _as_array([getattr(attribute, field)], dtype).reshape(()), write, False


def _listed(attribute: AttributeProto, field: str, dtype: type) -> _Part:
    items = getattr(attribute, field)

    def write(values: np.ndarray) -> None:
        items[:] = _as_list(values)

    return len(items), lambda: _as_array(items, dtype), write, False


def _parts(attribute: AttributeProto) -> Iterator[_Part]:
    if attribute.ref_attr_name:
        return
    if attribute.type in _SCALARS:
        yield _scalar(attribute, *_SCALARS[attribute.type])
    elif attribute.type in _LISTS:
        yield _listed(attribute, *_LISTS[attribute.type])
    yield from map(_dense, [attribute.t] * attribute.HasField("t") + list(attribute.tensors))
    yield from map(_sparse, [attribute.sparse_tensor] * attribute.HasField("sparse_tensor"))
    yield from map(_sparse, attribute.sparse_tensors)


def _decoded(strings: Iterable[bytes]) -> np.ndarray:
    return np.array([string.decode(errors="replace") for string in strings], object)


def _as_array(items: list, dtype: type) -> np.ndarray:
    return _decoded(items) if dtype is object else np.array(items, dtype)


def _as_list(values: np.ndarray) -> list:
    return [item.encode() if isinstance(item, str) else item for item in values.reshape(-1).tolist()]
