"""Shrinks a snippet: its tensors, and the values in them and in its statements."""

import ast
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from bisect_nn.core.results import Failure, Mismatch, Retained
from bisect_nn.core.sample import Axis
from bisect_nn.core.store import fetch_tensor
from bisect_nn.pytorch.messages import Snippet
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.search.cropping import SMALL_ENOUGH, cropped_arrays, followed, shrink_dims
from bisect_nn.search.plain_values import is_round, replace_in_halves, round_off, tells_nothing
from bisect_nn.search.shrinking import Fill, Follow, Reducer

# A larger number in a list is more likely an id than a size.
_LARGEST_SIZE = 2**16
_NUMBER = "the number "


class SnippetReducer(Reducer[Snippet, tuple[Snippet, Mismatch]]):
    """`mismatch_in` says how an excerpt's side a goes wrong, or None if that is not the fault."""

    def __init__(self, a: ModuleSide, mismatch: Mismatch, mismatch_in: Callable[[ModuleSide], Mismatch | None]) -> None:
        def still_fails(snippet: Snippet) -> tuple[Snippet, Mismatch] | None:
            self._tests_left -= 1
            return (snippet, found) if (found := mismatch_in(a.of_snippet(snippet))) else None

        assert a.subject.snippet is not None
        super().__init__((a.subject.snippet, mismatch), still_fails)
        self._a, self._tests_left = a, math.inf

    def shrink(self, most_crops: int | None = None) -> None:
        self._tests_left = most_crops or math.inf
        if self.case.elements > SMALL_ENOUGH:
            shrink_dims(self)
        self._tests_left = math.inf
        replace_in_halves(self, list(self.private))
        for key, array in self.private.items():
            round_off(self, key, [array])

    @property
    def private(self) -> dict[str, np.ndarray]:
        """What it still holds of the user's. A number in a statement may be a weight that was read with .item()."""
        numbers = {f"{_NUMBER}{node.value!r}": np.array(node.value) for node in _data_in(_parsed(self.case))}
        held = {name: array for name, array in self.arrays(self.case).items() if not tells_nothing(array)}
        return {key: array for key, array in (held | numbers).items() if key not in self.replaced}

    @property
    def retained(self) -> Retained:
        inputs = tuple(key for key in self.private if key in self.case.feeds)
        return Retained(tuple(key for key in self.private if key not in inputs), inputs)

    @property
    def case(self) -> Snippet:
        return self.best[0]

    def arrays(self, case: Snippet) -> dict[str, np.ndarray]:
        return {name: fetch_tensor(value) for name, value in case.values.items()}

    def cropped(self, case: Snippet, windows: Mapping[Axis, slice], follow: Follow | None = None) -> Snippet | None:
        arrays, exported_at = self.arrays(case), {name: list(shape) for name, shape in case.exported_at.items()}
        for (name, k), window in windows.items():
            if name in exported_at:
                if _is_open(self._a.options, list(exported_at).index(name), name, k):
                    return None
                exported_at[name][k] = len(range(arrays[name].shape[k])[window])
        changed, tree = arrays | cropped_arrays(arrays, windows), _parsed(case)
        if follow:
            (name, k), old, new, is_aligned = follow
            _follow(tree, old, new, k - arrays[name].ndim if is_aligned else None)
            changed |= {
                key: np.asarray(array % new)
                for key, array in changed.items()
                if array.dtype == np.int64 and not is_aligned
            }
        return replace(case, statements=_statements(tree), values=changed, exported_at=exported_at)

    def filled(self, case: Snippet, keys: Collection[str], fill: Fill) -> Snippet:
        tree = _parsed(case)
        for node in list(_data_in(tree)):
            if f"{_NUMBER}{node.value!r}" in keys:
                node.value = fill(np.array([node.value] * 4))[
                    -1
                ].item()  # the first of a pattern tends to change nothing
        values = {name: fill(array) if name in keys else array for name, array in self.arrays(case).items()}
        return replace(case, statements=_statements(tree), values=values)

    def runs(self, case: Snippet) -> bool:
        side = self._a.of_snippet(case)
        return self._tests_left > 0 and not isinstance(side.outputs(side.example), Failure)

    def worst_element(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        side, difference = self._a.of_snippet(self.case), self.best[1].difference
        outputs = side.outputs(side.example)
        if difference is None or isinstance(outputs, Failure):
            return None
        arrays = (array for array in map(fetch_tensor, outputs.values()) if array.size == difference.size)
        return difference.index, next((array.shape for array in arrays), ())


def _is_open(options: Mapping, position: int, name: str, axis: int) -> bool:
    return (
        bool(options["dynamic_shapes"][position][axis]) if options["dynamo"] else axis in options["dynamic_axes"][name]
    )


def _parsed(snippet: Snippet) -> ast.Module:
    return ast.parse("\n".join(snippet.statements))


def _statements(tree: ast.Module) -> tuple[str, ...]:
    return tuple(ast.unparse(tree).splitlines())


def _data_in(tree: ast.AST) -> Iterator[ast.Constant]:
    """The numbers that are neither round nor sizes."""
    listed = {id(item) for node in ast.walk(tree) if isinstance(node, ast.List | ast.Tuple) for item in node.elts}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            is_size = isinstance(node.value, int) and id(node) in listed and node.value <= _LARGEST_SIZE
            if not is_size and not is_round(np.array(node.value)):
                yield node


def _follow(tree: ast.AST, old: int, new: int, place: int | None) -> None:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        reshapes = any(word in ast.unparse(call.func) for word in ("view", "reshape", "unflatten"))
        is_spread = reshapes and all(isinstance(each, ast.Constant | ast.UnaryOp) for each in call.args)  # x.view(2, 8)
        for argument in [ast.List(call.args)] if is_spread else call.args:
            items = argument.elts if isinstance(argument, ast.List | ast.Tuple) else [argument] if place is None else []
            sizes = [item.value if isinstance(item, ast.Constant) and type(item.value) is int else -1 for item in items]
            for item, size, now in zip(items, sizes, followed(sizes, old, new, place, reshapes), strict=True):
                if isinstance(item, ast.Constant) and size != now:
                    item.value = now
