"""The calls that export a module just as the user does, and that run what the exporter captured."""

import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import compress, dropwhile
from pathlib import Path
from traceback import StackSummary
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils import _pytree as pytree

from bisect_nn.backends.onnxscript.rewriter import REWRITER, leaving_out
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import CodeLine, Failure
from bisect_nn.core.side import Results
from bisect_nn.core.store import Values, fetch_tensor
from bisect_nn.core.trace import Trace
from bisect_nn.core.watch import Bound
from bisect_nn.pytorch.hosted import captured
from bisect_nn.pytorch.hosted.arrays import to_array, to_tensor
from bisect_nn.pytorch.hosted.assumed import bounds_of, noting_fixed_sizes, noting_warnings
from bisect_nn.pytorch.hosted.decompositions import decomposing, table_for
from bisect_nn.pytorch.hosted.example import Example
from bisect_nn.pytorch.hosted.lines import failure_of, is_users
from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.messages import OWN_OPTIONS, Exported, Feeds, Subject

# For each input that the file may have: the number of an argument, or the value of a plain number in the example.
Inputs = list[int | np.ndarray]
_translations: dict[str, Any] = {}


@dataclass
class Capture:
    """What an export of one subject has left behind."""

    read: Callable[[], captured.Captured] | None = None
    fixed_sizes: list[tuple[int, CodeLine]] = field(default_factory=list)  # left open at first, and fixed by this line
    program: torch.export.ExportedProgram | None = None


def to_onnx(loaded: Loaded, subject: Subject) -> Exported | Failure:
    file, capture = Path(tempfile.mkdtemp(dir=loaded.scratch), "model.onnx"), loaded.kept("capture", subject, Capture)
    try:
        with (
            loaded.using(subject) as example,
            noting_fixed_sizes(loaded.names, example.options["dynamo"]) as capture.fixed_sizes,
            noting_warnings() as warned,
        ):
            read, inputs, capture.program = _export(example, file)
    except ModuleNotFoundError as error:
        raise UsageError(f"The exporter needs {error.name}. Install it beside PyTorch.") from None
    except Exception as error:
        traceback.print_exc()
        return failure_of(error, "export", loaded.names)
    capture.read = cache(read)
    return Exported(
        file, tuple(k if isinstance(k, int) else loaded.write([("", k)])[""] for k in inputs), frozenset(warned)
    )


def to_program(loaded: Loaded, subject: Subject) -> Failure | None:
    """Captures the module for a compiler that takes PyTorch's own program."""
    capture = loaded.kept("capture", subject, Capture)
    try:
        if capture.program is None:
            with loaded.using(subject) as example, noting_fixed_sizes(loaded.names) as capture.fixed_sizes:
                capture.program = _program_of(example)
            capture.read = cache(partial(captured.of_exported_program, capture.program))
    except Exception as error:
        traceback.print_exc()
        return failure_of(error, "export", loaded.names)
    return None


def fixed_sizes(loaded: Loaded, subject: Subject) -> list[tuple[int, CodeLine]]:
    return loaded.kept("capture", subject, Capture).fixed_sizes


def bounds(loaded: Loaded, subject: Subject, names: Sequence[str]) -> list[Bound] | None:
    """`names` are those of the module's inputs. Tracing says nothing of sizes."""
    program = loaded.kept("capture", subject, Capture).program
    return program and bounds_of(program, names)


def captured_trace(loaded: Loaded, subject: Subject) -> Trace | Failure:
    """Lists the operations of what the exporter captured."""
    try:
        return _captured(loaded, subject).trace
    except Exception as error:
        return failure_of(error, "export")


def run_captured(loaded: Loaded, subject: Subject, feeds: Feeds, put: Values, wanted: Sequence[str]) -> Results:
    program, tensors = _captured(loaded, subject), {name: to_tensor(fetch_tensor(value)) for name, value in put.items()}
    with loaded.using(subject) as example, torch.no_grad():
        return loaded.results(program.run(example.tensors_from(feeds.values), tensors, wanted), "run")


def optimiser_rules(_: Loaded) -> list[str]:
    return REWRITER.passes()


def optimise(loaded: Loaded, file: Path, without: Sequence[str]) -> Path | Failure:
    """Optimises a file as the exporter does, less these rules."""
    import onnx_ir

    program, optimised = (
        torch.onnx.ONNXProgram(onnx_ir.load(file), None),
        Path(tempfile.mkdtemp(dir=loaded.scratch), file.name),
    )
    try:
        with leaving_out(without):
            program.optimize()
    except Exception as error:
        return failure_of(error, "export")
    program.save(optimised, external_data=True)
    return optimised


def decomposes(_: Loaded, name: str) -> bool:
    return bool(table_for([name]))


def _captured(loaded: Loaded, subject: Subject) -> captured.Captured:
    capture = loaded.kept("capture", subject, Capture)
    if capture.read is None and isinstance(failed := to_onnx(loaded, subject), Failure):
        raise RuntimeError(failed.message)
    assert capture.read is not None
    return capture.read()


def _export(example: Example, file: Path) -> tuple[Callable[[], captured.Captured], Inputs, Any]:
    """The exporter gets the user's own objects: it goes by their identity, their strides and their order."""
    options = dict(example.options)
    if options["dynamo"]:
        _forget_earlier_exports()
    for name, axes in (options.get("dynamic_axes") or {}).items():
        if isinstance(axes, dict) and any(isinstance(k, str) for k in axes):  # they came as JSON
            options["dynamic_axes"] = options["dynamic_axes"] | {name: {int(k): label for k, label in axes.items()}}
    is_stock = not options.get("custom_translation_table")
    rules, operators = (options.pop(key, ()) for key in OWN_OPTIONS)
    with (
        _keeping_traces() as traces,
        _noting_kept_inputs() as kept,
        _tracing_into_helpers() if options["dynamo"] else nullcontext(),
        reusing_translations(options["dynamo"] and is_stock),
        leaving_out(rules) if rules else nullcontext(),
        decomposing(operators) if operators else nullcontext(),
    ):
        numbers, leaves = defaultdict(list), pytree.tree_leaves((example.args, example.kwargs))
        for k, tensor in enumerate(example.tensors):
            numbers[id(tensor)].append(k)
        program = torch.onnx.export(*example.exported, str(file), **options)
    if program is not None:
        exported = program.exported_program
        return partial(captured.of_exported_program, exported), _inputs_of(program, leaves), exported
    if not traces:  # a ScriptModule is not traced
        return _nothing_captured, list(range(len(example.tensors))), None
    graph, flat = traces[0]
    sources: Inputs = [numbers[id(tensor)].pop(0) if numbers[id(tensor)] else to_array(tensor) for tensor in flat]
    positions = [at for _, at in sorted((k, at) for at, k in enumerate(sources) if isinstance(k, int))]
    state = list(torch.jit._unique_state_dict(example.module).values())
    read = list(compress(sources, kept))
    return partial(captured.of_trace, graph, [*flat, *state], positions), read, None


def _forget_earlier_exports() -> None:
    """An operator remembers which kernel an export chose. So only a first export keeps an LSTM's length open."""
    for operator in torch._ops.get_cached_ops():
        operator._dispatch_cache.clear()


def _inputs_of(program: Any, leaves: Sequence[Any]) -> Inputs:
    """An int that is declared dynamic becomes an input too."""
    specs = program.exported_program.graph_signature.input_specs
    kinds = [type(spec.arg).__name__ for spec in specs if spec.kind.name == "USER_INPUT"]
    numbers = iter(range(len(kinds)))
    return [
        next(numbers) if isinstance(leaf, torch.Tensor) else np.array(leaf)
        for leaf, kind in zip(leaves, kinds, strict=False)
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


@contextmanager
def _noting_kept_inputs() -> Iterator[list[bool]]:
    """The older exporter drops the inputs that nothing reads, and does not say which."""
    kept, first = list[bool](), list[int]()
    translate, drop = torch._C._jit_pass_onnx, torch._C._jit_pass_onnx_eliminate_unused_items

    def translating(*arguments: Any) -> torch.Graph:
        graph = translate(*arguments)
        first[:] = (value.unique() for value in graph.inputs())
        return graph

    def dropping(graph: torch.Graph, *rest: Any) -> Any:
        result = drop(graph, *rest)
        kept[:] = map({value.unique() for value in graph.inputs()}.__contains__, first)
        return result

    with patch.multiple(torch._C, _jit_pass_onnx=translating, _jit_pass_onnx_eliminate_unused_items=dropping):
        yield kept


def _tracing_into_helpers() -> AbstractContextManager[object]:
    """A node's stack trace has only the frames named `forward`. An eager run has the line in the function they call."""

    def with_the_users(_tracer: Any, frames: StackSummary) -> StackSummary:
        inside = dropwhile(lambda frame: frame.name != "forward", frames)
        return StackSummary.from_list([each for each in inside if each.name == "forward" or is_users(each.filename)])

    return patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", with_the_users, create=True)


@contextmanager
def reusing_translations(is_wanted: bool = True) -> Iterator[None]:
    """Builds the table of translations only once. That is two thirds of the time of a small export."""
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


def _program_of(example: Example) -> torch.export.ExportedProgram:
    """Of the options only the dynamic dims concern it."""
    if isinstance(example.exported[0], torch.export.ExportedProgram):
        return example.exported[0]
    axes, shapes = [argument.axes for argument in example.arguments()], example.options.get("dynamic_shapes")
    if any(axes) and (shapes is None or any(isinstance(leaf, str) for leaf in pytree.tree_leaves(shapes))):
        shapes = torch.export.ShapesCollection()
        for tensor, own in zip(example.tensors, axes, strict=True):
            shapes[tensor] = {axis.position: torch.export.Dim.DYNAMIC for axis in own}
    with _tracing_into_helpers():
        return torch.export.export(example.module, example.args, example.kwargs, dynamic_shapes=shapes)
