"""TVM's part of `repro.py`, and the small functions that both it and a worker run."""

from __future__ import annotations

import ast
import json
import textwrap
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.protocol import Script, source_of
from bisect_nn.backends.tvm.tuning import compile_tuned, fuse_as_tuned, open_database

if TYPE_CHECKING:
    import onnx

    from bisect_nn.backends.tvm.backend import Tvm

_source = partial(source_of, imported="tvm")


def write_script(side: Tvm, model: onnx.ModelProto) -> Script:
    imports = "import onnx.inliner\nimport tvm\n" if model.functions else "import tvm\n"
    lines = ["model = onnx.inliner.inline_local_functions(model)"] if model.functions else []
    all_tensors = all(entry.type.HasField("tensor_type") for entry in model.graph.input)
    shapes = "name: list(x.shape) for name, x in feeds.items()" + ("" if all_tensors else ' if hasattr(x, "shape")')
    if not side.is_symbolic:
        lines.append(f"module = from_onnx(model, shape_dict={{{shapes}}})")
    elif has_unnamed_dims(model):
        lines += [_source(with_named_dims), "module = from_onnx(with_named_dims(model))"]
    else:
        lines.append("module = from_onnx(model)  # with no shape_dict, so that its open dims stay symbolic")
    lines += build_lines(side)
    if side.on_cpu and all_tensors:
        lines.append("vm = tvm.relax.VirtualMachine(built, tvm.cpu())")
        compiled = len(lines)
        lines.append('result = vm["main"](*map(tvm.runtime.tensor, feeds.values()))')
    else:
        lines.append(f"device = tvm.device(tvm.target.Target({side.target!r}).get_target_device_type())")
        lines.append('main = tvm.relax.VirtualMachine(built, device)["main"]')
        compiled = len(lines)
        lines += [_source(pack), "result = main(*(pack(x, device) for x in feeds.values()))"]
    results = "[result]" if len(model.graph.output) == 1 else "result"
    if all(entry.type.tensor_type.shape.dim for entry in model.graph.output):  # no sequence, and no scalar
        lines.append(f'return [y.numpy() if hasattr(y, "numpy") else np.array(y) for y in {results}]')
    else:
        lines += [_source(type_of), _source(unpack), 'result = unpack(result, type_of(module["main"]).ret)']
        lines.append(f"return {results}")
    paths = {name: path for name, path in (("pipeline", side.file), ("tuning", side.tuning)) if path}
    return Script(
        imports + "from tvm.relax.frontend.onnx import from_onnx",
        "\n".join(lines),
        stdlib=("runpy", "os") if side.file else (),
        paths=paths,
        compile="\n".join(lines[:compiled]),
        attached=("tuning",) if _imports_neighbours(side.file) else ("tuning", "pipeline"),
    )


def build_lines(side: Tvm) -> list[str]:
    target, steps, helpers = '"llvm"', [], []
    if side.target != "llvm" or side.tuning or side.pipeline == "fused":
        target = "target"
        helpers.append(f"target = tvm.target.Target({json.dumps(side.target)})")
    if _imports_neighbours(side.file):
        helpers.append("sys.path.append(os.path.dirname(pipeline))")
    if side.file:
        steps.append(f'module = runpy.run_path(pipeline)["{side.function}"](module)')
    if side.tuning:
        helpers += [_source(open_database), _source(fuse_as_tuned), _source(compile_tuned)]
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
        helpers.append(_source(skip_passes))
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


def has_unnamed_dims(model: onnx.ModelProto) -> bool:
    """Whether the inputs have dims that TVM would take for equal, or refuse."""
    dims = [dim for entry in model.graph.input for dim in entry.type.tensor_type.shape.dim]
    return any(dim.dim_value < 0 for dim in dims) or sum(not (d.dim_param or d.HasField("dim_value")) for d in dims) > 1


def with_named_dims(model: Any) -> Any:
    """A copy with a name for each open dim. TVM takes all unnamed dims for one, and refuses -1."""
    import onnx

    named = onnx.ModelProto()
    named.CopyFrom(model)
    for k, dim in enumerate(dim for entry in named.graph.input for dim in entry.type.tensor_type.shape.dim):
        if dim.dim_value < 0 or not (dim.dim_param or dim.HasField("dim_value")):
            dim.dim_param = f"unnamed_{k}"
    return named


def skip_passes(names: Any) -> Any:
    """An instrument that skips passes even if called directly. disabled_pass reaches only those in a Sequential."""
    import tvm

    @tvm.instrument.pass_instrument
    class Skip:
        def should_run(self, _module: Any, info: Any) -> Any:
            return info.name not in names

    return Skip()


def pack(value: Any, device: Any) -> Any:
    """An input as TVM takes it. A sequence stays one: TVM would stack it into a tensor."""
    import tvm

    if isinstance(value, list):
        return [pack(item, device) for item in value]
    return None if value is None else tvm.runtime.tensor(value, device)


def type_of(expression: Any) -> Any:
    """The type of a Relax expression, for which older releases have another name."""
    return expression.ty if hasattr(expression, "ty") else getattr(expression, "struct_info", None)


def unpack(value: Any, declared: Any = None) -> Any:
    """An output as arrays. It may be a Tensor, Array, Shape, nothing, or a number whose dtype only its type tells."""
    import numpy as np
    import tvm

    if isinstance(value, tvm.ir.Array):
        fields = dict(enumerate(getattr(declared, "fields", ())))
        return [unpack(item, fields.get(k)) for k, item in enumerate(value)]
    if isinstance(value, tuple):
        return np.array(value, np.int64)
    if isinstance(value, int | float) and hasattr(declared, "dtype"):
        return np.array(value).astype(str(declared.dtype))
    return value.numpy() if hasattr(value, "numpy") else None if value is None else np.array(value)
