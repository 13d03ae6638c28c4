"""What the routes share that begin with a captured program: the stage `capture`, training mode, and dynamic dims."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from bisect_nn.core.results import NO_LINE, CodeLine, Failure, Mismatch
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Excerpt, Side, mismatch_of
from bisect_nn.core.store import TENSOR, identity, tensors_in
from bisect_nn.core.tolerance import Tolerance, is_float
from bisect_nn.core.trace import Trace
from bisect_nn.core.watch import Bound, Reading
from bisect_nn.pytorch.host import NO_LIMIT, exporting
from bisect_nn.pytorch.routes.base import ModuleRoute
from bisect_nn.pytorch.sides import CapturedSide, ModuleSide
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.sizes import Sizer
from bisect_nn.search.stages import Culprit, Stage


def module_of(side: Side) -> ModuleSide:
    assert isinstance(side, ModuleSide)
    return side


def _captured(a: Side) -> Side | None:
    """An excerpt is a list of operators, with no Python left to capture wrongly."""
    return None if module_of(a).subject.snippet else CapturedSide(module_of(a), "the captured program")


def describe_capture(gap: Gap, search: GapSearch) -> tuple[CodeLine, str, str]:
    """Says how a captured program, whose operations know their lines, parts from the eager run."""
    a, b, eager = search.a, search.b, [search.a.line(k) for k in gap.ops_a]
    captured = [b.line(k) for k in gap.ops_b if _computes(b, k, gap)]
    ran = {replace(op.where, op=None) for op in a.ops}
    ran |= {replace(line, op=None, module=own.module) for line in eager for own in captured}
    if extra := [line for line in captured if line.line and replace(line, op=None) not in ran]:
        advice = (
            "Make the export take the path that the module takes. Look above this line for a test of "
            "is_in_onnx_export(), is_tracing() or is_compiling(), or for a branch that a value or a size decides."
        )
        return extra[0], "The export runs a line that the module does not run here", advice
    kept = {op.where.position for op in b.ops}
    if missing := [line for line in eager if line.position not in kept]:
        advice = (
            "The export keeps only the path that it took on the example. Write the branch with torch.where or "
            "torch.cond, or a loop as tensor operations."
        )
        return missing[0], "The export leaves out a line that the module runs here", advice
    advice = (
        "Look for a size or a value that this line takes from Python, as through int(), len(), .item() or .numpy(), "
        "and keep it a tensor or a plain x.shape[k]. Or the line takes another path during the export."
    )
    return eager[0], "The export froze a size, a value or a choice in this line", advice


def _computes(trace: Trace, op: int, gap: Gap) -> bool:
    """An eager run has no operator for a constant or for arithmetic on sizes, so their lines tell nothing."""
    results = [gap.values.get(name) for name in trace.writes[op] if name not in trace.constant]
    return any(isinstance(each, TENSOR) and (each.shape or is_float(each.dtype)) for each in results)


CAPTURE = Stage("capture", _captured, describe=describe_capture)


class CapturingRoute(ModuleRoute):
    noun = "the export"

    @property
    def example(self) -> Sample:
        return self.a.example

    def may_freeze(self, reading: Reading) -> bool:
        """`torch.export` keeps a value as a tensor, or fails."""
        return not reading.inputs

    def bounds(self) -> Sequence[Bound] | None:
        return self.a.host.call(NO_LIMIT, exporting.bounds, self.a.subject, list(self.example.feeds))

    def with_open_dims(self, excerpt: Excerpt) -> Excerpt | None:
        return _with_open_dims(excerpt, *self._at_two_sizes) if self._at_two_sizes else None

    def explain_first(self, gap: Gap | None, search: GapSearch, symptom: Mismatch) -> Culprit | None:
        if not self.a.description.trains or self.a.subject.in_eval:
            return None
        calm, modules = self.a.changed(in_eval=True), {search.a.line(k).module for k in gap.ops_a} if gap else None
        if mismatch_of(self.a.outputs(search.sample), calm.outputs(search.sample), Tolerance()) is None:
            return None
        lines = _differing_lines(search.a, calm.trace(search.sample))
        if (line := next((line for line in lines if modules is None or line.module in modules), None)) is None:
            return None
        return Culprit.at(
            "mode",
            line,
            f"A module is in training mode, which changes {line.short_op}",
            symptom,
            "Call .eval() on the whole module before you export it or compare.",
            "In eval mode the module gives other outputs.",
            then=type(self)(calm, self.spec, self.run, self.file),
        )

    def explain_failure(self, failure: Failure, sample: Sample) -> Culprit | None:
        return self._fixed_dim(failure, sample) or _unknown_object(failure)

    def explain_last(self, gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit | None:
        """The exporter may work out a size from the example after it has captured the module."""
        example, sample = self.example, search.sample
        shapes = [[tensors_in(value)[0].shape for value in each.feeds.values()] for each in (example, sample)]
        if shapes[0] == shapes[1] or mismatch_of(self.a.outputs(example), self.paired.outputs(example), Tolerance()):
            return None
        own, anew = (self.made_from(each).outputs(sample) for each in (example, sample))
        if not mismatch_of(self.a.outputs(sample), own, search.tolerance):
            return None
        if mismatch_of(self.a.outputs(sample), anew, search.tolerance):
            return None
        advice = (
            "Use the other exporter, or write this line with operators that keep its sizes open. If it does not have "
            "to vary, declare the dim fixed."
        )
        found = Culprit.at("capture", search.first_line(gap), "The export froze a size in this line", mismatch, advice)
        proof = "The export is right up to this line. It is right at the example's sizes, and when made at these."
        return replace(found.proven(proof), is_last=True)

    def made_from(self, sample: Sample) -> Side:
        """A new export, with this sample for its example."""
        feeds = (
            None
            if identity([*sample.feeds.values()]) == identity([*self.example.feeds.values()])
            else self.a.host.stored(sample.feeds)
        )
        return self.paired_stage.side_of(self.a.changed(example=feeds))

    def beside_agreement(self, sample: Sample, tolerance: Tolerance) -> Culprit | None:
        if (name := self.a.description.fast_module) is None or sample.earlier:
            return None
        fast = self.a.changed(has_fast_path=True).outputs(sample)
        # The fast path rounds in its own way too.
        if isinstance(fast, Failure) or not (
            mismatch := mismatch_of(fast, self.b.outputs(sample), tolerance.times(10))
        ):
            return None
        inside = (
            op.where for op in self.a.trace(sample).ops if f"{op.where.module}.".startswith(f"{name}.") or not name
        )
        return Culprit.at(
            "mode",
            replace(next(inside, NO_LINE), op=None, module=name),
            "PyTorch's fast path for Transformers gives other outputs, and no export takes it",
            mismatch,
            "Compare after torch.backends.mha.set_fastpath_enabled(False). That path is for eval mode under no_grad. "
            "It sets padded positions to 0, so mask those in the module if your program reads them.",
            "With the fast path off, the module and the export agree.",
        )

    def _fixed_dim(self, failure: Failure, sample: Sample) -> Culprit | None:
        """The exporter says that a dim came out fixed only at the end, far from the line that fixed it."""
        said = re.search(r"(?:static shape of|specialized it to be a constant) \(?(\d+)", failure.message)
        frozen = {"a dim": int(said[1])} if said and failure.stage == "export" else self._frozen_in(sample)
        fixed = self.a.host.call(self.a.host.timeout, exporting.fixed_sizes, self.a.subject) if frozen else ()
        line = next((line for size, line in fixed if size in frozen.values()), None)
        if not frozen or (said and not line):
            return None
        return Culprit.at(
            "capture",
            line or NO_LINE,
            f"The export fixed the size of {', '.join(frozen)}, which the options declare dynamic",
            Mismatch(failure.kind, "b", failure=failure),
            "Look for int(), len() or range() of that size, or a test of it, and keep it a plain x.shape[k].",
            "The file refuses any other size.",
        )

    def _frozen_in(self, sample: Sample) -> dict[str, int]:
        return {
            axis.name: size
            for name, dims in self.dims_in_file.items()
            for axis in self.axes[name]
            if isinstance(size := dims[axis.position], int)
            and size != tensors_in(sample.feeds[name])[0].shape[axis.position]
        }

    @cached_property
    def _at_two_sizes(self) -> tuple[Trace, Trace] | None:
        """Side a's traces of the example, and at other sizes."""
        example = self.a.example
        sizer = Sizer(example, self.open_dims(example), lambda each: not isinstance(self.a.outputs(each), Failure))
        other = next(sizer.samples(1), None)
        return (self.a.trace(example), self.a.trace(other)) if other else None


def _unknown_object(failure: Failure) -> Culprit | None:
    said = re.search(r"Found <class '([^']+)'> in (output)|unsupported type: (\w+)", failure.message)
    if not said or failure.stage != "export":
        return None
    kind = (said[1] or said[3]).rpartition(".")[2]
    advice = (
        "Export a wrapper whose forward takes and returns only tensors. For a cache, return each layer's keys and "
        "values, as in `out.logits, *(t for layer in out.past_key_values.layers for t in (layer.keys, layer.values))`. "
        "If you need no cache, pass use_cache=False."
    )
    title = f"The module {'returns' if said[2] else 'takes or returns'} a {kind}, and an export can hold only tensors"
    return Culprit.at("capture", NO_LINE, title, Mismatch(failure.kind, "b", failure=failure), advice)


def _differing_lines(training: Trace, calm: Trace) -> Iterator[CodeLine]:
    """Of the operators that are there, or have their arguments, only in one of the two modes."""
    first, second = (Counter(op.signature for op in trace.ops) for trace in (training, calm))
    ops = (op for trace in (training, calm) for op in trace.ops if not op.changes)
    return (op.where for op in ops if first[op.signature] != second[op.signature])


def _with_open_dims(excerpt: Excerpt, example: Trace, other: Trace) -> Excerpt | None:
    """Exported at the example's sizes, with the dims open that differ between these traces."""
    own, side = excerpt.trace.ops, module_of(excerpt.side)
    for trace in example, other:
        if any(k >= len(trace.ops) or trace.ops[k].statement != own[k].statement for k in excerpt.ops):
            return None  # sizes are spelled out in it
    shapes = {
        new: [tensors_in(trace.values[name])[0].shape for trace in (example, other)]
        for name, new in excerpt.inputs.items()
    }
    dims = {
        name: [f"d{a}_{b}" if a != b else None for a, b in zip(*pair, strict=True)] for name, pair in shapes.items()
    }
    if not any(map(any, dims.values())) or side.subject.snippet is None:
        return None
    side = side.changed(
        snippet=replace(side.subject.snippet, exported_at={name: pair[0] for name, pair in shapes.items()})
    )
    if side.options["dynamo"]:
        return replace(excerpt, side=side.exported_with(dynamic_shapes=list(dims.values())))
    axes = {name: [k for k, dim in enumerate(listed) if dim] for name, listed in dims.items()}
    return replace(excerpt, side=side.exported_with(input_names=list(axes), dynamic_axes=axes))
