"""The calls that run the module: plainly, recorded, or with some of its results changed."""

import contextlib
import sys
import timeit
import traceback
from collections.abc import Collection
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from bisect_nn.core import store
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import Failure
from bisect_nn.core.side import Outputs
from bisect_nn.core.store import Values
from bisect_nn.core.trace import Trace
from bisect_nn.core.watch import Forced, WatchedRun
from bisect_nn.pytorch.hosted.arrays import to_array, to_tensor_like
from bisect_nn.pytorch.hosted.calling import ready
from bisect_nn.pytorch.hosted.casting import NARROW
from bisect_nn.pytorch.hosted.eager import WITH_A_FAST_PATH
from bisect_nn.pytorch.hosted.example import users_errors
from bisect_nn.pytorch.hosted.exporting import reusing_translations
from bisect_nn.pytorch.hosted.lines import failure_of, is_raised_on_purpose
from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.hosted.recorder import Alter, Recorder, memory_of, rounding_differently
from bisect_nn.pytorch.hosted.shadows import Shadows
from bisect_nn.pytorch.hosted.state import Snapshot
from bisect_nn.pytorch.hosted.watching import Watcher, forcing
from bisect_nn.pytorch.messages import FOR_EXCERPTS, Description, Feeds, Mixed, Mixing, Subject
from bisect_nn.pytorch.script import Ran, run_here


def describe(loaded: Loaded) -> Description:
    example, versions = loaded.example, [torch.__version__]
    with contextlib.suppress(PackageNotFoundError):
        versions += [f"onnxscript {version('onnxscript')}"] if example.options["dynamo"] else []
    arguments = tuple(example.arguments())
    if len(names := [argument.name for argument in arguments]) > len(set(names)):
        raise UsageError(f"Two inputs share a name, among {names}. Give other input_names in the options.")
    return Description(
        getattr(example.called, "__name__", type(example.module).__name__),
        ", ".join(versions),
        arguments,
        loaded.write(zip(names, example.tensors, strict=True)),
        {key: example.options[key] for key in FOR_EXCERPTS if key in example.options},
        tuple(example.options.get("output_names") or ()),
        any(module.training for module in example.module.modules() if not isinstance(module, torch.fx.GraphModule)),
        sum(weight.numel() for weight in example.module.parameters()),
        example.options.get("dynamic_shapes") is not None,
        next((name for name, each in example.module.named_modules() if isinstance(each, WITH_A_FAST_PATH)), None),
        example.is_compiled,
        next((str(w.dtype).removeprefix("torch.") for w in example.module.parameters() if w.dtype in NARROW), ""),
    )


def outputs(
    loaded: Loaded, subject: Subject, feeds: Feeds, must_work: bool = False, in_float64: bool = False
) -> Outputs | Failure:
    """Runs the module. With `must_work`, an error is the user's, and ends the search."""
    try:
        errors = users_errors("The module raises an error on these inputs") if must_work else contextlib.nullcontext()
        with errors, ready(loaded, subject, feeds, in_float64) as call:
            return loaded.write(call.make().items())
    except (UsageError, OSError):
        raise
    except Exception as error:
        return failure_of(error, "run", loaded.names)


def shaken(loaded: Loaded, subject: Subject, feeds: Feeds, seed: int) -> Outputs | Failure:
    """The outputs when each op rounds a little differently."""
    try:
        with (
            ready(loaded, subject, feeds) as call,
            Recorder(call.module, None, [], rounding_differently(seed)).active(),
        ):
            seen = {name: each.clone() for name, each in call.make().items()}
        return loaded.write(seen.items())
    except OSError:
        raise
    except Exception as error:
        return failure_of(error, "run", loaded.names)


def mixed(loaded: Loaded, subject: Subject, feeds: Feeds, plan: Mixing) -> Mixed:
    shadows = Shadows(plan, loaded.names)
    try:
        with shadows, ready(loaded, subject, feeds) as call:
            seen = {name: each.clone() for name, each in call.make().items()}
        return Mixed(loaded.write(seen.items()), shadows.places, tuple(shadows.followers), shadows.loss)
    except OSError:
        raise
    except Exception as error:
        return Mixed(failure_of(error, "run", loaded.names), loss=shadows.loss)


def timed(loaded: Loaded, subject: Subject, feeds: Feeds) -> float:
    """The seconds of one call, once it is warm."""
    with ready(loaded, subject, feeds) as call:
        timer = timeit.Timer(call.make)
        return min(timer.repeat(max(3, min(50, int(0.5 / min(timer.repeat(2, 1))))), 1))


def operators(loaded: Loaded, subject: Subject, feeds: Feeds) -> Trace | Failure:
    """A trace without values."""
    return _recorded(loaded, subject, feeds, wanted=())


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
        with ready(loaded, replace(subject, sees="outputs"), feeds) as call:
            before = Snapshot([call.module], set(map(id, loaded.example.plain_weights)))
            found = watcher.run(dict(zip(feeds.values, call.inputs, strict=True)), call.make)[1]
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
        with ready(loaded, subject, feeds) as call:
            results = watcher.run(dict(zip(feeds.values, call.inputs, strict=True)), call.make)[0]
            return loaded.write((f"output {k}", each) for k, each in enumerate(results))
    except Exception as error:
        return failure_of(error, "run", loaded.names)


def script(loaded: Loaded, path: Path) -> Ran:
    """Runs a repro script. A new process would spend seconds on importing PyTorch."""
    if "torch.compile(" in path.read_text(encoding="utf-8"):
        loaded.compiled.clear()
        torch.compiler.reset()
    with reusing_translations("onnxscript" in sys.modules):
        return run_here(path)


class _HasAllThatIsWanted(BaseException):
    """Ends a run. The user's `except Exception` does not catch it."""


def _recorded(
    loaded: Loaded,
    subject: Subject,
    feeds: Feeds,
    alter: Alter | None = None,
    wanted: Collection[str] | None = None,
) -> Trace | Failure:
    values, path, unwritten = Outputs(), loaded.new_file(), dict[int, str]()

    def keep(name: str, tensor: torch.Tensor) -> None:
        if wanted is not None and name not in wanted:
            return
        if (weight := unwritten.get(memory_of(tensor))) is None:
            values.update(store.on_disk({name: to_array(tensor)}, path))
        else:  # a weight and its views are written once, however many runs and passes read them
            key = weight, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
            if key not in loaded.stored_weights:
                loaded.stored_weights[key] = store.on_disk({name: to_array(tensor)}, path)[name]
            values[name] = loaded.stored_weights[key]
        if wanted and len(values) == len(wanted):
            raise _HasAllThatIsWanted

    try:
        with ready(loaded, subject, feeds) as call:
            weights = () if subject.snippet else call.module.named_parameters()
            unwritten |= {memory_of(w): name for name, w in weights if id(w) in loaded.example.unwritten_weights}
            recorder = Recorder(call.module, keep, loaded.objects, alter, call.is_in_window)
            recorder.describes = not wanted
            return replace(recorder.record(call.inputs, call.make), values=values)
    except _HasAllThatIsWanted:
        return Trace((), (), (), values=values)
    except (UsageError, OSError):
        raise
    except Exception as error:
        traceback.print_exc()
        return failure_of(error, "run", loaded.names)
