"""The loop of `fix`: cure what was found, run the whole result, and search it again if it is still wrong."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from bisect_nn.commands.fix import simplifying
from bisect_nn.commands.fix.curing import CureRound, CureTask, note_on_choice, sides_to_keep
from bisect_nn.commands.fix.known import Knowledge, Pins
from bisect_nn.commands.fix.parts import Feeds, Piece, Program, split_fewest
from bisect_nn.commands.fix.patch import Plan, WrongNodes, key_of, with_plain_dim_names
from bisect_nn.commands.fix.proof import MOST_NODES_FOR_EVERY_SIZE, Original, Prover, Setback
from bisect_nn.commands.fix.results import Change, Proof
from bisect_nn.commands.fix.searching import hidden_findings, masked_findings, search_again
from bisect_nn.commands.fix.trial import growth
from bisect_nn.core.errors import CannotRun, Stopped, Stuck, listing
from bisect_nn.core.interface import setting
from bisect_nn.core.results import Failure, Finding, Harmless, Report, SideName, other
from bisect_nn.core.sample import Dim, Sample
from bisect_nn.core.store import tensors_in
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.sizes import dynamic_dims, open_dims
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.masked import masked_tensors
from bisect_nn.onnx_search.probe.noise import look_closer
from bisect_nn.onnx_search.probe.other_sizes import other_sizes
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.onnx_search.session import Session
from bisect_nn.report import text
from bisect_nn.search.values import extreme, is_finite, with_switches_turned

MOST_ROUNDS = 20
# At fixed sizes, a few small changes may do. With open dims they seldom do, so all sizes are worked out at once.
ROUNDS_BEFORE_SIMPLIFYING = 2


def repaired(session: Session, found: Report, keep: SideName | None) -> "Repair":
    """Repair the model for every size of the open dims or, failing that, for the given one."""
    repair, findings = Repair(session, keep), found.findings
    repair.run(findings, found.harmless)
    if repair.proof or repair.was_stopped or repair.pinnable <= repair.plan.pins:
        return repair
    at_one_size = Repair(session, keep, repair.pinnable)
    at_one_size.run([finding for finding in findings if finding.dims is None], found.harmless)
    at_one_size.uncured += [f"With the dims left open: {reason}" for reason in repair.uncured]
    return at_one_size if at_one_size.proof else repair


class Repair:
    """One attempt to fix a model. After `run`, either `proof` is set, or `uncured` says what stands in the way."""

    def __init__(self, session: Session, keep: SideName | None, pins: Pins = frozenset()) -> None:
        self._session, self.pair, self._keep = session, session.pair, keep
        graph, first = session.graph, session.samples[0]
        self._dims = dynamic_dims(graph, first.feeds)
        self.pinnable = frozenset(d for d in self._dims if all(_fits(d, each.feeds) for each in session.samples))
        self.pinned_by_user = self.pinnable.difference(open_dims(graph, first))
        # New inputs are made from the first, so that they reach what was changed.
        samples = [session.sample, *session.samples, *(each.sample for each in session.rounds)]
        self._guiding: list[Feeds] = list({id(sample.feeds): sample.feeds for sample in samples}.values())
        self._allows_noise = self.was_stopped = self.has_lost_a_fault = False
        self._knowledge: dict[tuple[Graph, int], Knowledge] = {}
        still_open = [dim for dim in self._dims if dim not in pins | self.pinned_by_user]
        self.plan = Plan(with_plain_dim_names(graph, still_open) if self.pair.symbolic else graph)
        self.plan = replace(self.plan, pins=pins | self.pinned_by_user)
        self.tried: Plan | None = None  # the last plan that was run as a whole
        self.pieces: list[Piece] = []  # its model or parts
        self.proof: Proof | None = None
        self.uncured: list[str] = []
        self.hidden: list[Finding] = []  # faults that no output showed, and that no rewrite cures

    def run(self, findings: Sequence[Finding], harmless: Sequence[Harmless]) -> None:
        symbolic = self.pair.symbolic or self.pair
        tasks = [self._task(f, k, symbolic if f.dims == "symbolic" else self.pair) for k, f in enumerate(findings, 1)]
        try:
            if self._leave_out_wrong_passes(tasks):
                self._rounds([])
            else:
                self._rounds([*tasks, *self._hidden_tasks(hidden_findings(self._session, harmless))])
            self._cure_what_is_masked()
        except (Stopped, Stuck, CannotRun) as reason:
            self.was_stopped, self.proof = isinstance(reason, Stopped), None
            self.uncured.append(f"No result was proven: {str(reason).rstrip('.')}.")

    @property
    def _open_dims(self) -> list[Dim]:
        return [dim for dim in self._dims if dim not in self.plan.pins]

    @property
    def _samples(self) -> list[Feeds]:
        """Those that the result is still meant to take."""
        return [feeds for feeds in self._guiding if all(_fits(dim, feeds) for dim in self.plan.pins)]

    def _task(self, finding: Finding, number: int | None, pair: Pair) -> CureTask:
        return CureTask(finding, number, sides_to_keep(finding, self.pair, self._keep), pair)

    def _hidden_tasks(self, findings: Sequence[Finding]) -> list[CureTask]:
        return [replace(self._task(each, None, self.pair), is_hidden=True) for each in findings]

    def _cure_what_is_masked(self) -> None:
        """Once the result is right. Before that, the known faults would reach those tensors too."""
        if self.proof is None or self.plan.graph.random:
            return
        original, result, first = self._session.graph, self.plan.result, self._samples[0]
        if not (masked := masked_tensors(original, self._knowledge_of(original, first).values)):
            return
        resized = other_sizes(result, Sample(dict(first)), self.pair.runner, self.pair.believed.spec)
        resized = resized[:1] if len(result.operators) > MOST_NODES_FOR_EVERY_SIZE else resized
        before = len(self.plan.changes), len(self.hidden)
        for feeds in [first, *(each.feeds for each in resized)]:
            if findings := masked_findings(self._session, self.pair, self.plan.result, feeds, masked):
                self._guiding += [] if feeds is first else [feeds]
                self._cure(self._hidden_tasks(findings), feeds)
        if before != (len(self.plan.changes), len(self.hidden)):
            self.proof = None
            self._rounds([])

    def _leave_out_wrong_passes(self, tasks: Sequence[CureTask]) -> bool:
        """Of a tool that rewrites the model for one side. Its result is then the model, and that side runs no tool."""
        wrong = [task for task in tasks if task.finding.origin == "rewriter" and task.finding.passes and task.sides]
        if not wrong:
            return False
        first, old, runner = wrong[0], self.plan.graph, self.pair.runner
        side = other(first.sides[0])
        spec, passes = self.pair.spec(side), dict.fromkeys(name for task in wrong for name in task.finding.passes)
        options, how = spec.without_rewrites(list(passes))
        path = runner.ask_about(spec.with_options(options), "rewritten", whole(old, self._samples[0]))
        if path is None:
            return False
        model = onnx.load(path)
        listed = {entry.name for entry in model.graph.input}
        model.graph.input.extend(entry for name, entry in old.inputs.items() if name not in listed)
        graph = load_graph(model, runner.scratch)
        summary, cost = f"rewritten as a whole, with {how}", growth(old.model, graph.model, {})
        changes = (Change("leave_out_passes", summary, (), first.finding.title, first.number, other(side), cost),)
        faults = tuple(WrongNodes(side, task.keys, False) for task in wrong)
        self.plan = replace(self.plan, graph=graph, changes=changes, faults=faults)
        self.pair = replace(self.pair, **{side: spec.without_rewriter})  # type: ignore[arg-type]
        self._note(f"The result is rewritten already. Run it on {spec.without_rewriter.public}, without the tool.")
        return True

    def _rounds(self, tasks: Sequence[CureTask]) -> None:
        feeds = self._samples[0]
        setback: Setback | None = None
        for number in range(MOST_ROUNDS):
            before = len(self.plan.changes)
            self._cure(self._left_after_simplifying(tasks, feeds), feeds)
            is_stuck = tasks and len(self.plan.changes) == before
            if is_stuck and not (setback and self._simplify_for(setback)):
                titles = (task.finding.title for task in tasks)
                self.uncured = self.uncured or [f"{title}: no change could be tested on its slice." for title in titles]
                return
            setback = self._prove(seed=self._session.settings.seed + number)
            if self.uncured:
                self.proof = None
            if setback is None or self.uncured:
                return
            feeds = setback.feeds
            if all(feeds is not known for known in self._guiding):
                self._guiding.append(feeds)
            tasks = [self._task(finding, None, setback.pair) for finding in self._next_findings(setback, number + 1)]
        raise Stuck(f"new faults still showed after {MOST_ROUNDS} rounds")

    def _next_findings(self, setback: Setback, rounds: int) -> list[Finding]:
        """Empty when simplifying has got the model further. That is also the last resort."""
        if (self._open_dims or rounds >= ROUNDS_BEFORE_SIMPLIFYING) and self._simplify_for(setback):
            return []
        try:
            return self._search_again(setback)
        except Stuck:
            if self._simplify_for(setback):
                return []
            raise

    def _knowledge_of(self, graph: Graph, feeds: Feeds) -> Knowledge:
        if (graph, id(feeds)) not in self._knowledge:
            values = self.pair.believed.record(graph, feeds, self.pair.runner).values
            pinnable = frozenset(dim for dim in self.pinnable if _fits(dim, feeds))
            # A fault that shows at another size alone says nothing of a cure for the given one.
            pinnable = pinnable if pinnable == self.pinnable else frozenset()
            self._knowledge[graph, id(feeds)] = Knowledge(graph, values, self._dims, pinnable)
        return self._knowledge[graph, id(feeds)]

    def _cure(self, tasks: Sequence[CureTask], feeds: Feeds) -> None:
        def on_step(nodes: int) -> None:
            self._session.progress.update("try changes", nodes)

        # A finding may come from any sample, such as the one that takes its branch.
        for sample in [feeds, *(known for known in self._guiding if known is not feeds)]:
            pending = [task for task in tasks if task.sides and not task.is_tested]
            if pending and any(sample is known for known in self._samples):
                work = CureRound(self.plan, self._knowledge_of(self.plan.graph, sample), on_step)
                try:
                    work.cure(pending)
                finally:
                    self.plan = work.plan
        for task in tasks:
            if task.is_hidden and (task.is_left or not task.sides):
                self._try_to_bring_out(task.finding, feeds)
            elif not task.sides:
                self.uncured.append(
                    f"{task.finding.title}: neither side is right. Choose a result with {setting('keep')}."
                )
            elif not task.is_tested:
                self.has_lost_a_fault |= not task.is_hidden
                self._note(f"{task.finding.title}: its slice did not show it again, so no change was made for it.")
            elif task.number and all(change.finding != task.number for change in self.plan.changes):
                self._note(f"Finding {task.number} went away with the changes for another.")
            elif note := note_on_choice(task.finding, self.pair, self._keep, task.sides[0]):
                self._note(note)
        if any(task.fails_at_extremes for task in tasks):  # the proof shows whether such values get that far
            large = extreme(self._samples[0], self._session.graph.inputs)
            self._guiding += [large] if self._original().outputs(large) else []

    def _try_to_bring_out(self, hidden: Finding, feeds: Feeds) -> None:
        """Gives the proof inputs that may let it through. It is then searched like any further fault."""
        others, original = with_switches_turned(Sample(dict(feeds))), self._original()
        self._guiding += [each.feeds for each in others if (got := original.outputs(each.feeds)) and is_finite(got)]
        self.hidden.append(hidden)

    def _left_after_simplifying(self, tasks: Sequence[CureTask], feeds: Feeds) -> Sequence[CureTask]:
        """An error in arithmetic on open sizes is not cured at its own place, where that would pin them."""
        errors = [task for task in tasks if task.finding.mismatch.failure and task.sides]
        if not (errors and self._open_dims) or any(c.rewrite == simplifying.NAME for c in self.plan.changes):
            return tasks
        old = self.plan.graph
        new, nodes = simplifying.simplified(self.plan, self._knowledge_of(old, feeds))
        touched = (old.producer.keys() - new.producer.keys()) | {key_of(old.writes[i]) for i in nodes}
        reached = [task for task in errors if not touched.isdisjoint(task.keys)]
        if reached:
            first = reached[0]
            self.plan = self._with_simplified(new, nodes, first.finding.title, first.number, first.sides[0])
            faults = (WrongNodes(other(task.sides[0]), task.keys, False) for task in reached)
            self.plan = replace(self.plan, faults=(*self.plan.faults, *faults))
            for task in (task for task in reached[1:] if task.number):
                self._note(f"The change for finding {first.number} serves finding {task.number} too.")
        return [task for task in tasks if task not in reached]

    def _simplify_for(self, setback: Setback) -> bool:
        """Only when that ends the error. With open dims it is enough to get on to another one."""
        failure, side, last = setback.mismatch.failure, setback.side, self.plan.changes[-1:]
        if failure is None or any(change.rewrite == simplifying.NAME for change in last):
            return False
        self._session.progress.update("work out all sizes", len(self.plan.graph.operators))
        graph, nodes = simplifying.simplified(self.plan, self._knowledge_of(self.plan.graph, setback.feeds))
        if not nodes:
            return False
        cures = f"{self.pair.spec(side).public} still fails to {failure.stage}"
        plan = self._with_simplified(graph, nodes, cures, None, other(side))
        after = Program(self._split(plan), graph.folder, setback.pair).run(side, setback.feeds).failure
        if after and not self._is_progress(failure, after, side):
            return False
        self.plan = plan
        return True

    def _is_progress(self, before: Failure, after: Failure, side: SideName) -> bool:
        is_another = not Symptom(before.kind, side, before).matches_failure(after)
        return is_another and (bool(self._open_dims) or after.stage not in (before.stage, "import"))

    def _with_simplified(
        self, graph: Graph, nodes: Sequence[int], cures: str, number: int | None, kept: SideName
    ) -> Plan:
        plan, cost = self.plan, growth(self.plan.graph.model, graph.model, {})
        change = Change(simplifying.NAME, simplifying.SUMMARY, plan.graph.describe(nodes), cures, number, kept, cost)
        return replace(plan, graph=graph, changes=(*plan.changes, change))

    def _split(self, plan: Plan) -> list[Piece]:
        if not plan.tied:
            return split_fewest(plan.result, {}, self._samples[0])
        knowledge = self._knowledge_of(plan.graph, self._samples[0])
        pieces = split_fewest(plan.result, plan.tied, knowledge.values, lambda: knowledge.under(plan.pins))
        if len({piece.home for piece in pieces} - {"both"}) == len(pieces) == 1:
            right = self.pair.spec(next(iter(plan.tied.values()))).public
            fault = next(change.cures for change in plan.changes if change.rewrite == "split")
            raise Stuck(f"{fault}. No rewrite avoids that, and a split would leave every node on {right}")
        return pieces

    def _original(self) -> Original:
        return Original(self._knowledge_of(self._session.graph, self._guiding[0]), self.plan.faults, self.pair)

    def _prove(self, seed: int) -> Setback | None:
        plan, samples, pieces = self.plan, self._samples, self._split(self.plan)
        prover = Prover(
            self._original(),
            plan,
            lambda: self._knowledge_of(plan.graph, samples[0]).under(plan.pins),
            Program(pieces, plan.graph.folder, self.pair),
            self._session.pair,
            self._allows_noise,
            lambda: self._session.progress.update("run the whole result", len(plan.graph.operators)),
        )
        found = prover.prove(samples, seed)
        self.tried, self.pieces = plan, pieces
        if isinstance(found, Setback):
            return found
        faulty = {node.op_type for c in plan.changes if c.rewrite != simplifying.NAME for node in c.nodes} - {"If"}
        for arm in prover.idle_arms:
            where = f"{arm.name} of If {arm.label}"
            if left := sorted(faulty & {node.op_type for node in plan.graph.unfolded(arm.body.node)}):
                raise Stuck(
                    f"{where} holds {listing(left)} too, and could not be run. Give {setting('inputs')} that lead there"
                )
            self._note(f"Not run, so not tested: {where}. Give {setting('inputs')} that lead there.")
        if untried := [d.label for d in self._open_dims if d.label not in found.other_sizes]:
            self._note(f"The original refused another size for {listing(untried)}, so the result ran at one size only.")
        if prover.met_noise:
            self._note("The result is over the tolerance by amplified rounding, which moves the original as far.")
        self.tried, self.proof = self.plan, found
        return None

    def _note(self, note: str) -> None:
        self.plan = replace(self.plan, notes=(*self.plan.notes, note))

    def _search_again(self, setback: Setback) -> list[Finding]:
        """Searches each part that the sides disagree on. Finding nothing but rounding is accepted once."""
        findings, why = [], ""
        for piece, (_, case) in zip(self.pieces, setback.runs[other(setback.side)].steps, strict=False):
            try:
                if piece.home == "both" and _differs(case, setback.pair):
                    findings += search_again(self._session, setback.pair, case)
            except Stuck as doubt:
                why = why or f": {doubt}"
        if findings:
            return findings
        if why or self._allows_noise or setback.mismatch.failure:
            raise Stuck(f"{self._setback_sentence(setback)}, and no cause was found{why}")
        self._allows_noise = True
        return []

    def _setback_sentence(self, setback: Setback) -> str:
        backends, difference = self._session.backends, setback.mismatch.difference
        when = "after the changes" + ("" if setback.pair == self.pair else ", with the open dims left symbolic")
        if difference is None:
            return f"{when}, {text.mismatch_sentence(setback.mismatch, backends)}"
        return f"{when}, {text.difference_sentence(difference, 'the original', backends[setback.side].spec)}"


def _fits(dim: Dim, feeds: Feeds) -> bool:
    return all(tensors_in(feeds[name])[0].shape[axis : axis + 1] == (dim.size,) for name, axis in dim.axes)


def _differs(case: Case, pair: Pair) -> bool:
    outcome = pair.judge(case)
    return not outcome.agrees or look_closer(outcome, pair) is not None
