"""What every command starts with: the two backends, the model and its inputs."""

import os
import platform
import re
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

import bisect_nn
from bisect_nn.backends.watching import Watch
from bisect_nn.diagnose.annotations import find_stale
from bisect_nn.errors import CannotRun
from bisect_nn.graph.inputs import InputsArgument, Sample, resolve_inputs
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.slicing import whole
from bisect_nn.probe.accepted_inputs import accepted_sample
from bisect_nn.probe.pair import Outcome, Pair
from bisect_nn.probe.set_up import require_comparable
from bisect_nn.probe.symptom import Symptom
from bisect_nn.probe.telling_inputs import telling_samples
from bisect_nn.progress import Progress, ProgressLog
from bisect_nn.results import SIDES, BackendInfo, Side
from bisect_nn.runtimes.spec import REFERENCE, TRUSTED, Spec, parse_spec
from bisect_nn.scope import Scope, in_parallel
from bisect_nn.settings import Settings
from bisect_nn.tensors.compare import Tolerance
from bisect_nn.tensors.shapes import ShapesArgument
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner

ModelArgument = str | os.PathLike[str] | onnx.ModelProto
# After Ctrl-C or the search's share of the budget, this is the time to verify and save what was found.
LEAST_GRACE, MOST_GRACE = 5.0, 20.0
_CPU_FEATURES = r"avx2?|avx_vnni|avx512(f|bw|_vnni|_bf16|_fp16)|amx_\w+|fma|f16c|sse4_2|asimd(dp|hp)?|sve2?|i8mm|bf16"


class Session:
    def __init__(
        self,
        pool: Pool,
        settings: Settings,
        model: ModelArgument,
        inputs: InputsArgument = None,
        shapes: ShapesArgument = None,
        listener: Callable[[Progress], None] | None = None,
    ) -> None:
        self.started, self.settings = time.monotonic(), settings
        a, b = parse_spec(settings.a), parse_spec(settings.b)
        pool.warm([a, b, TRUSTED])
        reserve = min(MOST_GRACE, 0.2 * (settings.budget or float("inf")))
        deadline = None if settings.budget is None else self.started + settings.budget - reserve
        self.runner = Runner(pool, settings.timeout)
        self.scope = Scope(deadline, max(LEAST_GRACE, reserve), self.runner.log)
        self.pair = Pair(self.runner, a, b, Tolerance(settings.rtol, settings.atol))
        self.progress = ProgressLog(lambda: sum(self.runner.compiles.copy().values()), listener)
        self.progress.update("load")
        self.name = "model" if isinstance(model, onnx.ModelProto) else Path(model).name
        try:
            self.graph = load_graph(model if isinstance(model, onnx.ModelProto) else Path(model), self.runner.scratch)
            self.samples = resolve_inputs(self.graph, inputs, shapes, settings.seed)
        except BaseException:
            shutil.rmtree(self.runner.scratch, ignore_errors=True)
            raise
        self.sample = self.samples[0]
        self.notes: tuple[str, ...] = ()  # from the backends, on the whole model
        self.untested: list[str] = []  # notes on the parts of the model that no sample runs
        self.has_other_branches = False  # samples were added to run them
        self.refuse_the_file: list[Spec] = []  # the sides that take the model only once it is sorted
        self._untested: dict[Side, str] = {}  # why a side's options have had no part in any sample so far
        self.backends: dict[Side, BackendInfo] = {side: _info(self.pair.spec(side), "unknown") for side in SIDES}

    def start_backends(self) -> None:
        """Raises UsageError for a backend that is missing or cannot serve its options. The samples are then final."""
        self.progress.update("start backends", len(self.graph.operators))
        with Scope() as scope:
            chosen = scope.start(telling_samples, self.graph, self.samples, self.runner, [self.pair.a, self.pair.b])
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
        if not outcome.testable and (stale := find_stale(outcome, self.pair)):
            raise CannotRun(f"Neither side can run the model. {stale.sentence} Both run it without those annotations.")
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
    def side_files(self) -> list[Path]:
        """The user's files that the sides read."""
        return [*self.pair.a.backend.input_files, *self.pair.b.backend.input_files]

    @property
    def compiles(self) -> dict[str, int]:
        counts = self.runner.compiles.copy()
        sides: dict[str, int] = {side: counts[self.pair.spec(side)] for side in SIDES}
        return sides | {"other": sum(n for spec, n in counts.items() if spec not in (self.pair.a, self.pair.b))}

    def __enter__(self) -> "Session":
        self.scope.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.scope.__exit__()
        shutil.rmtree(self.runner.scratch, ignore_errors=True)


def _info(spec: Spec, version: str) -> BackendInfo:
    return BackendInfo(spec.name, spec.public, version)


def environment() -> dict[str, str]:
    try:
        cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        cpu = ""
    name = re.search(r"model name\s*:\s*(.+)", cpu)
    return {
        "bisect-nn": bisect_nn.__version__,
        "onnx": onnx.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": platform.system(),
        "release": platform.release(),
        "architecture": platform.machine(),
        "cpu": name[1] if name else "unknown",
        "cpu features": " ".join(sorted({word for word in cpu.split() if re.fullmatch(_CPU_FEATURES, word)})),
    }
