"""Loads the module that a side's `model=` and `python=` name, and gives it the first module's example."""

from dataclasses import replace
from functools import partial

from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import UsageError
from bisect_nn.core.scope import Scope
from bisect_nn.pytorch.host import NO_LIMIT, Function, Host, surveying, users_python
from bisect_nn.pytorch.messages import Survey
from bisect_nn.pytorch.request import FUNCTION
from bisect_nn.pytorch.sides import ModuleSide

OPTIONS = ("model", "python")


def begin_to_load(first: Host, spec: Spec, scope: Scope) -> Host:
    model, python = map(spec.options.get, OPTIONS)
    own = first.source if isinstance(first.source, Function) else None
    if model and not FUNCTION.fullmatch(model):
        raise UsageError(f"model={model} names no function. Write model=FILE.py:FUNCTION.")
    if model:
        function = Function.parse(model, python or (own.python if own else users_python(None)))
    elif not python:
        return first
    elif own:
        function = replace(own, python=python)
    else:
        raise UsageError("python= builds the module anew. Give FILE.py:FUNCTION in place of the module, or add model=.")
    return first.beside(replace(function, needs_example=False), scope)


def host_of(first: Host, spec: Spec, scope: Scope) -> tuple[Host, tuple[str, ...]]:
    """Returns the side's host, and the names of the weights that it was given."""
    host = begin_to_load(first, spec, scope)
    return host, () if host is first else host.once("given", partial(_prepare, host, "model" not in spec.options))


def _prepare(host: Host, is_the_same_function: bool) -> tuple[str, ...]:
    first, a = host.first, ModuleSide(host.first)
    call = first.call(NO_LIMIT, surveying.call_of_the_example)
    steps = [partial(host.call, NO_LIMIT, surveying.take_example, call, a.example.feeds)]
    steps[0]()
    weights = {}
    if is_the_same_function and (names := _differing(a.survey, ModuleSide(host).survey)):
        assert isinstance(first.source, Function)
        weights = first.call(NO_LIMIT, surveying.random_weights, first.source.file, first.source.name, names)
        steps.append(partial(host.call, NO_LIMIT, surveying.take_weights, weights))
        steps[1]()
    host.preparations += steps
    return tuple(weights)


def _differing(a: Survey, b: Survey) -> list[str]:
    theirs = {each.name: each for each in b.held}
    alike = (each for each in a.held if each.name in theirs and each.shape == theirs[each.name].shape)
    return [each.name for each in alike if each.extremes != theirs[each.name].extremes]
