"""From a module through `torch.export` into a compiler's own importer, without ONNX."""

import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.issue_form import IssueForm
from bisect_nn.backends.protocol import Script
from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import Stuck, UsageError
from bisect_nn.core.results import CodeLine, Failure
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Outputs, Results, Side, mismatch_of
from bisect_nn.core.store import Values, fetch_tensor
from bisect_nn.core.trace import Trace
from bisect_nn.pytorch.host import NO_LIMIT, exporting
from bisect_nn.pytorch.messages import Feeds, Subject
from bisect_nn.pytorch.routes.capturing import CAPTURE, CapturingRoute, module_of
from bisect_nn.pytorch.sides import CapturedSide, ModuleSide, unless_crashed
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.stages import Culprit, Stage, Switches

if TYPE_CHECKING:
    from bisect_nn.pytorch.hosted.loaded import Loaded


class Relax(CapturingRoute):
    @classmethod
    def takes(cls, spec: Spec) -> bool:
        return spec.options.get("frontend") == "torch"

    @cached_property
    def stages(self) -> Sequence[Stage]:  # type: ignore[override]
        spec, host = self.spec, self.a.host
        self.forms = [self.with_open_dims]
        passes = Switches(
            lambda a: host.call(host.timeout, _passes, module_of(a).subject, spec),
            lambda a, names: self._compiled(spec.with_options(spec.without(names)[0]), a),
            lambda names: spec.without(names)[1],
        )
        advice = spec.levels()[0][1] if spec.levels() else ""
        return [
            CAPTURE,
            Stage("translation", partial(self._compiled, spec.unoptimised)),
            Stage("runtime", partial(self._compiled, spec), advice, passes, search=self._search_the_pipeline),
        ]

    def _compiled(self, spec: Spec, a: Side) -> Side:
        part = spec.part("from_torch").IMPORTER if spec == spec.unoptimised else "pipeline"
        return _CompiledProgram(module_of(a), f"{spec.title}'s {part}", spec, self)

    def _search_the_pipeline(self, search: RouteSearch, sample: Sample, _: CodeLine | None) -> None:
        """For a compiler that is right without its options."""
        excerpts, stage = search.excerpts(sample), self.stages[-1]

        def mismatch_in(some: Sequence[int]) -> Any:
            excerpt = excerpts.of(some)
            plain, got = (each.side_of(excerpt.side).outputs(excerpt.sample) for each in self.stages[-2:])
            return not isinstance(plain, Failure) and mismatch_of(plain, got, search.tolerance)

        if (excerpt := excerpts.narrowed(lambda some, *_: bool(mismatch_in(some)))) is None:
            raise Stuck(f"{self.spec.public} is right without its options, but no excerpt of the module shows why")
        found = excerpts.culprit_in(stage, excerpt, mismatch_in(excerpt.ops), partial(excerpts.is_right, excerpt))
        assert stage.switches is not None
        passes = found.finding.passes
        if passes and not mismatch_of(
            self.paired.outputs(sample), stage.switches.without(self.a, passes).outputs(sample), search.tolerance
        ):
            search.found.culprits.append(
                found.proven(f"The whole model is right with {', '.join(passes)} switched off.")
            )
        else:
            found = found.saying(passes=(), notes=(), workaround=stage.advice)
            search.found.culprits.append(found.proven("The whole model is right with the default pipeline."))

    def script(self, stage: Stage, excerpt: ModuleSide, fails_in: str) -> Script:
        spec = self.spec if stage.name == "runtime" else self.spec.unoptimised
        shapes = excerpt.options.get("dynamic_shapes")
        spelled = re.sub(r"'d\d+_\d+'", "torch.export.Dim.DYNAMIC", f", dynamic_shapes={shapes!r}") if shapes else ""
        runtime = Script("", "return []") if fails_in == "export" else spec.part("from_torch").script(spec.backend)
        return replace(runtime, body=f"program = torch.export.export(module, example{spelled})\n{runtime.body}")

    def issue_form(self, culprit: Culprit) -> IssueForm:
        return super().issue_form(culprit) if culprit.finding.stage == "capture" else self.spec.backend.issue_form

    def tool_of(self, excerpt: ModuleSide) -> object:
        return self.spec.name

    def version_of_b(self) -> str:
        return self.a.host.call(NO_LIMIT, _version, self.spec)


@dataclass(frozen=True, eq=False)
class _CompiledProgram(CapturedSide):
    """Its trace is that of the program as the importer walks it."""

    spec: Spec
    route: Relax
    is_slow, keeps_shapes = True, False

    def outputs(self, sample: Sample) -> Outputs | Failure:
        host, subject = self.module.host, self.module.subject
        key = "compiled", self.spec, *self.module.key_of(replace(sample, earlier=())), repr(subject.options)
        return host.once(key, lambda: self._counted(_run, host.feeds(sample)))

    def _operations(self) -> Trace | Failure:
        return self._captured() or self.module.host.call(NO_LIMIT, _lowered_trace, self.module.subject, self.spec)

    def _compute(self, sample: Sample, put: Values, wanted: Sequence[str]) -> Results | Failure:
        return self._counted(_run_opened, self.module.host.feeds(sample), put, wanted)

    def _captured(self) -> Failure | None:
        return self.module.host.call(NO_LIMIT, exporting.to_program, self.module.subject)

    def _counted(self, function: Any, *arguments: Any) -> Any:
        host = self.module.host
        if failure := self._captured():
            return failure
        self.route.run.runner.compiles[self.spec] += 1
        return unless_crashed(lambda: host.call(host.timeout, function, self.module.subject, self.spec, *arguments))


# The rest runs beside the module.


def _version(_: "Loaded", spec: Spec) -> str:
    try:
        spec.part("from_torch").load()
    except ImportError as error:
        raise UsageError(f"{spec.title} must be installed beside PyTorch, and is not ({error}).") from None
    return spec.backend.version()


def _program(loaded: "Loaded", subject: Subject) -> Any:
    from bisect_nn.pytorch.hosted import exporting

    exporting.to_program(loaded, subject)
    return loaded.kept("capture", subject, exporting.Capture).program


def _lowered(loaded: "Loaded", subject: Subject, spec: Spec) -> Any:
    return loaded.kept("lowered", subject, lambda: spec.part("from_torch").lowered(_program(loaded, subject)))


def _lowered_trace(loaded: "Loaded", subject: Subject, spec: Spec) -> Trace:
    from bisect_nn.pytorch.hosted.captured import of_exported_program

    return of_exported_program(_lowered(loaded, subject, spec)).trace


def _passes(loaded: "Loaded", subject: Subject, spec: Spec) -> list[str]:
    return spec.part("from_torch").passes(spec.backend, _program(loaded, subject))


def _run(loaded: "Loaded", subject: Subject, spec: Spec, feeds: Feeds) -> Results | Failure:
    def run(on_stage: Any) -> dict[str, Any]:
        arrays = [*map(fetch_tensor, feeds.values.values())]
        outputs = spec.part("from_torch").run(spec.backend, _program(loaded, subject), arrays, on_stage)
        return {f"output {k}": output for k, output in enumerate(outputs)}

    return _in_stages(loaded, run)


def _run_opened(
    loaded: "Loaded", subject: Subject, spec: Spec, feeds: Feeds, put: Values, wanted: Sequence[str]
) -> Results | Failure:
    arrays, replaced = (
        [*map(fetch_tensor, feeds.values.values())],
        {name: fetch_tensor(each) for name, each in put.items()},
    )
    run = spec.part("from_torch").run_opened
    return _in_stages(
        loaded, partial(run, spec.backend, _lowered(loaded, subject, spec), arrays, replaced, wanted), wanted
    )


def _in_stages(loaded: "Loaded", run: Any, wanted: Sequence[str] | None = None) -> Results | Failure:
    from bisect_nn.pytorch.hosted.lines import failure_of

    stages = ["import"]
    try:
        results = run(stages.append)
    except (UsageError, OSError):
        raise
    except Exception as error:
        traceback.print_exc()
        return failure_of(error, stages[-1])
    return loaded.results((item for item in results.items() if wanted is None or item[0] in wanted), "import")


ROUTE = Relax
