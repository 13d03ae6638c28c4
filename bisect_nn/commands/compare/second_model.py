"""Reads a quantised, fp16 or simplified copy of a model in the terms of the original."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from bisect_nn.commands.compare.dumps import Entry
from bisect_nn.commands.compare.mapping import best_fit
from bisect_nn.commands.compare.results import Link
from bisect_nn.core.errors import Stuck
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Side
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.core.tolerance import Tolerance, is_float, is_uniform
from bisect_nn.core.trace import Trace
from bisect_nn.graph import weights
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.graph_side import GraphSide
from bisect_nn.search.pairing import GapSearch
from bisect_nn.search.twins import EQUAL, NEAR, LookAlikes, clear_pairs, distance

# Multiples of the float32 tolerance, for a copy that is meant to differ: 5e-2 and 5e-3 of the scale.
QUANTISED_FACTOR, HALF_FACTOR = 500, 50
LEAST_WEIGHT_ELEMENTS = 2


def tolerance_factor(original: Graph, copy: Graph) -> float:
    return max(_factors(copy) - _factors(original), default=1)


def _factors(graph: Graph) -> set[float]:
    types = {tensor.data_type for tensor in graph.initializers.values()}
    types |= {a.i for node in graph.nodes for a in node.attribute if a.name == "output_dtype" and a.i}
    factors: set[float] = {QUANTISED_FACTOR} if any("Quantize" in node.op_type for node in graph.nodes) else set()
    for dtype in map(onnx.helper.tensor_dtype_to_np_dtype, types):
        if bits := re.match(r"float8_e\dm([23])", dtype.name):
            factors.add(2.0 ** -int(bits[1]) / 1e-4)  # one step of its largest values
        elif dtype.kind != "b":
            factors.add({1: QUANTISED_FACTOR, 2: HALF_FACTOR}.get(dtype.itemsize, 1))
    return factors


def _holds_codes(dtype: np.dtype) -> bool:
    """Quantised values, which mean nothing without their scale. Floats of 8 bits or fewer are such."""
    return dtype.itemsize <= (1 if is_float(dtype) else 4)


def past_the_names(
    side: GraphSide, expected: Mapping[str, LazyValue], copy: Graph, entries: Sequence[Entry], links: list[Link]
) -> list[Link]:
    """Adds the tensors that the copy has renamed. They are found by their values and their neighbours."""
    graph, named = side.graph, {link.tensor: link.source for link in links if link.status == "matched"}
    if tolerance_factor(graph, copy) > 1 and 2 * len(named) > sum(bool(link.tensor) for link in links):
        return links  # what a quantiser adds is near to the model's tensors, and stands for none of them
    other = copy.as_trace().holding({each.source: each.value for each in entries if each.source not in copy.static})
    alike = LookAlikes(other.values)
    moved = [a for a, b in named.items() if alike.of(expected[a], EQUAL) and b not in alike.of(expected[a], NEAR)]
    if moved[1:]:  # a tool has numbered the tensors anew
        named = {a: b for a, b in named.items() if a in graph.output_names}
    for a, b in zip(graph.outputs, copy.outputs, strict=True) if len(graph.outputs) == len(copy.outputs) else ():
        is_renamed = a not in copy.output_names and b not in graph.output_names
        if is_renamed and b in other.values and best_fit(other.values[b], expected[a], ""):
            named = {ours: theirs for ours, theirs in named.items() if theirs != b} | {a: b}
    ours = graph.as_trace().holding(expected)
    pairs = match_tensors(side, ours, other, named, Tolerance(factor=tolerance_factor(graph, copy)))

    def paired(link: Link) -> Link:
        source = pairs.get(link.tensor, "")
        if source == link.source or link.status == "wrong":
            return link
        if source and best_fit(other.values[source], expected[link.tensor], ""):
            return Link(link.side, link.tensor, source, "matched", note="by its values and its neighbours")
        return Link(link.side, link.tensor, "", "unmatched")

    links = [paired(link) for link in links if link.tensor]
    used = {link.source for link in links}
    return links + [Link("b", "", entry.source, "unused") for entry in entries if entry.source not in used]


def match_tensors(
    side: Side, ours: Trace, theirs: Trace, named: Mapping[str, str], tolerance: Tolerance
) -> dict[str, str]:
    """Adds to `named` the twin in `theirs` of each tensor of `ours`, which is the trace of `side`."""
    ends = {a: b for a, b in named.items() if a in ours.outputs and b in theirs.values}
    ours, theirs = replace(ours, outputs=tuple(ends)), replace(theirs, outputs=tuple(ends.values()))
    search, pairs = GapSearch(theirs, side, Sample({}), tolerance, b=ours), dict(named)
    with suppress(Stuck):
        while search.mismatch() and (gap := search.close_next()):
            if gap.wrong not in pairs and gap.right not in pairs.values():
                # A quantiser does the work of a Relu in the op before it, so the tensor stands for the Relu's.
                same = (name for name in ours.producer if search.twins.get(name) == [gap.right] and name not in pairs)
                pairs[max(same, key=ours.producer.__getitem__, default=gap.wrong)] = gap.right
    values, taken = search.values, set(pairs.values())
    gaps = {
        (a, b): distance(values[a], theirs.values[b])
        for a in ours.producer
        for b in sorted(search.twins.get(a, ()), key=theirs.producer.__getitem__)
        if a not in pairs and b not in taken and not is_uniform(values[a]) and best_fit(theirs.values[b], values[a], "")
    }
    return pairs | clear_pairs(gaps, NEAR)


class SecondModel:
    def __init__(self, graph: Graph, values: Mapping[str, LazyValue]) -> None:
        self.graph, self.values = graph, values

    def value(self, name: str) -> LazyValue:
        literal = self.graph.literal(name)
        return self.values.get(name) if literal is None else weights.to_array(literal, self.graph.folder)

    def entries(self) -> list[Entry]:
        """Each activation, dequantised."""
        found = []
        for index in self.graph.operators:
            node = self.graph.nodes[index]
            for slot, name in enumerate(node.output):
                if name in self.values and name not in self.graph.constant and not self._is_mid_requantisation(name):
                    found.append(Entry(name, self.as_float(name), name, node.name or None, slot))
        return found

    def _readers(self, name: str) -> list[onnx.NodeProto]:
        return [self.graph.nodes[i] for i in self.graph.consumers.get(name, ())]

    def _is_mid_requantisation(self, name: str) -> bool:
        """The tensors that a quantiser adds, which stand for the one that went in."""
        return name.endswith(("_QuantizeLinear_Output", "_QuantizeLinear_Input", "_DequantizeLinear_Output"))

    def _codes_of(self, name: str) -> str | None:
        """The tensor that the copy rounds this one to, if nothing else reads it."""
        readers = self._readers(name)
        is_rounded = readers and all(reader.op_type == "QuantizeLinear" for reader in readers)
        return readers[0].output[0] if is_rounded and name not in self.graph.output_names else None

    def is_rounded_later(self, name: str) -> bool:
        """Float8 is symmetric, so its range never stands in for a Relu, and the tensor is compared as it is made."""
        codes = self.values.get(self._codes_of(name) or "")
        return isinstance(codes, TENSOR) and is_float(codes.dtype) and name not in self.graph.constant

    def as_float(self, name: str) -> LazyValue:
        # A quantiser drops a Relu and lets the range do the clipping, so only the rounded value is right.
        name = name if self.is_rounded_later(name) else self._codes_of(name) or name
        value = self.value(name)
        if not isinstance(value, TENSOR) or not _holds_codes(value.dtype):
            return value
        return next(self._dequantised(name, fetch_tensor(value)), value)

    def _dequantised(self, name: str, codes: np.ndarray) -> Iterator[LazyValue]:
        for reader in self._readers(name):
            slot = list(reader.input).index(name) if name in reader.input else len(reader.input)
            if reader.op_type == "DequantizeLinear" and slot == 0 and reader.output[0] in self.values:
                yield self.values[reader.output[0]]
            elif reader.op_type.startswith(("QLinear", "QGemm")) and slot + 2 < len(reader.input):
                yield from self._scaled(codes, reader.input[slot + 1], reader.input[slot + 2], "Conv" in reader.op_type)
            elif reader.op_type in ("MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"):
                yield from self._scaled(codes, *self._named_parameters(name), True)
        yield from self._scaled(codes, *self._named_parameters(name), codes.ndim > 2)

    def _named_parameters(self, name: str) -> tuple[str, str]:
        """MatMulInteger and its like take no scale, so only the quantiser's naming links one."""
        stem = name.removesuffix("_quantized")
        return f"{stem}_scale", f"{stem}_zero_point"

    def _scaled(self, codes: np.ndarray, scale: str, zero: str, along_first: bool) -> Iterator[np.ndarray]:
        parameters = [self.value(scale), self.value(zero)]
        if all(isinstance(p, TENSOR) for p in parameters) and is_float(fetch_tensor(parameters[0]).dtype):
            step, offset = (fetch_tensor(p).astype(np.float32) for p in parameters)
            shape = [-1, *[1] * (codes.ndim - 1)] if along_first else [-1]
            if step.size == 1 or (codes.ndim and step.size == codes.shape[0 if along_first else -1]):
                yield ((codes.astype(np.float32) - offset.reshape(shape)) * step.reshape(shape)).reshape(codes.shape)

    def weight_pairs(self, original: Graph, sources: Mapping[str, str]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Each float weight of the original with the copy's. `sources` maps activations to the copy's names."""
        nodes_by_name = {node.name: node for node in self.graph.nodes if node.name}
        for name, tensor in original.initializers.items():
            own = weights.to_array(tensor, original.folder)
            if not is_float(own.dtype) or own.size < LEAST_WEIGHT_ELEMENTS:
                continue
            names = []
            for reader in (original.nodes[i] for i in original.consumers.get(name, ())):
                maker = self.graph.producer.get(sources.get(reader.output[0], ""))
                twin = nodes_by_name.get(reader.name) if maker is None else self.graph.nodes[maker]
                if twin is not None and twin.op_type == reader.op_type:
                    names += [theirs for ours, theirs in zip(reader.input, twin.input, strict=False) if ours == name]
            for candidate in (n for n in (*names, f"{name}_quantized", name) if n in self.graph.constant):
                value = self.as_float(candidate)
                if isinstance(value, TENSOR) and is_float(value.dtype) and value.shape == own.shape:
                    yield name, own, fetch_tensor(value).astype(own.dtype)
                    break
