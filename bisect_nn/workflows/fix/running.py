"""Runs a model or its parts on one side, and times that."""

import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx
from onnx import helper

from bisect_nn.graph import ops, walk
from bisect_nn.graph.case import Case
from bisect_nn.probe.pair import Outputs, Pair
from bisect_nn.results import Failure, Side
from bisect_nn.runtimes.spec import Spec
from bisect_nn.tensors.store import Held
from bisect_nn.workers.runner import Runner
from bisect_nn.workflows.fix.split import Piece

Feeds = Mapping[str, Held]
# Below this, the exchange with the worker is too large a share of one run, and runs are repeated.
LONG_SECONDS = 0.01
# Each count is a new question to the runner, which would answer a known one from memory.
TIMED_REPEATS = (3, 4, 8, 9)


@dataclass
class Ran:
    values: Outputs  # the inputs, and the outputs of each part that ran
    steps: list[tuple[Spec, Case]] = field(default_factory=list)
    failure: Failure | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Program:
    pieces: Sequence[Piece]
    folder: Path
    pair: Pair

    @cached_property
    def _seeded(self) -> list[onnx.ModelProto | None]:
        return [_seeded(piece.model) for piece in self.pieces]

    def run(self, side: Side, feeds: Feeds) -> Ran:
        """Parts that are not tied to a side run on `side`."""
        ran, started = Ran(dict(feeds)), time.perf_counter()
        for piece, seeded in zip(self.pieces, self._seeded, strict=True):
            spec = self.pair.spec(side if piece.home == "both" else piece.home)
            case = Case(seeded or piece.model, {name: ran.values[name] for name in piece.inputs}, self.folder)
            result = self.pair.runner.run(spec, case, reuse=seeded is None)
            ran.steps.append((spec, case))
            if result.failure:
                ran.failure = result.failure
                break
            ran.values |= result.outputs
        ran.seconds = time.perf_counter() - started
        return ran


def _seeded(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy whose random ops draw the same on each new compile. None for a model without any."""
    if not any(node.op_type in ops.RANDOM for node in walk.nested_nodes(model.graph.node)):
        return None
    copy = walk.copy_of(model)
    for node in walk.nested_nodes(copy.graph.node):
        if node.op_type in ops.RANDOM and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", float(zlib.crc32(node.output[0].encode()) >> 12)))
    return copy


def seconds_per_run(runner: Runner, spec: Spec, case: Case) -> float:
    """The least of a few timings, since a compile or a busy machine only ever adds."""
    times = []
    for repeats in TIMED_REPEATS:
        compiles, started = runner.compiles[spec], time.perf_counter()
        runner.run(spec, case, repeats=repeats)
        times.append((time.perf_counter() - started) / repeats)
        if min(times) > LONG_SECONDS and runner.compiles[spec] == compiles:
            break
    return min(times)
