"""The inputs to run: the example or the user's files, and then other sizes of the dims that are declared dynamic."""

import ast
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from bisect_nn.core.errors import UsageError
from bisect_nn.core.shapes import ShapesArgument, parse_shapes
from bisect_nn.core.store import LazyValue, fetch_tensor, tensors_in
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import InputsArgument, resolve_inputs
from bisect_nn.pytorch.flow import Argument, Axis
from bisect_nn.pytorch.programs import Values
from bisect_nn.pytorch.routes import OnnxRoute, Route

# No size is tried that would make an input this many times as large as the example's, or than a small one.
MOST_GROWTH, SMALL = 8, 1 << 16
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


@dataclass(frozen=True)
class ModuleInputs:
    feeds: dict[str, LazyValue]  # for each tensor of the example, in order
    source: str
    notes: tuple[str, ...] = ()
    dims: dict[str, int] = field(default_factory=dict)  # empty for inputs that the user gave
    is_made_up: bool = False  # its values are not the user's

    def size(self, name: str, axis: int) -> int:
        return tensors_in(self.feeds[name])[0].shape[axis]


def dynamic_axes(arguments: Sequence[Argument], example: Values, route: Route | None) -> dict[str, list[Axis]]:
    """Those that the options declare, also where the file has frozen them, and those that the file leaves open."""
    found = {}
    for argument in arguments:
        rank, dims = fetch_tensor(example[argument.name]).ndim, route and route.declared_dims(argument.name)
        axes = {axis.position % rank: axis for axis in argument.axes}
        for k, dim in enumerate(dims or ()):
            own = axes.get(k, Axis(k, ""))
            if isinstance(dim, str):
                axes[k] = Axis(k, own.name or dim, own.least, own.most)
            elif not own.name:
                axes.pop(k, None)
        found[argument.name] = [Axis(k, a.name or f"{argument.name}_{k}", a.least, a.most) for k, a in axes.items()]
    return found


def names_of(arguments: Sequence[Argument], route: Route) -> dict[str, str]:
    """The argument that each name stands for: the module's, that of the options, or the ONNX file's."""
    names = {alias: each.name for each in arguments for alias in (*each.aliases, each.name)}
    return names | (route.arguments if isinstance(route, OnnxRoute) else {})


def given_inputs(
    example: Values,
    arguments: Sequence[Argument],
    axes: Mapping[str, Sequence[Axis]],
    route: Route,
    inputs: InputsArgument,
    shapes: ShapesArgument,
) -> list[ModuleInputs]:
    """Files may use the module's names or the ONNX file's. What they leave out comes from the example."""
    if inputs is None and shapes is None:
        return [ModuleInputs(dict(example), "the example")]
    own = {name: name for name in example}
    in_file = {argument: name for name, argument in route.arguments.items()} if isinstance(route, OnnxRoute) else {}
    in_module = {each.name: each.aliases[0] for each in arguments}
    try:
        return _read(example, axes, own, inputs, shapes)
    except UsageError:
        for names in own | in_file, in_module:
            with suppress(UsageError):
                return _read(example, axes, names, inputs, shapes)
        raise


def _read(
    example: Values,
    axes: Mapping[str, Sequence[Axis]],
    names: Mapping[str, str],
    inputs: InputsArgument,
    shapes: ShapesArgument,
) -> list[ModuleInputs]:
    declared = []
    for own, name in names.items():
        value, is_open = fetch_tensor(example[own]), {axis.position for axis in axes[own]}
        dims = [f"{own}_{k}" if k in is_open else size for k, size in enumerate(value.shape)]
        declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), dims))
    graph, asked = Graph(onnx.ModelProto(graph=helper.make_graph([], "", declared, [])), Path()), parse_shapes(shapes)
    found = []
    for sample in resolve_inputs(graph, inputs, shapes, 0):
        missing = sample.recipe.names if sample.recipe else ()
        feeds = {own: example[own] if name in missing else sample.feeds[name] for own, name in names.items()}
        feeds |= {own: resized(feeds[own], asked[name]) for own, name in names.items() if name in asked}
        notes = tuple(note for note in sample.notes if "converted" in note)
        found.append(ModuleInputs(feeds, "the example, resized" if inputs is None else sample.source, notes))
    return found


def resized(value: LazyValue, shape: Sequence[int]) -> np.ndarray:
    """Cropped or repeated, so that token ids and masks stay valid."""
    array = fetch_tensor(value)
    if not array.size:
        return np.zeros(shape, array.dtype)
    return (
        array[np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape, strict=True)))] if shape else array
    )


def other_sizes(base: ModuleInputs, axes: Mapping[str, Sequence[Axis]]) -> Iterator[ModuleInputs]:
    """Proposals, the most awkward first. Only the module can tell which it takes."""
    shapes = {name: fetch_tensor(value).shape for name, value in base.feeds.items()}
    listed = [(name, axis) for name, own in axes.items() for axis in own]
    plain = {axis.name: shapes[name][axis.position] for name, axis in listed if axis.name.isidentifier()}
    free = {axis.name: shapes[name][axis.position] for name, axis in listed if _evaluated(axis.name, plain) is None}
    sizes, seen = plain | free, [shapes]
    for proposal in _proposals(sizes):
        for _, axis in listed:
            if axis.name in proposal:
                proposal[axis.name] = min(
                    max(proposal[axis.name], axis.least), axis.most or proposal[axis.name] + axis.least
                )
        new = {name: list(shape) for name, shape in shapes.items()}
        for name, axis in listed:
            new[name][axis.position] = proposal.get(axis.name) or _evaluated(axis.name, proposal) or 0
        whole = {name: tuple(shape) for name, shape in new.items()}
        is_valid = all(axis.least <= new[name][axis.position] <= (axis.most or np.inf) for name, axis in listed)
        is_small = all(np.prod(new[name]) <= max(SMALL, MOST_GROWTH * np.prod(shapes[name])) for name in new)
        if is_valid and is_small and whole not in seen:
            seen.append(whole)
            feeds: dict[str, LazyValue] = {name: resized(value, whole[name]) for name, value in base.feeds.items()}
            yield ModuleInputs(feeds, f"{base.source}, resized", dims=proposal)


def _proposals(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    names = list(sizes)
    yield {name: size + 1 + 2 * k for k, (name, size) in enumerate(sizes.items())}
    yield {name: 1 if k == 0 else max(2, size // 2) for k, (name, size) in enumerate(sizes.items())}
    yield {name: 2 * size for name, size in sizes.items()}  # which keeps sums, and what is divisible
    for name in names:
        yield {**sizes, name: sizes[name] + 3}
        yield {**sizes, name: 2 * sizes[name]}
    # Dims that must stay equal, or a length and a total that holds it, may have been given names of their own.
    for size in dict.fromkeys(sizes.values()):
        yield {name: own + 3 * (own == size) for name, own in sizes.items()}
    for k, name in enumerate(names):
        for other in names[k + 1 :]:
            yield {**sizes, name: sizes[name] + 3, other: sizes[other] + 3}


def _evaluated(formula: str, sizes: Mapping[str, int]) -> int | None:
    """None unless it is arithmetic on these sizes."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return sizes[node.id] if isinstance(node, ast.Name) else int(ast.literal_eval(node))

    try:
        return value(ast.parse(formula, mode="eval").body)
    except (SyntaxError, LookupError, ValueError, TypeError, ZeroDivisionError, RecursionError):
        return None
