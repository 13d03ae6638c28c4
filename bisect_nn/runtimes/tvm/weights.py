"""Hands TVM's importer large weights as mapped files. By way of the model, it would copy each of them six times."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.protocol import Job

if TYPE_CHECKING:
    import onnx

# What TVM's kernels assume of their arguments.
_ALIGNMENT = 64
# ONNX's checker, which the importer calls, looks for no file whose name begins with "#".
_IN_MEMORY = "#mapped"


@contextlib.contextmanager
def importable(job: Job) -> Iterator[onnx.ModelProto]:
    """The model for one call of `from_onnx`. A weight that cannot be mapped is in it as usual."""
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

    kind._parse_array = parse
    try:
        yield model
    finally:
        kind._parse_array = usual
