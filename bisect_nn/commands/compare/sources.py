"""Reads what a comparison is of: the model, and on each side a backend, a dump or a second model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.compare.dumps import read_dump
from bisect_nn.commands.compare.feeds import GivenInputs
from bisect_nn.commands.compare.mapping import compared_tensors
from bisect_nn.commands.compare.plain_runs import PlainRuns, at_the_sizes_of
from bisect_nn.commands.compare.sides import Corrections
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import SIDES, SideName
from bisect_nn.graph.load import load_graph
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.report.text import dims_label
from bisect_nn.workers.runner import Runner


@dataclass(frozen=True)
class CompareRequest:
    model: Path | onnx.ModelProto
    sides: Mapping[SideName, Spec | Path]  # a path is a dump
    model_b: Path | onnx.ModelProto | None
    corrections: Path | None
    inputs: GivenInputs


class Sources:
    def __init__(self, request: CompareRequest, runner: Runner) -> None:
        self.request, self.runner = request, runner
        self.specs = {side: spec for side, spec in request.sides.items() if isinstance(spec, Spec)}
        self.believed = Believed.beside(list(self.specs.values()))
        runner.pool.warm([self.believed.spec, *self.specs.values()])
        if request.model_b and "b" not in self.specs:
            raise UsageError("--model-b is run on side b, which is a dump. Give a backend as --b, or drop --model-b.")
        graph = load_graph(request.model, runner.scratch)
        self.copy = load_graph(request.model_b, runner.scratch) if request.model_b else None
        self.graph, fixed = at_the_sizes_of(self.copy, graph) if self.copy else (graph, {})
        dumps = {s: read_dump(p, runner.scratch / "dump") for s, p in request.sides.items() if isinstance(p, Path)}
        self.mapped = [side for side in SIDES if side in dumps or (side == "b" and self.copy)]
        self.corrections = Corrections(request.corrections, self.mapped)
        self.dumps = {side: self.corrections.renamed(side, dump, self.graph) for side, dump in dumps.items()}
        if request.corrections and not self.mapped:
            raise UsageError("--map is for a dump or --model-b. Two backends on one model share its names.")
        self.names = compared_tensors(self.graph)
        self.notes = [note for dump in self.dumps.values() for note in dump.notes]
        self.notes += [f"The second model takes only {dims_label(fixed)}."] if fixed else []
        self.has_random_ops = bool(self.graph.random or (self.copy and self.copy.random))
        self.plain_runs = PlainRuns(self.graph, self.copy, self.specs, runner)
