"""ONNX Runtime."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.ort import switches
from bisect_nn.backends.ort.project import DISTRIBUTION, ISSUE_FORM
from bisect_nn.backends.protocol import (
    RACE,
    TRIAL_MODEL,
    Backend,
    Coverage,
    Job,
    Option,
    Options,
    Run,
    Script,
    Switch,
    Traits,
    content_id,
    require_passes,
    source_of,
)
from bisect_nn.core.errors import CannotRun, UsageError, listing
from bisect_nn.core.results import Failure, Source

if TYPE_CHECKING:
    import onnx

LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
# Types that NumPy lacks, which `InferenceSession.run` can neither take nor return.
_FOREIGN = re.compile(r"tensor\((bfloat16|float8\w*|float4\w*|u?int[24])\)")

# As in "/src/onnxruntime/core/graph/model.cc:181 void onnxruntime::Model::Load(int) ...", or "op.h:9 Compute ...".
_RAISED_AT = re.compile(
    r"((?:\bonnxruntime/(?:core|contrib_ops)/[\w/]*)?\b\w+\.(?:cc|cpp|cu|h)):(\d+) "
    r"(?:[^()]{0,120}?(?=[\w:]+::[\w~]+(?:<[^()]*>::\w+)?\())?([\w:~]+)"
)
_VARYING_WORDS = r"Name:'.*?' Status|Load model from \S+ failed:"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_MODULE = "onnxruntime as ort"
_READS_WEIGHTS_FOLDER = (1, 21)
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class OnnxRuntime(Backend):
    name = "ort"
    title = "ONNX Runtime"
    package = "onnxruntime"
    distribution = DISTRIBUTION
    issue_form = ISSUE_FORM
    install = "pip install onnxruntime"
    traits = Traits(("ORT_",), {"ORT_DISABLE_TELEMETRY": "1"}, shares_process=True, varying_words=_VARYING_WORDS)
    option_table = (
        Option("opt", "the level of optimisation", tuple(LEVELS), "all"),
        Option("provider", "CPU, CUDA, Tensorrt, ...", default="CPU", harmless=r"[\w-]+"),
        Option("threads", "the number of threads inside an op", harmless=r"\d{1,3}"),
        Option("disable", "optimisers to switch off, as A+B", harmless=r"\w+(\+\w+)*"),
        Option("provider.use_tf32", "0 or 1, for CUDA", harmless="[01]"),
        Option("provider.device_id", "which GPU, from 0", harmless=r"\d{1,3}"),
        Option("provider.", "any other option of the provider"),
        Option("config.", "a session config entry"),
        Option("custom_ops", "a custom-op library to register", names="code"),
    )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.level = self.values["opt"]
        self.disabled = [name for name in options.get("disable", "").split("+") if name]
        self.provider = self.values["provider"].removesuffix("ExecutionProvider") + "ExecutionProvider"
        self.config, self.provider_options = (
            {key.removeprefix(prefix): value for key, value in options.items() if key.startswith(prefix)}
            for prefix in ("config.", "provider.")
        )
        self.providers = [(self.provider, self.provider_options) if self.provider_options else self.provider]
        self.needs_cuda = self.provider in (_CUDA, "TensorrtExecutionProvider")
        self.library = options.get("custom_ops")
        if not options.get("threads", "0").isdecimal():
            raise UsageError(f"ort has no threads={options['threads']}. Give a whole number.")
        self.threads = int(options.get("threads", "0"))
        if self.library and not os.path.isfile(self.library):
            raise CannotRun(f"The custom-op library {self.library} does not exist. Check the path.")
        self.user_code = (os.path.abspath(self.library),) if self.library else ()
        self.uses_device = self.provider != _CPU
        self.can_run_unoptimised = self.provider in (_CPU, _CUDA)  # the others have an optimiser of their own

    @classmethod
    def load(cls) -> None:
        os.environ.update(cls.traits.telemetry_off)
        import onnxruntime  # noqa: F401

    def version(self) -> str:
        import onnx
        import onnxruntime as ort

        available = ort.get_available_providers()
        if self.provider not in available:
            raise UsageError(f"This build of ONNX Runtime has no {self.provider}. It has {listing(available)}.")
        if not hasattr(ort.GraphOptimizationLevel, LEVELS[self.level]):
            raise UsageError(f"ONNX Runtime {ort.__version__} has no opt={self.level}. Use extended or all.")
        trial = Job(onnx.parser.parse_model(TRIAL_MODEL), Path(), {}, print, print, Path())
        # A provider or a library can be there and not load.
        if self.options.keys() - {"opt", "python", "version", "disable"}:
            try:
                self._session(trial)
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(f"ONNX Runtime refuses these options: {str(error)[:300]}") from None
        if self.disabled:  # its log names every transformer that these options could run, whatever the model
            sides = OnnxRuntime({}), OnnxRuntime({**self.options, "opt": "all", "disable": ""})
            require_passes(self.title, self.disabled, {name for side in sides for name in side.passes(trial)})
        package = getattr(ort, "package_name", None) or self.package
        commit = re.search(r"git-commit-id=(\w+)", ort.get_build_info()) if hasattr(ort, "get_build_info") else None
        build = [] if package == self.package else [package]
        build += [f"commit {commit[1]}"] if commit else []
        build += [f"custom ops {content_id(self.library)}"] if self.library else []
        return ", ".join([ort.__version__, *build])

    def _session(self, job: Job, log_level: int = 3, save_to: Path | None = None, copy_weights: bool = False) -> Any:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.log_severity_level = log_level
        options.intra_op_num_threads = self.threads
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[self.level])
        # Idle threads that spin would take the cores from the other side. Results do not depend on it.
        own = {_WEIGHTS_FOLDER: str(job.folder), "session.intra_op.allow_spinning": "0"}
        if self.provider != _CPU:
            own["session.record_ep_graph_assignment_info"] = "1"
        if save_to:
            options.optimized_model_filepath = str(save_to)
            own["session.disable_prepacking"] = "1"  # this session never runs
        if copy_weights:
            own["session.optimized_model_external_initializers_file_name"] = "weights"
        for key, value in (own | self.config).items():
            options.add_session_config_entry(key, value)
        if self.library:
            options.register_custom_ops_library(os.path.abspath(self.library))
        if self.needs_cuda:
            load_cuda_libraries()
        with _loadable(job) as source:
            session = ort.InferenceSession(source, options, providers=self.providers, disabled_optimizers=self.disabled)
        if self.provider not in session.get_providers():  # it falls back to the CPU with only a warning
            raise UsageError(
                f"{self.provider} did not load, so ONNX Runtime would run on the CPU. Check its drivers and options."
            )
        session.disable_fallback()
        return session

    def compile(self, job: Job) -> Run:
        import onnxruntime as ort

        session = self._session(job)
        if self.provider != _CPU:
            self._report_placement(session, job)
        types = [entry.type for entry in (*session.get_inputs(), *session.get_outputs())]
        if not any(map(_FOREIGN.fullmatch, types)):
            return lambda feeds: session.run(None, feeds)
        has_bytes = hasattr(ort.OrtValue, "tensor_size_in_bytes")
        if has_bytes and all(name.startswith("tensor(") and name != "tensor(string)" for name in types):
            return lambda feeds: run_on_bytes(session, feeds)
        return self._through_float32(job, session)

    def _report_placement(self, session: Any, job: Job) -> None:
        """Nodes that a provider lacks go to the CPU without a word."""
        nodes: Counter[str] = Counter()
        if hasattr(session, "get_provider_graph_assignment_info"):
            for part in session.get_provider_graph_assignment_info():
                nodes[part.ep_name] += len(part.get_nodes())
        elif not (nodes := switches.nodes_by_provider(self._log(job))):
            job.note("This release of ONNX Runtime does not say which provider ran which node.")
            return
        shares = (f"{name} ran {nodes[name]}" for name in dict.fromkeys([self.provider, *nodes]))
        job.note(f"{', and '.join(shares)} of the {nodes.total()} nodes.")
        if not nodes[self.provider]:
            advice = "Check that it supports the model's ops, dtypes and opset, or choose another provider."
            job.cover(Coverage(f"{self.provider} runs no node of this model, so only the CPU was tested. {advice}"))

    def _log(self, job: Job) -> str:
        return switches.log_of(lambda: self._session(job, log_level=0))

    def _through_float32(self, job: Job, session: Any) -> Run:
        """No call takes both sequences and the types that NumPy lacks. Float32 holds those exactly."""
        from onnx import TensorProto, ValueInfoProto, helper

        from bisect_nn.graph.walk import copy_of

        found = ((end.name, _FOREIGN.fullmatch(end.type)) for end in (*session.get_inputs(), *session.get_outputs()))
        types = {name: TensorProto.DataType.Value(match[1].upper()) for name, match in found if match}
        model, wide = copy_of(job.skeleton), "/bisect_nn/float32"
        graph = model.graph
        for entry in (entry for entry in graph.input if entry.name in types):
            graph.node.insert(0, helper.make_node("Cast", [entry.name + wide], [entry.name], to=types[entry.name]))
            entry.name += wide
            entry.type.tensor_type.elem_type = TensorProto.FLOAT
        for entry in (entry for entry in graph.output if entry.name in types):
            graph.node.append(helper.make_node("Cast", [entry.name], [f"{entry.name}{wide}/out"], to=TensorProto.FLOAT))
            entry.CopyFrom(ValueInfoProto(name=graph.node[-1].output[0]))
        wrapped = self._session(replace(job, skeleton=model))

        def run(feeds: dict[str, Any]) -> list[Any]:
            own = {name: value for name, value in feeds.items() if name not in types}
            own |= {name + wide: value.astype("float32") for name, value in feeds.items() if name in types}
            return [
                value.astype(helper.tensor_dtype_to_np_dtype(types[entry.name])) if entry.name in types else value
                for entry, value in zip(job.skeleton.graph.output, wrapped.run(None, own), strict=True)
            ]

        return run

    def raised_at(self, failure: Failure) -> Source | None:
        found = _RAISED_AT.search(failure.message)
        return Source(found[1], int(found[2]), found[3]) if found else None

    def is_unsupported(self, error: BaseException) -> bool:
        return bool(re.search("NOT_IMPLEMENTED|is not a registered function/op|No Op registered", str(error)))

    def optimised_ops(self, job: Job) -> list[tuple[str, str]]:
        import onnx

        from bisect_nn.graph.walk import nested_nodes

        with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
            path = Path(folder, "optimised.onnx")
            try:
                self._session(job, save_to=path)
            except Exception:  # the weights that it changed go into the model file, which holds 2 GB
                self._session(job, save_to=path, copy_weights=True)
            nodes = onnx.load(path, load_external_data=False).graph.node
        return [(node.domain, node.op_type) for node in nested_nodes(nodes)]

    def levels(self) -> list[tuple[Options, str]]:
        lower = list(LEVELS)[: list(LEVELS).index(self.level)]
        how = "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel."
        return [({**self.options, "opt": level}, how + LEVELS[level]) for level in lower]

    def passes(self, job: Job) -> list[str]:
        return switches.optimisers_in(self._log(job))

    def without(self, passes: Sequence[str]) -> tuple[Options, str]:
        options = {**self.options, "disable": "+".join([*self.disabled, *passes])}
        return options, f"InferenceSession(..., disabled_optimizers={list(passes)})"

    def switches(self, op_types: Collection[str]) -> list[Switch]:
        return list(switches.for_ops(self.provider, self.options, op_types))

    def one_thread(self) -> Switch | None:
        how = "options.intra_op_num_threads = 1 (threads=1 in a spec)"
        return None if self.threads == 1 or self.uses_device else Switch({"threads": "1"}, how, RACE)

    def script(self, model: onnx.ModelProto) -> Script:
        from onnx import helper

        lines = [f"options.add_session_config_entry({key!r}, {value!r})" for key, value in self.config.items()]
        if self.level != "all":
            lines.append(f"options.graph_optimization_level = ort.GraphOptimizationLevel.{LEVELS[self.level]}")
        if self.threads:
            lines.append(f"options.intra_op_num_threads = {self.threads}")
        if self.library:
            lines.append("options.register_custom_ops_library(custom_ops)")
        arguments = ["model.SerializeToString()", f"providers={self.providers}"]
        if lines:
            lines.insert(0, "options = ort.SessionOptions()")
            arguments.insert(1, "options")
        if self.disabled:
            arguments.append(f"disabled_optimizers={self.disabled}")
        if self.needs_cuda:
            lines += [source_of(load_cuda_libraries, _MODULE), "load_cuda_libraries()"]
        lines.append(f"session = ort.InferenceSession({', '.join(arguments)})")
        if self.provider != _CPU:
            lines.append(f'assert {self.provider!r} in session.get_providers(), "the provider is missing"')
        types = {entry.type.tensor_type.elem_type for entry in (*model.graph.input, *model.graph.output)}
        is_foreign = any(helper.tensor_dtype_to_np_dtype(t).isbuiltin == 2 for t in types if t)
        lines += [source_of(run_on_bytes, _MODULE)] if is_foreign else []
        run = "return run_on_bytes(session, feeds)" if is_foreign else "return session.run(None, feeds)"
        return Script(
            imports=f"import {_MODULE}",
            body="\n".join([*lines, run]),
            compile="\n".join(lines),
            setup='os.environ["ORT_DISABLE_TELEMETRY"] = "1"',
            stdlib=("os", "ctypes") if is_foreign else ("os",),
            paths={"custom_ops": self.library} if self.library else {},
            reads_weight_files=True,  # a serialised model ends at 2 GB
        )


BACKEND = OnnxRuntime


@contextlib.contextmanager
def _loadable(job: Job) -> Iterator[bytes | str]:
    """Old releases find external weights only beside a model that they load from a file."""
    import onnxruntime as ort

    from bisect_nn.graph import weights

    if tuple(map(int, re.findall(r"\d+", ort.__version__)[:2])) >= _READS_WEIGHTS_FOLDER:
        yield job.skeleton.SerializeToString()
    elif weights.external_bytes(job.skeleton, job.folder) < weights.MOST_IN_ONE_FILE:
        yield job.model().SerializeToString()  # as repro.py does, so its errors have the same words
    else:
        with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
            job.save(path := Path(folder, "model.onnx"))
            yield str(path)


def load_cuda_libraries() -> Any:
    """Load the CUDA libraries that pip installed, which the loader does not find."""
    import onnxruntime as ort

    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()


def run_on_bytes(session: Any, feeds: Any) -> Any:
    """Run the session on raw bytes, since NumPy lacks some of these dtypes."""
    import onnx
    import onnxruntime as ort

    inputs, outputs = {}, []
    for name, array in feeds.items():
        tensor = onnx.numpy_helper.from_array(array)
        inputs[name] = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
        ctypes.memmove(inputs[name].data_ptr(), tensor.raw_data, len(tensor.raw_data))
    for value in session.run_with_ort_values(None, inputs):
        raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        tensor = onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=raw)
        outputs.append(onnx.numpy_helper.to_array(tensor))
    return outputs
