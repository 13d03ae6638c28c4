"""The inputs of a module: the dims that are declared dynamic, and the example or the user's files as samples."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from bisect_nn.core.errors import UsageError
from bisect_nn.core.sample import Axis, Dim, Sample
from bisect_nn.core.shapes import ShapesArgument, parse_shapes
from bisect_nn.core.store import Values, tensors_in
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import InputsArgument, resolve_inputs
from bisect_nn.pytorch.messages import Argument, OpenAxis
from bisect_nn.search.resizing import in_shape

OpenAxes = dict[str, list[OpenAxis]]  # of each argument
_LINEAR = re.compile(r"(?:(\d+) ?\* ?)?([^\W\d]\w*)(?: ?([+-]) ?(\d+))?")


def open_axes(arguments: Sequence[Argument], example: Values, in_file: Mapping[str, Sequence[int | str]]) -> OpenAxes:
    """Those that the options declare, also where the file has frozen them, and those that the file leaves open."""
    found = {}
    for argument in arguments:
        rank = len(tensors_in(example[argument.name])[0].shape)
        axes = {axis.position % rank: replace(axis, position=axis.position % rank) for axis in argument.axes}
        for k, dim in enumerate(in_file.get(argument.name, ())):
            own = axes.get(k, OpenAxis(k, ""))
            if isinstance(dim, str):
                axes[k] = replace(own, name=own.name or dim)
            elif not own.name:
                axes.pop(k, None)
        found[argument.name] = [replace(axis, name=axis.name or f"{argument.name}_{k}") for k, axis in axes.items()]
    return found


def dims_among(axes: OpenAxes, sample: Sample) -> list[Dim]:
    """Groups the axes by their names. A name such as 2*half + 1 ties its axis to the dim half."""
    groups: dict[tuple[str, int], dict[Axis, tuple[OpenAxis, int, int]]] = defaultdict(dict)
    for name, axis in ((name, axis) for name, own in axes.items() if name not in sample.pinned for axis in own):
        length, formula = tensors_in(sample.feeds[name])[0].shape[axis.position], _LINEAR.fullmatch(axis.name)
        gain, offset = (int(formula[1] or 1), int(f"{formula[3] or ''}{formula[4] or 0}")) if formula else (1, 0)
        if formula and gain and (length - offset) % gain == 0:
            groups[formula[2], (length - offset) // gain][name, axis.position] = axis, gain, offset
        else:
            groups[axis.name, length][name, axis.position] = axis, 1, 0
    labels = [label for label, _ in groups]
    return [
        Dim(
            label
            if labels.count(label) == 1 and not re.fullmatch(r"s\d+", label)
            else "{}[{}]".format(*next(iter(group))),
            size,
            tuple(place for place, (_, *line) in group.items() if line == [1, 0]),
            max(axis.least for axis, *_ in group.values()),
            min((axis.most for axis, *_ in group.values() if axis.most), default=None),
            {place: (gain, offset) for place, (_, gain, offset) in group.items() if (gain, offset) != (1, 0)},
        )
        for (label, size), group in groups.items()
    ]


def given_samples(
    example: Values,
    namings: Sequence[Mapping[str, str]],
    axes: OpenAxes,
    inputs: InputsArgument,
    shapes: ShapesArgument,
) -> list[Sample]:
    """Reads the user's files, under any one of the `namings` of the arguments. The example fills in the rest."""
    if inputs is None and shapes is None:
        return [Sample(dict(example), "the example")]
    try:
        return _read(example, axes, namings[0], inputs, shapes)
    except UsageError:
        for names in namings[1:]:
            with suppress(UsageError):
                return _read(example, axes, names, inputs, shapes)
        raise


def _read(
    example: Values, axes: OpenAxes, names: Mapping[str, str], inputs: InputsArgument, shapes: ShapesArgument
) -> list[Sample]:
    declared = []
    for own, name in names.items():
        value, is_open = tensors_in(example[own])[0], {axis.position for axis in axes[own]}
        dims = [f"{own}_{k}" if k in is_open else size for k, size in enumerate(value.shape)]
        declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), dims))
    graph, asked = Graph(onnx.ModelProto(graph=helper.make_graph([], "", declared, [])), Path()), parse_shapes(shapes)
    found, pinned = [], frozenset(own for own, name in names.items() if name in asked)
    for sample in resolve_inputs(graph, inputs, shapes, 0):
        missing = sample.recipe.names if sample.recipe else ()
        feeds = {own: example[own] if name in missing else sample.feeds[name] for own, name in names.items()}
        feeds |= {own: in_shape(feeds[own], asked[names[own]]) for own in pinned}
        notes = tuple(note for note in sample.notes if "converted" in note)
        found.append(Sample(feeds, "the example, resized" if inputs is None else sample.source, notes, pinned=pinned))
    return found
