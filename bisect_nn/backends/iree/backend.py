"""IREE on the CPU, through its own ONNX importer."""

from __future__ import annotations

import re
import signal
import subprocess
from collections.abc import Collection, Sequence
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
    require_passes,
    source_of,
)
from bisect_nn.core.errors import UsageError
from bisect_nn.environments.distribution import Distribution, installed_version

if TYPE_CHECKING:
    import onnx

# The flags that switch off what is optional in each stage of the compiler, from the last stage to the first.
STAGES = {
    "codegen": ("--iree-llvmcpu-enable-ukernels=none", "--iree-llvmcpu-target-cpu=generic"),
    "dispatch-creation": ("--iree-dispatch-creation-opt-level=O0", "--iree-opt-data-tiling=false"),
    "global-optimization": (
        "--iree-global-optimization-opt-level=O0",
        "--iree-opt-const-eval=false",
        "--iree-opt-const-expr-hoisting=false",
        "--iree-global-opt-propagate-transposes=false",
    ),
}
_KEEP_FLOAT64 = "--iree-input-demote-f64-to-f32=false"
_LACKS = re.compile(r"failed to legalize operation 'torch\.operator'")


class IreeIssueForm(IssueForm):
    admits_a_limit = r"(?i)\bunimplemented\b|\bunsupported\b|\bnot (yet )?supported"

    def bug(self, draft: Draft) -> dict[str, str]:
        failure = draft.finding.mismatch.failure
        is_at_run_time = failure is not None and failure.stage == "run"
        return {
            "What happened?": paragraphs(draft.expected, draft.actual, draft.traceback),
            "Steps to reproduce your issue": draft.steps,
            "What component(s) does this issue relate to?": "Runtime" if is_at_run_time else "Compiler",
            "Version information": draft.version,
            "Additional context": draft.environment,
        }


class Iree(Backend):
    name = "iree"
    title = "IREE"
    package = "iree.compiler"
    install = "pip install iree-base-compiler iree-base-runtime"
    distribution = Distribution(
        "iree-base-compiler", repository="https://github.com/iree-org/iree", needs=("iree-base-runtime=={}",)
    )
    issue_form = IreeIssueForm()
    traits = Traits(("IREE_",))
    slow = True
    option_table = (
        Option("backend", "its code generator; vmvx is a slow interpreter", ("llvm-cpu", "vmvx"), "llvm-cpu"),
        Option("cpu", "the CPU to generate code for", ("host", "generic"), "host"),
        Option("opt", "the level of optimisation", ("O0", "O1", "O2", "O3"), "O0"),
        Option("disable", f"stages to run without their optional work: {'+'.join(STAGES)}", harmless=r"[a-z+-]+"),
        Option("opset", "convert an older model to this opset first", harmless=r"\d\d"),
        Option("float64", "what becomes of float64", ("demote", "keep"), "demote"),
        Option("driver", "local-sync has one thread", ("local-task", "local-sync"), "local-task"),
    )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.disabled = [name for name in self.values["disable"].split("+") if name]
        require_passes(self.name, self.disabled, STAGES)
        if not options.get("opset", "0").isdecimal():
            raise UsageError(f"iree has no opset={options['opset']}. Give a whole number, such as 17.")
        self.opset = int(options.get("opset", "0"))
        flags = [
            "--iree-hal-target-device=local",
            f"--iree-hal-local-target-device-backends={self.values['backend']}",
            f"--iree-llvmcpu-target-cpu={self.values['cpu']}",
            f"--iree-opt-level={self.values['opt']}",
            *([_KEEP_FLOAT64] if self.values["float64"] == "keep" else []),
            *(flag for stage in self.disabled for flag in STAGES[stage]),
        ]
        self.flags = list({flag.partition("=")[0]: flag for flag in flags}.values())

    @classmethod
    def load(cls) -> None:
        import iree.compiler.extras.onnx_importer
        import iree.runtime  # noqa: F401

    def version(self) -> str:
        return installed_version("iree-base-compiler")

    def compile(self, job: Job) -> Run:
        job.stage("import")
        source = to_mlir(job.model(), self.opset)
        job.stage("compile")
        main = load_main(compile_mlir(source, self.flags), self.values["driver"])
        return lambda feeds: call_main(main, job.skeleton, feeds)

    def is_unsupported(self, error: BaseException) -> bool:
        return isinstance(error, NotImplementedError) or bool(_LACKS.search(str(error)))

    def levels(self) -> list[tuple[Options, str]]:
        return [self.without(stages)] if (stages := self._enabled()) else []

    def _enabled(self) -> list[str]:
        return [stage for stage in STAGES if stage not in self.disabled]

    def passes(self, job: Job) -> list[str]:
        return self._enabled()

    def without(self, passes: Sequence[str]) -> tuple[Options, str]:
        how = " ".join(["iree-compile", *(flag for stage in passes for flag in STAGES[stage])])
        return {**self.options, "disable": "+".join([*self.disabled, *passes])}, how

    def switches(self, op_types: Collection[str]) -> list[Switch]:
        """The settings to try. A second code generator that is right clears the stages before it."""
        switches = (
            Switch({"float64": "keep"}, f"iree-compile {_KEEP_FLOAT64}", "the stage input, which demotes float64"),
            Switch({"opset": "17"}, "iree-import-onnx --opset-version 17", "how IREE takes this op at an old opset"),
            Switch(
                {"backend": "vmvx"},
                "iree-compile --iree-hal-local-target-device-backends=vmvx",
                "the stage executable-targets, which generates code for the CPU",
            ),
        )
        return [switch for switch in switches if not switch.options.items() <= self.values.items()]

    def one_thread(self) -> Switch | None:
        is_single = self.values["driver"] == "local-sync"
        return None if is_single else Switch({"driver": "local-sync"}, 'the driver "local-sync"', RACE)

    def script(self, model: onnx.ModelProto) -> Script:
        helpers = source_of(to_mlir) + source_of(compile_mlir) + source_of(load_main) + source_of(call_main)
        once = f"{helpers}\nflags = {self.flags}\n"
        once += f"main = load_main(compile_mlir(to_mlir(model, {self.opset}), flags), {self.values['driver']!r})"
        body, stdlib = f"{once}\nreturn call_main(main, model, feeds)", ("re", "signal", "subprocess")
        return Script("import iree.compiler\nimport iree.runtime", body, stdlib=stdlib, compile=once)


BACKEND = Iree


def to_mlir(model: Any, opset: Any) -> Any:
    """Import the model as iree-import-onnx does."""
    import onnx
    from iree.compiler import ir
    from iree.compiler.extras import onnx_importer

    if any(not entry.domain and entry.version < opset for entry in model.opset_import):
        model = onnx.version_converter.convert_version(model, opset)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    model.graph.name = "main"
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context=ir.Context()).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    module.verify()
    return module.get_asm().encode()


def compile_mlir(source: Any, flags: Any) -> Any:
    """Run iree-compile. After a failure, stop it after each stage in turn, to name the first that fails."""
    from iree.compiler.tools.binaries import find_tool

    def run(*more: Any) -> Any:
        return subprocess.run([find_tool("iree-compile"), "-", *flags, *more], input=source, capture_output=True)

    if (done := run()).returncode == 0:
        return done.stdout
    stages = ("input", "global-optimization", "dispatch-creation", "flow", "stream", "executable-targets", "hal")
    stage = next((stage for stage in stages if run(f"--compile-to={stage}").returncode), "vm")
    said = re.findall(r"error: (.*)", done.stderr.decode(errors="replace")) or [f"exit status {done.returncode}"]
    reason = f"it dies of {signal.Signals(-done.returncode).name}" if done.returncode < 0 else said[0][:600]
    raise RuntimeError(f"iree-compile fails in the stage {stage}: {reason}")


def load_main(flatbuffer: Any, driver: Any) -> Any:
    from iree import runtime

    return runtime.load_vm_flatbuffer(flatbuffer, driver=driver).main


def call_main(main: Any, model: Any, feeds: Any) -> Any:
    """Run the module. IREE's integers have no sign, so outputs get back the one that is declared."""
    import numpy as np
    import onnx

    if any(
        not isinstance(x, np.ndarray) or x.dtype.kind not in "biufc" or x.dtype.isbuiltin == 2 for x in feeds.values()
    ):
        raise NotImplementedError("IREE's Python API takes only tensors of NumPy's own number types")
    results, outputs = main(*feeds.values()), []
    for entry, result in zip(model.graph.output, [results] if len(model.graph.output) == 1 else results, strict=True):
        value = np.array(result.to_host() if hasattr(result, "to_host") else result)
        declared = onnx.helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type or onnx.TensorProto.FLOAT)
        is_unsigned = value.dtype.kind == "i" and declared.kind == "u" and value.itemsize == declared.itemsize
        outputs.append(value.view(declared) if is_unsigned else value)
    return outputs
