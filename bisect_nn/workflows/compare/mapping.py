"""Matches a side's arrays to the model's tensors. Names match whole: Conv_1 is never Conv_12."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bisect_nn.errors import UsageError
from bisect_nn.graph.index import Graph
from bisect_nn.report.sheets import read_rows
from bisect_nn.results import SIDES, Side
from bisect_nn.tensors.compare import is_float, widened
from bisect_nn.tensors.store import TENSOR, Held, fetch_tensor
from bisect_nn.workflows.compare.dumps import Entry
from bisect_nn.workflows.compare.results import Link

# What converters and quantisers add to a name.
_SUFFIX = re.compile(
    r"^layer_norm_|"
    r"(_gelu|_fusion|_fused|_quantized|_quant|_DequantizeLinear_Output|_QuantizeLinear_Input|_cast_to_\w+|:0)$"
)
# A converter folds these into the node before them, which keeps its own name.
_FOLDED = {
    "BatchNormalization",
    "Add",
    "Mul",
    "Relu",
    "Clip",
    "LeakyRelu",
    "PRelu",
    "Sigmoid",
    "Tanh",
    "HardSwish",
    "Elu",
}
_ABSORBING = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Add", "Sub", "Mul", "BatchNormalization"}
_HOW = (
    "by name",
    "by name, with other separators or a suffix",
    "by node",
    "by node, through a suffix",
    "as a node's input",
)


@dataclass(frozen=True)
class Fit:
    layout: str  # "NHWC" for a transposed source
    distance: float  # from the model's own value, to choose between readings


def _kind(dtype: np.dtype) -> str:
    return "float" if is_float(dtype) else "index" if dtype.name in ("int32", "int64") else dtype.name


def _channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [n for n in shape if n != 1]


def fitted(value: Held, expected: Held, layout: str) -> Held:
    if not isinstance(value, TENSOR) or not isinstance(expected, TENSOR):
        return value
    if not layout and (value.shape, value.dtype) == (expected.shape, expected.dtype):
        return value
    array = fetch_tensor(value)
    array = array.transpose(_channels_first(array.ndim)) if layout else array
    return array.reshape(expected.shape).astype(expected.dtype)


def best_fit(value: Held, expected: Held, layout: str | None = None) -> Fit | None:
    """None when the shape or dtype rules it out. Layout tags in dumps are unreliable, so the values decide."""
    if not isinstance(value, TENSOR) or not isinstance(expected, TENSOR):
        return Fit("", 0) if isinstance(value, list) and isinstance(expected, list) else None
    as_bytes = expected.dtype.kind == "b" and value.dtype.itemsize == 1
    if _kind(value.dtype) != _kind(expected.dtype) and not as_bytes:
        return None
    shapes = {"": value.shape}
    if len(value.shape) >= 3 and len(value.shape) == len(expected.shape):
        shapes["NHWC"] = tuple(value.shape[k] for k in _channels_first(len(value.shape)))
    layouts = [name for name, shape in shapes.items() if _without_ones(shape) == _without_ones(expected.shape)]
    fits = [Fit(name, _distance(fitted(value, expected, name), expected)) for name in layouts if layout in (None, name)]
    return min(fits, key=lambda fit: fit.distance, default=None)


def _distance(value: Held, expected: Held) -> float:
    x, y = fetch_tensor(value), fetch_tensor(expected)
    if x.dtype.kind == "O":
        return 0.0
    with np.errstate(all="ignore"):
        x, y = (np.nan_to_num(widened(v), posinf=0, neginf=0) for v in (x, y))
        distance = float(np.abs(x - y).sum(dtype=np.float64) / (np.abs(y).sum(dtype=np.float64) or 1))
    return distance if math.isfinite(distance) else math.inf


def describe(value: Held) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, TENSOR) else "a sequence"


@dataclass(frozen=True)
class _Claim:
    rank: int  # into _HOW; lower is surer
    entry: Entry
    fit: Fit
    through: str = ""

    @property
    def doubt(self) -> tuple[bool, int]:
        return bool(self.through), self.rank


def _file_safe(name: str) -> str:
    return re.sub(r"[/\\:.]", "_", name).lstrip("_")


class Matcher:
    def __init__(self, graph: Graph, expected: Mapping[str, Held], tensors: Sequence[str], side: Side) -> None:
        """`tensors` are those to compare, and `expected` gives their shapes, dtypes and rough values."""
        self.graph, self.expected, self.tensors, self.side = graph, expected, tensors, side
        self._tensors_by: dict[tuple[bool, str], list[str]] = defaultdict(list)
        self._nodes_by: dict[tuple[bool, str], list[int]] = defaultdict(list)
        for name in tensors:
            self._tensors_by[True, name].append(name)
            self._tensors_by[False, _file_safe(name)].append(name)
        for index, node in enumerate(graph.nodes):
            for name in [node.name] if node.name else graph.writes[index][:1]:
                self._nodes_by[True, name].append(index)
                self._nodes_by[False, _file_safe(name)].append(index)

    def match(self, entries: Sequence[Entry], corrections: Mapping[str, tuple[Entry | None, str | None]]) -> list[Link]:
        claims: dict[str, list[_Claim]] = defaultdict(list)
        doubts: dict[str, str] = {}
        misfits: dict[str, str] = {}
        placed = {entry.source for entry, _ in corrections.values() if entry}
        named = {
            name for entry in entries if not entry.is_input for _, names in self._readings(entry) for name in names
        }
        for entry in (entry for entry in entries if entry.source not in placed):
            for rank, names in self._readings(entry):
                found = {name: claim for each in names for name, claim in self._claim(rank, entry, each, named)}
                if len(found) > 1:
                    doubts |= dict.fromkeys(found, f"{entry.source} fits {len(found)} tensors")
                    break
                if found:
                    claims[next(iter(found))] += found.values()
                    break
                misfits |= {
                    n: f"{entry.source} is {describe(entry.value)}, not {describe(self.expected[n])}" for n in names
                }
        links = [
            self._corrected(name, *corrections[name])
            if name in corrections
            else self._link(name, claims[name], doubts, misfits)
            for name in self.tensors
        ]
        used = {link.source for link in links}
        return links + [
            Link(self.side, "", e.source, "unused") for e in entries if e.source not in used and not e.is_input
        ]

    def _readings(self, entry: Entry) -> Iterator[tuple[int, list[str]]]:
        """The tensors that an entry's names may stand for, surest first."""
        for rank, name in ((0, entry.tensor), (2, entry.node or entry.tensor)):
            spellings = [name] if name else []
            while spellings and _SUFFIX.search(spellings[-1]):
                spellings.append(_SUFFIX.sub("", spellings[-1]))
            for k, spelling in enumerate(spellings):
                for key in (True, spelling), (False, _file_safe(spelling)):
                    names = self._tensors_by.get(key, []) if rank == 0 else self._at_nodes(key, entry)
                    if names:
                        yield 4 if entry.is_input else rank + (k > 0 or (rank == 0 and not key[0])), names

    def _at_nodes(self, key: tuple[bool, str], entry: Entry) -> list[str]:
        nodes = (self.graph.nodes[i] for i in self._nodes_by.get(key, ()))
        slots = (node.input if entry.is_input else node.output for node in nodes)
        names = (slot[entry.index] for slot in slots if entry.index < len(slot))
        return list(dict.fromkeys(name for name in names if (True, name) in self._tensors_by))

    def _claim(self, rank: int, entry: Entry, name: str, named: set[str]) -> Iterator[tuple[str, _Claim]]:
        """A node's output may be that of the last op folded into it, which has no entry of its own."""
        chain, maker = [name], self.graph.producer.get(name)
        may_absorb = rank in (1, 2, 3) and maker is not None and self.graph.nodes[maker].op_type in _ABSORBING
        while may_absorb and len(readers := self.graph.consumers.get(chain[-1], [])) == 1:
            reader = self.graph.nodes[readers[0]]
            following = reader.output[0]
            # A quantiser clips early through its range, even when it keeps the Relu.
            is_free = following not in named or (rank == 1 and reader.op_type in ("Relu", "Clip"))
            if reader.op_type not in _FOLDED or not is_free or following not in self.expected:
                break
            chain.append(following)
        fits = [(fit, each) for each in chain if (fit := best_fit(entry.value, self.expected[each]))]
        if fits:
            fit, nearest = min(reversed(fits), key=lambda pair: pair[0].distance)
            yield nearest, _Claim(rank, entry, fit, ", with the ops folded into it" * (nearest != name))

    def _link(self, name: str, claims: list[_Claim], doubts: dict[str, str], misfits: dict[str, str]) -> Link:
        surest = [claim for claim in claims if claim.doubt == min(each.doubt for each in claims)]
        if len(surest) > 1 and not surest[0].entry.is_input:  # several readers of one tensor all hold the same
            return Link(self.side, name, "", "ambiguous", note=" or ".join(claim.entry.source for claim in surest[:4]))
        if surest:
            claim = surest[0]
            return Link(
                self.side, name, claim.entry.source, "matched", claim.fit.layout, _HOW[claim.rank] + claim.through
            )
        if name in doubts:
            return Link(self.side, name, "", "ambiguous", note=doubts[name])
        return Link(self.side, name, "", "unmatched", note=misfits.get(name, ""))

    def _corrected(self, name: str, entry: Entry | None, layout: str | None) -> Link:
        if entry is None:
            return Link(self.side, name, "", "unmatched", note="left blank in the map")
        fit = best_fit(entry.value, self.expected[name], layout)
        if fit is None:
            raise UsageError(
                f"The map gives {name!r} the source {entry.source!r}, which is {describe(entry.value)} and does not "
                f"fit {describe(self.expected[name])}. Correct the source or its layout."
            )
        return Link(self.side, name, entry.source, "matched", fit.layout, "from the map")


def read_corrections(
    path: Path, side: Side, sides: Sequence[Side], tensors: Sequence[str], entries: Sequence[Entry]
) -> dict[str, tuple[Entry | None, str | None]]:
    """The rows of a user's mapping.csv for one of the mapped `sides`: each tensor's source and layout."""
    sources, known = {entry.source: entry for entry in entries}, set(tensors)
    corrections: dict[str, tuple[Entry | None, str | None]] = {}
    for line, row in read_rows(path, ("tensor", "source")):
        tensor, source, layout = row.get("tensor", ""), row.get("source", ""), row.get("layout", "").upper()
        where, own = f"{path}, line {line}:", row.get("side", "").lower() or (sides[0] if len(sides) == 1 else "")
        if not tensor or (own in SIDES and own != side):
            continue
        if own != side:
            raise UsageError(f"{where} the side is {own!r}. Write a or b.")
        tensor, source = _as_spelled(tensor, known), _as_spelled(source, sources)
        if tensor not in known:
            raise UsageError(f"{where} the model has no tensor {tensor!r} to compare. Copy the name from mapping.csv.")
        if source and source not in sources:
            raise UsageError(f"{where} side {side} has no array {source!r}. Copy the name from mapping.csv.")
        if layout not in ("", "NCHW", "NHWC"):
            raise UsageError(f"{where} the layout is {layout!r}. Write NHWC or NCHW, or leave it blank.")
        earlier = corrections.get(tensor, (None, None))[0]
        if source and earlier and earlier.source != source:
            raise UsageError(f"{where} {tensor!r} already has the source {earlier.source!r}. Keep one of the rows.")
        if source or tensor not in corrections:
            corrections[tensor] = sources.get(source), {"": None, "NCHW": ""}.get(layout, layout)
    return corrections


def _as_spelled(name: str, known: Container[str]) -> str:
    """macOS and some editors store an accent apart from its letter."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((spelling for spelling in spellings if spelling in known), name)
