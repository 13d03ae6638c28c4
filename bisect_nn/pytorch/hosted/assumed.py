"""What an exporter itself says that it has assumed."""

import sys
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from bisect_nn.core.results import CodeLine
from bisect_nn.core.watch import Bound
from bisect_nn.pytorch.hosted.lines import is_users, line_among, line_of_stack
from bisect_nn.search.thresholds import BEYOND_USE


@contextmanager
def noting_warnings() -> Iterator[set[tuple[str, int]]]:
    """Gives the lines at which the tracer warns that it keeps a constant, whatever the user's filters are."""
    lines: set[tuple[str, int]] = set()
    show = warnings.showwarning

    def noting(message: Any, category: type[Warning], *rest: Any) -> None:
        line = line_of_stack(sys._getframe(), None, {}).position
        if category is not torch.jit.TracerWarning or line not in lines:
            show(message, category, *rest)
        if category is torch.jit.TracerWarning:
            lines.add(line)

    with warnings.catch_warnings():
        warnings.simplefilter("always", torch.jit.TracerWarning)
        warnings.showwarning = noting  # type: ignore[assignment]
        yield lines


@contextmanager
def noting_fixed_sizes(names: Mapping[int, str], is_symbolic: bool = True) -> Iterator[list[tuple[int, CodeLine]]]:
    """`names` has the name of each module under its `id`. Tracing has no symbolic sizes, and so notes nothing."""
    fixed: list[tuple[int, CodeLine]] = []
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


def bounds_of(program: torch.export.ExportedProgram, names: Sequence[str]) -> list[Bound]:
    """Finds where each of the program's guards first fails, as one axis of the inputs `names` grows."""
    given = set(program.graph_signature.user_inputs)
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in given)
    sizes = {
        (name, k): size.node
        for name, tensor in zip(names, (each for each in values if isinstance(each, torch.Tensor)), strict=False)
        for k, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.hint is not None
    }
    hints, found = {node.expr: node.hint for node in sizes.values()}, []
    shapes = next((node.shape_env for node in sizes.values()), None)
    guards = {shapes.replace(each.expr): each for each in reversed(shapes.guards)} if shapes else {}
    for test, guard in guards.items():
        if not test.free_symbols <= hints.keys() or any(each.is_Integer and each > BEYOND_USE for each in test.atoms()):
            continue
        frame = getattr(getattr(guard, "sloc", None), "framework_loc", None)
        is_own = is_users(getattr(frame, "filename", "<"))
        where = line_among([(frame.filename, frame.lineno)], None, "") if frame and is_own else None
        for axis, node in sizes.items():
            if node.expr in test.free_symbols and (length := _first_to_fail(test, node.expr, hints)):
                found.append(Bound(axis, length, where))
    return found


def _first_to_fail(test: Any, symbol: Any, hints: Mapping[Any, int]) -> int | None:
    import sympy

    def fails(size: int) -> bool:
        return test.xreplace({key: sympy.Integer(n) for key, n in {**hints, symbol: size}.items()}) == sympy.false

    start = max(hints[symbol], 1)
    far = next(filter(fails, (start << k for k in range(1, (BEYOND_USE // start).bit_length(), 2))), None)
    return far and bisect_left(range(far), True, start, key=fails)
