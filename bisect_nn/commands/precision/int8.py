"""Mixed int8 models: the choices that there are, and the static QDQ form."""

import hashlib
import math
import shutil
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from bisect_nn.commands.precision.conversion import (
    TOOLS,
    Conversion,
    drop_unused,
    fresh_name,
    names_in,
    original_name,
    rename_reads,
)
from bisect_nn.commands.precision.ranges import Ranges
from bisect_nn.commands.precision.request import CLEARLY_LESS
from bisect_nn.core.scope import Scope, result_of
from bisect_nn.graph import walk, weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph

RANGES = "ranges.json"
WEIGHTED = ("Conv", "ConvTranspose", "Gather", "Gemm", "MatMul")
# Left out, they would cost the op before them half of its range, and its int8 kernel.
_FOLDED = ("Clip", "Relu")
_FLOAT_OUTPUTS = ("Gemm", "MatMul")
_PERCENTILES = 99.999, 99.99


@dataclass(frozen=True)
class Int8Recipe:
    """The choices within int8. The defaults are the quantiser's own."""

    weights_only: bool = False
    per_channel: bool = False
    all_op_types: bool = True
    float_outputs: bool = False  # of MatMul and Gemm
    percentile: float | None = None
    reduce_range: bool = False
    dynamic: bool = False

    @property
    def is_calibrated(self) -> bool:
        return not (self.weights_only or self.dynamic)

    def wider_to_narrower(self) -> Iterator["Int8Recipe"]:
        """Per-channel recipes. Each quantises less than the last, and so runs slower."""
        base = replace(self, per_channel=True, all_op_types=not self.weights_only, float_outputs=False)
        yield base
        if self.is_calibrated:
            yield replace(base, all_op_types=False)
            yield replace(base, all_op_types=False, float_outputs=True)

    def variations(self) -> Iterator[dict[str, Any]]:
        """Single changes to try. 7-bit weights help kernels that saturate, and some backends lack per-channel ones."""
        if self.is_calibrated:
            yield from ({"percentile": percentile} for percentile in (None, *_PERCENTILES))
        if not self.weights_only:
            yield {"reduce_range": not self.reduce_range}
        yield {"per_channel": not self.per_channel}

    def __str__(self) -> str:
        parts = [f"per-{'channel' if self.per_channel else 'tensor'}{' 7-bit' if self.reduce_range else ''} weights"]
        if self.weights_only:
            return f"{parts[0]} only"
        if self.dynamic:
            return f"{parts[0]}, ranges found at run time"
        parts.append("all op types" if self.all_op_types else "ops with weights and MatMuls")
        parts += ["float outputs of MatMul and Gemm"] if self.float_outputs else []
        return ", ".join([*parts, f"{self.percentile}th-percentile ranges" if self.percentile else "min-max ranges"])


def choose_recipe(start: Int8Recipe, error: Callable[[Int8Recipe], float], enough: float | None) -> Int8Recipe:
    """The first recipe whose error is at most `enough`, or else the best. One choice is varied at a time.

    Without `enough` the weak places are known and kept, so `start` gives way only to a better recipe.
    """

    def will_do(recipe: Int8Recipe) -> bool:
        return enough is not None and error(recipe) <= enough

    best = start
    for recipe in start.wider_to_narrower():
        # In doubt, the one that quantises less: it needs fewer nodes kept around a weak place.
        if will_do(recipe) or error(recipe) * (1 if enough is None else CLEARLY_LESS) <= error(best):
            best = recipe
        if will_do(best):
            return best
    for change in best.variations():
        other = replace(best, **change)
        if will_do(other):
            return other
        if error(other) < CLEARLY_LESS * error(best):
            best = other
    return best


class Int8(Conversion):
    recipe: Int8Recipe

    def __init__(self, graph: Graph, ranges: Ranges, recipe: Int8Recipe) -> None:
        super().__init__(graph, ranges.untested)
        self.recipe, self.weights_only, self._ranges = recipe, recipe.weights_only, ranges
        self.calibration = ranges.calibrated(recipe.percentile) if recipe.is_calibrated else {}

    @abstractmethod
    def arguments(self, keep: Collection[str], folder: Path) -> dict[str, Any] | None:
        """The recipe and the keep list, for the runtime's own function. A file that they name goes to `folder`."""

    @abstractmethod
    def quantises(self, node: onnx.NodeProto, tensor: str, role: str) -> bool:
        """Whether the node, if narrow, rounds its input, weight or output to 8 bits. A bias gets 32."""


class StaticInt8(Int8):
    def __init__(self, graph: Graph, ranges: Ranges, recipe: Int8Recipe) -> None:
        super().__init__(graph, ranges, recipe)
        present = {node.op_type for node in graph.nodes}
        chosen = TOOLS.default_int8_op_types() if recipe.all_op_types else {*WEIGHTED, *_FOLDED}
        self._op_types = sorted(present & (set(WEIGHTED) if recipe.weights_only else chosen))
        floats = ranges.weights if recipe.weights_only else ranges.extremes.keys()
        for node in graph.nodes:
            if node.op_type in self._op_types and not floats.isdisjoint(node.input):
                self.offer(node.name, self._fit_range_to_bounds(node) if node.op_type == "Clip" else None)

    def _fit_range_to_bounds(self, clip: onnx.NodeProto) -> str | None:
        """The quantiser deletes a Clip, and leaves its work to the range. Returns why no range can do that work."""
        if any(name and self.graph.literal(name) is None for name in clip.input[1:]):
            return "the quantiser would delete it, and its bounds are no constants"
        literals = (self.graph.literal(name) for name in (*clip.input[1:], "", "")[:2])
        least, most = (
            default if tensor is None else weights.to_array(tensor, self.graph.folder).item()
            for tensor, default in zip(literals, (-math.inf, math.inf), strict=True)
        )
        if not least <= 0 <= most:
            return f"the quantiser would delete it, and an int8 range holds 0, which [{least:g}, {most:g}] does not"
        low, high = self.calibration[clip.output[0]]
        self.calibration[clip.output[0]] = max(low, least), min(high, most)
        return None

    @property
    def _extra_options(self) -> dict[str, Any]:
        if self.recipe.weights_only:
            return {"QuantizeBias": False, "QDQDisableWeightAdjustForInt32Bias": True}
        return {"OpTypesToExcludeOutputQuantization": list(_FLOAT_OUTPUTS)} if self.recipe.float_outputs else {}

    def arguments(self, keep: Collection[str], folder: Path) -> dict[str, Any] | None:
        """None for weights alone, which `quantize_static` cannot quantise."""
        recipe = self.recipe
        if recipe.weights_only or not (ranges := TOOLS.ranges_arguments(self.calibration, folder / RANGES)):
            return None
        return {
            "nodes_to_exclude": list(keep),
            "per_channel": recipe.per_channel,
            "reduce_range": recipe.reduce_range,
            "op_types_to_quantize": self._op_types,
            "extra_options": self._extra_options,
            **ranges,
        }

    def quantises(self, node: onnx.NodeProto, tensor: str, role: str) -> bool:
        if role == "weight":
            return node.op_type not in WEIGHTED or tensor in node.input[:2]
        stays_float = role == "output" and self.recipe.float_outputs and node.op_type in _FLOAT_OUTPUTS
        return not (self.recipe.weights_only or stays_float)

    def convert(self, graph: Graph, keep: Collection[str]) -> Case:
        model = weights.with_weights(graph.model, graph.folder)
        floats = [name for name in (*graph.inputs, *graph.producer) if original_name(name) in self._ranges]
        untyped = [entry for entry in model.graph.output if entry.name in floats and not entry.HasField("type")]
        for entry in untyped:
            entry.type.tensor_type.elem_type = TensorProto.FLOAT
        model.graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in floats)
        ranges = {name: self.calibration.get(original_name(name), (0.0, 0.0)) for name in floats}
        recipe, excluded = self.recipe, [*keep, *self.fixed]
        _shield_captures(model, names_in(graph))
        how = self._op_types, excluded, recipe.per_channel, recipe.reduce_range, self._extra_options
        with Scope() as scope:  # it can take longer than the budget has left
            model = result_of(scope.start(TOOLS.quantised, model, ranges, *how))
        del model.graph.value_info[:]
        walk.set_nodes(model.graph, Graph(model, graph.folder).nodes)  # the quantiser adds its own at the end
        if recipe.weights_only:
            _unquantise_activations(model)
        drop_unused(model)
        folder = self._empty_folder(repr([recipe, sorted(keep), sorted(ranges.items())]))
        return Case(weights.spill(model, folder / "int8.bin"), {}, folder)

    def _empty_folder(self, content: str) -> Path:
        """The same content gets the same name, so that a backend that has compiled it need not do so again."""
        shutil.rmtree(self.graph.folder / "int8", ignore_errors=True)
        folder = self.graph.folder / "int8" / hashlib.sha1(content.encode()).hexdigest()
        folder.mkdir(parents=True)
        return folder


def _shield_captures(model: onnx.ModelProto, taken: set[str]) -> None:
    """The quantiser renames and deletes tensors with no look into bodies, so each body reads through an Identity."""
    nodes = []
    for node in model.graph.node:
        captured = dict.fromkeys(name for body in walk.subgraphs(node) for name in walk.captures(body))
        copies = {name: fresh_name(f"{name}_captured", taken) for name in captured}
        nodes += [helper.make_node("Identity", [name], [copy], copy) for name, copy in copies.items()]
        rename_reads(node, copies)
        nodes.append(node)
    walk.set_nodes(model.graph, nodes)


def _unquantise_activations(model: onnx.ModelProto) -> None:
    """Weights are stored quantised, so every QuantizeLinear is an activation's."""
    nodes, outputs = model.graph.node, {entry.name for entry in model.graph.output}
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    bypass = {}
    for node in nodes:
        if node.op_type == "DequantizeLinear" and node.input[0] in sources:
            source = sources[node.input[0]]
            node.CopyFrom(helper.make_node("Identity", [source], node.output, node.name))
            bypass.update({} if node.output[0] in outputs else {node.output[0]: source})
        else:
            rename_reads(node, bypass)
