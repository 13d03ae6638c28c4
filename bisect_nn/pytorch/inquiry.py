"""The method: run both ends, and where they differ find each gap, its stage, and its effect on the whole model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.backends.spec import REFERENCE, Spec
from bisect_nn.core import store
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Failure, Finding, Mismatch, Node, Noise, Report, Tried
from bisect_nn.core.shapes import ShapesArgument, parse_shapes
from bisect_nn.core.tolerance import Tolerance, error_of, is_blank
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.pytorch import culprits, runtime_stage
from bisect_nn.pytorch.excerpts import Trial, with_views
from bisect_nn.pytorch.faults import Fault, place, short
from bisect_nn.pytorch.flow import Axis, Raised
from bisect_nn.pytorch.gaps import Gap, GapSearch
from bisect_nn.pytorch.input_stage import faults_in
from bisect_nn.pytorch.programs import Eager, Values
from bisect_nn.pytorch.routes import OnnxRoute, Outputs, Route, eager_outputs, mismatch_of, open_route
from bisect_nn.pytorch.samples import ModuleInputs, dynamic_axes, given_inputs, names_of, other_sizes
from bisect_nn.pytorch.stages import (
    ROUNDING_SHARE,
    Rounding,
    RuntimesFault,
    Setting,
    StageFinder,
    kept_state,
    modules_that_train,
)
from bisect_nn.pytorch.variations import MOST_PROPOSALS, Variations
from bisect_nn.run import Run

if TYPE_CHECKING:
    from bisect_nn.pytorch.hosted.host import Host

MOST_GAPS = 100
# With another checkpoint every layer is a gap, and the first few say all.
MOST_WEIGHT_GAPS = 3


@dataclass
class Answer:
    """What is known so far. It stays true when the search is stopped."""

    faults: list[Fault] = field(default_factory=list)
    runtime: Report | None = None  # of the search in the ONNX file, with each finding's line
    symptom: Mismatch | None = None
    noise: Noise | None = None
    doubt: str = "the search did not begin"
    inputs: ModuleInputs | None = None  # those that the verdict rests on
    tried: list[Tried] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    given: int = 0  # samples of the user's
    compared: int = 0  # samples of any kind
    error: float = 0.0  # the largest relative error of the outputs on any

    @property
    def in_runtime(self) -> tuple[Finding, ...]:
        return () if self.runtime is None else self.runtime.findings


class Inquiry:
    def __init__(self, run: Run, host: "Host", side: Spec, file: Path | None) -> None:
        self.run, self.host, self.side, self.file = run, host, side, file
        self.tolerance = Tolerance(run.settings.rtol, run.settings.atol)
        self.description = host.describe()
        self.example = store.read(self.description.example)
        self.answer = Answer()
        self.route: Route | None = None
        self.axes: dict[str, list[Axis]] = {}
        self.runtime_judge: Spec | None = None  # side a of the search in the ONNX file
        self._trains, self._searches = bool(self.description.training), True

    def carry_out(self, inputs: InputsArgument, shapes: ShapesArgument, deployed: InputsArgument) -> None:
        """Raises Stuck or Stopped when it cannot finish."""
        route = self._export()
        samples = self._given(route, inputs, shapes)
        arguments, first = self.description.arguments, samples[0]
        for found in () if deployed is None else faults_in(deployed, first.feeds, arguments, route, self.tolerance):
            if isinstance(found, str):
                self.answer.notes.append(found)
            else:
                self.answer.symptom = self.answer.symptom or found.mismatch
                self.answer.faults.append(found)
        if not all(self._agrees(sample, self._expected(sample)) for sample in samples):
            self.answer.notes += ["Other sizes are tried once these inputs agree."] * bool(self.axes)
        elif self._agrees_beyond(first):
            self.answer.inputs = self.answer.inputs if self.answer.noise else first
            if state := kept_state(self.host, first.feeds, self._expected(first), self.route or route, self.tolerance):
                self.answer.faults.append(state)
                self.answer.symptom = self.answer.symptom or state.mismatch
            if isinstance(self.route, OnnxRoute) and self.axes and self.side.symbolic:
                self._search_the_file(samples[0], self.route.believed)
        if self._trains and not self.answer.symptom:
            self.answer.notes.append("The module is in training mode. That made no difference to this comparison.")
        self.answer.doubt = next((fault.doubt for fault in self.answer.faults if fault.doubt), "")

    def compare_only(self, inputs: InputsArgument, shapes: ShapesArgument) -> None:
        """As far as the first mismatch, which is the answer's symptom. Nothing is searched."""
        self._searches = False
        if not isinstance(route := self._try_to_export(), Raised):
            samples = self._given(route, inputs, shapes)
            if all(self._agrees(each, self._expected(each)) for each in samples) and self._agrees_beyond(samples[0]):
                self.answer.inputs = samples[0]

    def _given(self, route: Route, inputs: InputsArgument, shapes: ShapesArgument) -> list[ModuleInputs]:
        """The dims that `shapes` gives are no longer open."""
        arguments = self.description.arguments
        axes = dynamic_axes(arguments, self.example, route)
        samples = given_inputs(self.example, arguments, axes, route, inputs, shapes)
        fixed = {names_of(arguments, route).get(name) for name in parse_shapes(shapes)}
        self.axes, self.answer.given = {n: own for n, own in axes.items() if own and n not in fixed}, len(samples)
        route.has_many_samples = len(samples) > 1
        return samples

    def _expected(self, sample: ModuleInputs) -> list[store.LazyValue]:
        outputs = eager_outputs(self.host, sample.feeds, self.run.runner, must_work=True)
        if isinstance(outputs, Failure) or not outputs:
            raise Stuck("the module returns no tensor")
        return outputs

    def _try_to_export(self) -> Route | Raised:
        count = len(self._expected(ModuleInputs(self.example, "")))
        self.run.progress.update("export")
        route = open_route(self.host, self.run.runner, self.side, self.example, count, self.file)
        if isinstance(route, Raised):
            self.answer.symptom = Mismatch("error", "b", failure=route.failure)
        else:
            route.names = route.names or [f"output {k}" for k in range(count)]
            self.route = route
        if self.file and isinstance(route, OnnxRoute) and route.looks_traced and not self.description.needs_dynamo:
            self.host.use_options({"dynamo": False})
            self.description = self.host.describe()
        return route

    def _export(self) -> Route:
        if isinstance(route := self._try_to_export(), Raised):
            eager = Eager.record(self.host, self.example, self.run.runner)
            fault = culprits.refused_dims(route, self.host.fixed_sizes())
            if fault := fault or culprits.failed_export(route, eager, self._trials(eager)):
                self.answer.faults.append(replace(fault, proof="The export of the whole module fails with this error."))
                raise Stuck("the export fails, so there is nothing to compare")
            raise Stuck("the export fails, but not when it is given the module's operators alone")
        return route

    def _trials(self, eager: Eager) -> culprits.TrialOf:
        @cache
        def trial(operations: tuple[int, ...]) -> Trial:
            return Trial(eager, operations, self.host, self.run.runner, self.side, self.description.options)

        return lambda some: trial(tuple(sorted(with_views(eager, some))))

    def _mismatch(self, expected: Outputs, feeds: Values, spec: Spec, closer: bool = False) -> Mismatch | None:
        assert self.route is not None
        tolerance = self.tolerance.closer if closer else self.tolerance
        return mismatch_of(expected, self.route.outputs(feeds, spec), tolerance, self.route.names)

    def _agrees_beyond(self, base: ModuleInputs) -> bool:
        variations = Variations(self.host, self.run.runner, base, self.run.settings.seed)
        varied = chain(variations.sizes(self.axes), variations.values(), variations.branches())
        for sample, expected in varied:
            before = replace(self.answer)
            if not self._agrees(sample, expected):
                return False
            if sample.is_made_up:  # rounding counts only on the user's own values
                self.answer.symptom, self.answer.noise, self.answer.inputs = before.symptom, before.noise, before.inputs
        self.answer.notes += variations.notes
        return True

    def _agrees(self, sample: ModuleInputs, expected: list[store.LazyValue]) -> bool:
        """Rounding aside. It searches where they do not."""
        assert self.route is not None
        self.run.progress.update("compare")
        route, answer, before = self.route, self.answer, len(self.answer.faults)
        got = route.outputs(sample.feeds, self.side)
        symptom = mismatch_of(expected, got, self.tolerance, route.names)
        error = float("inf") if isinstance(got, Failure) else max(map(error_of, expected, got))
        answer.compared, answer.error = answer.compared + 1, max(answer.error, error)
        if sample.dims:
            answer.tried.append(Tried(sample.dims, error if error < float("inf") else None))
        if not self._searches:
            answer.inputs, answer.symptom = sample, symptom
            return symptom is None
        if not mismatch_of(expected, got, self.tolerance.closer):
            if any(map(is_blank, expected)) and not sample.is_made_up:
                self._require_more_than_blanks(sample)
            return True
        answer.inputs, answer.symptom = sample, symptom or answer.symptom
        plain = got if route.believed == self.side else route.outputs(sample.feeds, route.believed)
        tolerance = self.tolerance if symptom else self.tolerance.closer
        in_export = mismatch_of(expected, plain, tolerance, route.names)
        if in_export and (training := self._search_the_export(sample, tolerance, in_export)):
            self._go_on_in_eval(sample, training)
            return False
        if not isinstance(plain, Failure) and mismatch_of(plain, got, tolerance):
            self._search_side_b(sample, plain)
        elif not in_export:
            self._require_rounding(sample, expected, got)
        is_faulty = len(answer.faults) > before or bool(answer.in_runtime)
        answer.symptom = answer.symptom or (mismatch_of(expected, got, tolerance, route.names) if is_faulty else None)
        answer.noise = answer.noise if answer.symptom else None
        return not is_faulty

    def _search(self, sample: ModuleInputs, tolerance: Tolerance) -> tuple[GapSearch, StageFinder]:
        assert self.route is not None
        eager = Eager.record(self.host, sample.feeds, self.run.runner)
        self.run.progress.update("find the line", len(eager.flow.operations))
        search = GapSearch(eager, self.route.program(sample.feeds), tolerance, self.route.names)
        runs = cache(partial(self._runs_at_two_sizes, sample, eager))
        setting = Setting(self.host, self.route, self.description.options, self.file is not None, runs)
        return search, StageFinder(setting, search, sample.feeds)

    def _runs_at_two_sizes(self, sample: ModuleInputs, eager: Eager) -> tuple[Eager, Eager] | None:
        example, runner = ModuleInputs(self.example, ""), self.run.runner
        for _, other in zip(range(MOST_PROPOSALS), other_sizes(example, self.axes), strict=False):
            if not isinstance(eager_outputs(self.host, other.feeds, runner), Failure):
                return Eager.record(self.host, example.feeds, runner), Eager.record(self.host, other.feeds, runner)
        return None

    def _search_the_export(self, sample: ModuleInputs, tolerance: Tolerance, symptom: Mismatch) -> Fault | None:
        """It returns a fault only when training mode is in the way."""
        assert self.route is not None
        if symptom.failure and (refused := self._refused_size(sample, symptom)):
            self.answer.faults.append(refused)
            return None
        search, finder = self._search(sample, tolerance)
        if search.mismatch() is None:
            raise Stuck(
                "each part of the export is right, and only the whole file is not. Its annotations may be wrong"
            )
        training = list(modules_that_train(self.host, search.eager, sample.feeds, self.route)) if self._trains else []
        found: dict[object, tuple[Fault | Rounding | RuntimesFault, list[Gap]]] = {}
        try:
            while search.mismatch():
                gap = search.close_next()
                modules = {search.eager.line(k).module for k in gap.operations} if gap else None
                if lines := [line for line in training if modules is None or line.module in modules]:
                    found.clear()
                    return culprits.training_mode(lines[0], symptom)
                if gap is None:
                    raise Stuck(_lost(search))
                self._file_gap(gap, search, finder, found)
        finally:
            self._settle(search, finder, list(found.values()), symptom)
        if any(isinstance(cause, RuntimesFault) for cause, _ in found.values()):
            self._search_the_file(sample, REFERENCE)
            if not self.answer.in_runtime and self.side.name == self.route.believed.name:
                line = next(cause.line for cause, _ in found.values() if isinstance(cause, RuntimesFault))
                raise Stuck(
                    f"{self.side.public} runs {place(line)} wrongly, but the search in the file did not show it"
                )
        return None

    def _file_gap(
        self,
        gap: Gap,
        search: GapSearch,
        finder: StageFinder,
        found: dict[object, tuple[Fault | Rounding | RuntimesFault, list[Gap]]],
    ) -> None:
        """A line that runs in every layer is explained once."""
        lines = [search.eager.line(k) for k in gap.operations]
        key: object = tuple((line.op, line.file, line.line) for line in lines)
        known = found[key][0] if key in found else None
        cause = known if isinstance(known, Fault) and known.stage != "weights" else finder.explain(gap)
        if not isinstance(cause, Fault) or cause.stage == "weights":
            key = type(cause)
        gaps = found.setdefault(key, (cause, []))[1]
        gaps.append(gap)
        if (
            isinstance(cause, Fault)
            and cause.stage == "weights"
            and len(gaps) == MOST_WEIGHT_GAPS
            and search.mismatch()
        ):
            raise Stuck(f"the search ends at {MOST_WEIGHT_GAPS} operators with other weights, and there may be more")
        if len(search.put) == MOST_GAPS and search.mismatch():
            raise Stuck(f"the search ends at {MOST_GAPS} results that differ")

    def _settle(
        self,
        search: GapSearch,
        finder: StageFinder,
        found: Sequence[tuple[Fault | Rounding | RuntimesFault, list[Gap]]],
        symptom: Mismatch,
    ) -> None:
        """A gap is a cause only if the outputs are wrong while it alone is open."""
        is_mended = search.mismatch() is None
        for cause, gaps in found:
            others = [gap for other, theirs in found if other is not cause for gap in theirs]
            if is_mended and others and not search.matter(gaps, others):
                search.reopen(gaps)
                self.answer.notes.append(
                    f"Not a cause: {place(cause.line)} differs too, but the outputs do not show it."
                )
            elif isinstance(cause, Fault):
                lines = dict.fromkeys(culprits.first_line(search.eager, gap.operations) for gap in gaps[1:])
                proof = "The export is right up to this line. With PyTorch's values put in behind it"
                proof += " each time" * (len(gaps) > 1)
                proof += ", and likewise for the other causes" * (len(found) > 1)
                proof += ", the whole model is right." if is_mended else ", the operators behind it are right again."
                self.answer.faults.append(
                    replace(cause, also=tuple(line for line in lines if line != cause.line), proof=cause.proof or proof)
                )
            elif isinstance(cause, Rounding) and is_mended:
                self.answer.noise = _noise(cause, symptom, search.eager, finder)

    def _go_on_in_eval(self, sample: ModuleInputs, fault: Fault) -> None:
        position = len(self.answer.faults)
        self.host.use_eval(True)
        self._trains = False
        self.answer.faults.append(replace(fault, proof="In eval mode the module gives other outputs."))
        if self.file is None:
            self._export()
        agrees = self._agrees(sample, self._expected(sample))

        proof = "In eval mode the whole model agrees." if agrees else "The other findings are for eval mode."
        self.answer.faults[position] = replace(fault, proof=proof)

    def _refused_size(self, sample: ModuleInputs, symptom: Mismatch) -> Fault | None:
        assert self.route is not None
        declared = {name: self.route.declared_dims(name) or [] for name in self.axes}
        frozen = {
            axis.name: size
            for name, axes in self.axes.items()
            for axis in axes
            if declared[name] and isinstance(size := declared[name][axis.position], int)
            if size != sample.size(name, axis.position)
        }
        if not frozen:
            return None
        lines = (line for size, line in self.host.fixed_sizes() if size in frozen.values())
        fault = culprits.frozen_dim(list(frozen), symptom, next(lines, None))
        return replace(fault, proof="The file refuses any other size.")

    def _search_side_b(self, sample: ModuleInputs, plain: list[store.LazyValue]) -> None:
        assert self.route is not None
        if isinstance(self.route, OnnxRoute):
            self._search_the_file(sample, self.route.believed)
            return
        eager = Eager.record(self.host, sample.feeds, self.run.runner)

        def is_mended(spec: Spec) -> bool:
            return self._mismatch(plain, sample.feeds, spec) is None

        if (fault := culprits.compiler_options(self.route, eager, self._trials(eager), is_mended)) is None:
            raise Stuck(f"{self.side.public} is right without its options, but no excerpt of the module shows why")
        self.answer.faults.append(fault)

    def _search_the_file(self, sample: ModuleInputs, believed: Spec) -> None:
        assert isinstance(self.route, OnnxRoute)
        answer, self.runtime_judge = self.answer, believed
        report = runtime_stage.search(self.run, self.route, sample, believed)
        if report.findings:
            report = runtime_stage.with_lines(report, self._search(sample, self.tolerance)[0])
        answer.runtime, answer.noise = report, answer.noise or report.noise
        answer.symptom = answer.symptom or report.symptom
        if report.verdict == "unresolved" or report.unresolved:
            raise Stuck(report.unresolved.reason if report.unresolved else "the search in the ONNX file did not finish")

    def _require_rounding(self, sample: ModuleInputs, expected: list[store.LazyValue], got: Outputs) -> None:
        """The export is near enough to both ends, and yet they are too far apart."""
        assert self.route is not None
        search, finder = self._search(sample, self.tolerance)
        symptom = mismatch_of(expected, got, self.tolerance.closer, self.route.names)
        assert symptom is not None
        last = search.eager.graph.producer.get(search.eager.flow.outputs[0], 0)
        noise = _noise(Rounding(search.eager.line(last), search.eager.line(last)), symptom, search.eager, finder)
        if ROUNDING_SHARE * noise.observed > noise.self_difference:
            raise Stuck("the export and side b each stay within the tolerance, but together they do not")
        self.answer.noise = noise

    def _require_more_than_blanks(self, sample: ModuleInputs) -> None:
        search = self._search(sample, self.tolerance)[0]
        if unseen := search.unseen():
            line = search.eager.line(search.eager.graph.producer[unseen[0]])
            raise Stuck(
                f"an output can show little on these inputs, being empty, NaN or one value, and the result of "
                f"{place(line)} before it is not found in the export. Give other --inputs"
            )


def _lost(search: GapSearch) -> str:
    if (first := search.first_in_doubt()) is None:
        return "no operator of the module leads to the output that differs"
    line = search.eager.line(first)
    return f"the export is right up to {place(line)} ({short(line.op)}), and no tensor of it stands for what follows"


def _noise(rounding: Rounding, symptom: Mismatch, eager: Eager, finder: StageFinder) -> Noise:
    first, amplifier = (Node(place(line), short(line.op), ()) for line in (rounding.before, rounding.line))
    observed = (symptom.difference and symptom.difference.error) or float("inf")
    own = max(finder.rounding.get(name, 0.0) for name in eager.flow.outputs)
    summary = f"The module moves by a relative error of {own:.2g} itself when its operators round differently."
    return Noise(first, amplifier if amplifier != first else None, observed, own, summary)
