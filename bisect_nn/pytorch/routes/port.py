"""From a module to another implementation of it: a port, or the same function under another interpreter."""

from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from operator import call
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.backends.protocol import Option
from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import NO_LINE, CodeLine, Failure, Mismatch, Noise
from bisect_nn.core.sample import Sample
from bisect_nn.core.scope import in_parallel
from bisect_nn.core.side import Outputs, mismatch_of
from bisect_nn.core.store import tensors_in
from bisect_nn.core.tolerance import Tolerance, compare
from bisect_nn.pytorch.matching import matched, share_a_weight
from bisect_nn.pytorch.messages import SCORES, Picking
from bisect_nn.pytorch.routes.passes import Passes, pass_of, passes_of, rank_alike, with_picks
from bisect_nn.pytorch.routes.port_findings import culprit_of, written_argument
from bisect_nn.pytorch.routes.two_modules import TwoModules
from bisect_nn.pytorch.second_module import host_of
from bisect_nn.pytorch.sides import ModuleSide, SecondModule
from bisect_nn.search.closing import close_gaps
from bisect_nn.search.explaining import Inherited
from bisect_nn.search.hidden import can_hide_an_error
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.stages import Culprit, Stage

if TYPE_CHECKING:
    from bisect_nn.run import Run

# Shares of the tolerance for twins. A slip as small as another GELU passes the first, and grows in later ops.
CLOSENESS = (1.0, 0.1, 0.02)


class Port(TwoModules):
    options = (
        Option("model", "another module, as FILE.py:FUNCTION, which is called with the same example", names="code"),
        Option(
            "python", "runs the function under this interpreter, which needs PyTorch and NumPy", names="interpreter"
        ),
    )
    runs_excerpts = False
    b: ModuleSide
    notes: list[str]

    def __init__(self, a: ModuleSide, spec: Spec, run: "Run", file: Path | None = None) -> None:
        host, given = host_of(a.host.first, spec, run.scope)
        bits = replace(a.subject.bits, dtype="float32" if ModuleSide(host).description.narrow else "")
        b = SecondModule(host, replace(a.subject, bits=bits), "side b")
        surveys = in_parallel(lambda side: side.survey, [a, b]) if host is not a.host else [a.survey, b.survey]
        match = matched(surveys[0], surveys[1], run.settings.grad)
        a, self.b = (
            side.changed(outputs=outputs, state=state)
            for side, outputs, state in zip((a, b), match.outputs or (None, None), match.state, strict=True)
        )
        super().__init__(replace(a, name="side a"), spec, run, file)
        host.seconds_per_run = a.host.seconds_per_run
        self.notes = [
            *match.notes,
            *([f"{len(given)} random weights were copied to the second module."] if given else []),
        ]
        self.stages = [Stage("model", lambda _: self.b, search=self._search)]
        self._closeness, self._skipped = 1.0, 0

    def version_of_b(self) -> str:
        return self.b.description.version

    def is_meant_for(self, sample: Sample) -> bool:
        """A port may be built for less than the reference is, and then says so, or runs out of a table."""
        if self.is_too_long_to_watch and self.a.host is not self.b.host:  # `look_behind` will ask for the picks
            in_parallel(call, [partial(with_picks, self.a, sample), partial(self.b.outputs, sample)])
        if not isinstance(failure := self.b.outputs(sample), Failure) or failure.kind != "error":
            return True
        shapes = ((tensors_in(x)[0].shape for x in each.feeds.values()) for each in (sample, self.a.example))
        is_large = any(
            n > 2 * m + 2 for own, usual in zip(*shapes, strict=True) for n, m in zip(own, usual, strict=True)
        )
        if is_large or self.b.watch(sample).refuses:
            note = (
                f"Side b does not take all that side a does. At {failure.where or NO_LINE} it raises {failure.message}"
            )
            self.notes += [] if any(each.startswith(note[:30]) for each in self.notes) else [note]
            return False
        return True

    def look_behind(self, search: RouteSearch, sample: Sample) -> bool:
        outputs = self.a.outputs(sample)
        hides = not isinstance(outputs, Failure) and any(map(can_hide_an_error, outputs.values()))
        if not hides or (passes := passes_of(self.a, self.b, sample, search.tolerance)) is None:
            return False
        if passes.first_wrong is not None:
            count, noise = len(search.found.culprits), search.found.noise
            self._search_the_ops(search, sample, search.tolerance, passes)
            search.found.noise, note = noise, "The outputs hide it on these inputs. It shows in the scores behind them."
            search.found.culprits[count:] = [
                each.saying(notes=(*each.finding.notes, note)) for each in search.found.culprits[count:]
            ]
        return True

    def _search(self, search: RouteSearch, sample: Sample, _: CodeLine | None) -> None:
        expected, got, found = self.a.outputs(sample), self.b.outputs(sample), search.found
        tolerance = search.tolerance if mismatch_of(expected, got, search.tolerance) else search.tolerance.closer
        symptom = mismatch_of(expected, got, tolerance)
        assert symptom is not None and not isinstance(expected, Failure)
        if culprit := self._cause_of_the_whole(sample, expected, got, symptom, tolerance):
            found.culprits.append(culprit)
        elif (passes := passes_of(self.a, self.b, sample, tolerance)) and passes.ties:
            found.noise = Noise(None, None, 0.0, 0.0, " ".join(passes.ties))
        else:
            self._search_the_ops(
                search, sample, tolerance, passes if passes and passes.first_wrong is not None else None
            )

    def _cause_of_the_whole(
        self, sample: Sample, expected: Outputs, got: Outputs | Failure, symptom: Mismatch, tolerance: Tolerance
    ) -> Culprit | None:
        if isinstance(got, Failure):
            title, advice = "Side b fails on inputs that side a takes", "Let this line take them too."
            found = Culprit.at(
                "model", NO_LINE, title, symptom, advice, doubt="side b fails, so there is nothing to compare"
            )
            return found.saying(pytorch_b=got.where)
        if len(got) != len(expected):
            raise Stuck(f"on {sample.source} side a returns {len(expected)} tensors, and side b {len(got)}")
        if all(any(not compare("", own, each, tolerance) for each in got.values()) for own in expected.values()):
            title = "Side b returns the same tensors as side a, in another order"
            return Culprit.at("model", NO_LINE, title, symptom, "Return them in side a's order.")
        if not self._shares_a_weight:
            title = "The two modules share no weight"
            advice = "Load side a's weights into side b, and look at what load_state_dict says is missing."
            doubt = "their code cannot be compared until they have the same weights"
            return Culprit.at("weights", NO_LINE, title, symptom, advice, doubt=doubt)
        fast = self.a.description.fast_module, self.b.description.fast_module
        plain = [side.changed(has_fast_path=False).outputs(sample) for side in (self.a, self.b) if fast != (None, None)]
        if plain and not mismatch_of(plain[0], plain[1], tolerance):
            title = "Only the fast path of PyTorch's Transformer layers differs, as it does at padded positions"
            advice = "Ignore the padded positions, or call torch.backends.mha.set_fastpath_enabled(False)."
            line = CodeLine(None, fast[0] or fast[1] or "", "", 0)
            return Culprit.at("mode", line, title, symptom, advice, "Without the fast path the two sides agree.")
        return None

    @cached_property
    def _shares_a_weight(self) -> bool:
        """Weights that are folded into each other have no equal, but then some result behind one has."""
        if share_a_weight(self.a.survey, self.b.survey):
            return True
        first_pass = Picking(only_tokens=True, window=(0, 1)) if self.a.survey.picks and self.b.survey.picks else None
        a, b = (side.changed(picking=first_pass, has_fast_path=False) for side in (self.a, self.b))
        search = GapSearch(a.trace(a.example), b, a.example, Tolerance(factor=4))
        behind = search.a.ops_after(name for name, own in search.a.weights.items() if own)
        results = {name for op in behind if search.a.line(op).short_op in _WEIGHING for name in search.a.writes[op]}
        later = {name for op in search.a.ops_after(results) for name in search.a.writes[op]}
        return not (search.twinned() - search.blank).isdisjoint((results | later) - search.a.constant)

    def _search_the_ops(self, search: RouteSearch, sample: Sample, tolerance: Tolerance, passes: Passes | None) -> None:
        route, window = copy(self), passes.window(self.a, sample) if passes else None
        pickings = (
            (Picking(only_tokens=True, window=window), replace(passes.picking, window=window))
            if passes
            else (None, None)
        )
        route.a, route.b = (
            side.changed(picking=picking, has_fast_path=False)
            for side, picking in zip((self.a, self.b), pickings, strict=True)
        )
        route.stages = [Stage("model", lambda _: route.b)]
        route.paired, route._skipped = route.b, window[0] if window else 0
        search.progress.update("find the line")
        a, b = route.a.trace(sample), route.b.trace(sample)
        own = self.a.outputs(sample)
        labels = [f"{SCORES}{k + 1}" for k in range(*window)] if window else [] if isinstance(own, Failure) else [*own]
        best: RouteSearch | None = None
        for route._closeness in CLOSENESS:
            attempt = RouteSearch(route, search.tolerance, progress=search.progress)
            gaps = GapSearch(a, route.b, sample, tolerance, labels, b, route._closeness)
            is_coarse = False
            try:
                close_gaps(attempt, gaps, gaps.mismatch() or Mismatch("values"))
            except Stuck as reason:
                attempt.doubts.append(str(reason))
                is_coarse = isinstance(reason, Inherited)
            attempt.found.culprits = [each for each in attempt.found.culprits if not each.is_a_tie]
            best = max(filter(None, (best, attempt)), key=lambda each: (len(each.found.culprits), not each.doubts))
            if not is_coarse and (attempt.found.culprits or not attempt.found.noise or route._closeness < 1):
                break
        assert best is not None
        search.found.culprits += best.found.culprits
        search.found.notes += best.found.notes
        search.found.traces = search.found.traces or best.found.traces
        search.found.noise = best.found.noise or search.found.noise
        if passes and window and best.found.culprits and window[1] < passes.count:
            best.doubts.append(f"the passes behind pass {window[1]} were not searched")
        if best.doubts or not (best.found.culprits or best.found.noise):
            raise Stuck(next(iter(best.doubts), "the sides differ, and no one line accounts for it"))

    def explain_gap(self, gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit:
        found = culprit_of(gap, search, mismatch, self.a, self.b, self._closeness)
        is_an_end = self.a.subject.picking and gap.right in search.a.outputs and not isinstance(gap.got, Failure)
        is_harmless = bool(is_an_end and rank_alike(search.a.values[gap.right], gap.got, search.tolerance))  # type: ignore[arg-type]
        loop_pass = pass_of(search.a, search.a.producer[gap.right], self._skipped)
        return replace(found.saying(loop_pass=loop_pass), is_a_tie=is_harmless)

    def explain_open_end(self, search: GapSearch, symptom: Mismatch) -> Culprit | None:
        return written_argument(search, symptom)


_WEIGHING = ("linear", "matmul", "mm", "addmm", "conv1d", "conv2d", "conv3d", "convolution", "einsum", "embedding")
ROUTE = Port
