"""Finds the routes, and the one that leads to a side."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from bisect_nn.backends.protocol import Backend
from bisect_nn.backends.spec import Spec, parse_options, parse_spec
from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.settings import PYTORCH_SIDE
from bisect_nn.pytorch.routes.base import ModuleRoute


@cache
def routes() -> list[type[ModuleRoute]]:
    names = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.name != "table")
    return [module.ROUTE for name in names if hasattr(module := import_module(f"{__package__}.{name}"), "ROUTE")]


class PyTorch(Backend):
    """The side `pytorch`, whose options are those of the routes. It runs no ONNX."""

    name, title = PYTORCH_SIDE, "PyTorch"
    option_table = tuple({option.key: option for route in routes() for option in route.options}.values())


def parse_side(text: str) -> Spec:
    name, _, options = text.strip().partition(":")
    if name != PyTorch.name:
        return parse_spec(text)
    spec = Spec(name, f"{__name__}:PyTorch").with_options(parse_options(name, options, PyTorch.option_table))
    _ = spec.backend  # checks the values
    return spec


def route_to(spec: Spec, a: Spec | None = None) -> type[ModuleRoute]:
    """Where several lead to a side `pytorch`, any one. With `a`, one that leads there counts too."""
    for each in (spec, *([a] if a else [])) if spec != a else ():
        if route := next((route for route in routes() if route.takes(each)), None):
            return route
    options = listing(option.key for option in PyTorch.option_table)
    raise UsageError(f"Side b, {spec.public}, is the same as side a. Name a runtime, or give an option: {options}.")
