"""What every command starts with: the two backends, the model and its inputs."""

import hashlib
import math
import os
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from bisect_nn.backends.abilities import Watch
from bisect_nn.backends.spec import REFERENCE, Spec, parse_spec
from bisect_nn.core.errors import CannotRun, UsageError
from bisect_nn.core.results import SIDES, BackendInfo, SideName, Tried
from bisect_nn.core.sample import Sample
from bisect_nn.core.scope import Scope, in_parallel
from bisect_nn.core.shapes import ShapesArgument
from bisect_nn.core.store import content_of
from bisect_nn.core.tolerance import Tolerance, largest_error
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import InputsArgument, input_files, resolve_inputs
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.sizes import open_dims
from bisect_nn.graph.slicing import whole
from bisect_nn.graph.weights import weight_files
from bisect_nn.onnx_search.probe.accepted_inputs import accepted_sample
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.onnx_search.probe.set_up import require_comparable
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.onnx_search.probe.telling_inputs import telling_samples
from bisect_nn.onnx_search.rounds import Round
from bisect_nn.run import Run

ModelArgument = str | os.PathLike[str] | onnx.ModelProto


@dataclass(frozen=True)
class GivenModel:
    """The model that a run is about, and the inputs that it was given."""

    name: str
    graph: Graph
    samples: tuple[Sample, ...]
    files: tuple[object, ...] = ()  # what changes with the files that it was read from, if there are any


class Session:
    """What two sides have shown of one subject so far."""

    def __init__(self, run: Run, subject: GivenModel) -> None:
        self.run, self.subject, self.name, self.graph = run, subject, subject.name, subject.graph
        self.settings, self.runner, self.scope, self.progress = run.settings, run.runner, run.scope, run.progress
        a, b = parse_spec(run.settings.a), parse_spec(run.settings.b)
        self.pair = Pair(run.runner, a, b, Tolerance(run.settings.rtol, run.settings.atol))
        self.samples, self.sample = list(subject.samples), subject.samples[0]
        self.chosen: Future[Sample] = Future()  # the first sample, once final. A slow side may still be starting.
        self.rounds: list[Round] = []  # those that were searched
        self.tried: list[Tried] = []
        self.compared: list[Sample] = []  # all that both sides have run
        self.notes: tuple[str, ...] = ()  # from the backends, on the whole model
        self.untested: list[str] = []  # notes on the parts of the model that no sample runs
        self.has_other_branches = False  # samples were added to run them
        self.refuse_the_file: list[Spec] = []  # the sides that take the model only once it is sorted
        self._untested: dict[SideName, str] = {}  # why a side's options have had no part in any sample so far
        self.backends: dict[SideName, BackendInfo] = {side: _info(self.pair.spec(side), "unknown") for side in SIDES}

    @classmethod
    def load(
        cls, run: Run, model: ModelArgument, inputs: InputsArgument = None, shapes: ShapesArgument = None
    ) -> "Session":
        """Reads the user's files while the workers start."""
        if run.settings.grad:
            raise UsageError("An ONNX model has no gradients. Leave out --grad, or give FILE.py:FUNCTION as the model.")
        sides = [parse_spec(run.settings.a), parse_spec(run.settings.b)]
        run.runner.pool.warm([*sides, Believed.beside(sides).spec])
        run.protect([*input_files([model], inputs), *(file for side in sides for file in side.input_files)])
        run.progress.update("load")
        name, source = ("model", model) if isinstance(model, onnx.ModelProto) else (Path(model).name, Path(model))
        graph = load_graph(source, run.runner.scratch)
        samples = tuple(resolve_inputs(graph, inputs, shapes, run.settings.seed))
        is_apart = not graph.folder.is_relative_to(run.runner.scratch)
        files = (
            [source, *(weight_files(graph.model, graph.folder) if is_apart else ())] if isinstance(source, Path) else []
        )
        return cls(run, GivenModel(name, graph, samples, tuple((s.st_ino, s.st_ctime_ns) for s in map(os.stat, files))))

    @property
    def digest(self) -> str:
        """A hash of all that the user gave, but for the limits on time and cores."""
        settings = replace(self.settings, timeout=1, budget=None, jobs=None)
        samples = [(content_of(each.feeds), sorted(each.pinned)) for each in self.subject.samples]
        return hashlib.sha256(repr((self.subject.files, samples, settings)).encode()).hexdigest()

    def start_backends(self) -> None:
        """Raises UsageError for a backend that is missing or cannot serve its options. The samples are then final."""
        self.progress.update("start backends", len(self.graph.operators))

        def choose() -> tuple[list[Sample], list[Sample], list[str]]:
            found = telling_samples(self.graph, self.samples, self.runner, [self.pair.a, self.pair.b])
            if not self.chosen.done():
                self.chosen.set_result(found[0][0])
            return found

        with Scope() as scope:
            chosen = scope.start(choose)
            versions = in_parallel(self.runner.version, [self.pair.a, self.pair.b])
            self.backends = {side: _info(self.pair.spec(side), v) for side, v in zip(SIDES, versions, strict=True)}
            better, more, self.untested = chosen.result()
        self.samples, self.sample, self.has_other_branches = [*better, *more], better[0], bool(more)

    def use_accepted_inputs(self) -> None:
        """For a workflow that starts its backends itself. Generated inputs that the model refuses are replaced."""
        sides = [self.pair.a, self.pair.b]
        self.samples = [accepted_sample(self.graph, each, self.runner, sides) or each for each in self.samples]
        self.sample = self.samples[0]

    def confirm(self, sample: Sample, watches: Mapping[Spec, Watch] | None = None) -> Outcome:
        """Run the untouched model on both sides."""
        self.sample = sample
        self.progress.update("confirm", len(self.graph.operators))
        outcome = self.pair.judge(whole(self.graph, sample.feeds), watches)
        self.notes = self.notes or outcome.notes
        if sample.clash and not outcome.agrees and self.runner.run(self.pair.believed.spec, outcome.case).failure:
            raise UsageError(f"{sample.clash} Give inputs in which it has one size.")
        if not outcome.testable:
            self._require_true_annotations(outcome)
        require_comparable(outcome, self.graph, self.pair)
        if not self.graph.was_sorted and sample is self.samples[0]:
            self._try_unsorted(outcome)
        for side, result in outcome.results.items():
            self._untested[side] = self._untested.get(side, "so far") and result.coverage.untested
        if not outcome.agrees:
            self.runner.pool.warm([REFERENCE])
        elif sample is self.samples[-1]:
            self.require_tested()
        return outcome

    def _require_true_annotations(self, outcome: Outcome) -> None:
        from bisect_nn.onnx_search.diagnose.annotations import find_stale

        if stale := find_stale(outcome, self.pair):
            raise CannotRun(f"Neither side can run the model. {stale.sentence} Both run it without those annotations.")

    def note_tried(self, each: Round, outcome: Outcome | None) -> None:
        """One entry for each size, with the largest error at it."""
        if outcome is None:
            return
        self.compared.append(each.sample)
        if each.dims == "symbolic":
            self.notes = tuple(dict.fromkeys((*self.notes, *outcome.notes)))
        sizes = {dim.label: dim.size for dim in open_dims(self.graph, each.sample)}
        a, b = outcome.results.values()
        error = math.inf if a.failure or b.failure else largest_error(a.outputs, b.outputs)
        # A symbolic compile that goes wrong says nothing against its sizes.
        for dims in (sizes, each.dims or sizes) if outcome.agrees else (each.dims or sizes,):
            worst = max(
                [error, *(math.inf if old.error is None else old.error for old in self.tried if old.dims == dims)]
            )
            new = Tried(dims, worst if worst < math.inf else None)
            self.tried = list({repr(tried.dims): tried for tried in (*self.tried, new)}.values())
        self.tried.sort(key=lambda tried: tried.dims == "symbolic")

    def require_tested(self) -> None:
        """Tuning records that match nothing, or a provider that runs no node, must not pass for sound."""
        for reason in filter(None, self._untested.values()):
            raise CannotRun(reason)

    def _try_unsorted(self, when_sorted: Outcome) -> None:
        as_saved = self.pair.judge(replace(when_sorted.case, model=self.graph.model))
        for side, result in as_saved.results.items():
            failure = result.failure
            if failure and not Symptom(failure.kind, side, failure).matches_failure(when_sorted.results[side].failure):
                self.refuse_the_file.append(self.pair.spec(side))

    @property
    def compiles(self) -> dict[str, int]:
        counts = self.runner.compiles.copy()
        specs = {side: {self.pair.spec(side), (self.pair.symbolic or self.pair).spec(side)} for side in SIDES}
        sides: dict[str, int] = {side: sum(counts[spec] for spec in specs[side]) for side in SIDES}
        return sides | {"other": sum(n for spec, n in counts.items() if spec not in specs["a"] | specs["b"])}


def _info(spec: Spec, version: str) -> BackendInfo:
    return BackendInfo(spec.name, spec.public, version)
