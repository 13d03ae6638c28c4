"""From a module through `torch.onnx.export` to a runtime."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import onnx

from bisect_nn.backends.issue_form import IssueForm
from bisect_nn.backends.onnxscript.rewriter import OnnxScript
from bisect_nn.backends.protocol import Script
from bisect_nn.backends.spec import REFERENCE, Spec
from bisect_nn.core.files import require_content
from bisect_nn.core.results import CodeLine, Failure, Mismatch
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Excerpt, Side, mismatch_of
from bisect_nn.core.tolerance import Tolerance, compare
from bisect_nn.core.watch import Bound, Forced, Reading
from bisect_nn.graph.arms import arms_in, forced
from bisect_nn.graph.generate import dims_of
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.graph_side import GraphSide
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.pytorch.host import NO_LIMIT, exporting
from bisect_nn.pytorch.messages import Exported
from bisect_nn.pytorch.routes.capturing import CAPTURE, CapturingRoute, module_of
from bisect_nn.pytorch.routes.given_file import (
    HOLDER,
    NEW_WEIGHTS,
    has_other_thresholds,
    ids_of_one_side,
    other_code,
    partly_other_weights,
    quantised,
)
from bisect_nn.pytorch.routes.onnx_file import OnnxFile
from bisect_nn.pytorch.routes.onnx_runtime import search_the_file, stale_annotations
from bisect_nn.pytorch.sides import Broken, ModuleSide
from bisect_nn.run import Run
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.stages import Culprit, Stage, Switches
from bisect_nn.search.twins import fitted
from bisect_nn.search.weights import other_weights

MOST_ARMS = 16
_UNSUPPORTED = re.compile(r"(?:operator '?(?=.*not supported)|No ONNX function found for .*?op=')(\w+)(?:::|\.)(\w+)")


def unoptimising(a: ModuleSide) -> dict[str, bool]:
    """The option that switches the exporter's own optimiser off."""
    return {"optimize" if a.options["dynamo"] else "do_constant_folding": False}


class OnnxExport(CapturingRoute):
    def __init__(self, a: ModuleSide, spec: Spec, run: Run, file: Path | None = None) -> None:
        super().__init__(a, spec, run, file)
        self.believed = self.judge = Believed.beside([spec]).spec  # `judge` is side a of the search in the file
        self.forms = [*([_by_the_other_exporter] if file else []), self.with_open_dims]
        if file and isinstance(self.export, OnnxFile) and self.export.looks_traced and not a.description.needs_dynamo:
            self.a = a.exported_with(dynamo=False)

    @classmethod
    def takes(cls, spec: Spec) -> bool:
        return spec.name != "pytorch" and spec.options.get("frontend") != "torch"

    @classmethod
    def prepare(cls, spec: Spec, run: Run, file: Path | None) -> None:
        if file:
            require_content(file, "model")
        run.runner.pool.warm([spec, Believed.beside([spec]).spec])

    @cached_property
    def stages(self) -> Sequence[Stage]:  # type: ignore[override]
        without_optimiser = f"torch.onnx.export(..., {next(iter(unoptimising(self.a)))}=False)"
        rules = Switches(
            self._rules,
            self._without_rules,
            lambda _: f"{without_optimiser}, or `bisect-nn fix`, which leaves out only that rule",
            f"the rule {{}} of {OnnxScript.name}",
        )
        return [
            CAPTURE,
            Stage(
                "translation",
                partial(self._translated, self.believed),
                "Write this line with other operators, or let `bisect-nn fix` try that.",
                second_opinion=partial(self._translated, REFERENCE),
            ),
            Stage(
                "optimiser",
                partial(self._optimised, self.believed),
                without_optimiser,
                rules,
                partial(self._optimised, REFERENCE),
            ),
            Stage("runtime", partial(self._optimised, self.spec), search=partial(search_the_file, self)),
        ]

    @cached_property
    def export(self) -> OnnxFile | Failure:
        """The user's file, or else the export that their options make."""
        self.run.progress.update("export")
        return self._read(self.a, Exported(self.file)) if self.file else self._exported(self.a)

    def _translated(self, spec: Spec, a: Side) -> Side:
        plain = module_of(a).exported_with(**unoptimising(module_of(a)))
        return self._on(spec, self._exported(plain), plain, _exporter(plain))

    def _optimised(self, spec: Spec, a: Side) -> Side:
        file = self.export if a is self.a else self._exported(module_of(a))
        return self._on(spec, file, module_of(a), f"The optimiser of {_exporter(module_of(a))}")

    def _rules(self, a: Side) -> Sequence[str]:
        host = self.a.host
        return host.call(host.timeout, exporting.optimiser_rules) if module_of(a).options["dynamo"] else ()

    def _without_rules(self, a: Side, rules: Sequence[str]) -> Side:
        host, plain = self.a.host, self._exported(module_of(a).exported_with(optimize=False))
        if isinstance(plain, Failure):
            return Broken(plain, "")
        path = host.call(host.timeout, exporting.optimise, plain.exported.file, list(rules))
        file = path if isinstance(path, Failure) else self._read(module_of(a), replace(plain.exported, file=path))
        return self._on(self.believed, file, module_of(a), "")

    def _exported(self, a: ModuleSide) -> OnnxFile | Failure:
        def export() -> OnnxFile | Failure:
            made = a.host.call(a.host.timeout if a.subject.snippet else NO_LIMIT, exporting.to_onnx, a.subject)
            return made if isinstance(made, Failure) else self._read(a, made)

        return a.host.once(("export", repr(a.subject)), export)

    def _read(self, a: ModuleSide, exported: Exported) -> OnnxFile:
        arguments = () if a.subject.snippet else a.description.arguments
        return OnnxFile(exported, a.example.feeds, arguments, self.run.runner.scratch)

    def _on(self, spec: Spec, file: OnnxFile | Failure, a: ModuleSide, name: str) -> Side:
        if isinstance(file, Failure):
            return Broken(file, name)
        expected = a.outputs(a.example)
        count = len(file.graph.outputs) if isinstance(expected, Failure) else len(expected)
        ends = file.ends(count, a.description.output_names if file.exported.inputs is None else ())
        # A quick compile is not worth its memory beside the module.
        return GraphSide(file.graph, spec, self.run.runner, ends, file.feeds, name, stays_compiled=spec.backend.slow)

    def may_freeze(self, reading: Reading) -> bool:
        if isinstance(self.export, Failure) or not (self.file or not self.a.options["dynamo"]):
            return super().may_freeze(reading)
        return bool(self.file) or reading.where.position in self.export.exported.warned

    def bounds(self) -> Sequence[Bound] | None:
        return None if self.file else super().bounds()

    def lacks_a_threshold(self, sample: Sample) -> bool:
        return bool(self.file) and has_other_thresholds(self.a.trace(sample, has_values=False), self.b)

    def special_ids(self, sample: Sample) -> Sequence[int]:
        return ids_of_one_side(self.a.trace(sample, has_values=False), self.b) if self.file else ()

    def ignored_inputs(self) -> Collection[str]:
        if isinstance(self.export, Failure):
            return ()
        used = {*self.export.graph.consumers, *self.export.graph.outputs}
        return [own for own in self.example.feeds if self.names_in_file.get(own) not in used]

    def explain_gap(self, gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit | None:
        def folded() -> list:
            excerpt = self.a.excerpt(search.a, search.a.leading_to(search.a.producer[gap.right], gap.ops_a))
            side = self._optimised(self.believed, excerpt.side)
            graph = side.graph.as_trace() if isinstance(side, GraphSide) else None
            return [*side.weights(graph, graph.operators).values()] if graph else []

        if not self.file:
            return None
        return quantised(gap, search, mismatch) or other_weights(gap, search, mismatch, HOLDER, NEW_WEIGHTS, folded)

    def explain_last(self, gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit | None:
        if found := super().explain_last(gap, search, mismatch):
            return found
        line = search.first_line(gap)
        if not mismatch.failure and _is_right_on_the_reference(gap, search):
            return Culprit.at(self.stages[-1], line, "", mismatch, "")  # the runtime's own search will say what it is
        if self.file:
            return other_code(gap, search, mismatch)
        if len({search.a.line(k).position for k in gap.ops_a if not search.a.ops[k].is_view}) > 1:
            return None  # with no excerpt, nothing says which of these lines it is
        if search.searched > 1:
            return None  # an earlier result may have been put in a little too late
        plain = self._translated(self.believed, self.a)
        is_optimisers = not mismatch_of(self.a.outputs(search.sample), plain.outputs(search.sample), search.tolerance)
        stage = self.stages[2 if is_optimisers else 1]
        does = self.verb_for(mismatch.failure) if mismatch.failure else "gives a wrong result for"
        title = f"{stage.side_of(self.a).name} {does} {line.op}, but only within the whole module"
        return Culprit.at(stage.name, line, title, mismatch, stage.advice, is_last=True)

    def explain_whole(self, search: RouteSearch, sample: Sample, mismatch: Mismatch) -> Culprit | None:
        return stale_annotations(self, search, sample, mismatch)

    def has_other_arm(self, sample: Sample, test: Reading) -> bool | None:
        """A `torch.cond`, or an `if` in a scripted function, becomes an If."""
        side = self.b
        if not isinstance(side, GraphSide) or not (arms := list(arms_in(side.graph, side.graph.nodes))):
            return None
        expected = self.a.forced(sample, Forced(test.place))
        graphs = (Graph(forced(side.graph.model, arm.route), side.graph.folder) for arm in arms[:MOST_ARMS])
        sides = (replace(side, graph=graph, stays_compiled=False) for graph in graphs)
        if any(not mismatch_of(expected, each.outputs(sample), Tolerance()) for each in sides):
            return True
        return None if self.may_freeze(test) else False

    def after_agreement(self, search: RouteSearch, sample: Sample) -> None:
        if self.file and (found := partly_other_weights(self.a.trace(sample), self.b)):
            search.found.culprits.append(found)
            search.found.symptom = found.finding.mismatch
        elif self.open_dims(sample) and self.spec.symbolic:
            search_the_file(self, search, sample, None)

    def verb_for(self, failure: Failure) -> str:
        return "fails on" if failure.stage == "export" else "writes ONNX that does not run for"

    def is_unsupported(self, failure: Failure) -> bool:
        return bool(_UNSUPPORTED.search(failure.message))

    def is_refused(self, line: CodeLine, failure: Failure) -> bool:
        said = _UNSUPPORTED.search(failure.message)
        return said is not None and f"{line.op}.".startswith(f"{said[1]}.{said[2]}.")

    def most_sizes(self) -> int:
        return 3 if self.spec.backend.slow else super().most_sizes()

    def script(self, stage: Stage, excerpt: ModuleSide, fails_in: str) -> Script:
        options = excerpt.options | (unoptimising(excerpt) if stage.name == "translation" else {})
        spelled = "".join(f", {key}={value!r}" for key, value in options.items())
        runtime = Script("", "return []") if fails_in == "export" else self.believed.backend.script(onnx.ModelProto())
        export = (
            "with tempfile.TemporaryDirectory() as folder:\n"
            f'    torch.onnx.export(module, example, folder + "/model.onnx"{spelled})\n'
            '    model = onnx.load(folder + "/model.onnx")\n'
            "feeds = {entry.name: x for entry, x in zip(model.graph.input, feeds)}\n"
        )
        imports = [
            "import onnx",
            *([f"import {OnnxScript.name}  # noqa: F401"] if options["dynamo"] else []),
            runtime.imports,
        ]
        return replace(
            runtime, imports="\n".join(imports), body=export + runtime.body, stdlib=(*runtime.stdlib, "tempfile")
        )

    def issue_form(self, culprit: Culprit) -> IssueForm:
        """The form of the project at fault. PyTorch's tracker takes translations itself."""
        is_dynamo = culprit.excerpt and module_of(culprit.excerpt.side).options["dynamo"]
        return (
            OnnxScript.issue_form if culprit.finding.stage == "optimiser" and is_dynamo else super().issue_form(culprit)
        )

    def tool_of(self, excerpt: ModuleSide) -> object:
        return excerpt.options["dynamo"]

    def version_of_b(self) -> str:
        return self.run.runner.version(self.spec)

    @property
    def nodes(self) -> int:
        export = vars(self).get("export")  # a run that was stopped starts none
        return len(export.graph.nodes) if isinstance(export, OnnxFile) else 0

    @property
    def names_in_file(self) -> Mapping[str, str]:
        return {} if isinstance(self.export, Failure) else {own: name for name, own in self.export.arguments.items()}

    @property
    def dims_in_file(self) -> Mapping[str, Sequence[int | str]]:
        inputs = {} if isinstance(self.export, Failure) else self.export.graph.inputs
        return {own: dims for own, name in self.names_in_file.items() if (dims := dims_of(inputs[name]))}


def _is_right_on_the_reference(gap: Gap, search: GapSearch) -> bool:
    assert isinstance(search.side, GraphSide)
    results = replace(search.side, spec=REFERENCE).rerun(search.sample, search.b, gap.ops_b, gap.values, {})
    got, right = results.get(gap.wrong), search.a.values[gap.right]
    return got is not None and not isinstance(got, Failure) and not compare("", right, fitted(got, right), Tolerance())


def _exporter(a: ModuleSide) -> str:
    name = "torch.onnx.export" if a.options["dynamo"] else "torch.onnx.export(dynamo=False)"
    return f"{name} with dynamic dims" if a.subject.snippet and a.subject.snippet.exported_at else name


def _by_the_other_exporter(excerpt: Excerpt) -> Excerpt:
    """A given file may come from the other exporter than the options say."""
    side = module_of(excerpt.side)
    return replace(excerpt, side=side.exported_with(dynamo=not side.options["dynamo"]))


ROUTE = OnnxExport
