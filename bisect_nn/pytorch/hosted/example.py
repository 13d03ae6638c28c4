"""The user's module with its example and its options for the exporter."""

import copy
import inspect
import os
import random
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from bisect_nn.core.errors import InUsersCode, UsageError, listing
from bisect_nn.core.store import Values, fetch_tensor
from bisect_nn.pytorch.hosted.arrays import to_tensor_like
from bisect_nn.pytorch.hosted.eager import without_compiling
from bisect_nn.pytorch.hosted.lines import users_traceback
from bisect_nn.pytorch.hosted.recorder import WeightWrites
from bisect_nn.pytorch.hosted.state import Snapshot
from bisect_nn.pytorch.messages import Argument, OpenAxis

_RETURN = "It must return (module, args), or (module, args, options) with options for torch.onnx.export."
# These say where files go and what is printed, and change nothing in the model.
_SIDE_EFFECTS = ("f", "verbose", "report", "verify", "profile", "dump_exported_program", "artifacts_dir")
_files: dict[Path, ModuleType] = {}


class Function(torch.nn.Module):
    """Stands for a function. The modules and parameters that it refers to are its own, so that they are seen."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward, self.training = function, False
        inner = inspect.unwrap(getattr(function, "func", function))
        named = {"self": getattr(inner, "__self__", inner), **getattr(function, "keywords", {})}
        named |= {f"argument_{k}": each for k, each in enumerate(getattr(function, "args", ()))}
        if inspect.isfunction(inner) or inspect.ismethod(inner):
            referred = inspect.getclosurevars(inner)
            named |= {**referred.globals, **referred.nonlocals}
        for name, each in (named | getattr(named["self"], "__dict__", {})).items():
            if isinstance(each, torch.nn.Module | torch.nn.Parameter):
                setattr(self, f"{name}_" if hasattr(self, name) else name, each)


def _takes_keywords(module: torch.nn.Module, args: tuple[Any, ...]) -> bool:
    """Whether the last argument, a dict, can stand for keywords. If not, it is a batch that is passed whole."""
    try:
        inspect.signature(module.forward).bind(*args[:-1], **args[-1])
    except TypeError:
        return False
    except ValueError:  # a traced or loaded module has no signature
        pass
    return True


@dataclass(frozen=True)
class Example:
    module: torch.nn.Module
    args: tuple[Any, ...]  # of a call of the module
    kwargs: dict[str, Any]
    options: dict[str, Any]
    exported: tuple[Any, Any]  # the very objects that the exporter gets for its first two arguments
    called: Any  # what the user calls: the module, a compiled one around it, or a function

    @classmethod
    def of(cls, model: Any, given: Any, options: Any = None, needs_tensors: bool = True) -> "Example":
        """Checks what the user gave. `given` is a tuple, one tensor, or a dict of keyword arguments."""
        called = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        if not callable(called) or isinstance(called, type) or not isinstance(options or {}, Mapping):
            raise UsageError(f"The function gave {type(called).__name__} and {type(options).__name__}. {_RETURN}")
        module = getattr(called, "_orig_mod", called) if isinstance(called, torch.nn.Module) else Function(called)
        options = {key: value for key, value in (options or {}).items() if key not in _SIDE_EFFECTS}
        known = inspect.signature(torch.onnx.export).parameters
        if unknown := [key for key in options if key not in known or key in ("model", "args")]:
            raise UsageError(
                f"torch.onnx.export has no option {listing(unknown)}. Its options are {listing(known, 30)}."
            )
        options.setdefault("dynamo", known["dynamo"].default)
        if isinstance(given, Mapping):
            given, options["kwargs"] = (), {**given, **(options.get("kwargs") or {})}
        args = given = tuple(given) if isinstance(given, list | tuple) else (given,)
        kwargs = dict(options.get("kwargs") or {})
        if (
            args and isinstance(args[-1], dict) and not kwargs and _takes_keywords(module, args)
        ):  # as torch.onnx.export reads it
            args, kwargs = args[:-1], args[-1]
        example = cls(module, args, kwargs, options, (module if callable(model) else model, given), called)
        if needs_tensors and not example.tensors:
            raise UsageError("The example holds no tensor. Give the module's arguments as PyTorch tensors.")
        return example

    def with_options(self, options: Mapping[str, Any]) -> "Example":
        changed = copy.copy(self)  # which keeps what is cached
        object.__setattr__(changed, "options", {**self.options, **options})
        return changed

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    def tensors_from(self, values: Values) -> list[torch.Tensor]:
        """Makes these values into tensors that lie in memory as the example's do."""
        return [
            to_tensor_like(fetch_tensor(value), own) for value, own in zip(values.values(), self.tensors, strict=True)
        ]

    def holding(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Makes new arguments of these tensors, since a module may change those that it is given."""
        given = iter(tensors)
        return pytree.tree_map(
            lambda leaf: next(given) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf),
            (self.args, self.kwargs),
        )

    @property
    def plain_weights(self) -> list[torch.Tensor]:
        return [p for p in self.module.parameters() if type(p) is torch.nn.Parameter and p.layout == torch.strided]

    @cached_property
    def unwritten_weights(self) -> set[int]:
        """A copy of all weights for each run would double the memory."""
        writes, everything = WeightWrites(self.plain_weights), set(map(id, self.plain_weights))
        if everything:
            args, kwargs = self.holding([tensor.detach().clone() for tensor in self.tensors])
            for needs_gradients in False, True:  # a step of training runs only with them
                with self._restoring(everything), suppress(Exception), torch.set_grad_enabled(needs_gradients):
                    with without_compiling(), writes:  # a plain run reports any error
                        self.module(*args, **kwargs)
                    break
        for weight, value in reversed(writes.before):
            weight.data.copy_(value)
        return everything - {id(weight) for weight, _ in writes.before}

    def left_as_it_is(self) -> AbstractContextManager[None]:
        """Makes every run start from the same weights, state, modes and random numbers."""
        return self._restoring(self.unwritten_weights)

    @contextmanager
    def _restoring(self, unwritten: set[int]) -> Iterator[None]:
        before = Snapshot([self.module, self.args, self.kwargs], unwritten)
        gradients = [(weight, weight.grad) for weight in self.plain_weights]
        try:
            for weight, _ in gradients:
                weight.grad = None
            with torch.random.fork_rng(devices=self.devices):
                for generator in torch.default_generator, *(torch.cuda.default_generators[k] for k in self.devices):
                    generator.manual_seed(0)
                yield
        finally:
            for weight, _ in gradients:
                weight.grad = None
            before.restore()
            for weight, gradient in gradients:
                weight.grad = gradient

    @cached_property
    def devices(self) -> list[int]:
        """The GPUs that it is on."""
        return sorted({each.device.index for each in (*self.tensors, *self.module.parameters()) if each.is_cuda})

    @property
    def is_compiled(self) -> bool:
        """Whether the user has called torch.compile on it, or on a part of it."""
        parts = [self.called, *self.module.modules()]
        marks = ("_compiled_call_impl", "_orig_mod", "_torchdynamo_orig_callable")
        things = [*parts, *(getattr(part, "forward", None) for part in parts)]
        own = (each for each in things if not getattr(each, "_torchdynamo_disable", False))
        return any(getattr(each, mark, None) is not None for each in own for mark in marks)

    def arguments(self) -> list[Argument]:
        """Describes each tensor of the example, in the order of the call."""
        positional, by_name = self._by_name()
        shapes = self.options.get("dynamic_shapes")
        if shapes is not None and hasattr(
            shapes, "dynamic_shapes"
        ):  # a ShapesCollection, which goes by the tensors' identity
            shapes = shapes.dynamic_shapes(self.module, self.args, self.kwargs)
        if isinstance(shapes, list | tuple):
            shapes = dict(zip(by_name, shapes, strict=False))
        found = {key: list(_with_shapes({key: value}, shapes, "")) for key, value in by_name.items()}
        of_the_call = [each for key in (*positional, *self.kwargs) for each in found[key]]
        # Tracing deals out the names in the order of `forward`.
        named = of_the_call if self.options.get("dynamo") else [each for own in found.values() for each in own]
        given = dict(zip((path for path, _ in named), self.options.get("input_names") or (), strict=False))
        arguments = []
        for path, declared in of_the_call:
            own = re.sub(r"\W+", "_", path).strip("_")
            name = given.get(path, own)
            by_axes = (self.options.get("dynamic_axes") or {}).get(name)
            if isinstance(by_axes, list | tuple):
                by_axes = {axis: f"{name}_{axis}" for axis in by_axes}
            arguments.append(Argument(name, own, tuple(_axes(declared or by_axes or {}))))
        return arguments

    def _by_name(self) -> tuple[list[str], dict[str, Any]]:
        """The names of the positional arguments, and all arguments in the order of `forward`."""
        try:
            formals = inspect.signature(self.module.forward).parameters
        except ValueError:  # a traced or loaded module has none
            formals = inspect.signature(lambda *args: None).parameters
        names = [name for name, formal in formals.items() if formal.kind < formal.VAR_POSITIONAL]
        by_name = dict(zip(names, self.args, strict=False))
        if rest := self.args[len(names) :]:
            by_name[
                next((name for name, formal in formals.items() if formal.kind == formal.VAR_POSITIONAL), "args")
            ] = rest
        return list(by_name), by_name | {
            key: self.kwargs[key] for key in (*formals, *self.kwargs) if key in self.kwargs
        }


def _with_shapes(value: Any, shapes: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The path of each tensor, with its part of `dynamic_shapes`, which is nested as the arguments are."""
    if isinstance(value, torch.Tensor):
        yield path, shapes
        return
    children = pytree.tree_leaves_with_path(value, is_leaf=lambda each: each is not value)
    for k, (keys, child) in enumerate(children):
        if keys:
            by_key = shapes.get(getattr(keys[0], "key", k)) if isinstance(shapes, Mapping) else None
            own = shapes[k] if isinstance(shapes, list | tuple) and k < len(shapes) else by_key
            yield from _with_shapes(child, own, f"{path}_{keys[0]}".replace("_[", "[").replace("_.", "."))


def _axes(declared: Any) -> Iterator[OpenAxis]:
    for position, dim in declared.items() if isinstance(declared, Mapping) else enumerate(declared):
        if dim is None or isinstance(dim, int) or "STATIC" in repr(dim):
            continue
        root = getattr(dim, "root", dim)  # of a derived dim, whose name is its formula
        least, most = getattr(root, "min", None), getattr(root, "max", None)
        name = dim if isinstance(dim, str) else getattr(dim, "__name__", "")
        yield OpenAxis(position, name, int(least or 0), most if isinstance(most, int) else None)


def load(file: Path, function: str, needs_example: bool = True) -> Example:
    """Imports the file, as a part of its package if it has one. It finds its neighbours and the current folder."""
    for seed in random.seed, np.random.seed, torch.manual_seed:  # so random weights are the same in every process
        seed(0)
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.absolute().parents))
    # Within a package, a neighbour such as its own types.py must not hide a library.
    sys.path.insert(0, str(packages[-1].parent if packages else file.absolute().parent))
    sys.path += [str(file.absolute().parent), os.getcwd()]
    sys.argv, sys.dont_write_bytecode = [str(file)], True
    with users_errors(f"{file} raised an error"):
        _files[file] = _imported(file.absolute(), ".".join(folder.name for folder in reversed(packages)))
    sys.dont_write_bytecode = False
    return built_by(file, function, needs_example)


def built_by(file: Path, function: str, needs_example: bool = True) -> Example:
    """Calls a function of a file that is loaded."""
    module = _files[file]
    if not callable(build := getattr(module, function, None)):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise UsageError(f"{file} has no function {function!r}. Its functions are {listing(own)}.")
    with users_errors(f"{file}:{function} raised an error"):
        built = build()
    built = (built, ()) if callable(built) and not needs_example else built
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise UsageError(f"{file}:{function} returned {type(built).__name__}. {_RETURN}")
    return Example.of(built[0], built[1], next(iter(built[2:]), None), needs_example)


def _imported(file: Path, package: str) -> ModuleType:
    if package and all(part.isidentifier() for part in (*package.split("."), file.stem)):
        found = import_module(f"{package}.{file.stem}".removesuffix(".__init__"))
        if os.path.samefile(found.__file__ or "", file):
            return found
    spec = spec_from_file_location(file.stem if file.stem not in sys.modules else "_users_model", file)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def users_errors(heading: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InUsersCode(f"{heading}:\n{users_traceback(error)}") from None
