"""Reads `--shapes`, in trtexec's spelling (a:1x3,b:4) and Polygraphy's (a:[1,3] b:[4])."""

import re
import shlex
from collections.abc import Mapping, Sequence
from numbers import Integral

from bisect_nn.core.errors import UsageError

Shapes = dict[str, tuple[int, ...]]
ShapesArgument = str | Sequence[str] | Mapping[str, Sequence[int]] | None

# The name is as short as lets the rest parse, so it may hold colons.
_ENTRY = re.compile(r"\s*(.+?):\s*(\[[\d\s,]*\]|\d+(?:[xX]\d+)*|scalar)(?:\s*,|\s+|$)")


def _is_size(dim: object) -> bool:
    return isinstance(dim, Integral) and int(dim) >= 0


def show_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """As an argument in a shell."""
    return shlex.quote(",".join(f"{name}:{'x'.join(map(str, shape)) or 'scalar'}" for name, shape in shapes.items()))


def parse_shapes(given: ShapesArgument) -> Shapes:
    if isinstance(given, Mapping):
        if not all(isinstance(dims, list | tuple) and all(_is_size(d) for d in dims) for dims in given.values()):
            raise UsageError(f"The shapes {dict(given)} are not lists of whole numbers, such as [1, 3, 8, 8].")
        return {name: tuple(map(int, dims)) for name, dims in given.items()}
    shapes: Shapes = {}
    for text in map(str, [given] if isinstance(given, str) else given or []):
        position = 0
        while position < len(text.rstrip()):
            entry = _ENTRY.match(text, position)
            if entry is None:
                raise UsageError(f"Cannot read the shape {text[position:]!r}. Write NAME:1x3x8x8 or NAME:[1,3,8,8].")
            shapes[entry[1].strip("'\"")] = tuple(map(int, re.findall(r"\d+", entry[2])))
            position = entry.end()
    return shapes
