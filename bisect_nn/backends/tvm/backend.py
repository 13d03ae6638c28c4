"""Apache TVM, through the Relax ONNX importer."""

from __future__ import annotations

import os
import re
import runpy
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.abilities import Following, See, WatchedJob, WatchedRun
from bisect_nn.backends.protocol import (
    DIMS,
    TRIAL_MODEL,
    Backend,
    Job,
    Option,
    Options,
    Run,
    Script,
    Traits,
    content_id,
    require_a_relu,
    require_passes,
)
from bisect_nn.backends.tvm import codegen, importing, tuning
from bisect_nn.backends.tvm.project import DISTRIBUTION, ISSUE_FORM
from bisect_nn.backends.tvm.script import (
    has_unnamed_dims,
    pack,
    skip_passes,
    type_of,
    unpack,
    with_named_dims,
    write_script,
)
from bisect_nn.backends.tvm.watching import Tracer
from bisect_nn.core.errors import CannotRun, UsageError, listing
from bisect_nn.core.results import Failure, Source

if TYPE_CHECKING:
    import onnx

# Lowering needs every other pass of the stock pipelines.
FUSING_PASSES = ("FuseOps", "FoldConstant")
TUNING_PASSES = ("MetaScheduleApplyDatabase", "DecomposeOps")
_VECTOR_FEATURES = re.compile("avx|amx|sse|fma|f16c|sve|dotprod|i8mm")


class Tvm(Backend):
    name = "tvm"
    title = "TVM"
    package = "tvm"
    distribution = DISTRIBUTION
    issue_form = ISSUE_FORM
    # Errors name its variables. lv1 and the like are no plain words anyway.
    traits = Traits(("TVM_",), shares_process=True, varying_words=r"\b[lg]v\b")
    install = "pip install apache-tvm 'apache-tvm-ffi<0.1.15'"
    records_pass = TUNING_PASSES[0]
    slow = True
    can_run_unoptimised = True
    option_table = (
        Option("target", "llvm, cuda, or another target kind or tag", default="llvm", harmless=r"[\w-]+"),
        Option("mcpu", "the CPU to generate code for, such as znver3", harmless=r"[\w-]+"),
        Option("pipeline", "FILE.py:FUNCTION, or a stock one", ("default", "fused"), "default", names="code"),
        Option("disable", "passes to switch off, as A+B", harmless=r"[\w.]+(\+[\w.]+)*"),
        Option("tuning", "a MetaSchedule database folder to apply, after fusing", names="data"),
        DIMS,
        Option("frontend", "what it imports; torch takes a PyTorch module, without ONNX", ("onnx", "torch"), "onnx"),
    )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        kind = self.values["target"]
        self.target: Any = {"kind": kind, "mcpu": options["mcpu"]} if "mcpu" in options else kind
        self.on_cpu = kind == "llvm"
        self.disabled = [name for name in options.get("disable", "").split("+") if name]
        self.tuning = options.get("tuning")
        self.pipeline = self.values["pipeline"]
        self.file, _, self.function = self.pipeline.rpartition(":")
        if self.pipeline not in ("default", "fused") and not (self.file and self.function.isidentifier()):
            raise UsageError(f"tvm has no pipeline={self.pipeline}. Use default, fused or FILE.py:FUNCTION.")
        if self.file and not os.path.isfile(self.file):
            raise CannotRun(f"The pipeline file {self.file} does not exist. Check the path.")
        if self.tuning:
            tuning.require_database(Path(self.tuning))
        self.records_file = Path(self.tuning, tuning.RECORDS) if self.tuning else None
        self.user_code = (os.path.abspath(self.file),) if self.file else ()
        self.uses_device = not self.on_cpu
        self.is_symbolic = self.values["dims"] == "symbolic"
        if self.is_symbolic and self.tuning:
            raise UsageError("Tuning records match exact shapes, so tvm takes tuning= or dims=symbolic, not both.")

    def symbolic(self) -> Options | None:
        return None if self.is_symbolic or self.tuning else {**self.options, "dims": "symbolic"}

    def with_native_halves(self) -> Options | None:
        """That CPU converts float16 itself. It has no fused multiply-add, which would round in another way."""
        is_generic = self.on_cpu and "mcpu" not in self.options and not self.tuning
        return {**self.options, "mcpu": "ivybridge"} if is_generic else None

    def can_watch(self, op_types: Collection[str]) -> bool:
        """Whether a run's calls are known ahead and match the ops, which takes no branches and no fusion."""
        is_plain = self.on_cpu and self.pipeline == "default" and not self.tuning and not self.is_symbolic
        return is_plain and "If" not in op_types

    @classmethod
    def load(cls) -> None:
        import onnx.inliner  # noqa: F401
        import tvm.relax.frontend.onnx  # noqa: F401

    def version(self) -> str:
        import tvm

        self.device()
        if self.uses_device:
            advice = f"Check the toolkit for the target {self.target}; CUDA needs the package cuda-bindings."
            require_a_relu(Tvm({"target": self.values["target"]}), advice)
        build = [f"commit {commit}"] if (commit := _commit()) else []
        if self.file:
            self._own_passes()
            build.append(f"pipeline {content_id(self.file)}")
        if self.tuning:
            tuning.database_at(Path(self.tuning))
            build.append(f"tuning {content_id(Path(self.tuning, tuning.RECORDS))}")
        if self.disabled:
            require_passes("TVM's pipeline for a lone Relu", self.disabled, self._passes_to_disable())
        return ", ".join([tvm.__version__, *build])

    def _passes_to_disable(self) -> set[str]:
        """Those that a trial compile runs, less the ones that `disable` names and that run all the same."""
        import onnx
        from tvm.relax.frontend.onnx import from_onnx

        def started(side: Tvm) -> set[str]:
            job = Job(onnx.parser.parse_model(TRIAL_MODEL), Path(), {}, print, print, Path())
            names: list[str] = []
            with suppress(Exception):  # as without a pass that lowering needs
                side.build(from_onnx(job.skeleton), job, _noting_starts(names))
            return set(names)

        every = started(Tvm({**self.options, "disable": ""})) | {*FUSING_PASSES, *TUNING_PASSES}
        return every - (started(self) & set(self.disabled))

    def device(self) -> Any:
        import tvm

        try:
            target = tvm.target.Target(self.target)
        except Exception as error:
            raise UsageError(f"TVM does not know the target {self.target}: {str(error)[:200]}") from None
        device = tvm.device(target.get_target_device_type())
        if not device.exist:
            raise UsageError(f"This machine or this build of TVM has no {target.kind.name} device. Use target=llvm.")
        if self.on_cpu and "mcpu" in self.options:
            _require_runnable_cpu(self.options["mcpu"])
        return device

    def _own_passes(self) -> Any:
        if (folder := os.path.dirname(os.path.abspath(self.file))) not in sys.path:
            sys.path.append(folder)
        try:
            found = runpy.run_path(self.file).get(self.function)
        except Exception as error:
            raise UsageError(f"The pipeline file {self.file} cannot be loaded: {error!r}. Fix it first.") from None
        if not callable(found):
            raise UsageError(f"{self.file} defines no function {self.function}. Write pipeline=FILE.py:FUNCTION.")
        return found

    def _import(self, job: Job) -> Any:
        import onnx.inliner
        from tvm.relax.frontend.onnx import from_onnx

        if self.values["frontend"] != "onnx":
            raise UsageError("tvm:frontend=torch needs a PyTorch module, not ONNX. Write bisect-nn FILE.py:FUNCTION.")
        job.stage("import")
        with importing.importable(job) as model:
            flat = onnx.inliner.inline_local_functions(model) if model.functions else model
            if self.is_symbolic:
                if has_unnamed_dims(flat):
                    job.note("TVM takes all unnamed dims for one, and refuses -1, so each was given a name of its own.")
                    flat = with_named_dims(flat)
                return from_onnx(flat)
            return from_onnx(flat, shape_dict={name: list(shape) for name, shape in job.shapes.items()})

    def build(self, module: Any, job: Job, *onlookers: Any) -> Any:
        import tvm

        job.stage("compile")
        target = tvm.target.Target(self.target)
        skipping = [skip_passes(self.disabled)] if self.disabled and self.file else []
        with tvm.transform.PassContext(disabled_pass=self.disabled, instruments=[*skipping, *onlookers]):
            if self.file and not isinstance(module := self._own_passes()(module), tvm.IRModule):
                raise UsageError(f"{self.pipeline} returned {type(module).__name__}. It must return an IRModule.")
            if self.tuning:
                return tuning.database_at(Path(self.tuning)).build(module, target, job)
            if self.pipeline == "fused":
                fused = tvm.relax.get_default_pipeline(target)
                return tvm.compile(module, target=target, relax_pipeline=fused)
            return tvm.compile(module, target=target)

    def compile(self, job: Job) -> Run:
        if isinstance(job, WatchedJob):
            return self._compile_watched(job)
        module = self._import(job)
        is_stock = self.on_cpu and self.pipeline == "default" and not self.tuning
        with codegen.on_threads(job.threads if is_stock else 1):
            built = self.build(module, job)
        return self._load(built, module, job)[1]

    def _compile_watched(self, job: WatchedJob) -> Run:
        tracer = Tracer()
        with tracer.importing():
            module = self._import(job)
        with codegen.on_threads(job.threads):
            built = self.build(module, job, tracer.instrument())
        machine, run = self._load(built, module, job)
        try:
            plan = tracer.plan(module, job.names)
        except Exception:  # the scan then compiles the model again, with its tensors exposed
            return run

        def watched(feeds: dict[str, Any], see: See) -> Sequence[Any]:
            with plan.watching(machine, list(feeds.values()), lambda name, value: see(name, unpack(value))):
                return run(feeds)

        return WatchedRun(run, watched, plan.names)

    def _load(self, built: Any, imported: Any, job: Job) -> tuple[Any, Run]:
        import tvm

        device, single = self.device(), len(job.skeleton.graph.output) == 1
        machine = tvm.relax.VirtualMachine(built, device)
        main, declared = machine["main"], type_of(imported["main"]).ret

        def run(feeds: dict[str, Any]) -> list[Any]:
            result = unpack(main(*(pack(value, device) for value in feeds.values())), declared)
            return [result] if single else list(result)

        return machine, run

    def follow_import(self, job: Job, following: Following) -> None:
        with importing.followed(following):
            self._import(job)

    def converter(self, op_type: str, opset: int) -> Any:
        return importing.converter_of(op_type, opset)

    def raised_at(self, failure: Failure) -> Source | None:
        return importing.raising_line(failure.traceback)

    def is_unsupported(self, error: BaseException) -> bool:
        return isinstance(error, NotImplementedError) or "operators are not supported" in str(error)

    def levels(self) -> list[tuple[Options, str]]:
        untuned = {key: value for key, value in self.options.items() if key != "tuning"}
        plain = {key: value for key, value in untuned.items() if key not in ("pipeline", "disable")}
        levels: list[tuple[Options, str]] = []
        if not self.on_cpu and not set(FUSING_PASSES) <= set(self.disabled):  # there the default pipeline fuses
            how = f"tvm.compile alone, under tvm.transform.PassContext(disabled_pass={list(FUSING_PASSES)})"
            levels.append(({**plain, "disable": "+".join(FUSING_PASSES)}, how))
        if self.tuning or self.pipeline != "default":
            levels.append((plain, "tvm.compile with its default pipeline alone"))
        if self.tuning:
            levels.append(({"pipeline": "fused", **untuned}, "the same pipeline without the tuning records"))
        return levels

    def passes(self, job: Job) -> list[str]:
        return self.passes_of(self._import(job) if self.file else None)

    def passes_of(self, module: Any) -> list[str]:
        import tvm

        started: list[str] = []
        if self.file:
            # A pass that fails is the last to have started.
            with suppress(Exception), tvm.transform.PassContext(instruments=[_noting_starts(started)]):
                self._own_passes()(module)
        # The last comes first: earlier ones often only prepare the ground.
        fuses = bool(self.tuning) or self.pipeline == "fused" or not self.on_cpu
        stock = (TUNING_PASSES if self.tuning else ()) + (FUSING_PASSES if fuses else ())
        return [name for name in dict.fromkeys([*stock, *reversed(started)]) if name != "sequential"]

    def without(self, passes: Sequence[str]) -> tuple[Options, str]:
        how = f"tvm.transform.PassContext(disabled_pass={list(passes)})"
        options = {**self.options, "disable": "+".join([*self.disabled, *passes])}
        return options, f"{how} for a pass in a Sequential; else remove its call" if self.file else how

    def without_records(self, lines: Collection[int], folder: Path) -> Options:
        tuning.copy_without(Path(self.options["tuning"]), lines, folder)
        return {**self.options, "tuning": str(folder)}

    def script(self, model: onnx.ModelProto) -> Script:
        return write_script(self, model)


BACKEND = Tvm


def _noting_starts(names: list[str]) -> Any:
    """An instrument that appends the name of each pass that starts."""
    import tvm

    @tvm.instrument.pass_instrument
    class NoteStarts:
        def run_before_pass(self, _module: Any, info: Any) -> None:
            names.append(str(info.name))

    return NoteStarts()


def _commit() -> str:
    """Recent builds stamp it beside their version, and older ones into their library."""
    import tvm

    stamped = getattr(sys.modules.get("tvm._version"), "commit_id", None)
    commit = str(stamped or tvm.support.libinfo().get("GIT_COMMIT_HASH", "")).removeprefix("g")
    return commit[:9] if re.fullmatch("[0-9a-f]+", commit) else ""


def _require_runnable_cpu(mcpu: str) -> None:
    """TVM falls back to a generic CPU for an unknown name, and dies of SIGILL on one that is too new."""
    import tvm
    from tvm.target import codegen

    def features(cpu: str) -> set[str]:
        target = tvm.target.Target({"kind": "llvm", "mcpu": cpu})
        return set(filter(_VECTOR_FEATURES.match, map(str, codegen.llvm_get_cpu_features(target))))

    known = list(map(str, codegen.llvm_get_cpu_archlist(tvm.target.Target("llvm"))))
    if mcpu not in known:
        raise UsageError(f"LLVM does not know mcpu={mcpu}. It knows {listing(known, most=200)}.")
    host = str(codegen.llvm_get_system_cpu())
    if host != "generic" and (missing := features(mcpu) - features(host)):
        raise UsageError(f"mcpu={mcpu} needs {listing(sorted(missing))}, which this CPU lacks. Use mcpu={host}.")
