"""One round of changes: for each place of each finding, the first remedy that cures its slice, or else a split."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx
from onnx import defs, helper, version_converter

from bisect_nn.graph import walk
from bisect_nn.graph.edit import INVALID
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.probe.pair import REPEATS_WHEN_UNSTEADY, Pair
from bisect_nn.results import Finding, Node, Side, other
from bisect_nn.workflows.fix.known import Knowledge
from bisect_nn.workflows.fix.patch import Fault, Patch, Plan, key_of, patched
from bisect_nn.workflows.fix.remedies import Remedies, Remedy, places_of, remedies_inside, suspects_in
from bisect_nn.workflows.fix.results import Change, Cost
from bisect_nn.workflows.fix.rewrites import OPENING
from bisect_nn.workflows.fix.trial import Trial, growth

# Backends are best tested on opsets about this old.
COMMON_OPSET = 18


@dataclass(eq=False)
class Task:
    """A finding to cure."""

    finding: Finding
    number: int | None
    sides: list[Side]  # whose result may be kept; only one, once a change is made
    winner: str | None = None  # the rewrite that cured its last place
    is_tested: bool = False  # a place of it has shown the fault, or was shown to be cured


def _arithmetic_above(graph: Graph, place: Nodes, fed: set[str]) -> Nodes:
    """The nodes that work out the place's operands from shapes and constants, nearest first."""
    static = {
        i for i in graph.operators if graph.static.issuperset(graph.writes[i]) and fed.isdisjoint(graph.writes[i])
    }
    return tuple(dict.fromkeys(i for node in place for i in graph.ancestors(node, static) if i not in place))


class Round:
    def __init__(self, plan: Plan, knowledge: Knowledge, pair: Pair, on_step: Callable[[int], None]) -> None:
        """`on_step` gets the number of nodes that are being worked on."""
        self._plan, self._knowledge, self._pair, self._on_step = plan, knowledge, pair, on_step
        self._graph, self._model = plan.graph, plan.graph.model
        self._patches: list[Patch] = []
        self._opset: int | None = None

    @property
    def plan(self) -> Plan:
        """With the changes so far, also after a stop."""
        model = self._model if self._opset is None else converted(self._model, self._opset) or self._model
        return self._plan if model is self._graph.model else replace(self._plan, graph=Graph(model, self._graph.folder))

    def cure(self, tasks: Sequence[Task]) -> None:
        """In graph order, since a place's slice may hold an earlier place."""
        places = {
            (place, task): nodes
            for task in tasks
            for nodes in task.finding.places
            for place in places_of(self._graph, nodes)
        }
        for (place, task), nodes in sorted(places.items(), key=lambda item: item[0][0][-1]):
            self._on_step(len(place))
            if not self._open(place):
                task.is_tested = True
            elif trial := self._failing_trial(task, place):
                is_random = not self._graph.random.isdisjoint(place)
                if is_random or not (self._rewrite(task, trial, nodes) or self._convert(task, trial)):
                    self._tie(task, trial)

    def _open(self, nodes: Sequence[int]) -> Nodes:
        """Those that are still in the model as they were."""
        free = {key_of(node.output) for node in self._model.graph.node} - {patch.key for patch in self._patches}
        free -= self._plan.tied.keys()
        return tuple(i for i in nodes if key_of(self._graph.writes[i]) in free)

    def _failing_trial(self, task: Task, place: Nodes) -> Trial | None:
        """An importer sees the shape arithmetic above a place, so for an error the slice with that comes first."""
        graph, finding, tied = self._graph, task.finding, self._plan.tied
        pair = replace(self._pair, repeats=REPEATS_WHEN_UNSTEADY) if finding.kind == "nondeterministic" else self._pair
        fed = {name for names in graph.writes if key_of(names) in tied for name in names}
        feeders = _arithmetic_above(graph, place, fed)
        for above in dict.fromkeys([feeders, ()] if finding.mismatch.failure else [(), feeders]):
            trial = Trial(graph, place, above, self._knowledge.values, pair, self._patches, fed)
            if trial.fails and trial.ran_on(task.sides[0]):
                task.is_tested = True
                return trial
            if trial.is_patched and trial.before.agrees:
                task.is_tested = True
                return None
        return None

    def _rewrite(self, task: Task, trial: Trial, nodes: Sequence[Node]) -> bool:
        finding, owner = task.finding, trial.place[0]
        remedies = Remedies(
            self._knowledge,
            self._plan.pins,
            trial.pair,
            right=task.sides[0],
            is_chain=finding.mismatch.failure is not None and finding.origin != "optimiser",
            in_optimiser=finding.origin == "optimiser",
            first=task.winner,
        )
        inner = remedies_inside(remedies, owner, nodes) if nodes[0].inside else ()
        for remedy in itertools.chain(inner, remedies.at(self._open(trial.place), self._open(trial.feeders))):
            self._on_step(len(trial.place))
            model = patched(trial.case.model, remedy.patches)
            if kept := trial.kept_by(model, task.sides[:1] if remedy.is_learnt else task.sides):
                task.winner, task.sides = remedy.rewrite.name, [kept]
                self._apply(task, trial, remedy, trial.seconds_added(model))
                return True
        # The faulty node then stands at the top level, where the next round finds it.
        for rewrite in OPENING if nodes[0].inside else ():
            opened = remedies.build(rewrite, (owner,)) if rewrite.suits(self._graph.nodes[owner]) else None
            if opened and trial.means_the_same(patched(trial.case.model, opened.patches), task.sides[0]):
                self._apply(task, trial, opened, {})
                return True
        return False

    def _apply(self, task: Task, trial: Trial, remedy: Remedy, seconds: dict[Side, float]) -> None:
        before, self._model = self._model, patched(self._model, remedy.patches)
        self._patches += remedy.patches
        self._plan = replace(self._plan, pins=self._plan.pins | remedy.pins)
        cost, pins = growth(before, self._model, seconds), sorted(dim.label for dim in remedy.pins)
        self._record(task, trial, remedy.rewrite.name, remedy.rewrite.summary, remedy.nodes, cost, pins)

    def _convert(self, task: Task, trial: Trial) -> bool:
        own = walk.opset_of(self._model)
        targets = (target for i in suspects_in(trial.place) for target in other_opsets(self._graph.nodes[i], own))
        for target in [self._opset] if self._opset else dict.fromkeys(targets):
            model = converted(trial.case.model, target)
            kept = model and trial.kept_by(model, task.sides)
            if model and kept and (whole := converted(self._model, target)):
                cost = growth(self._model, self._model if self._opset else whole, trial.seconds_added(model))
                self._opset, task.sides = target, [kept]
                summary = f"converted to opset {target}, and the rest of the model with it"
                self._record(task, trial, "convert_opset", summary, self._graph.describe(trial.place), cost)
                return True
        return False

    def _tie(self, task: Task, trial: Trial) -> None:
        right, nodes = task.sides[0], self._open(trial.place)
        keys = {i: key_of(self._graph.writes[i]) for i in nodes}
        alone = ((i,) for i in suspects_in(nodes) if len(nodes) > 1 and trial.is_cured_by_tying([keys[i]], right))
        chosen, task.sides = next(alone, nodes), [right]
        self._plan = replace(self._plan, tied={**self._plan.tied, **{keys[i]: right for i in chosen}})
        summary = f"runs on {self._pair.spec(right).public} alone, in a part of its own"
        cost = Cost(seconds=trial.seconds_of_moving(right))
        self._record(task, trial, "split", summary, self._graph.describe(chosen), cost)

    def _record(
        self,
        task: Task,
        trial: Trial,
        name: str,
        summary: str,
        nodes: tuple[Node, ...],
        cost: Cost,
        pins: Sequence[str] = (),
    ) -> None:
        finding, kept, plan = task.finding, task.sides[0], self._plan
        change = Change(name, summary, nodes, finding.title, task.number, kept, cost, tuple(pins))
        keys = frozenset(key_of(self._graph.writes[i]) for i in trial.place)
        fault = Fault(other(kept), keys, finding.origin == "optimiser")
        self._plan = replace(plan, changes=(*plan.changes, change), faults=(*plan.faults, fault))


def other_opsets(node: onnx.NodeProto, opset: int) -> list[int]:
    """A few opsets in which the op has another definition, later ones first."""
    versions = {
        s.since_version for s in defs.get_all_schemas_with_history() if (s.domain, s.name) == ("", node.op_type)
    }
    own = max((version for version in versions if version <= opset), default=0)
    later = sorted(version for version in versions if version > opset)
    common = [COMMON_OPSET] if later and later[0] < COMMON_OPSET else []
    return list(dict.fromkeys([*later[:2], *common, *[own - 1] * (own > max(min(versions, default=0), 7))]))


def converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto | None:
    """The converter rebuilds the whole model and drops what it does not know, so only its nodes are taken."""
    try:
        new = version_converter.convert_version(model, opset).graph
    except (*INVALID, version_converter.ConvertError):
        return None
    if model.functions or [entry.name for entry in new.output] != [entry.name for entry in model.graph.output]:
        return None
    result, old = walk.copy_of(model), {key_of(node.output): node for node in model.graph.node}
    for node in new.node:
        if not node.metadata_props and key_of(node.output) in old:
            node.metadata_props.extend(old[key_of(node.output)].metadata_props)
    graph, had = result.graph, {tensor.name for tensor in model.graph.initializer}
    del graph.node[:]
    graph.node.extend(new.node)
    graph.initializer.extend(tensor for tensor in new.initializer if tensor.name not in had)
    for entry in result.opset_import:
        entry.version = opset if entry.domain in ("", "ai.onnx") else entry.version
    result.ir_version = max(result.ir_version, 4, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return result
