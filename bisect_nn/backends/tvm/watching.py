"""Reads ONNX tensors off TVM's virtual machine as it runs.

The importer knows each tensor's Relax expression. The default pipeline keeps their variables, and turns each
into one call, which the machine's instrument hook reports. So a tensor is a result of the Nth call of some function.
"""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bisect_nn.backends.abilities import See, Unseen
from bisect_nn.backends.tvm.script import type_of, unpack

# After this pass the calls are final, and the next one replaces the variables.
_LAST_PASS_WITH_THE_VARIABLES = "RewriteDataflowReshape"
_RESHAPE = "vm.builtin.reshape"


@dataclass(frozen=True)
class _Source:
    function: str
    call: int  # counted from 1
    argument: int | None  # a kernel writes into its last arguments; None is the returned value


@contextlib.contextmanager
def replaced(kind: type, method: str, by: object) -> Iterator[None]:
    """Replace a method of one of TVM's classes for the length of a block."""
    usual = getattr(kind, method)
    setattr(kind, method, by)
    try:
        yield
    finally:
        setattr(kind, method, usual)


class Tracer:
    """Looks on during one import and compile, and changes neither."""

    def __init__(self) -> None:
        self._importers: list[Any] = []
        self._modules: list[Any] = []

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Keep the importer, with the tensors' names, that `from_onnx` would throw away."""
        from tvm.relax.frontend.onnx import onnx_frontend

        # On a TVM without this class nothing is remembered, and the import goes on as usual.
        kind: Any = getattr(onnx_frontend, "ONNXGraphImporter", type("Absent", (), {}))
        usual = kind.__init__

        def remember(importer: Any, *arguments: Any, **options: Any) -> None:
            self._importers.append(importer)
            usual(importer, *arguments, **options)

        with replaced(kind, "__init__", remember):
            yield

    def instrument(self) -> Any:
        import tvm

        modules = self._modules

        @tvm.instrument.pass_instrument
        class Keep:
            def run_after_pass(self, module: Any, info: Any) -> None:
                if info.name == _LAST_PASS_WITH_THE_VARIABLES:
                    modules.append(module)

        return Keep()

    def plan(self, imported: Any, names: Collection[str]) -> WatchPlan:
        """Plan where these tensors show in a run. May raise anything on a TVM that is built another way."""
        (importer,), (lowered,) = self._importers, self._modules
        variables = {binding.value: binding.var for binding in _bindings(imported)}
        retyped = _retyped(imported, lowered)
        expressions = {name: importer._nodes[name] for name in names if name in importer._nodes}
        expressions = {name: variables.get(e, e) for name, e in expressions.items()}
        return WatchPlan(lowered, {name: retyped.get(e, e) for name, e in expressions.items()})


class WatchPlan:
    """Where each tensor shows in a run."""

    def __init__(self, module: Any, expressions: dict[str, Any]) -> None:
        self._calls: Counter[str] = Counter()
        bound: dict[Any, Any] = {}
        for binding in _bindings(module):
            bound[binding.var] = self._resolve(binding.value, bound)
        self.names: set[str] = set()
        self._known: dict[str, Any] = {}
        self._shown: dict[tuple[str, int], list[tuple[str, int | None]]] = defaultdict(list)
        self._fed: dict[str, int] = {}
        inputs = {variable: k for k, variable in enumerate(module["main"].params)}
        for name, expression in expressions.items():
            found = None if _is_call(expression) else self._resolve(expression, bound)
            if isinstance(found, _Source):
                self._shown[found.function, found.call].append((name, found.argument))
            elif found is None or isinstance(found, list):
                continue
            elif found in inputs:
                self._fed[name] = inputs[found]
            elif (value := literal_of(found)) is not None:
                self._known[name] = unpack(value, type_of(found)) if isinstance(value, int | float) else value
            else:
                continue
            self.names.add(name)

    def _resolve(self, expression: Any, bound: dict[Any, Any]) -> Any:
        """A source, a list for a tuple, an expression that needs no call, or None when it is out of sight."""
        from tvm import relax

        if isinstance(expression, relax.Var):
            return bound.get(expression, expression)
        if isinstance(expression, relax.Tuple):
            return [self._resolve(field, bound) for field in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            items = self._resolve(expression.tuple_value, bound)
            return items[expression.index] if isinstance(items, list) else None
        return self._count_call(expression) if _is_call(expression) else expression

    def _count_call(self, call: Any) -> _Source | list[_Source] | None:
        operator = getattr(call.op, "name", None)
        if operator == "relax.reshape":
            self._calls[_RESHAPE] += 1
            return _Source(_RESHAPE, self._calls[_RESHAPE], None)
        if operator != "relax.call_tir":
            return None
        kernel, first = call.args[0].name_hint, len(call.args[1].fields)
        self._calls[kernel] += 1
        fields = getattr(type_of(call), "fields", None)
        results = [_Source(kernel, self._calls[kernel], first + k) for k in range(1 if fields is None else len(fields))]
        return results[0] if fields is None else results

    @contextlib.contextmanager
    def watching(self, machine: Any, inputs: Sequence[Any], see: See) -> Iterator[None]:
        """Call `see` for each tensor of one run, before its memory is used again."""
        calls: Counter[str] = Counter()

        def on_call(_: Any, function: str, is_before: bool, returned: Any, *arguments: Any) -> None:
            if not is_before and function in self._calls:
                calls[function] += 1
                for name, argument in self._shown.get((function, calls[function]), ()):
                    see(name, returned if argument is None else arguments[argument])

        for name, value in self._known.items():
            see(name, value)
        for name, position in self._fed.items():
            see(name, inputs[position])
        machine.set_instrument(on_call)
        try:
            yield
        finally:
            machine.set_instrument(lambda *_: None)  # it cannot be taken off
        if calls != self._calls:
            raise Unseen("the run made other calls than were planned")


def _bindings(module: Any) -> list[Any]:
    return [binding for block in module["main"].body.blocks for binding in block.bindings]


def _retyped(imported: Any, lowered: Any) -> dict[Any, Any]:
    """A variable whose kernel gives another type than the importer meant is replaced by a new one of its name."""
    before, after = ({binding.var for binding in _bindings(module)} for module in (imported, lowered))
    new = defaultdict(list)
    for variable in after - before:
        new[_name(variable)].append(variable)
    return {old: new[_name(old)][0] for old in before - after if len(new[_name(old)]) == 1}


def _name(variable: Any) -> str:
    return variable.name_hint if hasattr(variable, "name_hint") else variable.name


def _is_call(expression: Any) -> bool:
    from tvm import relax

    return isinstance(expression, relax.Call)


def literal_of(expression: Any) -> Any:
    """What the importer folded: a tensor, a number or a tuple for a shape. None for one that depends on the run."""
    import tvm

    if isinstance(expression, tvm.runtime.Tensor | int | float):
        return expression
    if isinstance(expression, tvm.relax.ShapeExpr):
        sizes = tuple(map(literal_of, expression.values))
        return None if None in sizes else sizes
    wrapper = type(expression).__name__
    holder = {"Constant": "data", **dict.fromkeys(("GenericConst", "PrimValue", "IntImm", "FloatImm"), "value")}
    return literal_of(getattr(expression, holder[wrapper])) if wrapper in holder else None
