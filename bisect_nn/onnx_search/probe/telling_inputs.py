"""Chooses generated inputs that could show a fault: the model takes them, responds, and runs each branch."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import Stuck, UsageError, listing
from bisect_nn.core.interface import setting
from bisect_nn.core.sample import Recipe, Sample
from bisect_nn.core.store import LazyValue
from bisect_nn.core.tolerance import blank_among
from bisect_nn.graph import walk, weights
from bisect_nn.graph.arms import label_of
from bisect_nn.graph.bodies import bodies
from bisect_nn.graph.generate import generate_by
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import regenerated
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.accepted_inputs import accepted_sample
from bisect_nn.onnx_search.probe.recording import Believed, expose, run_body
from bisect_nn.search.values import changed, in_other_ranges, turns_for
from bisect_nn.workers.runner import Runner

MOST_TRIALS = 48
# An If's label, and then_branch or else_branch.
Branch = tuple[str, str]
MOST_ITERATIONS = 8


def telling_samples(
    graph: Graph, samples: Sequence[Sample], runner: Runner, sides: Sequence[Spec]
) -> tuple[list[Sample], list[Sample], list[str]]:
    """`samples` with better generated values, more samples for other branches, and notes on what is left untested."""
    chooser = _Chooser(graph, runner, sides)
    better = [chooser.responsive(chooser.accepted(sample)) if sample.recipe else sample for sample in samples]
    better[0], more, missed = chooser.for_other_branches(better)
    return better, more, notes_on(missed)


def into_other_branches(
    graph: Graph, samples: Sequence[Sample], runner: Runner, sides: Sequence[Spec]
) -> tuple[list[Sample], list[Branch]]:
    """For samples that agree: the first with the user's own values changed too, and the branches that none takes."""
    first = samples[0]
    shapes = {name: value.shape for name, value in first.feeds.items() if isinstance(value, np.ndarray)}
    changeable = replace(first, recipe=Recipe(tuple(shapes), shapes, (), 0))
    chooser = _Chooser(graph, runner, sides, regenerates=False)
    _, more, missed = chooser.for_other_branches([changeable, *samples[1:]])
    note = "The given inputs agree. They were changed to run another branch of an If."
    return [replace(each, recipe=None, notes=(*each.notes, note)) for each in more], missed


def not_taken(graph: Graph, samples: Sequence[Sample], runner: Runner, believed: Spec) -> list[Branch]:
    taken = {branch for sample in samples for branch in branches_taken(graph, sample.feeds, runner, believed)}
    return [branch for branch in all_branches(graph) if branch not in taken]


def notes_on(missed: Sequence[Branch]) -> list[str]:
    not_run = listing((f"{branch} of If {label}" for label, branch in missed), most=4)
    return [f"Not run, so not tested: {not_run}. Give {setting('inputs')} that lead there."] if missed else []


class _Chooser:
    def __init__(self, graph: Graph, runner: Runner, sides: Sequence[Spec], regenerates: bool = True) -> None:
        self.regenerates = regenerates  # the inputs of a sample that the model refuses
        self.graph, self.runner, self.sides, self.believed = graph, runner, sides, Believed.beside(sides).spec

    def _blanks(self, sample: Sample) -> list[str] | None:
        """None when the model refuses the sample."""
        result = self.runner.run(self.believed, whole(self.graph, sample.feeds))
        return None if result.failure else blank_among(result.outputs, self.graph.computed_outputs)

    def accepted(self, sample: Sample) -> Sample:
        is_refused = self.regenerates and self._blanks(sample) is None
        return (is_refused and accepted_sample(self.graph, sample, self.runner, self.sides)) or sample

    def responsive(self, sample: Sample) -> Sample:
        """With the fewest blank outputs."""
        best, blanks = sample, self._blanks(sample) or []
        for other in in_other_ranges(sample) if blanks else ():
            if blanks and (fewer := self._blanks(other)) is not None and len(fewer) < len(blanks):
                note = f"On the first generated inputs, {listing(self._blanks(sample) or ())} showed nothing."
                best, blanks = replace(other, notes=(*sample.notes, note), instead_of=sample), fewer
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
        old, new = (branches_taken(self.graph, each.feeds, self.runner, self.believed) for each in (sample, resized))
        return resized if self._blanks(resized) == self._blanks(sample) and old == new else sample

    def _still_missed(self, missed: list[Branch], sample: Sample) -> list[Branch]:
        taken = branches_taken(self.graph, sample.feeds, self.runner, self.believed)
        return [branch for branch in missed if branch not in taken]

    def _variants(self, sample: Sample) -> Iterator[Sample]:
        """One change each, to the smallest inputs first: those are the likeliest switches."""
        if (recipe := sample.recipe) is None:
            return
        graph = self.graph
        ifs = [graph.nodes[i] for i in if_holders(graph)]
        is_flat = all(node.op_type == "If" for node in ifs) and 2 * len(ifs) == len(all_branches(graph))
        reads = set(graph.inputs) if not is_flat else graph.inputs_behind([node.input[0] for node in ifs])
        names = sorted((name for name in recipe.names if name in reads), key=lambda name: np.prod(recipe.shapes[name]))
        for name in names:
            for value in _compared_with(graph, name):
                yield changed(sample, [name], f"set to {value}", partial(np.full_like, fill_value=value))
            yield from (changed(sample, [name], *change) for change in turns_for(sample.feeds[name]).items())
        for size, new in itertools.product(dict.fromkeys(recipe.shapes[name][k] for name, k in recipe.free), (0, 1, 2)):
            axes = {(name, k) for name, k in recipe.free if recipe.shapes[name][k] == size != new}
            shapes = {n: tuple(new if (n, k) in axes else d for k, d in enumerate(s)) for n, s in recipe.shapes.items()}
            if axes:
                resized = replace(recipe, shapes=shapes, free=tuple(axis for axis in recipe.free if axis not in axes))
                source = f"{sample.source}, with the dynamic dims of {size} set to {new}"
                feeds = {**sample.feeds, **generate_by(graph, resized)}
                yield replace(sample, feeds=feeds, source=source, notes=(), recipe=resized)


def _compared_with(graph: Graph, name: str) -> list[int | float]:
    """The lone constants that an Equal sets this input against, such as a sample rate."""
    readers = (graph.nodes[i] for i in graph.consumers.get(name, ()))
    literals = (graph.literal(other) for node in readers if node.op_type == "Equal" for other in node.input)
    lone = (tensor for tensor in literals if tensor is not None and math.prod(tensor.dims) == 1)
    return list(dict.fromkeys(weights.to_array(tensor, graph.folder).item() for tensor in lone))


def all_branches(graph: Graph) -> list[Branch]:
    ifs = (node for node in graph.unfolded(graph.nodes) if node.op_type == "If")
    return list(dict.fromkeys((label_of(node), name) for node in ifs for name in ("then_branch", "else_branch")))


def if_holders(graph: Graph) -> list[int]:
    """The nodes that are an If, or hold one."""
    return [i for i in graph.operators if _holds_if(graph, [graph.nodes[i]])]


def branches_taken(graph: Graph, feeds: Mapping[str, LazyValue], runner: Runner, believed: Spec) -> set[Branch]:
    """As far as the believed side can tell."""
    holders, taken = if_holders(graph), set[Branch]()
    step = partial(run_body, runner, believed)
    with suppress(Stuck, UsageError):
        parents = {parent for i in holders for parent in graph.parents(i)}.intersection(graph.operators)
        feeding = sorted(parents.union(graph.all_ancestors(parents)))
        wanted = {name for i in holders for name in graph.reads[i]}
        values, _ = expose(graph, feeding, feeds, runner, [believed], wanted.__contains__, split_on_error=False)
        for index in holders:
            node = graph.nodes[index]
            is_nested = graph.function_of(node) or any(_holds_if(graph, body.node) for body in walk.subgraphs(node))
            most = MOST_ITERATIONS if node.op_type in ("Loop", "Scan") else 1
            for inner, own in itertools.islice(bodies(graph, index, values, step), most):
                if node.op_type == "If":
                    taken.add((label_of(node), inner.inside[-1].rpartition(": ")[2]))
                if is_nested:
                    taken |= branches_taken(inner, own, runner, believed)
    return taken


def _holds_if(graph: Graph, nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(node.op_type == "If" for node in graph.unfolded(nodes))
