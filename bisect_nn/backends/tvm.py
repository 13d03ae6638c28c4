"""Apache TVM, through the Relax ONNX importer."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.protocol import Backend, Job, Run, Script

if TYPE_CHECKING:
    import onnx

_SEQUENCES_SCRIPT = """
def unpack(y):
    if isinstance(y, tvm.ir.Array):
        return [unpack(item) for item in y]
    return y.numpy() if hasattr(y, "numpy") else np.array(y)
"""


class Tvm(Backend):
    name = "tvm"
    title = "TVM"
    install = "pip install apache-tvm 'apache-tvm-ffi<0.1.15'"
    slow = True

    @classmethod
    def load(cls) -> None:
        import onnx.inliner  # noqa: F401
        import tvm.relax.frontend.onnx  # noqa: F401

    def version(self) -> str:
        import tvm

        return tvm.__version__

    def compile(self, job: Job) -> Run:
        import onnx.inliner
        import tvm
        from tvm.relax.frontend.onnx import from_onnx

        job.stage("import")
        model = job.model()
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        module = from_onnx(model, shape_dict={name: list(shape) for name, shape in job.shapes.items()})
        single = len(model.graph.output) == 1
        del model
        job.stage("compile")
        main = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]

        def run(feeds: dict[str, Any]) -> list[Any]:
            result = main(*map(tvm.runtime.tensor, feeds.values()))
            return [_unpack(item) for item in ([result] if single else result)]

        return run

    def is_unsupported(self, error: BaseException) -> bool:
        return isinstance(error, NotImplementedError) or bool(re.search("operators are not supported", str(error)))

    def script(self, model: onnx.ModelProto) -> Script:
        imports = "import tvm\nfrom tvm.relax.frontend.onnx import from_onnx"
        lines = []
        if model.functions:
            imports = "import onnx.inliner\n" + imports
            lines.append("model = onnx.inliner.inline_local_functions(model)")
        all_tensors = all(entry.type.HasField("tensor_type") for entry in model.graph.input)
        condition = "" if all_tensors else " if isinstance(x, np.ndarray)"
        lines += [
            f"module = from_onnx(model, shape_dict={{name: list(x.shape) for name, x in feeds.items(){condition}}})",
            'vm = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())',
            'result = vm["main"](*map(tvm.runtime.tensor, feeds.values()))',
        ]
        results = "[result]" if len(model.graph.output) == 1 else "result"
        if all(entry.type.HasField("tensor_type") for entry in model.graph.output):
            lines.append(f'return [y.numpy() if hasattr(y, "numpy") else np.array(y) for y in {results}]')
        else:
            lines += [_SEQUENCES_SCRIPT, f"return [unpack(y) for y in {results}]"]
        return Script(imports, "\n".join(lines))


def _unpack(value: Any) -> Any:
    """An output is a Tensor, an Array, a Shape, a Python number or nothing."""
    import numpy as np
    import tvm

    if isinstance(value, tvm.runtime.ShapeTuple):
        return np.array(value, np.int64)
    if isinstance(value, tvm.ir.Array):
        return [_unpack(item) for item in value]
    return value.numpy() if hasattr(value, "numpy") else value
