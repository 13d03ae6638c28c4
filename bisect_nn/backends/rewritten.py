"""A side that runs each model through a rewriter, and then on a runtime."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from bisect_nn.backends.abilities import (
    HasLevels,
    HasPasses,
    HasSwitches,
    ListsOps,
    LocatesErrors,
    Specialising,
    Threaded,
)
from bisect_nn.backends.issue_form import IssueForm
from bisect_nn.backends.protocol import Backend, Job, Option, Options, Run, Script, Switch, require_passes
from bisect_nn.backends.registry import telemetry_setup
from bisect_nn.backends.rewriter import Rewriter, rewriter_named, rewriter_names
from bisect_nn.core.errors import UsageError, listing
from bisect_nn.environments.distribution import Distribution, installed_version

if TYPE_CHECKING:
    import onnx

    from bisect_nn.core.results import Failure, Finding, Source

REWRITE, SKIP = "rewrite", "rewrite.disable"
_MOST_INLINE_ELEMENTS = 1 << 27  # a serialised model ends at 2 GB
OPTIONS = (
    Option(REWRITE, "a tool that rewrites each model first", rewriter_names()),
    Option(SKIP, "that tool's passes to leave out, as A+B", harmless=r"[\w.]+(\+[\w.]+)*"),
)


class Rewritten(Backend):
    """A runtime behind a rewriter. It has the runtime's abilities, but for those that name inner tensors."""

    kind: ClassVar[type[Backend]]
    tool: ClassVar[Rewriter]

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.runtime = self.kind(options)
        self.skipped = [name for name in options.get(SKIP, "").split("+") if name]
        self.uses_device, self.user_code = self.runtime.uses_device, (self.tool.name, self.runtime.user_code)
        self.is_symbolic = isinstance(self.runtime, Specialising) and self.runtime.is_symbolic
        self.can_run_unoptimised = getattr(self.runtime, "can_run_unoptimised", isinstance(self.runtime, HasLevels))

    @classmethod
    def load(cls) -> None:
        cls.kind.load()  # first, since it switches off the telemetry of a runtime that the tool may import
        import_module(cls.tool.imports)

    def version(self) -> str:
        if self.skipped:
            require_passes(self.tool.name, self.skipped, self.tool.passes())
        return f"{self.runtime.version()}, after {self.tool.name} {installed_version(self.tool.distribution.name)}"

    def rewritten(self, job: Job) -> Path:
        """A new file with the model as the runtime gets it. Only past 1 GB are its weights in a file beside it."""
        from bisect_nn.graph import weights

        path, after = Path(tempfile.mkdtemp(dir=job.scratch), "rewritten.onnx"), self._rewrite(job)
        weights.save(after.skeleton, after.folder, path)
        return path

    def _rewrite(self, job: Job) -> Job:
        from bisect_nn.graph import weights
        from bisect_nn.graph.walk import with_output_types

        try:
            model = self.tool.rewrite(with_output_types(job.model()), self.skipped)
        except Exception:
            vars(self)["package"] = self.tool.name  # whose frames the traceback keeps
            raise
        shapes = {entry.name: job.shapes[entry.name] for entry in model.graph.input if entry.name in job.shapes}
        if sum(math.prod(tensor.dims) for tensor in model.graph.initializer) > _MOST_INLINE_ELEMENTS:
            job = replace(job, folder=Path(tempfile.mkdtemp(dir=job.scratch)))
            model = weights.spill(model, job.folder / "weights")
        return replace(job, skeleton=model, shapes=shapes)

    def compile(self, job: Job) -> Run:
        rewritten = self._rewrite(job)
        run, inputs = self.runtime.compile(rewritten), [entry.name for entry in rewritten.skeleton.graph.input]
        return lambda feeds: run({name: feeds[name] for name in inputs if name in feeds})

    def script(self, model: onnx.ModelProto) -> Script:
        own = self.runtime.script(model)
        steps = [self.tool.helpers(self.skipped), self.tool.statement(self.skipped), own.compile]
        once = "\n".join(filter(None, steps))
        fed = "feeds = {x.name: feeds[x.name] for x in model.graph.input if x.name in feeds}  # some may have gone"
        imports = "\n".join(filter(None, [own.imports, f"import {self.tool.imports}"]))
        # The tools fold constants on another runtime.
        setup = "\n".join(dict.fromkeys([*own.setup.splitlines(), *telemetry_setup().splitlines()]))
        own = replace(own, imports=imports, setup=setup, stdlib=(*own.stdlib, "os"), reads_weight_files=False)
        return replace(own, body=f"{once}\n{fed}\n{own.run}", compile=once)

    def is_unsupported(self, error: BaseException) -> bool:
        return self.runtime.is_unsupported(error)

    def rewriter_passes(self, _: Job) -> list[str]:
        return [name for name in self.tool.passes() if name not in self.skipped]

    def without_rewrites(self, passes: Sequence[str]) -> tuple[Options, str]:
        skipped = [*self.skipped, *passes]
        return {**self.options, SKIP: "+".join(skipped)}, self.tool.advice(skipped)

    def runtime_levels(self) -> list[tuple[Options, str]]:
        return self.runtime.levels() if isinstance(self.runtime, HasLevels) else []

    def levels(self) -> list[tuple[Options, str]]:
        """The runtime's levels of optimisation, after a first that also leaves out the rewriter."""
        lower = self.runtime_levels()
        return [(without_tool(lower[0][0] if lower else self.options), f"leave out {self.tool.name}"), *lower]

    def passes(self, job: Job) -> list[str]:
        return self.runtime.passes(self._rewrite(job)) if isinstance(self.runtime, HasPasses) else []

    def without(self, passes: Sequence[str]) -> tuple[Options, str]:
        assert isinstance(self.runtime, HasPasses)
        return self.runtime.without(passes)

    def optimised_ops(self, job: Job) -> list[tuple[str, str]] | None:
        return self.runtime.optimised_ops(self._rewrite(job)) if isinstance(self.runtime, ListsOps) else None

    def switches(self, op_types: Collection[str]) -> list[Switch]:
        return self.runtime.switches(op_types) if isinstance(self.runtime, HasSwitches) else []

    def one_thread(self) -> Switch | None:
        return self.runtime.one_thread() if isinstance(self.runtime, Threaded) else None

    def symbolic(self) -> Options | None:
        return self.runtime.symbolic() if isinstance(self.runtime, Specialising) else None

    def raised_at(self, failure: Failure) -> Source | None:
        if failure.traceback and failure.traceback[-1].file.startswith(f"{self.tool.name}/"):
            return failure.traceback[-1]
        return self.runtime.raised_at(failure) if isinstance(self.runtime, LocatesErrors) else None


def require_tool(options: Options) -> None:
    if options.get(REWRITE) not in rewriter_names():
        raise UsageError(f"Name a rewriter as {REWRITE}=NAME. The rewriters are {listing(rewriter_names())}.")


def without_tool(options: Options) -> Options:
    """The options less the rewriter's. A `version` is the tool's, and its environment stays as `python`."""
    return {key: value for key, value in options.items() if key not in (REWRITE, SKIP, "version")}


class _EitherForm(IssueForm):
    def __init__(self, tool: IssueForm, runtime: IssueForm) -> None:
        self._tool, self._runtime = tool, runtime

    def for_finding(self, finding: Finding) -> IssueForm:
        return self._tool if finding.origin == "rewriter" else self._runtime


@dataclass(frozen=True)
class _BesideRuntime(Distribution):
    """The tool's releases, each beside the installed release of the runtime, so that only the tool varies."""

    runtime: Distribution | str = ""

    def for_options(self, options: Mapping[str, str]) -> Distribution:
        if not self.runtime:
            return self
        runtime = (Distribution(self.runtime) if isinstance(self.runtime, str) else self.runtime).for_options(options)
        with contextlib.suppress(ModuleNotFoundError):
            release = runtime.release(installed_version(runtime.name))
            return replace(self, needs=(f"{release.package}=={release.version}", *release.companions))
        return replace(self, needs=(runtime.name,))


@cache
def _class_behind_rewriter(name: str, kind: type[Backend]) -> type[Backend]:
    """The class of this runtime behind this tool."""
    tool = rewriter_named(name)
    facts: dict[str, Any] = {fact: getattr(kind, fact) for fact in ("name", "option_table", "package", "slow")}
    facts |= {
        "options_help": getattr(kind, "options_help", {}),
        "title": f"{kind.title or kind.name} after {name}",
        "install": f"pip install {tool.distribution.name}" + (f"; {kind.install}" if kind.install else ""),
        "distribution": _BesideRuntime(**vars(tool.distribution), runtime=kind.distribution),
        "issue_form": _EitherForm(tool.issue_form, kind.issue_form),
        "traits": replace(kind.traits, shares_process=False),
    }
    return type(kind.__name__, (Rewritten,), {**facts, "kind": kind, "tool": tool})


def backend_class(target: str) -> type[Backend]:
    """Imports the class MODULE:CLASS, or puts a rewriter before it for MODULE:CLASS+REWRITER."""
    runtime, _, rewriter = target.partition("+")
    kind = resolve_name(runtime)
    return _class_behind_rewriter(rewriter, kind) if rewriter else kind
