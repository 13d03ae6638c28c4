"""The calls that run the module: plainly, recorded, or with some of its results changed."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from bisect_nn.core import store
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import Failure
from bisect_nn.core.side import Outputs
from bisect_nn.core.store import Values
from bisect_nn.core.trace import Trace
from bisect_nn.core.watch import Forced, WatchedRun
from bisect_nn.pytorch.hosted.arrays import tensors_of, to_array, to_tensor_like
from bisect_nn.pytorch.hosted.eager import WITH_A_FAST_PATH, as_exporters_see_it
from bisect_nn.pytorch.hosted.example import users_errors
from bisect_nn.pytorch.hosted.exporting import reusing_translations
from bisect_nn.pytorch.hosted.lines import failure_of, is_raised_on_purpose
from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.hosted.recorder import Alter, Recorder, rounding_differently
from bisect_nn.pytorch.hosted.state import Snapshot
from bisect_nn.pytorch.hosted.watching import Watcher, forcing
from bisect_nn.pytorch.messages import FOR_EXCERPTS, Description, Feeds, Subject
from bisect_nn.pytorch.script import Ran, run_here


def describe(loaded: Loaded) -> Description:
    example, versions = loaded.example, [torch.__version__]
    with contextlib.suppress(PackageNotFoundError):
        versions += [f"onnxscript {version('onnxscript')}"] if example.options["dynamo"] else []
    arguments = tuple(example.arguments())
    if len(names := [argument.name for argument in arguments]) > len(set(names)):
        raise UsageError(f"Two inputs share a name, among {names}. Give other input_names in the options.")
    return Description(
        type(example.module).__name__,
        ", ".join(versions),
        arguments,
        loaded.write(zip(names, example.tensors, strict=True)),
        {key: example.options[key] for key in FOR_EXCERPTS if key in example.options},
        tuple(example.options.get("output_names") or ()),
        any(module.training for module in example.module.modules() if not isinstance(module, torch.fx.GraphModule)),
        sum(weight.numel() for weight in example.module.parameters()),
        example.options.get("dynamic_shapes") is not None,
        next((name for name, each in example.module.named_modules() if isinstance(each, WITH_A_FAST_PATH)), None),
    )


def outputs(
    loaded: Loaded, subject: Subject, feeds: Feeds, must_work: bool = False, in_float64: bool = False
) -> Outputs | Failure:
    """Runs the module. With `must_work`, an error is the user's, and ends the search."""
    try:
        errors = users_errors("The module raises an error on these inputs") if must_work else contextlib.nullcontext()
        with errors, _ready(loaded, subject, feeds, in_float64) as (_, _, call):
            return loaded.write((f"output {k}", each) for k, each in enumerate(tensors_of(call())))
    except (UsageError, OSError):
        raise
    except Exception as error:
        return failure_of(error, "run", loaded.names)


def trace(loaded: Loaded, subject: Subject, feeds: Feeds) -> Trace | Failure:
    return _recorded(loaded, subject, feeds)


def disturbed(loaded: Loaded, subject: Subject, feeds: Feeds, seed: int) -> Trace | Failure:
    return _recorded(loaded, subject, feeds, rounding_differently(seed))


def rerun(loaded: Loaded, subject: Subject, feeds: Feeds, put: Values, wanted: list[str]) -> Trace | Failure:
    """Records the run again, with the results in `put` replaced."""

    def alter(name: str, tensor: torch.Tensor, _op: str) -> torch.Tensor:
        return to_tensor_like(store.fetch_tensor(put[name]), tensor) if name in put else tensor

    found = _recorded(loaded, subject, feeds, alter, set(wanted))
    return found if isinstance(found, Failure) else replace(found, ops=())


def watch(loaded: Loaded, subject: Subject, feeds: Feeds, forced: Forced | None) -> WatchedRun:
    watcher = Watcher(loaded.names, forcing(forced) if forced else None)
    try:
        with _ready(loaded, subject, feeds) as (module, inputs, call):
            before = Snapshot([module], set(map(id, loaded.example.plain_weights)))
            found = watcher.run(dict(zip(feeds.values, inputs, strict=True)), call)[1]
            return replace(found, changes_state=before.restore())
    except Exception as error:
        return WatchedRun(tuple(watcher.readings), fails=True, refuses=is_raised_on_purpose(error))


def forced(loaded: Loaded, subject: Subject, feeds: Feeds, how: Forced) -> Outputs | Failure:
    return _outputs_under(Watcher(loaded.names, forcing(how)), loaded, subject, feeds)


def replay(loaded: Loaded, subject: Subject, feeds: Feeds, example: Feeds, places: list[str]) -> Outputs | Failure:
    _outputs_under(first := Watcher(loaded.names), loaded, subject, example)
    later = Watcher(loaded.names, lambda place, k, own: first.taken.get((place, k), own) if place in places else own)
    return _outputs_under(later, loaded, subject, feeds)


def _outputs_under(watcher: Watcher, loaded: Loaded, subject: Subject, feeds: Feeds) -> Outputs | Failure:
    try:
        with _ready(loaded, subject, feeds) as (_, inputs, call):
            results = watcher.run(dict(zip(feeds.values, inputs, strict=True)), call)[0]
            return loaded.write((f"output {k}", each) for k, each in enumerate(results))
    except Exception as error:
        return failure_of(error, "run", loaded.names)


def script(_: Loaded, path: Path) -> Ran:
    """Runs a repro script. A new process would spend seconds on importing PyTorch."""
    with reusing_translations("onnxscript" in sys.modules):
        return run_here(path)


@contextlib.contextmanager
def _ready(
    loaded: Loaded, subject: Subject, feeds: Feeds, in_float64: bool = False
) -> Iterator[tuple[torch.nn.Module, list[torch.Tensor], Callable[[], Any]]]:
    """Makes the earlier calls, and gives the module, the inputs of the last call, and that call."""
    with loaded.using(subject) as example, torch.no_grad(), as_exporters_see_it(subject.has_fast_path):
        module = subject.variant.prepare(example.module.double() if in_float64 else example.module)
        for k, values in enumerate((*feeds.earlier, feeds.values)):
            inputs = [x.double() if in_float64 and x.is_floating_point() else x for x in example.tensors_from(values)]
            args, kwargs = example.holding(inputs)
            if k < len(feeds.earlier):
                with torch.random.fork_rng(devices=[]):
                    module(*args, **kwargs)
        yield example.module, inputs, lambda: module(*args, **kwargs)


def _recorded(
    loaded: Loaded, subject: Subject, feeds: Feeds, alter: Alter | None = None, wanted: Collection[str] | None = None
) -> Trace | Failure:
    values, path = Outputs(), loaded.new_file()

    def keep(name: str, tensor: torch.Tensor) -> None:
        if wanted is not None and name not in wanted:
            return
        if not isinstance(tensor, torch.nn.Parameter) or not name.startswith("w"):
            values.update(store.on_disk({name: to_array(tensor)}, path))
            return
        if id(tensor) not in loaded.stored_weights:
            loaded.stored_weights[id(tensor)] = tensor, store.on_disk({name: to_array(tensor)}, path)[name]
        values[name] = loaded.stored_weights[id(tensor)][1]

    try:
        with _ready(loaded, subject, feeds) as (module, inputs, call):
            return replace(Recorder(module, keep, loaded.objects, alter).record(inputs, call), values=values)
    except (UsageError, OSError):
        raise
    except Exception as error:
        traceback.print_exc()
        return failure_of(error, "run", loaded.names)
