"""OpenVINO."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.issue_form import Draft, IssueForm, paragraphs
from bisect_nn.backends.protocol import (
    RACE,
    Backend,
    Job,
    Option,
    Options,
    Run,
    Script,
    Switch,
    Traits,
    require_a_relu,
    source_of,
)
from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.results import Failure, Source
from bisect_nn.environments.distribution import Distribution

if TYPE_CHECKING:
    import onnx

_HINT, _PRECISIONS = "INFERENCE_PRECISION_HINT", ("auto", "f32", "f16", "bf16")
_AFTER_AN_OP = " with a message: "
# The opening would leave no room for the reason. The ops after the first mostly fail because that one did.
_VARYING = r"Exception from src/.*? detailed log:|(?<!log:) -- \w+-\d+ with a message: .*|Summary: -- Conversion .*"


class OpenVinoIssueForm(IssueForm):
    bug_prefix = "[Bug]: "
    request_prefix = "[Feature Request]: "

    def bug(self, draft: Draft) -> dict[str, str]:
        return {
            "OpenVINO Version": draft.version,
            "Operating System": f"{draft.machine['system']} {draft.machine['release']}",
            "Device used for inference": draft.options.get("device", "CPU").upper(),
            "Framework": "ONNX",
            "Issue description": paragraphs(draft.expected, draft.actual, draft.environment),
            "Step-by-step reproduction": draft.steps,
            "Relevant log output": draft.traceback,
        }


class OpenVino(Backend):
    name = "openvino"
    title = "OpenVINO"
    package = "openvino"
    install = "pip install openvino"
    distribution = Distribution(
        "openvino",
        companions={"<2024.4": "numpy<2"},  # they were built against NumPy 1, and not all say so
        repository="https://github.com/openvinotoolkit/openvino",
        tag="{}",
    )
    issue_form = OpenVinoIssueForm()
    traits = Traits(("OV_", "OPENVINO_"), varying_words=_VARYING)
    option_table = (
        Option("device", "CPU, GPU, NPU, ...", default="CPU", harmless=r"(?i:CPU|GPU|NPU|AUTO)(\.\d+)?"),
        Option("precision", "of its arithmetic; auto is the device's own choice", _PRECISIONS, "auto"),
        Option("threads", "the number of threads on a CPU", harmless=r"\d{1,3}"),
    )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.device, self.precision = self.values["device"].upper(), self.values["precision"]
        self.uses_device = self.device != "CPU"
        self.config = {} if self.precision == "auto" else {_HINT: self.precision}
        if self.precision == "f32" and self.device.startswith(("CPU", "GPU", "AUTO")):
            # The hint alone still rounds a MatMul's input to int8 where its weights are quantised.
            self.config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        if not options.get("threads", "0").isdecimal():
            raise UsageError(f"openvino has no threads={options['threads']}. Give a whole number.")
        if "threads" in options:
            self.config["INFERENCE_NUM_THREADS"] = options["threads"]

    @classmethod
    def load(cls) -> None:
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # it sends telemetry on import
        import openvino  # noqa: F401

    def version(self) -> str:
        import openvino as ov

        core = ov.Core()
        devices = [*core.available_devices, "AUTO"]
        if not any(self.device in (device, device.partition(".")[0]) for device in devices):
            raise UsageError(f"OpenVINO has no device {self.device} here. It has {listing(devices)}.")
        if self.uses_device:
            require_a_relu(self, f"Check the driver of {self.device}, and try precision=auto.")
        chosen = self.precision == "auto" and _HINT in core.get_property(self.device, "SUPPORTED_PROPERTIES")
        return ov.__version__ + (f", in {core.get_property(self.device, _HINT).get_type_name()}" if chosen else "")

    def compile(self, job: Job) -> Run:
        import openvino as ov

        core = ov.Core()
        job.stage("import")
        network = core.read_model(job.model().SerializeToString())
        job.stage("compile")
        compiled = core.compile_model(network, self.device, known(core, self.device, self.config))
        return lambda feeds: infer(compiled, feeds)

    def is_unsupported(self, error: BaseException) -> bool:
        return any(mark in str(error) for mark in ("No conversion rule", "does not support the following ONNX"))

    def switches(self, op_types: Collection[str]) -> list[Switch]:
        if self.precision == "f32" or self.device.startswith("NPU"):  # an NPU refuses float32
            return []
        config = OpenVino({**self.options, "precision": "f32"}).config
        how = f"core.compile_model(model, {self.device!r}, {config})"
        return [Switch({"precision": "f32"}, how, "arithmetic in fewer bits than float32 has", adds_bits=True)]

    def one_thread(self) -> Switch | None:
        how = 'core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1}) (threads=1 in a spec)'
        return None if self.uses_device or self.values["threads"] == "1" else Switch({"threads": "1"}, how, RACE)

    def raised_at(self, failure: Failure) -> Source | None:
        """The line that raised for the first op that failed. Each layer that passes it on adds its own before it."""
        first_op = _AFTER_AN_OP.join(failure.message.split(_AFTER_AN_OP)[:2])
        lines = re.findall(r"\b(src/[\w/.-]+\.[ch]pp):(\d+)", first_op)
        return Source(lines[-1][0], int(lines[-1][1]), Path(lines[-1][0]).stem) if lines else None

    def root_in(self, job: Job) -> str:
        """The output of the first node that it refuses, or whose shape it knows less of than ONNX. Else the last."""
        import onnx
        import openvino as ov

        core, model = ov.Core(), onnx.shape_inference.infer_shapes(job.model(), data_prop=True)
        nodes, graph = list(model.graph.node), model.graph
        inferred = {entry.name: entry.type.tensor_type for entry in (*graph.value_info, *graph.output)}
        del graph.node[:]
        for node in nodes:
            graph.node.append(node)
            del graph.output[:]
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
            try:
                ports = core.read_model(model.SerializeToString()).outputs
            except RuntimeError:
                break
            ends = zip(ports, graph.output, strict=False)
            if any(_is_vaguer(port.partial_shape, inferred.get(entry.name)) for port, entry in ends):
                break
        return graph.output[0].name

    def script(self, model: onnx.ModelProto) -> Script:
        config = f", known(core, {self.device!r}, {self.config})" if self.config else ""
        lines = [
            source_of(infer, "openvino as ov") + (source_of(known) if self.config else ""),
            "core = ov.Core()",
            "network = core.read_model(model.SerializeToString())",
            f"compiled = core.compile_model(network, {self.device!r}{config})",
        ]
        setup = 'sys.modules["openvino.tools.ovc"] = None  # it sends telemetry on import'
        body = "\n".join([*lines, "return infer(compiled, feeds)"])
        return Script("import openvino as ov", body, setup, compile="\n".join(lines))


BACKEND = OpenVino


def _is_vaguer(shape: Any, inferred: Any) -> bool:
    """A rank that is lost counts even where ONNX lacks it too, since the CPU plugin refuses most ops then."""
    if shape.rank.is_dynamic:
        return True
    dims = zip(shape, inferred.shape.dim if inferred else (), strict=False)
    return any(own.is_dynamic and theirs.HasField("dim_value") for own, theirs in dims)


def known(core: Any, device: Any, config: Any) -> Any:
    """The settings that this release takes. Those before 2024 refuse the one for dynamic quantisation."""
    has_it = "DYNAMIC_QUANTIZATION_GROUP_SIZE" in core.get_property(device, "SUPPORTED_PROPERTIES")
    return {key: value for key, value in config.items() if has_it or key != "DYNAMIC_QUANTIZATION_GROUP_SIZE"}


def infer(compiled: Any, feeds: Any) -> Any:
    """Run it. OpenVINO drops unused inputs, renames one that is an output, and holds types NumPy lacks as bytes."""
    import numpy as np
    import onnx
    import openvino as ov

    foreign = {"bf16": 16, "f8e4m3": 17, "f8e5m2": 19, "u4": 21, "i4": 22, "f4e2m1": 23, "f8e8m0": 24}  # ONNX's numbers
    ports, inputs, outputs = compiled.inputs, dict(enumerate(feeds.values())), []
    if len(ports) != len(feeds):
        inputs = {k: feeds[name] for k, port in enumerate(ports) for name in port.names if name in feeds}
    for k, array in inputs.items():
        if ports[k].element_type.get_type_name() in foreign:
            inputs[k] = ov.Tensor(ports[k].element_type, list(array.shape))
            raw = np.frombuffer(onnx.numpy_helper.from_array(array).raw_data, np.uint8)
            inputs[k].data.reshape(-1).view(np.uint8)[:] = raw
    request = compiled.create_infer_request()
    for array, tensor in zip(request.infer(inputs).to_tuple(), request.output_tensors, strict=True):
        if element := foreign.get(tensor.element_type.get_type_name()):
            proto = onnx.TensorProto(dims=list(tensor.shape), data_type=element, raw_data=array.tobytes())
            array = onnx.numpy_helper.to_array(proto)
        outputs.append(array)
    return outputs
