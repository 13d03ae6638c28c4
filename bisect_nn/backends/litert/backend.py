"""LiteRT on the CPU, with the float32 model that onnx2tf converts."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.issue_form import Draft, IssueForm, paragraphs
from bisect_nn.backends.litert.layouts import channel_axes, output_layouts, with_flat_outputs
from bisect_nn.backends.protocol import DIMS, Backend, Coverage, Job, Option, Options, Run, Script, source_of
from bisect_nn.backends.registry import telemetry_off, telemetry_setup
from bisect_nn.core.errors import listing
from bisect_nn.environments.distribution import Distribution, installed_version

if TYPE_CHECKING:
    import onnx

    from bisect_nn.core.results import Failure, Source

_WITHOUT = {
    "xnnpack": "Interpreter(..., experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)",
    "simplify": "onnx2tf --not_use_onnxsim",
}
_LACKS = re.compile(r"No module named 'onnx2tf\.ops\.|unresolved custom op|Select TensorFlow op")


class Onnx2TfIssueForm(IssueForm):
    admits_a_limit = r"(?i)\bnot (yet )?(supported|implemented)|\bunsupported\b"

    def bug(self, draft: Draft) -> dict[str, str]:
        return {
            "OS": draft.machine["system"],
            "onnx2tf version number": draft.version.partition(", after onnx2tf ")[2].partition(",")[0],
            "onnx version number": draft.machine["onnx"],
            "Description": paragraphs(draft.expected, draft.actual, draft.traceback, draft.environment, draft.steps),
        }


class LiteRt(Backend):
    name = "litert"
    title = "LiteRT"
    package = "onnx2tf"
    install = "pip install onnx2tf, in an environment of its own, and give litert:python=THAT/bin/python"
    distribution = Distribution("onnx2tf", repository="https://github.com/PINTO0309/onnx2tf", tag="{}")
    issue_form = Onnx2TfIssueForm()
    slow = True
    option_table = (
        Option("simplify", "whether the converter simplifies the model first", ("on", "off"), "on"),
        Option("xnnpack", "whether the interpreter hands ops to XNNPACK", ("on", "off"), "on"),
        DIMS,
    )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.simplifies, self.delegates = self.values["simplify"] == "on", self.values["xnnpack"] == "on"
        self.is_symbolic = self.values["dims"] == "symbolic"

    def symbolic(self) -> Options | None:
        return None if self.is_symbolic else {**self.options, "dims": "symbolic"}

    @classmethod
    def load(cls) -> None:
        os.environ.update(telemetry_off())  # the converter runs the model on another runtime as it goes
        import ai_edge_litert.interpreter  # noqa: F401
        import onnx2tf.onnx2tf  # noqa: F401

    def version(self) -> str:
        return f"{installed_version('ai-edge-litert')}, after onnx2tf {installed_version('onnx2tf')}"

    def compile(self, job: Job) -> Run:
        job.stage("import")
        model = with_plain_ends(job.model(), {} if self.is_symbolic else job.shapes)
        converted, layouts = convert_readably(model, self.simplifies, job.scratch)
        outputs = zip(job.skeleton.graph.output, model.graph.output, strict=False)
        if flat := [own.name for own, plain in outputs if layouts[plain.name] == "flat"]:
            why = f"LiteRT's model does not show where the channels of {listing(flat)} are, so a copy was tested"
            advice = "Give sizes at which the dims of that output differ, or end the model with a Reshape to two dims."
            job.cover(Coverage(f"{why} that flattens them. {advice}"))
        job.stage("compile")
        runner = load_runner(converted, self.delegates)
        return lambda feeds: invoke(runner, model, layouts, feeds)

    def is_unsupported(self, error: BaseException) -> bool:
        return isinstance(error, NotImplementedError) or bool(_LACKS.search(str(error)))

    def raised_at(self, failure: Failure) -> Source | None:
        of_an_op = [frame for frame in failure.traceback if re.search("/(ops|op_builders)/", frame.file)]
        return of_an_op[-1] if of_an_op else None

    def levels(self) -> list[tuple[Options, str]]:
        """The level with no optional step. The converter's layout passes cannot be left out, so count as import."""
        return [self.without(steps)] if (steps := self._enabled()) else []

    def _enabled(self) -> list[str]:
        return [step for step in _WITHOUT if self.values[step] == "on"]

    def passes(self, job: Job) -> list[str]:
        return self._enabled()

    def without(self, passes: Sequence[str]) -> tuple[Options, str]:
        return {**self.options, **dict.fromkeys(passes, "off")}, " and ".join(_WITHOUT[step] for step in passes)

    def script(self, model: onnx.ModelProto) -> Script:
        shapes = "{}" if self.is_symbolic else "{name: x.shape for name, x in feeds.items()}"
        helpers: list[Any] = [with_plain_ends, convert, channel_axes, output_layouts, with_flat_outputs]
        lines = [
            "".join(map(source_of, [*helpers, convert_readably, load_runner, invoke])),
            f"model = with_plain_ends(model, {shapes})",
            f"converted, layouts = convert_readably(model, {self.simplifies}, None)",
            f"runner = load_runner(converted, {self.delegates})",
        ]
        return Script(
            "import onnx2tf",
            "\n".join([*lines, "return invoke(runner, model, layouts, feeds)"]),
            telemetry_setup(),
            ("contextlib", "os", "re", "sys", "tempfile"),
            compile="\n".join(lines),
        )


BACKEND = LiteRt


def with_plain_ends(original: Any, shapes: Any) -> Any:
    """A copy whose inputs have these shapes, and whose inputs and outputs have names that the converter keeps."""
    import onnx

    model = onnx.ModelProto.FromString(original.SerializeToString())
    weights = {tensor.name for tensor in model.graph.initializer}
    fed = [entry for entry in model.graph.input if entry.name not in weights]
    names = {entry.name: f"result{k}" for k, entry in enumerate(model.graph.output)}
    names |= {entry.name: f"feed{k}" for k, entry in enumerate(fed)}
    for entry in (entry for entry in fed if entry.name in shapes):
        entry.type.CopyFrom(onnx.helper.make_tensor_type_proto(entry.type.tensor_type.elem_type, shapes[entry.name]))

    def rename(graph: Any) -> Any:
        for entry in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            entry.name = names.get(entry.name, entry.name)
        for node in graph.node:
            node.input[:], node.output[:] = ([names.get(n, n) for n in ends] for ends in (node.input, node.output))
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    rename(attribute.g)

    rename(model.graph)
    read = {name for node in model.graph.node if node.op_type not in ("Shape", "Size") for name in node.input}
    if not any(entry.name in read for entry in fed):  # LiteRT loads no model that is left without an input
        model.graph.node.append(onnx.helper.make_node("Neg", ["spare"], ["spare_result"]))
        model.graph.input.append(onnx.helper.make_tensor_value_info("spare", onnx.TensorProto.FLOAT, [1]))
        model.graph.output.append(onnx.helper.make_tensor_value_info("spare_result", onnx.TensorProto.FLOAT, [1]))
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def convert(model: Any, simplifies: Any, scratch: Any) -> Any:
    import numpy as np
    import onnx
    import onnx2tf

    def could_stay(dims: Any) -> Any:
        return all(x == y or min(x, y) <= 0 for x, y in zip(dims, dims[1:] + dims[:1], strict=True))

    # Where moving the channels could leave an input's shape as it is, only this makes its layout certain.
    shapes = {entry.name: [dim.dim_value for dim in entry.type.tensor_type.shape.dim] for entry in model.graph.input}
    kept = [name for name, dims in shapes.items() if 3 <= len(dims) <= 5 and could_stay(dims[1:])]
    options = {"not_use_onnxsim": not simplifies, "keep_ncw_or_nchw_or_ncdhw_input_names": kept or None}
    if not os.environ["PATH"].startswith(programs := os.path.dirname(sys.executable) + os.pathsep):
        os.environ["PATH"] = programs + os.environ["PATH"]  # it starts its simplifier by name
    with tempfile.TemporaryDirectory(dir=scratch) as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        onnx.save(model, "model.onnx")
        # Releases before 2.0 download sample images unless they find this file.
        images = np.random.default_rng(0).random((20, 128, 128, 3), np.float32)
        np.save("calibration_image_sample_data_20x128x128x3_float32.npy", images)
        try:
            onnx2tf.convert("model.onnx", output_folder_path="out", verbosity="error", **options)
        except SystemExit:
            raise RuntimeError("onnx2tf gave up, and printed why") from None
        with open("out/model_float32.tflite", "rb") as file:
            return file.read()


def convert_readably(model: Any, simplifies: Any, scratch: Any) -> Any:
    """The converted model, and each output's layout. One whose layout it does not show is converted "flat"."""
    converted = convert(model, simplifies, scratch)
    layouts = output_layouts(converted, model)
    if unknown := [name for name, layout in layouts.items() if layout is None]:
        flat = with_flat_outputs(model, unknown)
        converted, layouts = convert_readably(flat, simplifies, scratch)
        return converted, layouts | dict.fromkeys(unknown, "flat")
    return converted, layouts


def load_runner(converted: Any, delegates: Any) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType.AUTO if delegates else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(model_content=converted, experimental_op_resolver_type=resolver).get_signature_runner()


def invoke(runner: Any, model: Any, layouts: Any, feeds: Any) -> Any:
    """Run the model. The converter puts the channels last in inputs of 3 to 5 dims, and in some outputs.

    It holds float16 and some int64 in 32 bits, so these outputs get their declared type back.
    """
    import numpy as np
    import onnx

    def fits(value: Any, dims: Any) -> Any:
        return value.ndim == len(dims) and all(n in (m, -1) for n, m in zip(dims, value.shape, strict=True))

    fed = {f"feed{k}": x for k, x in enumerate(feeds.values())} | {"spare": np.ones(1, np.float32)}
    inputs, outputs = {}, []
    for name, wanted in runner.get_input_details().items():
        is_moved = 3 <= fed[name].ndim <= 5 and not fits(fed[name], wanted["shape_signature"])
        value = np.moveaxis(fed[name], 1, -1) if is_moved else fed[name]
        inputs[name] = np.array(value, np.float32 if value.dtype == np.float16 else value.dtype, order="C")
    results = runner(**inputs)
    for entry in (entry for entry in model.graph.output if entry.name != "spare_result"):
        declared, value = entry.type.tensor_type, results.get(entry.name, fed.get(entry.name))
        if layouts[entry.name] == "flat":
            value = results[f"{entry.name}_flat"].reshape(results[f"{entry.name}_shape"])
        elif value is None:
            raise RuntimeError("the converted model lacks one of the outputs")
        elif layouts[entry.name] == "last":
            value = np.moveaxis(value, -1, 1)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type) if declared.elem_type else value.dtype
        is_in_32_bits = (dtype.name, value.dtype.name) in (("float16", "float32"), ("int64", "int32"))
        outputs.append(value.astype(dtype) if is_in_32_bits else value)
    return outputs
