"""Hooks into the internals of TVM's ONNX importer, to hand it large weights and to follow it node by node."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.abilities import MOST_SHOWN_ELEMENTS, Following, View
from bisect_nn.backends.protocol import Job
from bisect_nn.backends.tvm.script import type_of
from bisect_nn.backends.tvm.watching import literal_of, replaced
from bisect_nn.core.results import Source

if TYPE_CHECKING:
    import onnx

# What TVM's kernels assume of their arguments.
_ALIGNMENT = 64
# ONNX's checker, which the importer calls, looks for no file whose name begins with "#".
_IN_MEMORY = "#mapped"


@contextlib.contextmanager
def importable(job: Job) -> Iterator[onnx.ModelProto]:
    """The model for one call of `from_onnx`. Weights are mapped where they can be, or it copies each six times."""
    import tvm
    from tvm.relax.frontend.onnx import onnx_frontend

    from bisect_nn.graph import walk, weights

    kind: Any = getattr(onnx_frontend, "ONNXGraphImporter", None)
    usual = getattr(kind, "_parse_array", None)
    mapped = weights.mapped_initializers(job.skeleton, job.folder, _ALIGNMENT)
    if not mapped or usual is None or not hasattr(tvm.runtime, "from_dlpack"):
        yield job.model()
        return
    model = walk.copy_of(job.skeleton)
    for tensor in model.graph.initializer:
        if tensor.name in mapped:
            del tensor.external_data[:]
            tensor.external_data.add(key="location", value=_IN_MEMORY)

    def is_mapped(tensor: onnx.TensorProto) -> bool:
        return [entry.value for entry in tensor.external_data] == [_IN_MEMORY]

    for tensor in itertools.filterfalse(is_mapped, weights.external_tensors(model)):
        weights.inline(tensor, job.folder)

    def parse(importer: Any, tensor: onnx.TensorProto) -> Any:
        return tvm.runtime.from_dlpack(mapped[tensor.name]) if is_mapped(tensor) else usual(importer, tensor)

    with replaced(kind, "_parse_array", parse):
        yield model


class _Ended(BaseException):
    """The nodes are done. The function that they make is not needed, and may not be well formed."""


@contextlib.contextmanager
def followed(following: Following) -> Iterator[None]:
    """Report each node of one call of `from_onnx` to `following`. It only ever gives guesses."""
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

    unchecked = replaced(kind, "_check_for_unsupported_ops", lambda *_: None)
    with unchecked, replaced(kind, "_construct_nodes", construct_each), contextlib.suppress(_Ended):
        yield


def _stand_in(importer: Any, name: str, following: Following) -> Any:
    from tvm import relax

    from bisect_nn.core import store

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
