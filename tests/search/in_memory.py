"""Random programs on NumPy arrays as sides, and a route between them whose stages have planted faults."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from bisect_nn.core.results import CodeLine, Failure
from bisect_nn.core.sample import Dim, Sample
from bisect_nn.core.side import Excerpt, Side
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.core.trace import Op, Trace
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.stages import Route, Stage, Switches

WIDTH = 6
MIXING = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0].astype(np.float32)
KINDS = {
    "mix": lambda x, _: x @ MIXING,
    "wave": lambda x, _: x + np.sin(2 * x) / 4,
    "blend": lambda x, earlier: 0.8 * x + 0.3 * earlier,
    "shift": lambda x, _: np.roll(x, 1, -1) + 0.25,
    "chaos": lambda x, _: 2 * np.sin(3 * x),
}
CALM = ["mix", "wave", "blend", "shift"]


def program(kinds, seed=0):
    """Op k is on line k + 1. It reads the result before it, and a blend also reads an earlier one."""
    names, rng = ["x", *(f"t{k}" for k in range(len(kinds)))], np.random.default_rng(seed)
    reads = [(names[k], names[rng.integers(k + 1)])[: 1 + (kind == "blend")] for k, kind in enumerate(kinds)]
    return tuple(Op(reads[k], (names[k + 1],), CodeLine(kind, "", "toy.py", k + 1)) for k, kind in enumerate(kinds))


@dataclass(frozen=True, eq=False)
class Program(Side):
    ops: tuple
    inputs: tuple = ("x",)
    name: str = "the program"
    faults: dict = field(default_factory=dict)  # for a line: what becomes of its result
    seed: int | None = None  # of its rounding
    knows_lines: bool = True

    def outputs(self, sample):
        trace = self.trace(sample)
        return next(iter(trace.failures.values()), None) or {"y": trace.output_values[0]}

    def trace(self, sample):
        feeds = dict(zip(self.inputs, sample.feeds.values(), strict=True))
        ops = self.ops if self.knows_lines else tuple(replace(op, where=CodeLine("", "", "", 0)) for op in self.ops)
        results = self.rerun(sample, None, range(len(ops)), feeds, {})
        return Trace(ops, self.inputs, ops[-1].writes).holding(feeds | results)

    def rerun(self, sample, trace, ops, values, put):
        written = {self.ops[k].writes[0] for k in ops}
        known = {name: value for name, value in values.items() if name not in written} | dict(put)
        for op in (self.ops[k] for k in ops):
            if op.writes[0] not in put and all(isinstance(known.get(name), np.ndarray) for name in op.reads):
                known[op.writes[0]] = self._computed(op, known)
        return {name: value for name, value in known.items() if name in written}

    def _computed(self, op, known):
        result = KINDS[op.where.op](known[op.reads[0]], known[op.reads[-1]])
        if self.seed is not None:
            result = result * np.random.default_rng([self.seed, op.where.line]).uniform(
                1 - 1e-6, 1 + 1e-6, result.shape
            )
        return self.faults.get(op.where.line, np.asarray)(result.astype(np.float32))

    def disturbed(self, sample, seed):
        return replace(self, seed=seed).trace(sample)

    def excerpt(self, trace, ops, /):
        listed = tuple(self.ops[k] for k in ops)
        written = [op.writes[0] for op in listed]
        fed = tuple(dict.fromkeys(name for op in listed for name in op.reads if name not in written))
        return Excerpt(trace, ops, Program(listed, fed), {name: name for name in fed}, written[-1:])


def refuse(_):
    return Failure("error", "run", "no kernel")


@dataclass(frozen=True)
class Planted:
    stage: str
    line: int
    change: object
    switch: str = ""  # of the optimiser, without which it is gone


class ThreeStages(Route):
    SWITCHES = ("fold", "fuse", "hoist", "tile", "unroll")

    def __init__(self, a, planted, rounds=False, knows_lines=True):
        super().__init__(a)
        self.planted, self.changes = planted, {"seed": 99 if rounds else None, "knows_lines": knows_lines}

    @cached_property
    def stages(self):
        names = ("capture", "translation", "optimiser")
        switches = Switches(lambda _: self.SWITCHES, partial(self._after, names), lambda off: f"leave out {off[0]}")
        return [
            Stage(name, partial(self._after, names[: k + 1]), switches=switches if name == "optimiser" else None)
            for k, name in enumerate(names)
        ]

    def _after(self, stages, a, off=()):
        faults = {each.line: each.change for each in self.planted if each.stage in stages and each.switch not in off}
        return replace(a, name=stages[-1], faults=faults, **self.changes)

    def open_dims(self, sample):
        return [Dim("batch", len(sample.feeds["x"]), (("x", 0),))]


def searched(kinds, planted=(), rows=4, seed=0, locates=True, **options):
    route = ThreeStages(Program(program(kinds, seed)), planted, **options)
    search = RouteSearch(route, Tolerance(), locates=locates)
    search.run([Sample({"x": np.random.default_rng(seed).normal(size=(rows, WIDTH)).astype(np.float32)}, "given")])
    return search.found
