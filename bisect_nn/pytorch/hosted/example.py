"""The user's module with its example and its options for the exporter."""

import copy
import inspect
import random
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from bisect_nn.core.errors import InUsersCode, UsageError, listing
from bisect_nn.pytorch.flow import Argument, Axis
from bisect_nn.pytorch.hosted.lines import users_traceback
from bisect_nn.pytorch.hosted.recorder import WeightWrites

_RETURN = "It must return (module, args), or (module, args, options) with options for torch.onnx.export."
# These say where files go and what is printed, and change nothing in the model.
_SIDE_EFFECTS = ("f", "verbose", "report", "verify", "profile", "dump_exported_program", "artifacts_dir")


@dataclass(frozen=True)
class Example:
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def of(cls, module: Any, args: Any, options: Any = None) -> "Example":
        """`args` is a tuple, one tensor, or a dict of keyword arguments."""
        if not isinstance(module, torch.nn.Module) or not isinstance(options or {}, Mapping):
            raise UsageError(f"The function gave {type(module).__name__} and {type(options).__name__}. {_RETURN}")
        options = {key: value for key, value in (options or {}).items() if key not in _SIDE_EFFECTS}
        known = inspect.signature(torch.onnx.export).parameters
        if unknown := [key for key in options if key not in known or key in ("model", "args")]:
            raise UsageError(
                f"torch.onnx.export has no option {listing(unknown)}. Its options are {listing(known, 30)}."
            )
        options.setdefault("dynamo", known["dynamo"].default)
        kwargs = dict(options.pop("kwargs", None) or {})
        if isinstance(args, Mapping):
            args, kwargs = (), {**args, **kwargs}
        args = tuple(args) if isinstance(args, list | tuple) else (args,)
        if args and isinstance(args[-1], dict) and not kwargs:  # as torch.onnx.export reads it
            args, kwargs = args[:-1], args[-1]
        # Exporters differ in whether they go by the order of the call or by that of `forward`.
        order = [*inspect.signature(module.forward).parameters, *kwargs]
        example = cls(module, args, {key: kwargs[key] for key in sorted(kwargs, key=order.index)}, options)
        if not example.tensors:
            raise UsageError("The example holds no tensor. Give the module's arguments as PyTorch tensors.")
        return example

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    def holding(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """New arguments, since a module may change those that it is given, as it does a cache."""
        given = iter(tensors)
        return pytree.tree_map(
            lambda leaf: next(given) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf),
            (self.args, self.kwargs),
        )

    def copied(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.holding([tensor.detach().clone() for tensor in self.tensors])

    @property
    def plain_weights(self) -> list[torch.Tensor]:
        return [p for p in self.module.parameters() if type(p) is torch.nn.Parameter and p.layout == torch.strided]

    @cached_property
    def _written_weights(self) -> list[torch.Tensor]:
        """A copy of all weights for each run would double the memory."""
        writes, (args, kwargs) = WeightWrites(self.plain_weights), self.copied()
        if self.plain_weights:
            with self._restoring([]), suppress(Exception), torch.no_grad(), writes:  # a plain run reports the error
                self.module(*args, **kwargs)
        for weight, value in reversed(writes.before):
            weight.data.copy_(value)
        return [weight for weight, _ in writes.before]

    def left_as_it_is(self) -> AbstractContextManager[None]:
        """Every run starts from the same weights, buffers, modes and random numbers. Exporters reset the modes."""
        return self._restoring(self._written_weights)

    @contextmanager
    def _restoring(self, weights: Sequence[torch.Tensor]) -> Iterator[None]:
        attributes = [(each, dict(vars(each)), dict(each._buffers)) for each in self.module.modules()]
        bound = [(weight, weight.data) for weight in self.plain_weights]
        buffers = [(each, each.detach().clone()) for each in (*self.module.buffers(), *weights)]
        held = (value for _, own, _ in attributes for value in own.values())
        containers = [(each, each.copy()) for each in held if type(each) in (list, dict)]
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                yield
        finally:
            for each, before, own_buffers in attributes:
                if not isinstance(each, torch.jit.ScriptModule):
                    vars(each).clear()
                    vars(each).update(before)
                    each._buffers.update(own_buffers)
            for each, content in containers:
                each.clear()
                (each.extend if isinstance(each, list) else each.update)(content)
            for weight, data in bound:
                weight.data = data
            for buffer, value in buffers:
                if buffer.layout == torch.strided and not torch.equal(buffer, value):
                    buffer.data.copy_(value)

    def arguments(self) -> Iterator[Argument]:
        given = list(self.options.get("input_names") or ())
        shapes = self.options.get("dynamic_shapes")
        by_name = self._by_name()
        if isinstance(shapes, list | tuple):
            shapes = dict(zip(by_name, shapes, strict=False))
        for k, (path, declared) in enumerate(_with_shapes(by_name, shapes, "")):
            own = re.sub(r"\W+", "_", path).strip("_")
            name = given[k] if k < len(given) else own
            by_axes = (self.options.get("dynamic_axes") or {}).get(name)
            if isinstance(by_axes, list | tuple):
                by_axes = {axis: f"{name}_{axis}" for axis in by_axes}
            yield Argument(name, tuple(_axes(declared or by_axes or {})), (own,))

    def _by_name(self) -> dict[str, Any]:
        formals = inspect.signature(self.module.forward).parameters.values()
        names = [formal.name for formal in formals if formal.kind < formal.VAR_POSITIONAL]
        names += [f"args_{k}" for k in range(len(self.args))]
        return dict(zip(names, self.args, strict=False)) | self.kwargs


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


def _axes(declared: Any) -> Iterator[Axis]:
    for position, dim in declared.items() if isinstance(declared, Mapping) else enumerate(declared):
        if dim is None or isinstance(dim, int) or "STATIC" in repr(dim):
            continue
        least, most = getattr(dim, "min", None), getattr(dim, "max", None)
        name = dim if isinstance(dim, str) else getattr(dim, "__name__", "")
        yield Axis(position, name, max(1, int(least or 1)), most if isinstance(most, int) else None)


def load(file: Path, function: str) -> Example:
    """Imports the file as `python FILE` would find its neighbours, but not as `__main__`."""
    for seed in random.seed, np.random.seed, torch.manual_seed:  # so random weights are the same in every process
        seed(0)
    sys.path.insert(0, str(file.absolute().parent))
    sys.argv, sys.dont_write_bytecode = [str(file)], True
    name = file.stem if file.stem not in sys.modules else "_users_model"
    spec = spec_from_file_location(name, file.absolute())
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = module_from_spec(spec)
    with users_errors(f"{file} raised an error"):
        spec.loader.exec_module(module)
    sys.dont_write_bytecode = False
    if not callable(build := getattr(module, function, None)):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value) and value.__module__ == name]
        raise UsageError(f"{file} has no function {function!r}. Its functions are {listing(own)}.")
    with users_errors(f"{file}:{function} raised an error"):
        built = build()
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise UsageError(f"{file}:{function} returned {type(built).__name__}. {_RETURN}")
    return Example.of(*built)


@contextmanager
def users_errors(heading: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InUsersCode(f"{heading}:\n{users_traceback(error)}") from None
