"""One round of changes: for each place of each finding, the first remedy that cures its slice, or else a split."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx
from onnx import defs, helper, version_converter

from bisect_nn.commands.fix.known import Knowledge
from bisect_nn.commands.fix.lookalikes import dormant_places, form_of
from bisect_nn.commands.fix.patch import Patch, Plan, WrongNodes, key_of, patched
from bisect_nn.commands.fix.remedies import Remedy, RemedyFinder, places_of, remedies_inside, suspects_in
from bisect_nn.commands.fix.results import Change, Cost
from bisect_nn.commands.fix.rewrites.table import OPENING
from bisect_nn.commands.fix.trial import Cut, SliceTrial, growth
from bisect_nn.core.interface import setting
from bisect_nn.core.results import SIDES, Finding, Node, SideName, other
from bisect_nn.core.store import Values
from bisect_nn.graph import walk
from bisect_nn.graph.arms import route_to
from bisect_nn.graph.edit import INVALID
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.onnx_search.probe.pair import REPEATS_WHEN_UNSTEADY, Pair

# Backends are best tested on opsets about this old.
COMMON_OPSET = 18


@dataclass(eq=False)
class CureTask:
    """A finding to cure."""

    finding: Finding
    number: int | None
    sides: list[SideName]  # whose result may be kept; only one, once a change is made
    pair: Pair  # on which it shows
    is_hidden: bool = False  # no output has shown it, so it is worth a rewrite, but no split
    winner: str | None = None  # the rewrite that cured its last place
    is_tested: bool = False  # a place of it has shown the fault, or was shown to be cured
    is_left: bool = False  # it is hidden, and a place has no rewrite
    fails_at_extremes: bool = False  # a place has a cure that is wrong at large values, and no better one

    @property
    def is_in_a_pass(self) -> bool:
        return self.finding.origin in ("optimiser", "rewriter")

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(key_of(node.outputs) for place in self.finding.places for node in place)


def sides_to_keep(finding: Finding, pair: Pair, keep: SideName | None) -> list[SideName]:
    """The sides whose result may be kept, likelier first. The second counts only if a rewrite makes both give it."""
    if finding.mismatch.side:  # it gives no result, or no steady one
        return [other(finding.mismatch.side)]
    believed = [side for side in SIDES if pair.spec(side).name == pair.believed.spec.name]
    if finding.blame in SIDES:
        # The reference evaluator has mistakes too, and may have outvoted the believed side alone.
        is_in_a_kernel = finding.origin not in ("optimiser", "rewriter")
        is_doubtful = believed == [finding.blame] and is_in_a_kernel and keep != other(finding.blame)
        return [other(finding.blame), finding.blame] if is_doubtful else [other(finding.blame)]
    if keep or finding.blame == "both":
        return [keep] if keep else []
    return sorted(SIDES, key=lambda side: (side not in believed, pair.spec(side) != pair.believed.spec))


def _clears(finding: Finding, side: SideName) -> bool:
    return finding.blame == other(side) or finding.mismatch.side is not None


def note_on_choice(finding: Finding, pair: Pair, keep: SideName | None, kept: SideName) -> str | None:
    name, rival = (pair.spec(side).public for side in (kept, other(kept)))
    if _clears(finding, kept):
        why = f"{setting('keep')} does not apply, as {rival} is wrong."
        return f"{finding.title}: the result of {name} was kept. {why}" if keep == other(kept) else None
    if finding.blame == kept:
        why = "The votes point to that side, but both sides give its result once the op is rewritten. "
    else:
        why = "Blame is undecided. " if finding.blame == "undecided" else "The votes point to both sides. "
    choice = (
        f"{setting('keep')} chose it." if keep == kept else f"For that of {rival}, give {setting('keep', other(kept))}."
    )
    return f"{finding.title}: the result of {name} was kept. {why}{choice}"


def _arithmetic_above(graph: Graph, place: Nodes, fed: set[str]) -> Nodes:
    """The nodes that work out the place's operands from shapes and constants, nearest first."""
    tensors = graph.static - fed
    static = {i for i in graph.operators if tensors.issuperset(graph.writes[i])}
    return tuple(dict.fromkeys(i for node in place for i in graph.ancestors(node, static) if i not in place))


class CureRound:
    def __init__(self, plan: Plan, knowledge: Knowledge, on_step: Callable[[int], None]) -> None:
        """`on_step` gets the number of nodes that are being worked on."""
        self._plan, self._knowledge, self._on_step = plan, knowledge, on_step
        self._graph, self._model = plan.graph, plan.graph.model
        self._patches: list[Patch] = []
        self._opset: int | None = None
        self._sound_forms: set[Hashable] = set()  # of dormant places
        self._cured_forms: dict[Hashable, tuple[Remedy, dict[SideName, float]]] = {}

    @property
    def plan(self) -> Plan:
        """The plan with the changes so far, also after a stop."""
        model = self._model if self._opset is None else converted(self._model, self._opset) or self._model
        return self._plan if model is self._graph.model else replace(self._plan, graph=Graph(model, self._graph.folder))

    def cure(self, tasks: Sequence[CureTask]) -> None:
        """Cure each place of these findings in graph order, since a place's slice may hold an earlier place."""
        places = [(place, task, *how) for task in tasks for place, how in self._places(task).items()]
        for place, task, nodes, values in sorted(places, key=lambda each: each[0][-1]):
            self._on_step(len(place))
            if not self._unchanged(place):
                task.is_tested |= not values
            elif not self._cure_like_an_earlier(task, place, bool(values)):
                self._cure_by_trial(task, place, nodes, values)

    def _cure_by_trial(self, task: CureTask, place: Nodes, nodes: Sequence[Node], values: Values) -> None:
        if values and self._form(task, place) in self._sound_forms:
            return
        if trial := self._failing_trial(task, place, nodes, values):
            is_random = not self._graph.random.isdisjoint(place)
            if not is_random and self._rewrite(task, trial, nodes):
                return
            if task.is_hidden:
                task.is_left = True
            elif is_random or not self._convert(task, trial):
                self._tie(task, trial)
        elif values:
            self._sound_forms.add(self._form(task, place))

    def _places(self, task: CureTask) -> dict[Nodes, tuple[Sequence[Node], Values]]:
        """Also those that the search could not see, with values on which they may show the fault."""
        graph = self._graph
        seen = {place: nodes for nodes in task.finding.places for place in places_of(graph, nodes)}
        top = [place for place, nodes in seen.items() if not nodes[0].inside and not task.finding.mismatch.failure]
        dormant = (each for place in top[:1] for each in dormant_places(self._knowledge, place))
        others = {place: (graph.describe(place), values) for place, values in dormant if graph.random.isdisjoint(place)}
        return {**others, **{place: (nodes, {}) for place, nodes in seen.items()}}

    def _form(self, task: CureTask, place: Nodes) -> Hashable:
        return task, form_of(self._knowledge, place[0]) if len(place) == 1 else place

    def _cure_like_an_earlier(self, task: CureTask, place: Nodes, is_dormant: bool) -> bool:
        """Its slice would be the same again, and costs two compiles. The proof still runs it."""
        if (earlier := self._cured_forms.get((self._form(task, place), is_dormant))) is None:
            return False
        remedy = self._remedies(task, task.pair).build(earlier[0].rewrite, place)
        if remedy is None or remedy.pins != self._plan.pins:
            return False
        self._apply(task, place, remedy, earlier[1])
        return True

    def _unchanged(self, nodes: Sequence[int]) -> Nodes:
        """Those that are still in the model as they were."""
        free = {key_of(node.output) for node in self._model.graph.node} - {patch.key for patch in self._patches}
        free -= self._plan.tied.keys()
        return tuple(i for i in nodes if key_of(self._graph.writes[i]) in free)

    def _cuts(self, task: CureTask, place: Nodes, nodes: Sequence[Node]) -> Iterator[Cut]:
        """Most like the model first. An importer sees the shape arithmetic above a place, and which dims are open."""
        graph, is_symbolic = self._graph, task.pair.is_symbolic
        fed = {name for names in graph.writes if key_of(names) in self._plan.tied for name in names}
        feeders = _arithmetic_above(graph, place, fed)
        above = [feeders, ()] if task.finding.mismatch.failure else [(), feeders]
        if is_symbolic:  # what it has lost of a size may come from anywhere above
            tied = [graph.producer[name] for name in fed]
            above.append(tuple(graph.all_ancestors(place, without=tied)))
        has_open_dims = not self._plan.pins.issuperset(self._knowledge.dims)
        route = route_to(graph, place[0], nodes[0].outputs) if nodes[0].inside else {}
        for way in [route, {}] if route else [{}]:
            for keeps_dims_open in [True, False] if has_open_dims and not is_symbolic else [is_symbolic]:
                yield from (Cut(place, each, fed, keeps_dims_open, way) for each in dict.fromkeys(above))

    def _failing_trial(self, task: CureTask, place: Nodes, nodes: Sequence[Node], values: Values) -> SliceTrial | None:
        is_unsteady = task.finding.kind == "nondeterministic"
        pair = replace(task.pair, repeats=REPEATS_WHEN_UNSTEADY) if is_unsteady else task.pair
        for how in self._cuts(task, place, nodes):
            trial = SliceTrial(self._knowledge, self._plan.pins, replace(how, values=values), pair, self._patches)
            if trial.fails and trial.ran_on(task.sides[0]):
                task.is_tested = True
                return trial
            if trial.is_patched and trial.before.agrees:
                task.is_tested |= not values
                return None
        return None

    def _remedies(self, task: CureTask, pair: Pair) -> RemedyFinder:
        return RemedyFinder(
            self._knowledge,
            self._plan.pins,
            pair,
            right=task.sides[0],
            is_chain=task.finding.mismatch.failure is not None and not task.is_in_a_pass,
            in_optimiser=task.is_in_a_pass,
            first=task.winner,
        )

    def _rewrite(self, task: CureTask, trial: SliceTrial, nodes: Sequence[Node]) -> bool:
        owner, remedies = trial.place[0], self._remedies(task, trial.pair)
        inner = remedies_inside(remedies, owner, nodes) if nodes[0].inside else ()
        offered = itertools.chain(inner, remedies.at(self._unchanged(trial.place), self._unchanged(trial.feeders)))
        if best := self._best(task, trial, offered):
            remedy, kept = best
            task.winner, task.sides = remedy.rewrite.name, [kept]
            seconds = trial.seconds_added(trial.changed(remedy.patches, remedy.pins))
            self._apply(task, trial.place, remedy, seconds)
            if remedy.nodes == self._graph.describe(trial.place) and not trial.is_patched:
                self._cured_forms[self._form(task, trial.place), trial.has_other_values] = remedy, seconds
            return True
        # The faulty node then stands at the top level, where the next round finds it.
        for rewrite in OPENING if nodes[0].inside else ():
            opened = remedies.build(rewrite, (owner,)) if rewrite.suits(self._graph.nodes[owner]) else None
            if opened and trial.means_the_same(trial.changed(opened.patches, opened.pins), task.sides[0]):
                self._apply(task, trial.place, opened, {})
                return True
        return False

    def _best(self, task: CureTask, trial: SliceTrial, remedies: Iterator[Remedy]) -> tuple[Remedy, SideName] | None:
        """The first that cures the slice, at extreme values and with its dims open too. Else the nearest to that."""
        cures: list[tuple[tuple[bool, bool], Remedy, SideName]] = []
        for remedy in remedies:
            # A pin is no cure for an error that only open dims bring.
            has_cheaper_cure = cures and cures[0][1].pins != remedy.pins
            if remedy.pins != self._plan.pins and (task.pair.is_symbolic or has_cheaper_cure):
                continue
            self._on_step(len(trial.place))
            case = trial.changed(remedy.patches, remedy.pins)
            if kept := trial.kept_by(case, task.sides[:1] if remedy.is_learnt else task.sides):
                merits = trial.holds_at_extremes(case, kept), trial.compiles_with_open_dims(case, kept)
                cures.append((merits, remedy, kept))
                if all(merits):
                    break
        if not cures:
            return None
        (holds_at_extremes, _), remedy, kept = max(cures, key=lambda cure: cure[0])
        task.fails_at_extremes |= not holds_at_extremes
        return remedy, kept

    def _apply(self, task: CureTask, place: Nodes, remedy: Remedy, seconds: dict[SideName, float]) -> None:
        before, self._model = self._model, patched(self._model, remedy.patches)
        self._patches += remedy.patches
        cost, pins = growth(before, self._model, seconds), sorted(dim.label for dim in remedy.pins - self._plan.pins)
        self._plan = replace(self._plan, pins=self._plan.pins | remedy.pins)
        self._record(task, place, remedy.rewrite.name, remedy.rewrite.summary, remedy.nodes, cost, pins)

    def _convert(self, task: CureTask, trial: SliceTrial) -> bool:
        own = walk.opset_of(self._model)
        targets = (target for i in suspects_in(trial.place) for target in other_opsets(self._graph.nodes[i], own))
        for target in [self._opset] if self._opset else dict.fromkeys(targets):
            model = converted(trial.case.model, target)
            case = replace(trial.case, model=model or trial.case.model)
            kept = model and trial.kept_by(case, task.sides)
            if model and kept and (whole := converted(self._model, target)):
                cost = growth(self._model, self._model if self._opset else whole, trial.seconds_added(case))
                self._opset, task.sides = target, [kept]
                summary = f"converted to opset {target}, as is the whole model"
                self._record(task, trial.place, "convert_opset", summary, self._graph.describe(trial.place), cost)
                return True
        return False

    def _tie(self, task: CureTask, trial: SliceTrial) -> None:
        right, nodes = task.sides[0], self._unchanged(trial.place)
        keys = {i: key_of(self._graph.writes[i]) for i in nodes}
        alone = ((i,) for i in suspects_in(nodes) if len(nodes) > 1 and trial.is_cured_by_tying([keys[i]], right))
        chosen, task.sides = next(alone, nodes), [right]
        self._plan = replace(self._plan, tied={**self._plan.tied, **{keys[i]: right for i in chosen}})
        summary = f"runs on {task.pair.spec(right).public} alone, in a part of its own"
        cost = Cost(seconds=trial.seconds_of_moving(right))
        self._record(task, trial.place, "split", summary, self._graph.describe(chosen), cost)

    def _record(
        self,
        task: CureTask,
        place: Nodes,
        name: str,
        summary: str,
        nodes: tuple[Node, ...],
        cost: Cost,
        pins: Sequence[str] = (),
    ) -> None:
        finding, kept, plan = task.finding, task.sides[0], self._plan
        change = Change(
            name, summary, nodes, finding.title, task.number, kept, cost, tuple(pins), _clears(finding, kept)
        )
        keys = frozenset(key_of(self._graph.writes[i]) for i in place)
        fault = WrongNodes(other(kept), keys, finding.origin == "optimiser")
        self._plan = replace(plan, changes=(*plan.changes, change), faults=(*plan.faults, fault))


def other_opsets(node: onnx.NodeProto, opset: int) -> list[int]:
    """A few opsets in which the op has another definition, later ones first."""
    schemas = defs.get_all_schemas_with_history()
    versions = {s.since_version for s in schemas if (s.domain, s.name) == ("", node.op_type)}
    own = max((version for version in versions if version <= opset), default=0)
    later = sorted(version for version in versions if version > opset)
    common = [COMMON_OPSET] if later and later[0] < COMMON_OPSET else []
    earlier = [own - 1] if own > max(min(versions, default=0), 7) else []
    return list(dict.fromkeys([*later[:2], *common, *earlier]))


def _changed_in_opset_13(node: onnx.NodeProto) -> bool:
    """Before it, these took all axes from `axis` on as one. The converter does not always make up for that."""
    is_last = any(attribute.name == "axis" and attribute.i == -1 for attribute in node.attribute)
    return node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and not is_last


def converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto | None:
    """The model at another opset, or None. Only the converter's nodes are taken: it drops what it does not know."""
    try:
        new = version_converter.convert_version(model, opset).graph
    except (*INVALID, version_converter.ConvertError):
        return None
    if model.functions or [entry.name for entry in new.output] != [entry.name for entry in model.graph.output]:
        return None
    later = walk.nested_nodes((model.graph if opset < 13 else new).node)
    if (walk.opset_of(model) < 13) != (opset < 13) and any(map(_changed_in_opset_13, later)):
        return None
    result, old = walk.copy_of(model), {key_of(node.output): node for node in model.graph.node}
    for node in new.node:
        if not node.metadata_props and key_of(node.output) in old:
            node.metadata_props.extend(old[key_of(node.output)].metadata_props)
    graph, had = result.graph, {tensor.name for tensor in model.graph.initializer}
    walk.refill(graph.node, new.node)
    graph.initializer.extend(tensor for tensor in new.initializer if tensor.name not in had)
    for entry in result.opset_import:
        entry.version = opset if entry.domain in ("", "ai.onnx") else entry.version
    result.ir_version = max(result.ir_version, 4, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return result
