"""ONNX Runtime."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from bisect_nn.backends.protocol import Backend, Job, Options, Run, Script

if TYPE_CHECKING:
    import onnx

LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
# No API lists the rewrite rules, and the log shows them only as one RuleBasedTransformer.
REWRITE_RULES = (
    *("EliminateIdentity", "EliminateSlice", "UnsqueezeElimination", "EliminateDropout", "ExpandElimination"),
    *("CastElimination", "CastChainElimination", "PreShapeNodeElimination", "NoopElimination", "DivMulFusion"),
    *("FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "ConvAddFusion", "ConvMulFusion"),
    *("ConvBNFusion", "Pad_Fusion", "MatMul_BatchNormalization_Fusion", "LabelEncoderFusion", "ClipQuantRewrite"),
    "ReluQuantRewrite",
)
# Types that NumPy lacks, which `InferenceSession.run` can neither take nor return.
_FOREIGN = re.compile(r"tensor\((bfloat16|float8\w*|float4\w*|u?int[24])\)")

_FOREIGN_SCRIPT = """
def wrap(x):  # NumPy lacks some of these dtypes, so the bytes go in and out as they are
    tensor = onnx.numpy_helper.from_array(x)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(x.shape), tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value

def unwrap(value):
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=raw)
    return onnx.numpy_helper.to_array(tensor)

return [unwrap(y) for y in session.run_with_ort_values(None, {name: wrap(x) for name, x in feeds.items()})]"""


class OnnxRuntime(Backend):
    name = "ort"
    title = "ONNX Runtime"
    install = "pip install onnxruntime"
    options_help: ClassVar[Options] = {
        "opt": "off, basic, extended, layout or all (the default)",
        "disable": "optimisers to switch off, as A+B",
    }

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.level = self.choice("opt", list(LEVELS), "all")
        self.disabled = [name for name in options.get("disable", "").split("+") if name]

    @classmethod
    def load(cls) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime  # noqa: F401

    def version(self) -> str:
        import onnxruntime as ort

        return ort.__version__

    def _session(self, job: Job, log_level: int = 3) -> Any:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.log_severity_level = log_level
        if self.level != "all":
            options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[self.level])
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(job.folder))
        # Idle threads that spin would take the cores from the other side. Results do not depend on it.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return ort.InferenceSession(
            job.skeleton.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=self.disabled,
        )

    def compile(self, job: Job) -> Run:
        session = self._session(job)
        if any(_FOREIGN.fullmatch(entry.type) for entry in (*session.get_inputs(), *session.get_outputs())):
            return lambda feeds: _run_with_foreign_types(session, feeds)
        return lambda feeds: session.run(None, feeds)

    def is_unsupported(self, error: BaseException) -> bool:
        return bool(re.search("NOT_IMPLEMENTED|is not a registered function/op|No Op registered", str(error)))

    def levels(self) -> list[tuple[Options, str]]:
        lower = list(LEVELS)[: list(LEVELS).index(self.level)]
        how = "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel."
        return [({**self.options, "opt": level}, how + LEVELS[level]) for level in lower]

    def passes(self, job: Job) -> list[str]:
        with tempfile.TemporaryFile() as log:
            saved = os.dup(2)
            os.dup2(log.fileno(), 2)
            with contextlib.suppress(Exception):  # a pass that fails is the last one in the log
                self._session(job, log_level=0)
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            text = log.read().decode(errors="replace")
        started = re.findall(r"Applying graph transformer (\S+) on step", text)
        changed = re.findall(r"GraphTransformer (\S+) modified: 1", text)
        # The last to change the graph comes first: earlier ones often only prepare the ground.
        names = list(dict.fromkeys([*reversed(changed), *reversed(started)]))
        rules_at = next((k for k, name in enumerate(names) if "RuleBased" in name), len(names))
        return [*names[:rules_at], *REWRITE_RULES, *names[rules_at:]]

    def without(self, passes: Sequence[str]) -> tuple[Options, str]:
        options = {**self.options, "disable": "+".join([*self.disabled, *passes])}
        return options, f"InferenceSession(..., disabled_optimizers={list(passes)})"

    def script(self, model: onnx.ModelProto) -> Script:
        from onnx import helper

        lines, arguments = [], ["model.SerializeToString()"]
        if self.level != "all":
            lines.append("options = ort.SessionOptions()")
            lines.append(f"options.graph_optimization_level = ort.GraphOptimizationLevel.{LEVELS[self.level]}")
            arguments.append("options")
        arguments.append('providers=["CPUExecutionProvider"]')
        if self.disabled:
            arguments.append(f"disabled_optimizers={self.disabled}")
        lines.append(f"session = ort.InferenceSession({', '.join(arguments)})")
        types = {entry.type.tensor_type.elem_type for entry in (*model.graph.input, *model.graph.output)}
        is_foreign = any(helper.tensor_dtype_to_np_dtype(t).isbuiltin == 2 for t in types if t)
        lines.append(_FOREIGN_SCRIPT if is_foreign else "return session.run(None, feeds)")
        return Script(
            imports="import onnxruntime as ort",
            body="\n".join(lines),
            setup='os.environ["ORT_DISABLE_TELEMETRY"] = "1"',
            stdlib=("os", "ctypes") if is_foreign else ("os",),
        )


def _run_with_foreign_types(session: Any, feeds: dict[str, Any]) -> list[Any]:
    import onnx
    import onnxruntime as ort

    inputs = {}
    for name, array in feeds.items():
        tensor = onnx.numpy_helper.from_array(array)
        inputs[name] = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
        ctypes.memmove(inputs[name].data_ptr(), tensor.raw_data, len(tensor.raw_data))
    outputs = []
    for value in session.run_with_ort_values(None, inputs):
        if not _FOREIGN.fullmatch(value.data_type()):
            outputs.append(value.numpy().copy())
            continue
        raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        tensor = onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=raw)
        outputs.append(onnx.numpy_helper.to_array(tensor))
    return outputs
