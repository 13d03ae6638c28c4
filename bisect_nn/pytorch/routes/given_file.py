"""How a finished file may differ from the module, though no exporter is at fault."""

import math
import re
from collections.abc import Sequence

import numpy as np

from bisect_nn.core.results import Mismatch
from bisect_nn.core.side import Side
from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import Tolerance, compare, is_float
from bisect_nn.core.trace import Op, Trace
from bisect_nn.graph import weights
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.graph_side import GraphSide
from bisect_nn.search.pairing import Gap, GapSearch
from bisect_nn.search.stages import Culprit

HOLDER = "The file holds"
NEW_WEIGHTS = "Load the checkpoint that the file was exported from, or export the module again."
MOST_NAMED = 8
_QUANTISING = re.compile(r"(?i)quantize|integer|qlinear|nbits|^Q[A-Z]")
_AT_A_THRESHOLD = re.compile(r"(clamp\w*|clip|hardtanh|threshold|\w+shrink|softplus|[lg][te])_?")
_PLUMBING = ("Constant", "Identity", "Shape", "Unsqueeze", "Squeeze")


def quantised(gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit | None:
    if any("quant" in (search.a.line(k).op or "") for k in gap.ops_a):
        return None
    halves = [name for k in gap.ops_b for name in search.b.writes[k] if _bits(gap.values.get(name)) == 16]
    is_halved = halves and _bits(search.a.values[gap.right]) > 16
    if not (kinds := [kind for kind in _kinds(gap, search) if _QUANTISING.search(kind)]) and not is_halved:
        return None
    how = f"is quantised ({', '.join(kinds[:MOST_NAMED])})" if kinds else "computes in 16 bits"
    advice = "Give the file from before it was converted. `bisect-nn precision` finds the nodes that need more bits."
    return Culprit.at("weights", search.first_line(gap), f"The file {how}, and the module is not", mismatch, advice)


def other_code(gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit:
    line, kinds = search.first_line(gap), ", ".join(_kinds(gap, search)[:MOST_NAMED])
    advice = "The file was made from other code or settings, or was changed later. Export the module again."
    found = Culprit.at(
        "model",
        line,
        f"The file computes something else where the module has {line.op}",
        mismatch,
        advice,
        is_last=True,
    )
    return found.saying(notes=(f"The file has {kinds} here. A new export of this line is right.",))


def partly_other_weights(a: Trace, b: Side) -> Culprit | None:
    """Finds a table that the file holds too but for some entries, which no input happened to read."""
    if not isinstance(b, GraphSide):
        return None
    for name, label in a.weights.items():
        readers = [a.line(k) for k in a.consumers.get(name, ())]
        line = next((each for each in readers if re.match("embedding|index|gather", each.short_op)), None)
        if not label or line is None or not is_float((own := fetch_tensor(a.values[name])).dtype):
            continue
        held = (each for each in b.graph.initializers.values() if tuple(each.dims) == own.shape)
        arrays = (weights.to_array(each, b.graph.folder) for each in held)
        # Entries that are equal to the last bit show that it is this table, and that nothing was folded into it.
        same = [x for x in arrays if x.dtype == own.dtype and np.any((x == own) & (own % 1 != 0))]
        differences = [compare(label, own, each, Tolerance()) for each in same]
        if same and all(differences) and (difference := differences[0]):
            mismatch = Mismatch(difference.kind, difference=difference)
            title = f"{HOLDER} other weights than the module: some rows of {label}"
            proof = "The inputs that were tried read none of those rows."
            return Culprit.at("weights", line, title, mismatch, NEW_WEIGHTS, proof)
    return None


def has_other_thresholds(a: Trace, b: Side) -> bool:
    """Whether the module clips or tests at a number that the file lacks, or only the file clips at all."""
    if not isinstance(b, GraphSide):
        return False
    ops, nodes = [op for op in a.ops if _AT_A_THRESHOLD.fullmatch(op.where.short_op)], b.graph.nodes
    held = [*_lone_numbers(b.graph).values(), *(each.f for node in nodes for each in node.attribute)]
    clips = sum(node.op_type in ("Clip", "Min", "Max") for node in nodes)
    return clips > len(ops) or not all(np.isclose(held, number).any() for number in _numbers_in(ops))


def ids_of_one_side(a: Trace, b: Side) -> list[int]:
    """The numbers that only the module, or only the file, tests for equality."""
    if not isinstance(b, GraphSide):
        return []
    numbers, own = _lone_numbers(b.graph), _numbers_in([op for op in a.ops if op.where.short_op in ("eq", "ne")])
    held = {
        numbers[name] for node in b.graph.nodes if node.op_type == "Equal" for name in node.input if name in numbers
    }
    return sorted(int(number) for number in own ^ held if number.is_integer() and 1 < number < 2**31)[:MOST_NAMED]


def _numbers_in(ops: Sequence[Op]) -> set[float]:
    return {float(text) for op in ops for text in re.findall(r"(?<![\w.])-?\d[\d.e+-]*", op.statement)}


def _lone_numbers(graph: Graph) -> dict[str, float]:
    constants = {node.output[0]: each.t for node in graph.nodes for each in node.attribute if each.t.data_type}
    tensors = {**graph.initializers, **constants}
    lone = {name: weights.to_array(each, graph.folder) for name, each in tensors.items() if math.prod(each.dims) == 1}
    return {name: float(each.item()) for name, each in lone.items() if each.dtype.kind in "fiu"}


def _kinds(gap: Gap, search: GapSearch) -> list[str]:
    return [kind for kind in dict.fromkeys(search.b.line(k).op or "" for k in gap.ops_b) if kind not in _PLUMBING]


def _bits(value: object) -> int:
    dtype = getattr(value, "dtype", None)
    return 8 * dtype.itemsize if dtype is not None and is_float(dtype) else 0
