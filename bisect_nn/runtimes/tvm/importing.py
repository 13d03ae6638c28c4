"""Follows TVM's ONNX importer node by node. It leans on the importer's internals, so it only ever gives guesses."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from bisect_nn.backends.importing import MOST_SHOWN_ELEMENTS, Following, View
from bisect_nn.results import Source
from bisect_nn.runtimes.tvm.helpers import type_of
from bisect_nn.runtimes.tvm.watching import literal_of


class _Ended(BaseException):
    """The nodes are done. The function that they make is not needed, and may not be well formed."""


@contextlib.contextmanager
def followed(following: Following) -> Iterator[None]:
    """Around one call of `from_onnx`."""
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter as kind

    check, construct = kind._check_for_unsupported_ops, kind._construct_nodes

    def construct_each(importer: Any, graph: Any) -> None:
        for node in graph.node:
            alone, outputs = SimpleNamespace(node=[node]), [name for name in node.output if name]
            try:
                check(importer, alone)
                construct(importer, alone)
            except Exception as error:
                following.on_error(outputs[0], error)
                importer._nodes |= {name: _stand_in(importer, name, following) for name in outputs}
            for name in outputs:
                following.on_tensor(name, _view(importer._nodes[name]))
        raise _Ended

    kind._check_for_unsupported_ops, kind._construct_nodes = lambda *_: None, construct_each
    try:
        with contextlib.suppress(_Ended):
            yield
    finally:
        kind._check_for_unsupported_ops, kind._construct_nodes = check, construct


def _stand_in(importer: Any, name: str, following: Following) -> Any:
    from tvm import relax

    from bisect_nn.tensors import store

    value = following.recorded.get(name)
    if not isinstance(value, store.TENSOR):
        return importer._new_var("unknown", None, "float32")
    if name in following.static:
        return relax.const(store.fetch(value), value.dtype.name)
    return importer._new_var("recorded", list(value.shape), value.dtype.name)


def _view(expression: Any) -> View:
    import numpy as np
    import tvm

    kind = type_of(expression)
    literal, form = literal_of(expression), type(kind).__name__
    if form.startswith("Tensor"):
        dims = getattr(kind.shape, "values", None)
        shape = [*map(literal_of, dims)] if dims is not None else None if kind.ndim < 0 else [None] * kind.ndim
        is_shown = literal is not None and math.prod(literal.shape) <= MOST_SHOWN_ELEMENTS
        value = literal.numpy().astype(np.float64).ravel().tolist() if is_shown else None
        dtype = str(kind.dtype) if kind.dtype else None
        return View("tensor" if literal is None else "constant", dtype, shape, value, literal is not None)
    value = None if literal is None else np.ravel(literal).tolist()
    if form.startswith("Shape"):
        return View("shape", "int64", [kind.ndim if kind.ndim >= 0 else None], value, value is not None)
    if form.startswith("Prim") or not isinstance(expression, tvm.relax.Expr):
        return View("scalar", str(getattr(kind, "dtype", None) or expression.dtype), [], value, value is not None)
    return View("sequence")


def converter_of(op_type: str, opset: int) -> Any:
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, _get_convert_map

    if op_type == "If":  # the importer handles it itself
        return ONNXGraphImporter._convert_subgraph
    kind = _get_convert_map().get(op_type)
    return inspect.unwrap(kind.get_converter(opset)) if kind else _get_convert_map


def raising_line(frames: Sequence[Source]) -> Source | None:
    """The line of an op's converter or lowering. None when a check that all ops share raised."""
    for frame in frames:
        if "._impl_v" in frame.symbol or "/legalize_ops/" in frame.file:
            return frame
    return frames[-1] if frames and frames[-1].symbol.endswith("_construct_nodes") else None
