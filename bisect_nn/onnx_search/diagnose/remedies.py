"""Says what switches, tuning records and dynamic dims have to do with a fault, in terms of the user's own model."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from bisect_nn.backends.abilities import Tunable
from bisect_nn.core.errors import Stopped, Stuck
from bisect_nn.core.results import SIDES, Finding, SideName
from bisect_nn.graph.index import Graph
from bisect_nn.graph.sizes import declaring, dynamic_dims
from bisect_nn.graph.slicing import cut
from bisect_nn.onnx_search.diagnose.diagnosis import Diagnosis
from bisect_nn.onnx_search.diagnose.optimiser import switched, switches_to_try, with_options
from bisect_nn.onnx_search.probe.noise import is_cured
from bisect_nn.onnx_search.probe.pair import Outcome, Pair

MOST_TRIED_RECORDS = 4  # of one kernel, one after another; then all of its records go
PRUNED = "tuning-without-bad-records"

BadRecords = tuple[SideName, tuple[int, ...]]  # lines of one kernel's records, from the one that was applied


class Remedies:
    """What cures the findings, tried on `whole`, the model's run. After a stop it says what needs no further run."""

    def __init__(self, whole: Outcome, pair: Pair) -> None:
        self._whole, self._pair = whole, pair
        self._bad: list[BadRecords] = []
        self._switches: dict[tuple[SideName, str], Pair] = {}

    def explained(self, finding: Finding, diagnosis: Diagnosis) -> Finding:
        """The finding with notes on its cures. They name the model's kernels, which a slice numbers otherwise."""
        evidence, notes = diagnosis.evidence, list[str]()
        for side, result in evidence.original.results.items():
            if not result.coverage.records:
                notes += [f"Side {side}: {note}" for note in result.notes]
                continue
            bad: dict[tuple[int, ...], None] = {}
            if self._tuned(side).records_pass in finding.passes:
                with suppress(Stopped, Stuck):
                    for outcome in _at_each_place(finding, diagnosis):
                        bad |= dict.fromkeys(self._bad_records(outcome, side))
            self._bad += [(side, lines) for lines in bad]
            notes += [f"{self._kernel_with(side, lines[0])} {_removal_sentence(lines)}" for lines in bad]
            notes += [] if bad else [self._kernel_with(side, lines[0]) for lines in result.coverage.records.values()]
        if evidence.origin.switch:
            side, switch = evidence.origin.switch
            self._switches[side, switch.how] = switched(evidence.pair, side, switch)
            notes.append(f"The cause is {switch.cause}.")
        with suppress(Stopped, Stuck):
            if not finding.is_models_fault and _needs_a_dynamic_dim(evidence.original, evidence.pair):
                notes.append("It needs a dynamic dim, which the repro keeps. With fixed sizes these nodes agree.")
        return replace(finding, notes=(*notes, *(n for n in finding.notes if n not in evidence.original.notes)))

    def _tuned(self, side: SideName) -> Tunable:
        return cast(Tunable, self._pair.spec(side).backend)

    def _without(self, side: SideName, lines: Collection[int], folder: Path | None = None) -> Pair:
        folder = folder or Path(tempfile.mkdtemp(dir=self._pair.runner.scratch), PRUNED)
        return with_options(self._pair, side, self._tuned(side).without_records(lines, folder))

    def _bad_records(self, outcome: Outcome, side: SideName) -> Iterator[tuple[int, ...]]:
        """Those whose removal cures a slice. A kernel then takes its next fastest, which may be bad too."""
        for lines in () if outcome.agrees else outcome.results[side].coverage.records.values():
            for count in dict.fromkeys([*range(1, min(len(lines), MOST_TRIED_RECORDS) + 1), len(lines)]):
                if is_cured(self._without(side, lines[:count]).judge(outcome.case), self._pair):
                    yield tuple(lines[:count])
                    return

    def _kernel_with(self, side: SideName, line: int) -> str:
        kernel = next((k for k, lines in self._whole.results[side].coverage.records.items() if lines[0] == line), None)
        subject = f"Your model's kernel {kernel}" if kernel else "The slice, but no kernel of your model,"
        return f"{subject} takes the tuning record on line {line} of the database."

    def tried_on_the_model(self, out: Path) -> Iterator[str]:
        """Run the model with each cure so far. A database without the findings' bad records goes into `out`."""
        for (side, how), pair in self._switches.items():
            yield f"Side {side} has the switch {how}. {self._result_with(pair)}"
        sides = dict.fromkeys(side for side, _ in self._bad)
        for side in sides:
            lines = {line for owner, own in self._bad if owner == side for line in own}
            name = f"{PRUNED}-{side}" if len(sides) > 1 else PRUNED
            yield (
                f"{name}, in the output folder, is side {side}'s database less {len(lines)} of its records. "
                f"{self._result_with(self._without(side, lines, out / name))}"
            )

    def _result_with(self, pair: Pair) -> str:
        with suppress(Stopped):
            if (mismatch := pair.judge(self._whole.case).mismatch) is None:
                return "With it the whole model agrees."
            error = mismatch.difference and mismatch.difference.error
            return f"With it the whole model still differs{f', by a relative error of {error:.2g}' if error else ''}."
        return "There was no time to run the whole model with it."

    def switch_that_cures(self) -> Iterator[str]:
        """A note on the first switch that ends a mismatch with no finding."""
        with suppress(Stopped):
            for side, switch in switches_to_try(self._whole, SIDES, self._pair):
                if switched(self._pair, side, switch).judge(self._whole.case).agrees:
                    yield f"The whole model agrees once side {side} has {switch.how}. That points to {switch.cause}."
                    return


def _needs_a_dynamic_dim(outcome: Outcome, pair: Pair) -> bool:
    case = outcome.case
    if pair.slow or (outcome.mismatch and outcome.mismatch.kind in ("timeout", "nondeterministic")):
        return False
    dims = dynamic_dims(Graph(case.model, case.folder), case.feeds)
    return bool(dims) and is_cured(pair.judge(replace(case, model=declaring(case.model, dims))), pair)


def _at_each_place(finding: Finding, diagnosis: Diagnosis) -> Iterator[Outcome]:
    """Places of one bug may have other shapes, and so other kernels."""
    cause = diagnosis.cause
    yield cause.outcome
    for place in finding.places:
        if place != cause.nodes and all(node.inside == cause.graph.inside for node in place):
            nodes = [cause.graph.producer[next(filter(None, node.outputs))] for node in place]
            yield cause.pair.judge(cut(cause.graph, nodes, cause.recording.values))


def _removal_sentence(lines: Sequence[int]) -> str:
    if len(lines) > MOST_TRIED_RECORDS:
        return f"Its next fastest are bad too. Removing all its {len(lines)} records ends the fault."
    later = ", ".join(map(str, lines[1:]))
    return f"Removing that{f', and the next fastest (line {later}),' if later else ''} ends the fault."
