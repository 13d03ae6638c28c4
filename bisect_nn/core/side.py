"""One way to run a model. An ONNX graph on a runtime, an eager module, a captured program and a dump are all sides."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Failure, Mismatch
from bisect_nn.core.sample import Sample
from bisect_nn.core.store import LazyValue, Values, fetch_tensor
from bisect_nn.core.tolerance import Tolerance, compare, worst
from bisect_nn.core.trace import Trace
from bisect_nn.core.watch import Forced, WatchedRun

Outputs = dict[str, LazyValue]  # two sides pair theirs by position
Result: TypeAlias = "LazyValue | Failure"
Results = dict[str, Result]  # what follows from a failure is left out


class Unable(Stuck):
    """The side lacks this ability."""


class Side:
    """Every side has `outputs`. It has the other abilities where it can, and raises Unable otherwise."""

    name: str  # as the subject of a title
    is_slow = False  # each run of other ops or sizes is a compile
    keeps_shapes = False  # its tensors have the shapes of the user's code, so one of another shape is no twin
    has_own_code = False  # it was written apart from side a, so its tensors may have their axes in any order

    def outputs(self, sample: Sample) -> Outputs | Failure:
        raise NotImplementedError

    def outputs_anew(self, sample: Sample) -> Outputs | Failure:
        """From a further run, where the side remembers its outputs."""
        return self.outputs(sample)

    def trace(self, sample: Sample) -> Trace:
        raise Unable(f"{self.name} does not show its inner tensors")

    def rerun(self, sample: Sample, trace: Trace, ops: Sequence[int], values: Values, put: Values) -> Results:
        """Computes what these ops of its trace write. They read `values`, and `put` replaces tensors."""
        raise Unable(f"{self.name} cannot go on from other values")

    def try_out(self, sample: Sample, trace: Trace, ops: Sequence[int], values: Values, put: Values) -> Results:
        """As `rerun`, for a guess. It may be quicker and less true."""
        return self.rerun(sample, trace, ops, values, put)

    def weights(self, trace: Trace, ops: Sequence[int]) -> dict[str, np.ndarray]:
        """The weights that these ops of its trace read."""
        names = (name for op in ops for name in trace.reads[op] if name in trace.weights and name in trace.values)
        return {name: fetch_tensor(trace.values[name]) for name in names}

    def excerpt(self, trace: Trace, ops: tuple[int, ...]) -> Excerpt:
        raise Unable(f"no part of {self.name} can be run alone")

    def disturbed(self, sample: Sample, seed: int) -> Trace | None:
        """A trace in which each op rounds a little differently. None if that makes the run fail."""
        raise Unable(f"the rounding of {self.name} cannot be varied")

    def shaken(self, sample: Sample, seed: int) -> Outputs | Failure:
        """The outputs of a run that is `disturbed`."""
        trace, plain = self.disturbed(sample, seed), self.outputs(sample)
        if trace is None or isinstance(plain, Failure):
            return Failure("error", "run", "it fails when its rounding is varied")
        return dict(zip(plain, trace.output_values, strict=True))

    def narrowed(self, names: Sequence[str]) -> Side:
        """A side that may leave out all outputs but these."""
        return self

    def exact(self, sample: Sample) -> Outputs | Failure:
        """The outputs in float64."""
        return Failure("unsupported", "run", f"{self.name} does not run in float64")

    def watch(self, sample: Sample, forced: Forced | None = None) -> WatchedRun:
        """Runs the model, and notes what Python takes from its tensors."""
        return WatchedRun()

    def forced(self, sample: Sample, forced: Forced) -> Outputs | Failure:
        """The outputs when Python is made to take something else at one place."""
        raise Unable(f"{self.name} runs no Python")

    def replay(self, sample: Sample, example: Sample, places: Collection[str]) -> Outputs | Failure:
        """The outputs when Python takes at these places what it took on the example, as a trace of that does."""
        raise Unable(f"{self.name} runs no Python")


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Some ops of a trace, as a model of their own."""

    trace: Trace
    ops: tuple[int, ...]
    side: Side  # runs them as the trace's own side did
    inputs: Mapping[str, str]  # its own name for each tensor of the trace that it is fed
    results: Sequence[str]  # the tensors of the trace that are its outputs
    form: int = 0  # which of a route's other ways to take it, counted from 1

    @property
    def sample(self) -> Sample:
        return Sample({own: self.trace.values[name] for name, own in self.inputs.items()})

    def fed(self, values: Values) -> Sample:
        """Its sample, with these values for tensors of the trace."""
        changed = {own: values[name] for name, own in self.inputs.items() if name in values}
        return replace(self.sample, feeds=self.sample.feeds | changed)

    @property
    def expected(self) -> Outputs:
        return {f"output {k}": self.trace.values[name] for k, name in enumerate(self.results)}


def among(outputs: Values, names: Iterable[str]) -> Outputs:
    return {name: outputs[name] for name in names}


def renamed(outputs: Values, like: Values) -> Outputs:
    return dict(zip(like, outputs.values(), strict=True))


def mismatch_of(a: Values | Failure, b: Values | Failure, tolerance: Tolerance) -> Mismatch | None:
    """How two sides' outputs differ. They are called by side b's names."""
    if isinstance(b, Failure):
        return Mismatch(b.kind, "b", failure=b)
    if isinstance(a, Failure):
        return Mismatch(a.kind, "a", failure=a)
    if len(a) != len(b):
        return Mismatch("error", "b", failure=Failure("error", "run", f"{len(b)} outputs, not {len(a)}"))
    found = worst([compare(name, own, b[name], tolerance) for name, own in renamed(a, b).items()])
    return Mismatch(found.kind, difference=found) if found else None
