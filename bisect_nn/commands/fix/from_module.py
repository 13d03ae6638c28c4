"""`fix` for a PyTorch module: export it in other ways until the file matches the module."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from bisect_nn.backends.spec import parse_spec
from bisect_nn.commands.fix import output
from bisect_nn.commands.fix.results import EXIT_CODES, Change, Cost, Fix, FixReport, Part, Proof
from bisect_nn.core.errors import Stopped, Stuck, UsageError
from bisect_nn.core.results import Report
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.graph import walk, weights
from bisect_nn.onnx_search.session import Session
from bisect_nn.pytorch.faults import Fault, place, short
from bisect_nn.pytorch.flow import FOR_EXCERPTS
from bisect_nn.pytorch.inquiry import Inquiry
from bisect_nn.pytorch.method import concluded, inquiring
from bisect_nn.pytorch.request import Request
from bisect_nn.pytorch.routes import OnnxRoute, is_direct, mismatch_of
from bisect_nn.pytorch.runtime_stage import session_on
from bisect_nn.report.bisect_page import write_page
from bisect_nn.run import Run

MOST_EXPORTS = 6
MODEL = "fixed/model.onnx"
Options = dict[str, Any]


def fix_module(run: Run, request: Request, fix_file: Callable[[Session], FixReport]) -> FixReport:
    """`fix_file` is for a right file that side b runs wrongly."""
    if is_direct(side := parse_spec(run.settings.b)):
        raise UsageError(f"fix writes an ONNX file, and {side.public} takes none. Leave out frontend=torch.")
    with inquiring(run, request) as inquiry:
        found = concluded(inquiry, request)
        write_page(run.staging / "report.html", found)
        repair = _Repair(request, inquiry, inquiry, fix_file)
        try:
            made = repair.carry_out()
        except (Stopped, Stuck) as reason:
            made = Fix("failed", uncured=(str(reason),)) if found.findings else Fix("unresolved")
    report = FixReport(**{each.name: getattr(found, each.name) for each in fields(Report)}, fix=made)
    report = replace(report, exit_code=EXIT_CODES[made.status], seconds=run.seconds)
    output.write_report(run.staging, report)
    return report


@dataclass
class _Repair:
    request: Request
    first: Inquiry
    last: Inquiry
    fix_file: Callable[[Session], FixReport]
    options: Options = field(default_factory=dict)  # over the user's own
    changes: list[Change] = field(default_factory=list)

    def carry_out(self) -> Fix:
        for _ in range(MOST_EXPORTS):
            answer = self.last.answer
            if in_code := [fault for fault in answer.faults if fault.stage in ("input", "mode", "capture")]:
                return Fix("failed", uncured=tuple(map(_what_to_change, in_code)))
            if self.last.file and (answer.faults or (answer.doubt and not answer.in_runtime)):
                self._note("export_again", "the module is exported again, in place of the given file", answer.faults)
                self.options |= self._interface()
            elif answer.faults:
                for fault in answer.faults:
                    self._avoid(fault)
            else:
                break
            self._judge(None)
        if self.last.answer.in_runtime and not self.last.answer.faults:
            self._mend_for_side_b()
        answer = self.last.answer
        if left := [fault.title for fault in answer.faults] or [finding.title for finding in answer.in_runtime]:
            raise Stuck(f"This is still so after the changes: {left[0]}")
        if answer.doubt or (answer.noise and self.last.tolerance.is_users):
            raise Stuck(f"The result is not shown to match: {answer.doubt or 'rounding exceeds your tolerance'}")
        return self._written()

    def _judge(self, file: Path | None) -> None:
        """Values are drawn anew, so that none of them has guided a change."""
        run, host, before = self.first.run, self.first.host, self.last
        host.use_options(self.options)
        self.last = Inquiry(
            replace(run, settings=replace(run.settings, seed=before.run.settings.seed + 1)), host, before.side, file
        )
        try:
            self.last.carry_out(self.request.files, self.request.shapes, None)
        except Stuck as reason:
            self.last.answer.doubt = str(reason)

    def _avoid(self, fault: Fault) -> None:
        trial = fault.trial
        for name, summary, options in self._ways_round(fault) if trial else ():
            assert trial is not None
            own = {key: value for key, value in (self.options | options).items() if key in FOR_EXCERPTS}
            if mismatch_of(trial.expected, replace(trial, options={**trial.options, **own}).outputs(), Tolerance()):
                continue
            self.options |= options
            self._note(name, summary, [fault])
            return
        raise Stuck(f"{_what_to_change(fault)} No other way to export it was right.")

    def _ways_round(self, fault: Fault) -> Iterator[tuple[str, str, Options]]:
        """The smallest change first."""
        assert fault.trial is not None
        is_dynamo = self.options.get("dynamo", fault.trial.options["dynamo"])
        if fault.passes:
            rules = (*self.options.get("without_rules", ()), *fault.passes)
            yield "without_rule", f"the optimiser runs without {', '.join(fault.passes)}", {"without_rules": rules}
        if fault.stage == "optimiser":
            yield "unoptimised", "the exporter's optimiser is left out", dict(fault.trial.unoptimising)
            return
        newer = {} if is_dynamo else {**self._interface(), "dynamo": True}
        if newer:
            yield "other_exporter", "it is exported with dynamo=True", newer
        if self.first.host.decomposes(name := short(fault.line.op).removesuffix("_")):
            summary = f"{name} is written with simpler operators" + ", and exported with dynamo=True" * bool(newer)
            yield "decomposed", summary, newer | {"decomposed": (*self.options.get("decomposed", ()), name)}
        if is_dynamo and "dynamo" not in self.options and not self.last.axes and not self.options:
            yield "other_exporter", "it is exported with dynamo=False", {**self._interface(), "dynamo": False}

    def _interface(self) -> Options:
        """What keeps the names and the open dims that the user's program relies on."""
        route, arguments = self.first.route, self.first.description.arguments
        if not isinstance(route, OnnxRoute):
            return {}
        in_file = {own: name for name, own in route.arguments.items()}
        names = {each.name: in_file.get(each.name, each.name) for each in arguments}
        options: Options = {"input_names": list(names.values()), "output_names": list(route.names)}
        if self.first.axes and not any(each.axes for each in arguments):
            axes = self.first.axes.items()
            options["dynamic_axes"] = {names[own]: [axis.position for axis in listed] for own, listed in axes}
        return options

    def _note(self, name: str, summary: str, faults: list[Fault]) -> None:
        numbers = [k for k, each in enumerate(self.first.answer.faults, 1) if any(each is fault for fault in faults)]
        title = faults[0].title if faults else "the given file differs"
        self.changes.append(Change(name, summary, (), title, next(iter(numbers), None), "a", Cost()))

    def _mend_for_side_b(self) -> None:
        route, sample = self.last.route, self.last.answer.inputs
        assert isinstance(route, OnnxRoute) and sample is not None and self.last.runtime_judge is not None
        staging = Path(tempfile.mkdtemp(dir=route.runner.scratch))
        made = self.fix_file(session_on(self.first.run, route, sample, self.last.runtime_judge, staging)).fix
        if made.status != "fixed":
            why = " ".join(made.uncured) or "It would take a split, or serve one size only."
            raise Stuck(
                f"The export is right, but no one model is right on {route.side.public} too. {why} Export the module, "
                "and run `bisect-nn fix` on the ONNX file"
            )
        offset = len(self.first.answer.faults) if self.last is self.first else None
        for change in made.changes:
            number = None if offset is None or change.finding is None else offset + change.finding
            self.changes.append(replace(change, finding=number, kept="a"))
        self._judge(staging / made.parts[0].model)

    def _written(self) -> Fix:
        route, answer, path = self.last.route, self.last.answer, self.first.run.staging / MODEL
        assert isinstance(route, OnnxRoute)
        if self.last.file and not self.changes:
            return Fix("not_needed")
        path.parent.mkdir()
        weights.save(route.graph.model, route.graph.folder, path)
        sizes = tuple(each.dims for each in answer.tried if isinstance(each.dims, dict))
        guiding = answer.given + (self.first.answer.compared > self.first.answer.given and bool(self.changes))
        names = tuple(dict.fromkeys(name for dims in sizes for name in dims))
        proof = Proof("pytorch", guiding, max(0, answer.compared - guiding), names, answer.error, {}, sizes=sizes)
        parts = (Part(MODEL, "b", len(route.graph.nodes)),)
        notes = (*answer.notes * (self.last is not self.first), *self._opset_notes(route))
        return Fix("fixed" if self.changes else "not_needed", parts, tuple(self.changes), proof=proof, notes=notes)

    def _opset_notes(self, route: OnnxRoute) -> Iterator[str]:
        if isinstance(old := self.first.route, OnnxRoute):
            before, now = (walk.opset_of(each.graph.model) for each in (old, route))
            if before != now:
                yield f"The result has opset {now}, and the first export had {before}."


def _what_to_change(fault: Fault) -> str:
    where = f" ({place(fault.line)})" * bool(fault.line.line)
    advice = "Write this line with other operators." if fault.stage == "translation" and fault.trial else fault.advice
    return f"{fault.title}{where}. {advice}"
