"""`fix` for a PyTorch module: export it in other ways until the file matches the module."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from bisect_nn.commands.fix import output
from bisect_nn.commands.fix.compiled import fix_compiled
from bisect_nn.commands.fix.fewer_bits import fix_fewer_bits
from bisect_nn.commands.fix.results import EXIT_CODES, Change, Cost, Fix, FixReport, Part, Proof
from bisect_nn.core.errors import Stopped, Stuck, UsageError
from bisect_nn.core.results import Failure, Report
from bisect_nn.core.scope import raise_if_stopped
from bisect_nn.core.settings import PYTORCH_SIDE
from bisect_nn.core.side import mismatch_of
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.graph import walk, weights
from bisect_nn.onnx_search.graph_side import GraphSide
from bisect_nn.onnx_search.session import Session
from bisect_nn.pytorch.host import exporting
from bisect_nn.pytorch.messages import FOR_EXCERPTS
from bisect_nn.pytorch.method import opened, report_of, searched
from bisect_nn.pytorch.page import write_page
from bisect_nn.pytorch.request import Request, is_pytorch_side
from bisect_nn.pytorch.routes.capturing import module_of
from bisect_nn.pytorch.routes.combined import Combined
from bisect_nn.pytorch.routes.compile import Compile
from bisect_nn.pytorch.routes.fewer_bits import FewerBits
from bisect_nn.pytorch.routes.onnx_export import OnnxExport, unoptimising
from bisect_nn.pytorch.routes.onnx_file import OnnxFile
from bisect_nn.pytorch.routes.onnx_runtime import session_on, without_annotations
from bisect_nn.pytorch.routes.port import Port
from bisect_nn.pytorch.routes.table import parse_side
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.run import Run
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.stages import Culprit
from bisect_nn.search.verdict import exit_code_of

MOST_EXPORTS = 6
MODEL = "fixed/model.onnx"
_IN_THE_CODE = ("input", "mode", "precision", "capture")
Options = dict[str, Any]


def fix_module(run: Run, request: Request, fix_file: Callable[[Session], FixReport]) -> FixReport:
    """`fix_file` is for a right file that side b runs wrongly."""
    side = parse_side(run.settings.b)
    if side.name == PYTORCH_SIDE:
        kinds = [kind for kind in (Compile, FewerBits, Port) if kind.takes(side)]
        if kinds == [Port]:
            raise UsageError("fix cannot edit a second module's code. Run the search alone, which names the lines.")
        if len(kinds) != 1 or is_pytorch_side(run.settings.a):
            raise UsageError(
                "fix mends one thing at a time: give --b either compile=, or dtype= or autocast=, and no --a."
            )
    elif not OnnxExport.takes(side):
        raise UsageError(f"fix writes an ONNX file, and {side.public} takes none. Leave out frontend=torch.")
    with opened(run, request) as route:
        search, seconds = searched(route, request), None
        if route.is_a_module and search.found.culprits and not isinstance(route.b.outputs(route.a.example), Failure):
            with suppress(Stopped, Stuck):  # now, while its compile is at hand
                seconds = module_of(route.b).seconds(route.a.example)
        found = report_of(route, search, request)
        write_page(route, search, replace(found, is_part_of_a_fix=True))
        try:
            if isinstance(route, OnnxExport):
                made = _Repair(request, first := _Attempt(route, search), first, fix_file).carry_out()
            elif isinstance(route, Compile):
                made = fix_compiled(route, search, request, seconds)
            else:  # a module that has 16 bits itself is two legs from side b
                leg = route.legs[-1][1] if isinstance(route, Combined) else route
                assert isinstance(leg, FewerBits)
                made = fix_fewer_bits(leg, search, request, seconds)
        except (Stopped, Stuck) as reason:
            made = Fix("failed", uncured=(str(reason),)) if found.findings else Fix("unresolved")
    report = FixReport(**{each.name: getattr(found, each.name) for each in fields(Report)}, fix=made)
    report = replace(report, exit_code=EXIT_CODES[made.status], seconds=run.seconds)
    output.write_report(run.staging, report)
    return report


@dataclass(frozen=True)
class _Attempt:
    """One way to export the module, and what the search found in it."""

    route: OnnxExport
    search: RouteSearch

    @property
    def faults(self) -> list[Culprit]:
        return [each for each in self.search.found.culprits if each.finding.stage != "runtime"]

    @property
    def in_runtime(self) -> list[Culprit]:
        return [each for each in self.search.found.culprits if each.finding.stage == "runtime"]


@dataclass
class _Repair:
    request: Request
    first: _Attempt
    last: _Attempt
    fix_file: Callable[[Session], FixReport]
    options: Options = field(default_factory=dict)  # over the user's own
    changes: list[Change] = field(default_factory=list)

    def carry_out(self) -> Fix:
        for _ in range(MOST_EXPORTS):
            answer = self.last
            if in_code := [fault for fault in answer.faults if fault.finding.stage in _IN_THE_CODE]:
                return Fix("failed", uncured=tuple(map(_what_to_change, in_code)))
            if answer.faults and all(fault.finding.is_models_fault for fault in answer.faults):
                self._note("without_annotations", "the shapes that the file declares inside are removed", answer.faults)
                self._judge(_without_annotations(answer.route))
                continue
            if answer.route.file and (answer.faults or (answer.search.found.doubt and not answer.in_runtime)):
                self._note("export_again", "the module is exported again, in place of the given file", answer.faults)
                self.options |= self._interface()
            elif answer.faults:
                for fault in answer.faults:
                    self._avoid(fault)
            else:
                break
            self._judge(None)
        if self.last.in_runtime and not self.last.faults:
            self._mend_for_side_b()
        found = self.last.search.found
        if found.culprits:
            raise Stuck(f"This is still so after the changes: {found.culprits[0].finding.title}")
        if exit_code_of(found.verdict, self.last.search.tolerance):
            reason = found.doubt.reason if found.doubt else "rounding exceeds your tolerance"
            raise Stuck(f"The result is not shown to match: {reason}")
        return self._written()

    def _judge(self, file: Path | None) -> None:
        """Values are drawn anew, so that none of them has guided a change."""
        first = self.first.route
        route = OnnxExport(first.a.exported_with(**self.options), first.spec, first.run, file)
        self.last = _Attempt(route, searched(route, replace(self.request, b_inputs=None), self.last.search.seed + 1))
        raise_if_stopped()

    def _avoid(self, fault: Culprit) -> None:
        excerpt, route = fault.excerpt, self.last.route
        a, sample = (module_of(excerpt.side), excerpt.sample) if excerpt else (route.a, self.last.search.found.sample)
        for name, summary, options in self._ways_round(fault, a) if sample else ():
            assert sample is not None
            own = {key: value for key, value in (self.options | options).items() if key in FOR_EXCERPTS or not excerpt}
            side = route.paired_stage.side_of(a.exported_with(**own))
            if mismatch_of(a.outputs(sample), side.outputs(sample), Tolerance()) is None:
                self.options |= options
                self._note(name, summary, [fault])
                return
        raise Stuck(f"{_what_to_change(fault)} No other way to export it was right.")

    def _ways_round(self, fault: Culprit, excerpt: ModuleSide) -> Iterator[tuple[str, str, Options]]:
        """The smallest change first."""
        is_dynamo = self.options.get("dynamo", excerpt.options["dynamo"])
        if fault.finding.passes:
            rules = (*self.options.get("without_rules", ()), *fault.finding.passes)
            yield (
                "without_rule",
                f"the optimiser runs without {', '.join(fault.finding.passes)}",
                {"without_rules": rules},
            )
        if fault.finding.stage == "optimiser":
            yield "unoptimised", "the exporter's optimiser is left out", unoptimising(excerpt)
            return
        newer = {} if is_dynamo else {**self._interface(), "dynamo": True}
        if newer:
            yield "other_exporter", "it is exported with dynamo=True", newer
        if excerpt.host.call(excerpt.host.timeout, exporting.decomposes, name := fault.line.short_op.removesuffix("_")):
            summary = f"{name} is written with simpler operators{', and exported with dynamo=True' if newer else ''}"
            yield "decomposed", summary, newer | {"decomposed": (*self.options.get("decomposed", ()), name)}
        if is_dynamo and not self.options:
            axes = self.first.route.axes
            names = self._interface().get("input_names", list(axes))
            dims = {
                name: {axis.position: axis.name for axis in own} for name, own in zip(names, axes.values(), strict=True)
            }
            older = {"input_names": names, "dynamo": False, "dynamic_shapes": None, "dynamic_axes": dims}
            yield "other_exporter", "it is exported with dynamo=False", self._interface() | older

    def _interface(self) -> Options:
        """What keeps the names and the open dims that the user's program relies on."""
        route, arguments = self.first.route, self.first.route.a.description.arguments
        if not isinstance(route.b, GraphSide):
            return {}
        names = {each.name: route.names_in_file.get(each.name, each.name) for each in arguments}
        options: Options = {"input_names": list(names.values()), "output_names": list(route.b.ends)}
        if any(route.axes.values()) and not any(each.axes for each in arguments):
            options["dynamic_axes"] = {
                names[own]: [axis.position for axis in axes] for own, axes in route.axes.items() if axes
            }
        return options

    def _note(self, name: str, summary: str, faults: list[Culprit]) -> None:
        numbers = [k for k, each in enumerate(self.first.faults, 1) if any(each is fault for fault in faults)]
        title = faults[0].finding.title if faults else "the given file differs"
        self.changes.append(Change(name, summary, (), title, next(iter(numbers), None), "a", Cost()))

    def _mend_for_side_b(self) -> None:
        route, sample = self.last.route, self.last.search.found.sample
        assert sample is not None
        made = self.fix_file(session := session_on(route, sample)).fix
        if made.status != "fixed":
            why = " ".join(made.uncured) or "It would take a split, or serve one size only."
            raise Stuck(
                f"The export is right, but no one model is right on {route.spec.public} too. {why} Export the module, "
                "and run `bisect-nn fix` on the ONNX file"
            )
        offset = len(self.first.faults) if self.last is self.first else None
        for change in made.changes:
            number = None if offset is None or change.finding is None else offset + change.finding
            self.changes.append(replace(change, finding=number, kept="a"))
        self._judge(session.run.staging / made.parts[0].model)

    def _written(self) -> Fix:
        export, found, path = self.last.route.export, self.last.search.found, self.first.route.run.staging / MODEL
        assert isinstance(export, OnnxFile)
        if self.last.route.file and not self.changes:
            return Fix("not_needed")
        path.parent.mkdir()
        weights.save(export.graph.model, export.graph.folder, path)
        sizes = tuple(each.dims for each in found.tried if isinstance(each.dims, dict))
        guiding = found.given + (self.first.search.found.compared > found.given and bool(self.changes))
        names = tuple(dict.fromkeys(name for dims in sizes for name in dims))
        proof = Proof("pytorch", guiding, max(0, found.compared - guiding), names, found.error, {}, sizes=sizes)
        parts = (Part(MODEL, "b", len(export.graph.nodes)),)
        notes = (*(() if self.last is self.first else found.notes), *self._opset_notes(export))
        return Fix("fixed" if self.changes else "not_needed", parts, tuple(self.changes), proof=proof, notes=notes)

    def _opset_notes(self, export: OnnxFile) -> Iterator[str]:
        if isinstance(old := self.first.route.export, OnnxFile):
            before, now = (walk.opset_of(each.graph.model) for each in (old, export))
            if before != now:
                yield f"The result has opset {now}, and the first export had {before}."


def _without_annotations(route: OnnxExport) -> Path:
    assert isinstance(route.export, OnnxFile)
    graph, path = route.export.graph, Path(tempfile.mkdtemp(dir=route.run.runner.scratch), "model.onnx")
    weights.save(without_annotations(graph.model), graph.folder, path)
    return path


def _what_to_change(fault: Culprit) -> str:
    finding, where = fault.finding, f" ({fault.line})" if fault.line.line else ""
    is_tried = finding.stage == "translation"
    return f"{finding.title}{where}. {'Write this line with other operators.' if is_tried else finding.workaround}"
