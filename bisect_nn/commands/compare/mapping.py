"""Matches a side's arrays to the model's tensors. Names match whole: Conv_1 is never Conv_12."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_nn.commands.compare.dumps import Entry
from bisect_nn.commands.compare.modules import module_results
from bisect_nn.commands.compare.results import Link
from bisect_nn.core.results import SideName
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.core.tolerance import is_float, widened
from bisect_nn.graph.index import Graph
from bisect_nn.search.twins import CLEARLY, EQUAL, NEAR, LookAlikes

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
    "by module",
)
_BY_MODULE = len(_HOW) - 1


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


def fitted(value: LazyValue, expected: LazyValue, layout: str) -> LazyValue:
    if not isinstance(value, TENSOR) or not isinstance(expected, TENSOR):
        return value
    if not layout and (value.shape, value.dtype) == (expected.shape, expected.dtype):
        return value
    array = fetch_tensor(value)
    array = array.transpose(_channels_first(array.ndim)) if layout else array
    return array.reshape(expected.shape).astype(expected.dtype)


def best_fit(value: LazyValue, expected: LazyValue, layout: str | None = None) -> Fit | None:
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


def _distance(value: LazyValue, expected: LazyValue) -> float:
    x, y = fetch_tensor(value), fetch_tensor(expected)
    if x.dtype.kind == "O":
        return 0.0
    with np.errstate(all="ignore"):
        x, y = (np.nan_to_num(widened(v), posinf=0, neginf=0) for v in (x, y))
        distance = float(np.abs(x - y).sum(dtype=np.float64) / (np.abs(y).sum(dtype=np.float64) or 1))
    return distance if math.isfinite(distance) else math.inf


def describe(value: LazyValue) -> str:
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


def compared_tensors(graph: Graph) -> list[str]:
    return [name for i in graph.operators for name in graph.used_writes(i) if name not in graph.constant]


class Matcher:
    def __init__(self, graph: Graph, expected: Mapping[str, LazyValue], tensors: Sequence[str], side: SideName) -> None:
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

    def match(self, entries: Sequence[Entry], corrections: Mapping[str, Link]) -> list[Link]:
        claims: dict[str, list[_Claim]] = defaultdict(list)
        doubts: dict[str, str] = {}
        misfits: dict[str, str] = {}
        placed, modules = {link.source for link in corrections.values()}, self._modules_among(entries)
        named = {name for entry in entries if not entry.is_input for _, names in self.readings(entry) for name in names}
        for entry in (entry for entry in entries if entry.source not in placed):
            if entry.tensor in modules:
                found = self._module_claims(entry, modules[entry.tensor])
                for name, claim in found.items() if len(found) == 1 else ():
                    claims[name].append(claim)
                continue
            for rank, names in self.readings(entry):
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
        links = [corrections.get(name) or self._link(name, claims[name], doubts, misfits) for name in self.tensors]
        links = self._with_nearer_arrays(links, entries, corrections) if modules else links
        used = {link.source for link in links}
        return links + [
            Link(self.side, "", e.source, "unused") for e in entries if e.source not in used and not e.is_input
        ]

    def _modules_among(self, entries: Sequence[Entry]) -> dict[str, list[str]]:
        """Nothing, unless forward hooks saved these. A module `relu` need not make the tensor `relu`."""
        names, modules = {entry.tensor for entry in entries if entry.node is None}, module_results(self.graph)
        inner = names.intersection(self.tensors) - self.graph.output_names
        return modules if len(names & modules.keys()) > len(inner) else {}

    def _module_claims(self, entry: Entry, results: Sequence[str]) -> dict[str, _Claim]:
        """A module may give several tensors, or be called again. Those about as near as the nearest are left."""
        known = (name for name in results if (True, name) in self._tensors_by)
        fits = {name: fit for name in known if (fit := best_fit(entry.value, self.expected[name], ""))}
        limit = CLEARLY * min((fit.distance for fit in fits.values()), default=0)
        return {name: _Claim(_BY_MODULE, entry, fit) for name, fit in fits.items() if fit.distance <= limit}

    def _with_nearer_arrays(self, links: list[Link], entries: Sequence[Entry], corrected: Container[str]) -> list[Link]:
        """An exporter folds BatchNorm into a Conv, whose node then gives the result of a module that has no node."""
        arrays, used = {entry.source: entry.value for entry in entries}, {link.source for link in links}
        spare = LookAlikes({source: value for source, value in arrays.items() if source not in used})

        def improved(link: Link) -> Link:
            expected = self.expected[link.tensor]
            own = best_fit(arrays[link.source], expected) if link.status == "matched" else None
            for source in spare.of(expected, NEAR if own else EQUAL):
                fit = best_fit(arrays[source], expected, "")
                if fit and source not in used and (own is None or CLEARLY * fit.distance < own.distance):
                    used.add(source)
                    return Link(self.side, link.tensor, source, "matched", note="by its values")
            return link

        return [link if link.tensor in corrected else improved(link) for link in links]

    def readings(self, entry: Entry) -> Iterator[tuple[int, list[str]]]:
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
            yield nearest, _Claim(rank, entry, fit, ", with the ops folded into it" if nearest != name else "")

    def _link(self, name: str, claims: list[_Claim], doubts: dict[str, str], misfits: dict[str, str]) -> Link:
        surest = [claim for claim in claims if claim.doubt == min(each.doubt for each in claims)]
        # Several readers of one tensor all hold the same, and so do a module and its last child.
        if len(surest) > 1 and not surest[0].entry.is_input and surest[0].rank != _BY_MODULE:
            return Link(self.side, name, "", "ambiguous", note=" or ".join(claim.entry.source for claim in surest[:4]))
        if surest:
            claim = min(surest, key=lambda each: each.fit.distance)
            return Link(
                self.side, name, claim.entry.source, "matched", claim.fit.layout, _HOW[claim.rank] + claim.through
            )
        if name in doubts:
            return Link(self.side, name, "", "ambiguous", note=doubts[name])
        return Link(self.side, name, "", "unmatched", note=misfits.get(name, ""))
