"""TVM on a program from `torch.export`, through Relax's own importer. It runs in the process that holds the module."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from bisect_nn.backends.protocol import Job, Script
from bisect_nn.backends.tvm.script import build_lines, pack, type_of, unpack

if TYPE_CHECKING:
    from bisect_nn.backends.tvm.backend import Tvm

IMPORTER = "from_exported_program"
Stage = Callable[[str], None]


def load() -> None:
    import tvm.relax.frontend.torch  # noqa: F401


def run(side: Tvm, program: Any, feeds: Sequence[Any], stage: Stage) -> list[Any]:
    """Just as a user does it."""
    from tvm.relax.frontend.torch import from_exported_program

    return [output for output in _run(side, from_exported_program(program), feeds, stage) if output is not None]


def passes(side: Tvm, program: Any) -> list[str]:
    from tvm.relax.frontend.torch import from_exported_program

    return side.passes_of(from_exported_program(program))


def lowered(program: Any) -> Any:
    """The importer's own first step."""
    return program.run_decompositions()


def run_opened(
    side: Tvm, program: Any, feeds: Sequence[Any], put: Mapping[str, Any], wanted: Collection[str], stage: Stage
) -> dict[str, Any]:
    """The `wanted` results of a lowered program, with those in `put` replaced. One that cannot be imported is its
    error, and what follows from it is left out.
    """
    from tvm import relax
    from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

    shown: list[str] = []
    errors: dict[str, Any] = {}

    class Opened(ExportedProgramImporter):
        def _check_unsupported_func_type(self, nodes: Any) -> None:
            """Put off until each node is reached."""

        def _translate_fx_graph(self, module: Any, nodes: Any, inputs: Any, *rest: Any) -> Any:
            if module is not program.graph_module:  # a branch
                return super()._translate_fx_graph(module, nodes, inputs, *rest)
            for node in nodes:
                if node.name in put:
                    self.env[node] = self.block_builder.emit(relax.const(put[node.name], put[node.name].dtype.name))
                elif node.op == "placeholder":
                    self.env[node] = inputs[node.name]
                elif node.op == "get_attr":
                    self.env[node] = getattr(module, node.target)
                elif node.op == "call_function" and all(each in self.env for each in node.all_input_nodes):
                    self._convert(node)
            tensors = {
                node.name: value for node, value in self.env.items() if node.name in wanted and _is_tensor(value)
            }
            shown.extend(tensors)
            return tuple(tensors.values()) or (relax.const(0),)

        def _convert(self, node: Any) -> None:
            try:
                super()._check_unsupported_func_type([node])
                self.env[node] = self.convert_map[node.target.__name__](node)
            except Exception as error:
                errors[node.name] = error

    def _is_tensor(value: Any) -> bool:
        return isinstance(value, relax.Expr) and type(type_of(value)).__name__.startswith("Tensor")

    module = Opened().from_exported_program(program, False, False, False, None)
    return dict(zip(shown, _run(side, module, feeds, stage), strict=False)) | errors


def _run(side: Tvm, module: Any, feeds: Sequence[Any], stage: Stage) -> list[Any]:
    import tvm

    with tempfile.TemporaryDirectory() as scratch:
        built = side.build(module, Job(onnx.ModelProto(), Path(scratch), {}, stage, print, Path(scratch)))
    stage("run")
    device = side.device()
    return unpack(tvm.relax.VirtualMachine(built, device)["main"](*(pack(feed, device) for feed in feeds)))


def script(side: Tvm) -> Script:
    """Its body reads `program`, where that of an ONNX model reads `model`."""
    device = "tvm.cpu()" if side.on_cpu else f"tvm.device(tvm.target.Target({side.target!r}).get_target_device_type())"
    lines = [
        "module = from_exported_program(program)",
        *build_lines(side),
        f"device = {device}",
        'result = tvm.relax.VirtualMachine(built, device)["main"](*(tvm.runtime.tensor(x, device) for x in feeds))',
        "return [y.numpy() for y in result]",
    ]
    imports = "import tvm\nfrom tvm.relax.frontend.torch import from_exported_program"
    for_onnx = side.script(onnx.ModelProto())  # which knows the files that the options name
    return replace(for_onnx, imports=imports, body="\n".join(lines), compile="")
