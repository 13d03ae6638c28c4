"""The loop of `fix`: cure what was found, run the whole result, and search it again if it is still wrong."""

from collections.abc import Sequence
from dataclasses import replace

from bisect_nn.errors import CannotRun, Stopped, Stuck, listing
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import whole
from bisect_nn.probe.noise import look_closer
from bisect_nn.probe.pair import Pair
from bisect_nn.report import text
from bisect_nn.results import SIDES, Finding, Side, other
from bisect_nn.run.session import Session
from bisect_nn.workflows.fix.curing import Round, Task
from bisect_nn.workflows.fix.dims import Dim, dynamic_dims
from bisect_nn.workflows.fix.folding import fold_all
from bisect_nn.workflows.fix.known import Knowledge
from bisect_nn.workflows.fix.parts import Feeds, Piece, Program, split
from bisect_nn.workflows.fix.patch import Plan
from bisect_nn.workflows.fix.proof import Original, Prover, Setback
from bisect_nn.workflows.fix.results import Change, Cost, Proof
from bisect_nn.workflows.fix.searching import search_again

MOST_ROUNDS = 20
# A further round may yet find a cure that pins no dim, so folding all waits longer when it would pin one.
ROUNDS_BEFORE_FOLDING_ALL, ROUNDS_BEFORE_PINNING_FOR_IT = 2, 4


class Repair:
    """After `run`, either `proof` is set, or `uncured` says what stands in the way."""

    def __init__(self, session: Session, keep: Side | None) -> None:
        self._session, self._pair, self._keep = session, session.pair, keep
        # New inputs are made from the first, so that they reach what was changed.
        samples = sorted(session.samples, key=lambda sample: sample is not session.sample)
        self._guiding: list[Feeds] = [sample.feeds for sample in samples]
        self._dims = dynamic_dims(session.graph, self._guiding)
        self._allows_noise = False
        self._knowledge: dict[tuple[Graph, int], Knowledge] = {}
        self.plan = Plan(session.graph)
        self.tried: Plan | None = None  # the last plan that was run as a whole
        self.pieces: list[Piece] = []  # its model or parts
        self.proof: Proof | None = None
        self.uncured: list[str] = []

    def run(self, findings: Sequence[Finding]) -> None:
        try:
            self._rounds(findings)
        except (Stopped, Stuck, CannotRun) as reason:
            self.uncured.append(f"No result was proven: {str(reason).rstrip('.')}.")

    def _rounds(self, findings: Sequence[Finding]) -> None:
        feeds: Feeds = self._session.sample.feeds
        setback: Setback | None = None
        for number in range(MOST_ROUNDS):
            before = len(self.plan.changes)
            self._cure(findings, feeds, is_first=not number)
            is_stuck = findings and len(self.plan.changes) == before
            if is_stuck and not (setback and self._fold_all(setback, may_pin=True)):
                self.uncured = self.uncured or [f"{f.title}: no change could be tested on its slice." for f in findings]
                return
            setback = self._prove(feeds, seed=self._session.settings.seed + number)
            if self.uncured:
                self.proof = None
            if setback is None or self.uncured:
                return
            feeds = setback.feeds
            if all(feeds is not known for known in self._guiding):
                self._guiding.append(feeds)
            findings = self._next_findings(setback, rounds=number + 1)
        raise Stuck(f"new faults still showed after {MOST_ROUNDS} rounds")

    def _next_findings(self, setback: Setback, rounds: int) -> list[Finding]:
        """Empty when folding all has got the model further. That is also the last resort."""
        if rounds >= ROUNDS_BEFORE_FOLDING_ALL and self._fold_all(setback, rounds >= ROUNDS_BEFORE_PINNING_FOR_IT):
            return []
        try:
            return self._search_again(setback)
        except Stuck:
            if self._fold_all(setback, may_pin=True):
                return []
            raise

    def _know(self, graph: Graph, feeds: Feeds) -> Knowledge:
        if (graph, id(feeds)) not in self._knowledge:
            recording = self._pair.believed.record(graph, feeds, self._pair.runner)
            self._knowledge[graph, id(feeds)] = Knowledge(graph, recording.values, self._dims)
        return self._knowledge[graph, id(feeds)]

    def _cure(self, findings: Sequence[Finding], feeds: Feeds, is_first: bool) -> None:
        def on_step(nodes: int) -> None:
            self._session.progress.update("try changes", nodes)

        pair, keep = self._pair, self._keep
        tasks = [Task(f, k if is_first else None, sides_to_keep(f, pair, keep)) for k, f in enumerate(findings, 1)]
        # A finding may come from any sample, such as the one that takes its branch.
        for sample in [feeds, *(known for known in self._guiding if known is not feeds)]:
            if pending := [task for task in tasks if task.sides and not task.is_tested]:
                work = Round(self.plan, self._know(self.plan.graph, sample), pair, on_step)
                try:
                    work.cure(pending)
                finally:
                    self.plan = work.plan
        for task in tasks:
            if not task.sides:
                self.uncured.append(f"{task.finding.title}: neither side is right. Choose a result with --keep.")
            elif not task.is_tested:
                self._note(f"{task.finding.title}: its slice did not show it again, so no change was made for it.")
            elif task.number and all(change.finding != task.number for change in self.plan.changes):
                self._note(f"Finding {task.number} went away with the changes for another.")
            elif note := note_on_choice(task.finding, pair, keep, task.sides[0]):
                self._note(note)

    def _fold_all(self, setback: Setback, may_pin: bool) -> bool:
        """Only when that gets the whole model through the stage that failed."""
        failure, side = setback.mismatch.failure, setback.side
        if failure is None or failure.stage == "run" or self.plan.tied:
            return False

        def works(plan: Plan) -> bool:
            self._session.progress.update("fold all shape arithmetic", len(plan.graph.operators))
            case = whole(plan.result, setback.feeds)
            return self._pair.runner.run(self._pair.spec(side), case, failure.stage).failure is None

        cures = f"{self._pair.spec(side).public} still fails to {failure.stage}"
        pinnable = self._dims if may_pin else ()
        folded = fold_all(self.plan, self._know(self.plan.graph, setback.feeds), pinnable, other(side), cures, works)
        self.plan = folded or self.plan
        return folded is not None

    def _split(self, feeds: Feeds) -> list[Piece]:
        plan = self.plan
        if not plan.tied:
            return split(plan.result, {}, feeds)
        knowledge = self._know(plan.graph, feeds)
        pieces = split(plan.result, plan.tied, knowledge.values, lambda: knowledge.under(plan.pins))
        if len({piece.home for piece in pieces} - {"both"}) == len(pieces) == 1:
            right = self._pair.spec(next(iter(plan.tied.values()))).public
            raise Stuck(f"no rewrite cures it, and a split would leave every node on {right}")
        return pieces

    def _prove(self, feeds: Feeds, seed: int) -> Setback | None:
        session = self._session
        original = Original(self._know(session.graph, session.sample.feeds), self.plan.faults, self._pair)

        def on_step() -> None:
            session.progress.update("run the whole result", len(self.plan.graph.operators))

        while True:
            pieces = self._split(feeds)
            prover = Prover(original, Program(pieces, session.graph.folder, self._pair), self._allows_noise, on_step)
            found = prover.on_values(self._guiding, seed)
            self.tried, self.pieces = self.plan, pieces
            if isinstance(found, str):
                raise Stuck(found)
            if isinstance(found, Setback):
                return found
            free = [dim for dim in self._dims if dim not in self.plan.pins]
            shown, failing = prover.at_other_sizes(self._guiding[0], [dim for dim in free if dim.size])
            if not failing:
                break
            self._pin(failing, original.side)
        if untried := [dim.label for dim in free if dim not in shown]:
            self._note(f"The original refused another size for {listing(untried)}, so the result ran at one size only.")
        if prover.met_noise:
            self._note("The result is over the tolerance by amplified rounding, which moves the original as far.")
        self.tried, self.proof = self.plan, replace(found, other_sizes=tuple(dim.label for dim in shown))
        return None

    def _pin(self, dims: Sequence[Dim], kept: Side) -> None:
        labels = tuple(dim.label for dim in dims)
        change = Change(
            "pin", f"{listing(labels)} pinned", (), "A mismatch at another size", None, kept, Cost(), labels
        )
        self.plan = replace(self.plan, pins=self.plan.pins | set(dims), changes=(*self.plan.changes, change))

    def _note(self, note: str) -> None:
        self.plan = replace(self.plan, notes=(*self.plan.notes, note))

    def _search_again(self, setback: Setback) -> list[Finding]:
        """Searches each part that the sides disagree on. Finding nothing but rounding is accepted once."""
        findings, why = [], ""
        for piece, (_, case) in zip(self.pieces, setback.runs[other(setback.side)].steps, strict=False):
            try:
                if piece.home == "both" and self._differs(case):
                    findings += search_again(self._session, Graph(piece.model, case.folder), case.feeds)
            except Stuck as doubt:
                why = why or f": {doubt}"
        if findings:
            return findings
        if why or self._allows_noise or setback.mismatch.failure:
            raise Stuck(f"{self._sentence(setback)}, and no cause was found{why}")
        self._allows_noise = True
        return []

    def _differs(self, case: Case) -> bool:
        outcome = self._pair.judge(case)
        return not outcome.agrees or look_closer(outcome, self._pair) is not None

    def _sentence(self, setback: Setback) -> str:
        backends, difference = self._session.backends, setback.mismatch.difference
        if difference is None:
            return f"after the changes, {text.mismatch_sentence(setback.mismatch, backends)}"
        return f"after the changes, {text.difference_sentence(difference, 'the original', backends[setback.side].spec)}"


def sides_to_keep(finding: Finding, pair: Pair, keep: Side | None) -> list[Side]:
    """The likelier first. The second counts only if both sides give its result once the op is rewritten."""
    if finding.mismatch.side:  # it gives no result, or no steady one
        return [other(finding.mismatch.side)]
    trusted = [side for side in SIDES if pair.spec(side).name == pair.believed.spec.name]
    if finding.blame in SIDES:
        # The reference evaluator has mistakes too, and may have outvoted the believed side alone.
        is_doubtful = trusted == [finding.blame] and finding.origin != "optimiser" and keep != other(finding.blame)
        return [other(finding.blame), *[finding.blame] * is_doubtful]
    if keep or finding.blame == "both":
        return [keep] if keep else []
    return sorted(SIDES, key=lambda side: (side not in trusted, pair.spec(side) != pair.believed.spec))


def note_on_choice(finding: Finding, pair: Pair, keep: Side | None, kept: Side) -> str | None:
    if finding.blame == other(kept) or finding.mismatch.side:
        return None
    name, rival = (pair.spec(side).public for side in (kept, other(kept)))
    if finding.blame == kept:
        why = "The votes point to that side, but both sides give its result once the op is rewritten. "
    else:
        why = "Blame is undecided. " if finding.blame == "undecided" else "The votes point to both sides. "
    choice = "--keep chose it." if keep == kept else f"For that of {rival}, give --keep {other(kept)}."
    return f"{finding.title}: the result of {name} was kept. {why}{choice}"
