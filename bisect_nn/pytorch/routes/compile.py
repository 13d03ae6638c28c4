"""From a module through `torch.compile`: Dynamo, AOTAutograd, and Inductor or another backend."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.issue_form import IssueForm
from bisect_nn.backends.protocol import Option, Script
from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import Stopped, Stuck, UsageError
from bisect_nn.core.results import CodeLine, Failure, Mismatch
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Excerpt, Side, mismatch_of
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.core.trace import Op, Trace
from bisect_nn.core.watch import Bound
from bisect_nn.environments.distribution import cache_folder
from bisect_nn.pytorch.compiled import Activity, Compiled, Plan
from bisect_nn.pytorch.host import compiling, source_snippets
from bisect_nn.pytorch.messages import Snippet
from bisect_nn.pytorch.projects import CompileIssueForm
from bisect_nn.pytorch.routes.capturing import module_of
from bisect_nn.pytorch.routes.compiled_steps import StepSearch
from bisect_nn.pytorch.routes.two_modules import TwoModules
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.search.hidden import can_hide_an_error
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.own_rounding import OwnRounding
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.read_values import lines_in_words
from bisect_nn.search.stages import Culprit, Stage, Switches
from bisect_nn.search.twins import LookAlikes

if TYPE_CHECKING:
    from bisect_nn.run import Run

OWN = "own"
AOT, DECOMPOSED = "aot_eager", "aot_eager_decomp_partition"
_TOOLS = {"eager": "Dynamo", AOT: "AOTAutograd", DECOMPOSED: "A decomposition", "inductor": "Inductor"}
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
LEAVE_IT_EAGER = (
    "Leave this line to eager mode, as in a function under @torch.compiler.disable, or run `bisect-nn fix`."
)


class Compile(TwoModules):
    options = (
        Option("compile", f"the backend of torch.compile, or {OWN} for a module that the function has compiled"),
        Option("mode", "for torch.compile", _MODES),
        Option("dynamic", "for torch.compile", ("true", "false")),
    )
    noun, template = "the compiled module", "compile_repro.py.jinja"

    def __init__(self, a: ModuleSide, spec: Spec, run: "Run", file: Path | None = None, **changes: Any) -> None:
        """`changes` are to how side b is compiled."""
        super().__init__(a, spec, run, file)
        self._changes, self._has_looked_behind = changes, False
        self.last_sample = a.example
        self._rounding: tuple[Sample, OwnRounding] | None = None
        if spec.options.get("compile") == OWN and len(spec.options.keys() & {"mode", "dynamic"}):
            raise UsageError(f"With compile={OWN} the function gives mode and dynamic to torch.compile itself.")

    @cached_property
    def stages(self) -> Sequence[Stage]:  # type: ignore[override]
        switches = Switches(
            lambda a: (), lambda a, names: self.planned(self._on("", a), off=tuple(names)), lambda _: LEAVE_IT_EAGER
        )
        return [
            Stage("capture", partial(self._on, "eager"), LEAVE_IT_EAGER, describe=self._describe_capture),
            Stage("translation", partial(self._before_inductor, AOT), LEAVE_IT_EAGER),
            Stage("translation", partial(self._before_inductor, DECOMPOSED), LEAVE_IT_EAGER),
            Stage("compiler", partial(self._on, ""), LEAVE_IT_EAGER, switches, search=self._search_the_steps),
        ]

    @property
    def paired_stage(self) -> Stage:
        return self.stages[0]

    @cached_property
    def how(self) -> Compiled:
        options = self.spec.options
        arguments: dict[str, Any] = {"backend": options.get("compile", "inductor")}
        arguments |= {"mode": options["mode"]} if "mode" in options else {}
        arguments |= {"dynamic": options["dynamic"] == "true"} if "dynamic" in options else {}
        headers = str(cache_folder() / "headers")
        how = Compiled({} if arguments["backend"] == OWN else arguments, headers, self.draws_random_numbers)
        return replace(how, **self._changes)

    @cached_property
    def arguments(self) -> Mapping[str, Any]:
        """For torch.compile, whoever called it. Only for after side b has run."""
        return self.activity(module_of(self.paired), self.last_sample).arguments

    def rounding_on(self, sample: Sample, tolerance: Tolerance) -> OwnRounding:
        if self._rounding is None or self._rounding[0] is not sample:
            is_alone = sample.earlier and not self.a.watch(self.a.example).changes_state  # which saves their runs
            own = OwnRounding(self.a, replace(sample, earlier=()) if is_alone else sample, tolerance)
            self._rounding, self.last_sample = (sample, own), sample
        return self._rounding[1]

    def mismatch_in(self, a: ModuleSide, b: Side, tolerance: Tolerance) -> Mismatch | None:
        return OwnRounding(a, a.example, tolerance).mismatch(a.outputs(a.example), b.outputs(a.example))

    def activity(self, side: ModuleSide, sample: Sample) -> Activity:
        host = side.host
        return host.call(2 * host.timeout, compiling.activity, side.subject, host.feeds(sample))

    def planned(self, side: Side, **changes: Any) -> ModuleSide:
        """A compiled side, with these fields of its plan changed."""
        how = module_of(side).subject.variant
        assert isinstance(how, Compiled)
        return module_of(side).changed(variant=replace(how, plan=replace(how.plan, **changes)))

    def _on(self, backend: str, side: Side) -> Side:
        """The module under this backend, or else under the user's. An excerpt is compiled just as its repro does."""
        a, how = module_of(side), self.how
        if a.subject.snippet:
            own = {**self.arguments, "dynamic": a.subject.options["dynamic"]}
            arguments = {"backend": backend, "dynamic": own["dynamic"]} if backend else own
            how = replace(how, arguments=arguments, plan=Plan(), script="")
        elif backend:
            how = replace(how, plan=replace(how.plan, backend=backend, only=(0, 0) if backend == "eager" else None))
        name = backend or how.arguments.get("backend") or vars(self).get("arguments", {}).get("backend")
        return replace(a.changed(variant=how), name=_TOOLS.get(name or "", "The backend"))

    def _before_inductor(self, backend: str, a: Side) -> Side | None:
        return self._on(backend, a) if self.arguments.get("backend") in ("inductor", DECOMPOSED, backend) else None

    def _search_the_steps(self, search: RouteSearch, sample: Sample, _: CodeLine | None) -> None:
        StepSearch(self, search, sample).run()

    def _describe_capture(self, gap: Gap, search: GapSearch) -> tuple[CodeLine, str, str]:
        """The graph runs the very ops that Python does, so the first result without an equal is where they part."""
        a, theirs = search.a, LookAlikes(gap.values)
        ops = (k for k in gap.ops_a if "empty" not in a.line(k).short_op and a.line(k).line)
        lone = (k for k in ops if not all(theirs.of(a.values[name], 0) for name in a.writes[k] if name in a.values))
        line, places = next(map(a.line, lone), search.first_line(gap)), {replace(a.line(k), op=None) for k in gap.ops_a}
        b = search.b
        # Where a wrong result is 0, the tensors behind it are the twins of an earlier layer's.
        first = next((b.line(k) for k in gap.ops_b if not b.constant.issuperset(b.writes[k])), line)
        is_of_side_a = first.line and any(op.where == first for op in a.ops[: gap.ops_a[0]])
        line = first if is_of_side_a and replace(first, op=None) not in places else line
        return line, f"Dynamo does not do what Python does in a line with {line.short_op}", LEAVE_IT_EAGER

    def explain_gap(self, gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit:
        line, title, advice = self._describe_capture(gap, search)
        found = Culprit.at(self.stages[0], line, title, mismatch, advice)
        proof = "With no compiler behind it, Dynamo's graph is right up to this line, and right again behind it."
        return self._with_source(found.proven(proof), search.sample)

    def explain_failure(self, failure: Failure, sample: Sample) -> Culprit | None:
        """For Dynamo's own, since the stages behind it are searched apart."""
        if failure.where is None or failure.kind != "error":
            return None
        # Only an error in a running graph has an op.
        mismatch = Mismatch(
            failure.kind, "b", failure=failure if failure.where.op else replace(failure, stage="compile")
        )
        title, proof = "Dynamo fails on a line that Python runs", "It fails so with no compiler behind it."
        doubt = "Dynamo fails, so there is nothing to compare"
        found = Culprit.at(self.stages[0], failure.where, title, mismatch, LEAVE_IT_EAGER, proof, doubt=doubt)
        return self._with_source(found, sample)

    def _with_source(self, culprit: Culprit, sample: Sample) -> Culprit:
        host = self.a.host
        snippets = host.call(host.timeout, source_snippets.up_to, self.a.subject, host.feeds(sample), culprit.line)
        return self.with_excerpt(culprit, snippets)

    def with_excerpt(self, culprit: Culprit, snippets: Iterable[Snippet]) -> Culprit:
        """Adds the first of these that goes wrong in the culprit's stage."""
        assert culprit.stage is not None
        for snippet in snippets:
            for is_dynamic in (False, True) if self.last_sample.earlier or self.arguments.get("dynamic") else (False,):
                side = self.a.changed(options={"dynamic": is_dynamic}, variant=self.plain).of_snippet(snippet)
                if self.shows(culprit.stage, side, culprit.finding.mismatch):
                    trace = Trace((Op((), (), replace(culprit.line, op="aten.")),), (), ())
                    return replace(culprit, excerpt=Excerpt(trace, (0,), side, {}, ()))
        return culprit.saying(notes=(*culprit.finding.notes, "No script could be made that shows it alone."))

    def look_behind(self, search: RouteSearch, sample: Sample) -> bool:
        outputs = self.a.outputs(sample)
        hides = not isinstance(outputs, Failure) and any(
            can_hide_an_error(value) for name, value in outputs.items() if name.startswith("output")
        )
        if hides and not (self._has_looked_behind or self.how.plan.exposes):
            self._has_looked_behind = True
            inner = type(self)(self.a, self.spec, self.run, plan=replace(self.how.plan, exposes=True))
            inner.a = replace(module_of(inner.paired), name=self.a.name)
            if inner.a.outputs(sample):
                behind = RouteSearch(inner, search.tolerance, progress=search.progress)
                behind.agrees(sample)
                note = "The outputs hide it on these inputs. It shows in the floats that they are picked from."
                search.found.culprits += [
                    each.saying(notes=(*each.finding.notes, note)) for each in behind.found.culprits
                ]
        return True

    def after_agreement(self, search: RouteSearch, sample: Sample) -> None:
        """Two eager runs agree whatever the compiler would do."""
        done = self.activity(module_of(self.b), search.last_call or sample)
        if done.gave_up:
            raise Stuck(f"Dynamo fell back to eager mode, so the agreement proves nothing: {done.gave_up}")
        compiled = {step.where.position if step.where.line else step.where.module for step in done.steps}
        lines = [op.where for op in self.operators.ops if op.where.line and op.writes and not op.is_view]
        eager = [replace(line, module="") for line in lines if compiled.isdisjoint([line.position, line.module])]
        if not compiled or len(eager) > len(lines) / 2:
            raise Stuck(
                f"Dynamo left {len(eager)} of the {len(lines)} operators to eager mode, so the agreement proves "
                "little. TORCH_LOGS=graph_breaks shows why"
            )
        notes = [f"A call runs {done.graphs} graphs, with breaks between them."] if done.graphs > 1 else []
        notes += [f"Dynamo left these lines to eager mode: {lines_in_words(eager)}."] if eager else []
        if self.how.draws_as_eager:
            self._require_its_own_draws_to_fit(sample)
            notes.append("The module draws random numbers. Both sides were made to draw the same ones.")
        search.found.notes += notes

    def _require_its_own_draws_to_fit(self, sample: Sample) -> None:
        """As the user runs it, Inductor has its own code for random ops. Only their values may differ."""
        if self.arguments.get("backend") != "inductor":
            return
        own = module_of(self.b).changed(variant=replace(self.how, draws_as_eager=False))
        found = mismatch_of(self.a.outputs(sample), own.outputs(sample), Tolerance())
        if found and found.kind != "values":
            what = found.difference.tensor if found.difference else "the run"
            lines = lines_in_words([op.where for op in self.operators.ops if op.is_random])
            raise Stuck(f"with Inductor's own random ops, at {lines}, {what} differs in more than values: {found.kind}")

    def compiles(self) -> int:
        """Of graphs and of their parts, on any backend."""
        with suppress(Stopped, Stuck):
            return self.a.host.call(self.a.host.timeout, compiling.compiles) if self.a.host.is_running else 0
        return 0

    def bounds(self) -> Sequence[Bound]:
        """Dynamo guards all that it assumes."""
        return ()

    def most_sizes(self) -> int:
        """One recompile makes each dim that has changed dynamic."""
        return 1

    def most_crops(self, stage: Stage) -> int | None:
        return 8 if stage.name == "compiler" else None

    def is_same_failure(self, own: Failure, other: Failure) -> bool:
        return own.kind == other.kind and (own.kind != "error" or super().is_same_failure(own, other))

    def script(self, stage: Stage, excerpt: ModuleSide, fails_in: str) -> Script:
        how = module_of(stage.side_of(excerpt)).subject.variant
        assert isinstance(how, Compiled)
        arguments = {
            key: value for key, value in how.arguments.items() if value and (key, value) != ("backend", "inductor")
        }
        if how.draws_as_eager and how.arguments["backend"] == "inductor":
            arguments["options"] = {**arguments.get("options", {}), "fallback_random": True}
        return Script(
            "", "torch.compile(module" + "".join(f", {key}={value!r}" for key, value in arguments.items()) + ")"
        )

    def issue_form(self, culprit: Culprit) -> IssueForm:
        return CompileIssueForm()

    def tool_of(self, excerpt: ModuleSide) -> object:
        return "torch.compile"


ROUTE = Compile
