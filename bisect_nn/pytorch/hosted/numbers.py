"""Python numbers that came from a tensor, and that report each test of them."""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# From a result, the inputs behind it, the number that decided it and the goals for that: the result to go on with.
Listener = Callable[[Any, frozenset[str], float, tuple[float, ...]], Any]
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)  # a number may outlive its run in a cache


class _Watched:
    inputs: frozenset[str] = frozenset()
    division: tuple[float, float] | None = None  # of which it is the remainder


class _Int(_Watched, int):
    __hash__ = int.__hash__


class _Float(_Watched, float):
    __hash__ = float.__hash__


def watched(number: Any, inputs: frozenset[str]) -> Any:
    """`inputs` are those whose values it follows. A size follows none."""
    if type(number) not in (int, float):
        return number
    made = _Int(number) if isinstance(number, int) else _Float(number)
    made.inputs = inputs
    return made


def _plain(number: Any) -> Any:
    return number.real if isinstance(number, _Int | _Float) else number


def _inputs_of(*numbers: Any) -> frozenset[str]:
    return frozenset().union(*(each.inputs for each in numbers if isinstance(each, _Watched)))


def _calculating(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*numbers: Any) -> Any:
        if not all(isinstance(each, int | float) for each in numbers):
            return NotImplemented
        plain = [*map(_plain, numbers[::-1] if is_reflected else numbers)]
        if function is divmod:
            return numbers[is_reflected] // numbers[not is_reflected], numbers[is_reflected] % numbers[not is_reflected]
        result = watched(function(*plain), _inputs_of(*numbers))
        if function is operator.mod and not is_reflected:
            result.division = plain[0], plain[1]
        return result

    return method


def _testing(function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: Any, other: Any = 0) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        value, goal, inputs = _plain(self), _plain(other), _inputs_of(self, other)
        outcome = bool(function(value, goal))
        if self.division:
            whole, period = self.division
            value, goal = whole, whole + ((goal - value) % period or 1)
        elif not inputs:  # both may change with a dim
            value, goal = value - goal, 0
        return tell(outcome, inputs, value, (goal,)) if (tell := listener.get()) else outcome

    return method


def _converting(kind: type) -> Callable[[Any], Any]:
    def method(self: Any) -> Any:
        number = kind(_plain(self))
        return tell(number, self.inputs, number, ()) if (tell := listener.get()) else number

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod":
    setattr(_Watched, f"__{_name}__", _calculating(getattr(operator, _name, divmod)))
    setattr(_Watched, f"__r{_name}__", _calculating(getattr(operator, _name, divmod), is_reflected=True))
for _function in operator.neg, abs, round, math.ceil, math.floor:
    setattr(_Watched, f"__{_function.__name__}__", _calculating(_function))
for _name in "lt", "le", "gt", "ge", "eq", "ne":
    setattr(_Watched, f"__{_name}__", _testing(getattr(operator, _name)))
for _name, _method in {"bool": _testing(operator.ne), "int": _converting(int), "float": _converting(float)}.items():
    setattr(_Watched, f"__{_name}__", _method)
