"""Exports a module just as the user does, and keeps what the exporter captured."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import dropwhile
from pathlib import Path
from traceback import StackSummary
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils import _pytree as pytree

from bisect_nn.backends.onnxscript.rewriter import leaving_out
from bisect_nn.core.results import PyTorchLine
from bisect_nn.pytorch.flow import OWN_OPTIONS
from bisect_nn.pytorch.hosted import captured
from bisect_nn.pytorch.hosted.arrays import to_array
from bisect_nn.pytorch.hosted.decompositions import decomposing
from bisect_nn.pytorch.hosted.example import Example
from bisect_nn.pytorch.hosted.lines import is_users, line_of_stack

# For each input that the file may have: the number of an argument, or the value of a plain number in the example.
Inputs = list[int | np.ndarray]
_translations: dict[str, Any] = {}


def to_onnx(example: Example, file: Path, **changes: Any) -> tuple[Callable[[], captured.Captured], Inputs]:
    args, kwargs = example.copied()
    options = example.options | changes
    is_stock = not options.get("custom_translation_table")
    rules, operators = (options.pop(key, ()) for key in OWN_OPTIONS)
    with (
        example.left_as_it_is(),
        _keeping_traces() as traces,
        _tracing_into_helpers() if options["dynamo"] else nullcontext(),
        reusing_translations(options["dynamo"] and is_stock),
        leaving_out(rules) if rules else nullcontext(),
        decomposing(operators) if operators else nullcontext(),
    ):
        program = torch.onnx.export(example.module, args, str(file), kwargs=kwargs, **options)
    if program is not None:
        return partial(captured.of_exported_program, program.exported_program), _inputs_of(program, (args, kwargs))
    if not traces:  # a ScriptModule is not traced
        return _nothing_captured, list(range(len(example.tensors)))
    graph, flat = traces[0]
    own = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    numbers = {id(tensor): k for k, tensor in enumerate(own)}
    positions = [k for k, tensor in enumerate(flat) if id(tensor) in numbers]
    state = list(torch.jit._unique_state_dict(example.module).values())
    read = [tensor for tensor, value in zip(flat, graph.inputs(), strict=False) if value.uses()]
    inputs: Inputs = [numbers[id(tensor)] if id(tensor) in numbers else to_array(tensor) for tensor in read]
    return partial(captured.of_trace, graph, [*flat, *state], positions), inputs


def _inputs_of(program: Any, arguments: Any) -> Inputs:
    """An int that is declared dynamic becomes an input too."""
    specs = program.exported_program.graph_signature.input_specs
    kinds = [type(spec.arg).__name__ for spec in specs if spec.kind.name == "USER_INPUT"]
    numbers = iter(range(len(kinds)))
    return [
        next(numbers) if isinstance(leaf, torch.Tensor) else np.array(leaf)
        for leaf, kind in zip(pytree.tree_leaves(arguments), kinds, strict=False)
        if kind != "ConstantArgument"
    ]


def _nothing_captured() -> captured.Captured:
    raise NotImplementedError("a ScriptModule is exported without tracing")


@contextmanager
def _keeping_traces() -> Iterator[list[tuple[torch.Graph, list[torch.Tensor]]]]:
    """The older exporter rewrites its trace in place, and hands out none."""
    traces = []
    trace = torch.jit._get_trace_graph

    def keeping(module: Any, args: Any, *rest: Any, **options: Any) -> Any:
        result = trace(module, args, *rest, **options)
        traces.append((result[0].copy(), torch.jit._flatten(args)[0]))
        return result

    with patch.object(torch.jit, "_get_trace_graph", keeping):
        yield traces


def _tracing_into_helpers() -> AbstractContextManager[object]:
    """A node's stack trace has only the frames named `forward`. An eager run has the line in the function they call."""

    def with_the_users(_tracer: Any, frames: StackSummary) -> StackSummary:
        inside = dropwhile(lambda frame: frame.name != "forward", frames)
        return StackSummary.from_list([each for each in inside if each.name == "forward" or is_users(each.filename)])

    return patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", with_the_users, create=True)


@contextmanager
def noting_fixed_sizes(names: Mapping[int, str], is_symbolic: bool = True) -> Iterator[list[tuple[int, PyTorchLine]]]:
    """`names` has the name of each module under its `id`. Tracing has no symbolic sizes, and so notes nothing."""
    fixed: list[tuple[int, PyTorchLine]] = []
    if not is_symbolic:
        yield fixed
        return
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    set_replacement = ShapeEnv._set_replacement

    def noting(shapes: Any, symbol: Any, value: Any, *rest: Any, **options: Any) -> Any:
        if value.is_Integer and (line := line_of_stack(sys._getframe(), None, names)).line:
            fixed.append((int(value), line))
        return set_replacement(shapes, symbol, value, *rest, **options)

    with patch.object(ShapeEnv, "_set_replacement", noting):
        yield fixed


@contextmanager
def reusing_translations(is_wanted: bool = True) -> Iterator[None]:
    """Building the table of translations is two thirds of the time of a small export."""
    if not is_wanted:
        yield
        return
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    build = ONNXRegistry.from_torchlib

    def built_once(**options: Any) -> Any:
        key = repr(options)
        return _translations.get(key) or _translations.setdefault(key, build(**options))

    with patch.object(ONNXRegistry, "from_torchlib", staticmethod(built_once)):
        yield


def to_program(example: Example) -> torch.export.ExportedProgram:
    """For a compiler that takes PyTorch's own program. Of the options only the dynamic dims concern it."""
    args, kwargs = example.copied()
    axes = [argument.axes for argument in example.arguments()]
    shapes = example.options.get("dynamic_shapes")
    if any(axes) and (shapes is None or any(isinstance(leaf, str) for leaf in pytree.tree_leaves(shapes))):
        shapes = torch.export.ShapesCollection()
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        for tensor, own in zip(tensors, axes, strict=True):
            shapes[tensor] = {axis.position: torch.export.Dim.DYNAMIC for axis in own}
    with example.left_as_it_is(), _tracing_into_helpers():
        return torch.export.export(example.module, args, kwargs, dynamic_shapes=shapes)
