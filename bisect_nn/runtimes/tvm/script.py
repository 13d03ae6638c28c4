"""TVM's part of `repro.py`."""

from __future__ import annotations

import ast
import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.backends.protocol import Script, source_of
from bisect_nn.runtimes.tvm.helpers import pack, skip_passes, type_of, unpack
from bisect_nn.runtimes.tvm.tuning import compile_tuned, fuse_as_tuned, open_database

if TYPE_CHECKING:
    import onnx

    from bisect_nn.runtimes.tvm import Tvm


def write_script(side: Tvm, model: onnx.ModelProto) -> Script:
    imports = "import onnx.inliner\n" * bool(model.functions) + "import tvm\n"
    lines = ["model = onnx.inliner.inline_local_functions(model)"] if model.functions else []
    all_tensors = all(entry.type.HasField("tensor_type") for entry in model.graph.input)
    shapes = "name: list(x.shape) for name, x in feeds.items()" + ' if hasattr(x, "shape")' * (not all_tensors)
    lines.append(f"module = from_onnx(model, shape_dict={{{shapes}}})")
    lines += _build_lines(side)
    if side.on_cpu and all_tensors:
        lines.append("vm = tvm.relax.VirtualMachine(built, tvm.cpu())")
        lines.append('result = vm["main"](*map(tvm.runtime.tensor, feeds.values()))')
    else:
        lines.append(f"device = tvm.device(tvm.target.Target({side.target!r}).get_target_device_type())")
        lines.append('main = tvm.relax.VirtualMachine(built, device)["main"]')
        lines += [source_of(pack), "result = main(*(pack(x, device) for x in feeds.values()))"]
    results = "[result]" if len(model.graph.output) == 1 else "result"
    if all(entry.type.tensor_type.shape.dim for entry in model.graph.output):  # no sequence, and no scalar
        lines.append(f'return [y.numpy() if hasattr(y, "numpy") else np.array(y) for y in {results}]')
    else:
        lines += [source_of(type_of), source_of(unpack), 'result = unpack(result, type_of(module["main"]).ret)']
        lines.append(f"return {results}")
    paths = {name: path for name, path in (("pipeline", side.file), ("tuning", side.tuning)) if path}
    return Script(
        imports + "from tvm.relax.frontend.onnx import from_onnx",
        "\n".join(lines),
        stdlib=("runpy", "os") if side.file else (),
        paths=paths,
        attached=("tuning",) if _imports_neighbours(side.file) else ("tuning", "pipeline"),
    )


def _build_lines(side: Tvm) -> list[str]:
    target, steps, helpers = '"llvm"', [], []
    if side.target != "llvm" or side.tuning or side.pipeline == "fused":
        target = "target"
        helpers.append(f"target = tvm.target.Target({json.dumps(side.target)})")
    if _imports_neighbours(side.file):
        helpers.append("sys.path.append(os.path.dirname(pipeline))")
    if side.file:
        steps.append(f'module = runpy.run_path(pipeline)["{side.function}"](module)')
    if side.tuning:
        helpers += [source_of(open_database), source_of(fuse_as_tuned), source_of(compile_tuned)]
        steps.append("database = open_database(tuning)")
        steps.append("built = compile_tuned(fuse_as_tuned(module, target, database)[0], target, database)")
    elif side.pipeline == "fused":
        steps.append("fused = tvm.relax.get_default_pipeline(target)")
        steps.append("built = tvm.compile(module, target=target, relax_pipeline=fused)")
    else:
        steps.append(f"built = tvm.compile(module, target={target})")
    if not side.disabled:
        return [*helpers, *steps]
    context = f"disabled_pass={side.disabled}"
    if side.file:
        helpers.append(source_of(skip_passes))
        context += f", instruments=[skip_passes({side.disabled})]"
    return [*helpers, f"with tvm.transform.PassContext({context}):", textwrap.indent("\n".join(steps), "    ")]


def _imports_neighbours(file: str) -> bool:
    """Whether the pipeline file needs others beside it, so that a copy of it alone would not run."""
    if not file:
        return False
    path = Path(file)
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    roots = {name.partition(".")[0] for name in names} - {"", "tvm", "onnx"}
    return any((path.parent / root).is_dir() or (path.parent / f"{root}.py").exists() for root in roots)
