"""Finds shapes and types that a model declares for its own tensors and that are not true. Runtimes trust them."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx
from onnx import helper

from bisect_nn.core.results import Effect
from bisect_nn.core.store import TENSOR, fetch_tensor
from bisect_nn.graph import walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import SHAPE_OF, showing_shapes
from bisect_nn.onnx_search.diagnose.diagnosis import Diagnosis, Evidence
from bisect_nn.onnx_search.diagnose.optimiser import Origin
from bisect_nn.onnx_search.locate.ledger import Doubt, Ledger, Settled, State
from bisect_nn.onnx_search.probe.noise import is_cured
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.shrink.problem import Problem

TITLE = "The model's own annotations (value_info) are stale"
MENDED_COPY = "without-stale-annotations.onnx"
MOST_NAMED = 5


@dataclass(frozen=True)
class Stale:
    wrong: dict[str, str]  # each tensor whose annotation is false, in graph order, with what is false
    whole: Outcome
    without: Outcome  # of the whole model, less those annotations

    @property
    def sentence(self) -> str:
        named = "; ".join(f"{name!r} {fault}" for name, fault in list(self.wrong.items())[:MOST_NAMED])
        more = f"; and {len(self.wrong) - MOST_NAMED} more" if len(self.wrong) > MOST_NAMED else ""
        return f"The model's own value_info is at fault, and neither backend: {named}{more}."

    def diagnosis(self, graph: Graph, pair: Pair) -> Diagnosis:
        """The diagnosis that blames the annotations. Its case is the whole model, since a slice is annotated anew."""
        places = tuple(dict.fromkeys(graph.describe([graph.producer[name]]) for name in self.wrong))
        gone = "the whole model agrees" if self.without.agrees else "this symptom goes, and the sides differ otherwise"
        effect = Effect(True, f"A runtime trusts these annotations. Without them {gone}.")
        first, recording = graph.producer[next(iter(self.wrong))], pair.believed.unrecorded
        cause = Settled(graph, (first,), places[0], places, self.whole, effect, recording, pair, self.whole)
        original = replace(self.whole, case=self.whole.case.in_memory())
        cure = f"remove these annotations, as in {MENDED_COPY} in the output folder"
        evidence = Evidence(original, pair, origin=Origin("unknown", workaround=cure))
        name = hashlib.sha256(f"stale annotations of {places[0][0].op_type}".encode()).hexdigest()[:16]
        unshrunk = Problem(original, lambda _: [], lambda _: None, 1)
        return Diagnosis(cause, evidence, unshrunk, original.case, None, None, None, (), name, is_final=True)

    def ledger_with(self, causes: Sequence[Settled]) -> Ledger:
        """A ledger with these causes, in place of the search's own, which the annotations misled."""
        ledger = Ledger(causes[-1].graph)
        ledger.symptom, ledger.causes = self.whole, list(causes)
        if self.without.agrees:
            ledger.mark(ledger.graph.operators, State.AGREES)  # the model agrees without its stale annotations
        else:
            ledger.add_doubt(Doubt(f"the sides still differ without these annotations. Search {MENDED_COPY} next"))
        return ledger


def find_stale(whole: Outcome, pair: Pair) -> Stale | None:
    """The annotations that this run contradicts, if the symptom goes with them."""
    graph = whole.case.model.graph
    order = {name: k for k, node in enumerate(graph.node) for name in node.output}
    entries = [e for e in (*graph.value_info, *graph.output) if e.name in order and e.type.HasField("tensor_type")]
    if whole.mismatch is None or whole.mismatch.kind in ("timeout", "nondeterministic") or not entries:
        return None
    bare = _unannotated(whole.case, {entry.name for entry in entries}, {})
    shapes = _true_shapes(bare, {entry.name for entry in entries}, pair)
    if not (wrong := dict(_contradicted(sorted(entries, key=lambda entry: order[entry.name]), bare, shapes))):
        return None
    without = pair.judge(_unannotated(whole.case, wrong, shapes))
    failed = [side for side, result in whole.results.items() if result.failure]
    is_gone = not any(without.results[side].failure for side in failed) if failed else is_cured(without, pair)
    return Stale(wrong, whole, without) if is_gone else None


def _unannotated(case: Case, names: Collection[str], shapes: Mapping[str, list[int]]) -> Case:
    """An output keeps its type, and gets the rank in `shapes`, which ONNX's checker asks for."""
    model = walk.copy_of(case.model)
    walk.refill(model.graph.value_info, [entry for entry in case.model.graph.value_info if entry.name not in names])
    for entry in model.graph.output:
        if entry.name in names:
            dims = [None] * len(shapes[entry.name]) if entry.name in shapes else None
            entry.type.CopyFrom(helper.make_tensor_type_proto(entry.type.tensor_type.elem_type, dims))
    return Case(model, case.feeds, case.folder)


def _contradicted(
    entries: Sequence[onnx.ValueInfoProto], bare: Case, shapes: Mapping[str, list[int]]
) -> Iterator[tuple[str, str]]:
    inferred: dict[str, int] = {}
    with suppress(onnx.shape_inference.InferenceError):
        typed = onnx.shape_inference.infer_shapes(bare.model).graph.value_info
        inferred = {entry.name: entry.type.tensor_type.elem_type for entry in typed}
    sizes = {  # of the named dims
        dim.dim_param: size
        for entry in bare.model.graph.input
        if isinstance(fed := bare.feeds.get(entry.name), TENSOR)
        for dim, size in zip(entry.type.tensor_type.shape.dim, fed.shape, strict=False)
    }
    for entry in entries:
        name, declared = entry.name, entry.type.tensor_type
        if declared.elem_type and inferred.get(name, 0) not in (0, declared.elem_type):
            said, true = (onnx.TensorProto.DataType.Name(t).lower() for t in (declared.elem_type, inferred[name]))
            yield name, f"is declared {said}, and is {true}"
        elif name in shapes and declared.HasField("shape") and not _fits(declared.shape, shapes[name], sizes):
            dims = ", ".join(_dim_text(dim, sizes) for dim in declared.shape.dim)
            yield name, f"is declared [{dims}], and is {shapes[name]}"


def _true_shapes(bare: Case, names: Collection[str], pair: Pair) -> dict[str, list[int]]:
    for spec in pair.believed.specs:
        result = pair.runner.run(spec, showing_shapes(bare, names))
        if not result.failure:
            return {name: fetch_tensor(result.outputs[name + SHAPE_OF]).tolist() for name in names}
    return {}


def _fits(declared: onnx.TensorShapeProto, shape: list[int], sizes: dict[str, int]) -> bool:
    """A name stands for one size throughout a model: an input's, or else the first that it had."""
    return len(declared.dim) == len(shape) and all(
        sizes.setdefault(dim.dim_param, size) == size
        if dim.dim_param
        else not dim.HasField("dim_value") or dim.dim_value in (size, -1)
        for dim, size in zip(declared.dim, shape, strict=True)
    )


def _dim_text(dim: onnx.TensorShapeProto.Dimension, sizes: Mapping[str, int]) -> str:
    if dim.dim_param:
        return f"{dim.dim_param}={sizes[dim.dim_param]}" if dim.dim_param in sizes else dim.dim_param
    return str(dim.dim_value) if dim.HasField("dim_value") else "?"
