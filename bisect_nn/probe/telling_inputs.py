"""Chooses generated inputs that could show a fault: the model takes them, responds, and runs each branch."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bisect_nn.backends.spec import Spec
from bisect_nn.errors import listing
from bisect_nn.graph import weights
from bisect_nn.graph.generate import generate_by
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import Sample, regenerated
from bisect_nn.graph.slicing import whole
from bisect_nn.probe.accepted_inputs import accepted_sample
from bisect_nn.probe.branches import Branch, all_branches, branches_taken, if_holders
from bisect_nn.probe.recording import recorders
from bisect_nn.tensors.blank import blank_among
from bisect_nn.tensors.compare import is_float
from bisect_nn.workers.runner import Runner

Change = Callable[[np.ndarray], np.ndarray]
FLOAT_CHANGES: dict[str, Change] = {
    "made positive": np.abs,
    "times 0.01": lambda x: x * 0.01,
    "times 10": lambda x: x * 10,
    "times 100": lambda x: x * 100,
    "made negative": lambda x: -np.abs(x),
    "between 0 and 1": lambda x: np.abs(x) % 1,
    "between 0 and 255": lambda x: np.abs(x) % 1 * 255,
}
BOOL_CHANGES: dict[str, Change] = {"inverted": np.logical_not, "all true": np.ones_like, "all false": np.zeros_like}
INTEGER_CHANGES: dict[str, Change] = {"set to 0": np.zeros_like, "set to 1": np.ones_like, "negated": np.negative}
MOST_TRIALS = 32


def telling_samples(
    graph: Graph, samples: Sequence[Sample], runner: Runner, sides: Sequence[Spec]
) -> tuple[list[Sample], list[Sample], list[str]]:
    """`samples` with better generated values, more samples for other branches, and notes on what is left untested."""
    chooser = _Chooser(graph, runner, sides)
    better = [chooser.responsive(chooser.accepted(sample)) if sample.recipe else sample for sample in samples]
    better[0], more, missed = chooser.for_other_branches(better)
    not_run = listing((f"{branch} of If {label}" for label, branch in missed), most=4)
    return better, more, [f"Not run, so not tested: {not_run}. Give --inputs that lead there."] * bool(missed)


class _Chooser:
    def __init__(self, graph: Graph, runner: Runner, sides: Sequence[Spec]) -> None:
        self.graph, self.runner, self.sides, self.trusted = graph, runner, sides, recorders(sides)[0]

    def _blanks(self, sample: Sample) -> list[str] | None:
        """None when the model refuses the sample."""
        result = self.runner.run(self.trusted, whole(self.graph, sample.feeds))
        return None if result.failure else blank_among(result.outputs, self.graph.computed_outputs)

    def accepted(self, sample: Sample) -> Sample:
        is_refused = self._blanks(sample) is None
        return (is_refused and accepted_sample(self.graph, sample, self.runner, self.sides)) or sample

    def responsive(self, sample: Sample) -> Sample:
        """With the fewest blank outputs."""
        assert sample.recipe is not None
        best, blanks = sample, self._blanks(sample) or []
        floats = [name for name in sample.recipe.names if _changes(sample, name) is FLOAT_CHANGES]
        for how, change in FLOAT_CHANGES.items() if floats else ():
            if (
                blanks
                and (fewer := self._blanks(other := _changed(sample, floats, how, change))) is not None
                and len(fewer) < len(blanks)
            ):
                note = f"On the first generated inputs, {listing(self._blanks(sample) or ())} showed nothing."
                best, blanks = replace(other, notes=(*sample.notes, note)), fewer
        return best

    def for_other_branches(self, samples: Sequence[Sample]) -> tuple[Sample, list[Sample], list[Branch]]:
        """The first sample, perhaps with other dims; more samples; and the branches that none of them takes."""
        first, missed, more = samples[0], all_branches(self.graph), list[Sample]()
        for sample in samples if missed else ():
            missed = self._still_missed(missed, sample)
        pending = list(samples[:1]) if missed else []
        for base in pending:  # a branch that is new may hold another If
            for other in itertools.islice(self._variants(base), MOST_TRIALS):
                if missed and self._still_missed(missed, other) != missed:
                    fitted = self.accepted(other)
                    if self._blanks(fitted) is not None and (left := self._still_missed(missed, fitted)) != missed:
                        missed, first = left, first if fitted is other else self._at_dims_of(fitted, first)
                        more.append(fitted)
                        pending.append(fitted)
        return first, more, missed

    def _at_dims_of(self, other: Sample, sample: Sample) -> Sample:
        """Where that takes the same branches. A backend may refuse dims that do not suit the branch that is idle."""
        if sample.recipe is None or other.recipe is None or sample.recipe.shapes == other.recipe.shapes:
            return sample
        resized = regenerated(self.graph, sample, replace(sample.recipe, shapes=other.recipe.shapes))
        old, new = (branches_taken(self.graph, each.feeds, self.runner, self.trusted) for each in (sample, resized))
        return resized if self._blanks(resized) == self._blanks(sample) and old == new else sample

    def _still_missed(self, missed: list[Branch], sample: Sample) -> list[Branch]:
        taken = branches_taken(self.graph, sample.feeds, self.runner, self.trusted)
        return [branch for branch in missed if branch not in taken]

    def _variants(self, sample: Sample) -> Iterator[Sample]:
        """One change each, to the smallest inputs first: those are the likeliest switches."""
        if (recipe := sample.recipe) is None:
            return
        graph = self.graph
        ifs = [graph.nodes[i] for i in if_holders(graph)]
        is_flat = all(node.op_type == "If" for node in ifs) and 2 * len(ifs) == len(all_branches(graph))
        reads = set(graph.inputs) if not is_flat else _inputs_behind(graph, [node.input[0] for node in ifs])
        names = sorted((name for name in recipe.names if name in reads), key=lambda name: np.prod(recipe.shapes[name]))
        for name in names:
            for value in _compared_with(graph, name):
                yield _changed(sample, [name], f"set to {value}", partial(np.full_like, fill_value=value))
            yield from (_changed(sample, [name], *change) for change in _changes(sample, name).items())
        for size, new in itertools.product(dict.fromkeys(recipe.shapes[name][k] for name, k in recipe.free), (0, 1, 2)):
            axes = {(name, k) for name, k in recipe.free if recipe.shapes[name][k] == size != new}
            shapes = {n: tuple(new if (n, k) in axes else d for k, d in enumerate(s)) for n, s in recipe.shapes.items()}
            if axes:
                resized = replace(recipe, shapes=shapes, free=tuple(axis for axis in recipe.free if axis not in axes))
                source = f"{sample.source}, with the dynamic dims of {size} set to {new}"
                yield Sample({**sample.feeds, **generate_by(graph, resized)}, source, (), resized)


def _inputs_behind(graph: Graph, names: list[str]) -> set[str]:
    """The inputs whose values these tensors depend on."""
    seen = set(names)
    for name in names:
        fresh = (
            [n for n in graph.reads[graph.producer[name]] if n not in seen]
            if name in graph.producer and name not in graph.static
            else []
        )
        seen.update(fresh)
        names += fresh
    return seen & graph.inputs.keys()


def _compared_with(graph: Graph, name: str) -> list[int | float]:
    """The lone constants that an Equal sets this input against, such as a sample rate."""
    readers = (graph.nodes[i] for i in graph.consumers.get(name, ()))
    literals = (graph.literal(other) for node in readers if node.op_type == "Equal" for other in node.input)
    lone = (tensor for tensor in literals if tensor is not None and math.prod(tensor.dims) == 1)
    return list(dict.fromkeys(weights.to_array(tensor, graph.folder).item() for tensor in lone))


def _changes(sample: Sample, name: str) -> dict[str, Change]:
    value = sample.feeds[name]
    if not isinstance(value, np.ndarray):
        return {}
    return (
        FLOAT_CHANGES
        if is_float(value.dtype)
        else {"b": BOOL_CHANGES, "i": INTEGER_CHANGES, "u": INTEGER_CHANGES}.get(value.dtype.kind, {})
    )


def _changed(sample: Sample, names: Sequence[str], how: str, change: Change) -> Sample:
    assert sample.recipe is not None
    arrays = {name: np.asarray(sample.feeds[name]) for name in names}
    feeds = sample.feeds | {name: np.asarray(change(x)).astype(x.dtype) for name, x in arrays.items()}
    recipe = replace(sample.recipe, names=tuple(name for name in sample.recipe.names if name not in names))
    recipe = replace(recipe, free=tuple(axis for axis in recipe.free if axis[0] not in names))
    return Sample(feeds, f"{sample.source}, {listing(names, most=3)} {how}", sample.notes, recipe)
