"""Proposes other sizes and values for generated inputs that a node refused. Only a run tells which are right."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from bisect_nn.core.sample import Axis, Fill, Recipe
from bisect_nn.core.tolerance import is_float
from bisect_nn.graph import walk, weights
from bisect_nn.graph.generate import dims_of, dtype_of
from bisect_nn.graph.index import Graph

# What published models were trained at.
USUAL_SIDES = (256, 384, 512, 448, 518, 336, 299, 320, 640, 128, 64, 32, 28, 96, 112, 160, 192, 240, 288, 416, 1024)
USUAL_LENGTHS = (8, 32, 64, 128, 77, 256, 512, 1024, 3000, 4096, 16000, 4, 3, 2)
SCALINGS = (1 / 2, 2, 1 / 4, 4, 1 / 8, 8)
MOST_ELEMENTS = 1 << 24
MOST_NUMBERS, NEARBY_NODES, MOST_LISTED_ELEMENTS = 12, 12, 8

Group = tuple[Axis, ...]  # axes of one size, which change together


class Refusal:
    """A recipe with the node that refused it, if that is known, and the numbers in the error."""

    def __init__(self, graph: Graph, recipe: Recipe, node: int | None, step: int, numbers: Sequence[int]) -> None:
        """`step` counts on from the node, through those in its bodies."""
        self.graph, self.recipe, self.node = graph, recipe, node
        if node is not None and [*walk.nested_nodes([graph.nodes[node]])][step].op_type in ("RNN", "GRU", "LSTM"):
            self.recipe = next(self._with_sizes(dict.fromkeys(self._batches_of_states, 1)), recipe)
        self.said = _distinct(numbers)[:MOST_NUMBERS]

    @cached_property
    def upstream(self) -> Sequence[int]:
        """The refusing node and its ancestors, nearest first, or all nodes when it is not known."""
        everything = range(len(self.graph.nodes))
        return everything if self.node is None else [self.node, *self.graph.ancestors(self.node, everything)]

    @cached_property
    def suspects(self) -> list[str]:
        read = {name for i in self.upstream for name in self.graph.reads[i]}
        return [name for name in self.recipe.names if name in read]

    @cached_property
    def nearby(self) -> list[int]:
        return _distinct(_numbers_at(self.graph, self.upstream[:NEARBY_NODES]))[:MOST_NUMBERS]

    @cached_property
    def strides(self) -> list[int]:
        attributes = (a for i in self.upstream for a in self.graph.nodes[i].attribute)
        return _distinct(n for a in attributes if a.name == "strides" for n in a.ints)

    def likely(self) -> Iterator[Recipe]:
        """The recipes that the other inputs, the error and the nodes nearby point to."""
        yield self.recipe
        yield from self._resized([self._sums(group) for group in self.groups])
        yield from self._resized([self._grids(group) for group in self.groups])
        yield from self._refilled()
        yield from self._resized([[*self.said, *self._in_proportion(g), *self._divisible(g)] for g in self.groups])
        varying = [axis for axis in self.recipe.free if self._size(axis) > 1]
        for scaling in SCALINGS if self.groups else ():  # which keeps the sums between dims
            yield from self._with_sizes({axis: max(2, int(self._size(axis) * scaling)) for axis in varying})
        yield from self._resized([[*self._other_sizes(group), *self.nearby] for group in self.groups])

    def usual(self) -> Iterator[Recipe]:
        is_image = [len(self.recipe.shapes[group[0][0]]) > 3 for group in self.groups]
        yield from self._resized([USUAL_SIDES + USUAL_LENGTHS if image else USUAL_LENGTHS for image in is_image])

    def with_ones(self) -> Iterator[Recipe]:
        """Recipes with dims of 1. They are the last resort, since a 1 broadcasts, and so tests little."""
        for group in self.groups:
            yield from self._with_sizes(dict.fromkeys(group, 1))

    @property
    def _batches_of_states(self) -> list[Axis]:
        """A recurrent state is [layers, batch, width], and by default its batch is taken for a length."""
        free, shapes = self.recipe.free, self.recipe.shapes
        return [(name, k) for name, k in free if k == 1 and len(shapes[name]) == 3 and (name, 0) not in free]

    def _size(self, axis: Axis) -> int:
        return self.recipe.shapes[axis[0]][axis[1]]

    def _other_sizes(self, group: Group) -> list[int]:
        """Of the dynamic dims of the other inputs."""
        sizes = set()
        for name in self.recipe.shapes.keys() - {name for name, _ in group}:
            dims = zip(self.recipe.shapes[name], dims_of(self.graph.inputs[name]) or (), strict=False)
            sizes |= {size for size, dim in dims if isinstance(dim, str)}
        return _distinct(sorted(sizes))

    def _sums(self, group: Group) -> list[int]:
        """The group may be the total of two other dims, or one of the parts."""
        sizes = self._other_sizes(group)
        pairs = [*itertools.combinations(sizes, 2), *((n, n) for n in sizes), *((1, n) for n in sizes)]
        return [size for a, b in pairs for size in (a + b, b - a)]

    @cached_property
    def groups(self) -> list[Group]:
        """Axes that change together: an image's sides, a named dim, one axis of look-alike inputs, each alone."""
        kinds: list[dict[object, list[Axis]]] = [defaultdict(list) for _ in range(5)]
        for axis in self.recipe.free:
            entry, size = self.graph.inputs[axis[0]], self._size(axis)
            dims = dims_of(entry) or []
            look = dtype_of(entry), axis[1], size, tuple(d if isinstance(d, int) else None for d in dims)
            is_side = len(dims) > 3 and size > 1
            sides = [size if is_side and axis[1] in at else None for at in ((2, 3, 4), (1, 2))]
            for kind, key in zip(kinds, (*sides, dims[axis[1]] or None, look, axis), strict=True):
                if key is not None:
                    kind[key].append(axis)
        every = (tuple(group) for kind in kinds for group in kind.values())
        groups = (group for group in every if any(name in self.suspects for name, _ in group))
        return sorted(dict.fromkeys(groups), key=lambda group: self._size(group[0]) == 1)  # a batch is seldom at fault

    def _grids(self, group: Group) -> list[int]:
        """A table of positions has a row for each patch of a square image, and may have one for a class token."""
        counts = [n - extra for n in self.said for extra in (0, 1) if math.isqrt(n - extra) ** 2 == n - extra]
        return [math.isqrt(n) * stride for n in counts for stride in self.strides if len(group) > 1]

    def _in_proportion(self, group: Group) -> Iterator[int]:
        """A node got one of these numbers and wanted another. An image's area goes with the square of its side."""
        size = self._size(group[0])
        for got, wanted in itertools.product(self.said, [*self.said, *self.nearby]):
            area = size * size * wanted
            if len(group) > 1 and area % got == 0 and math.isqrt(area // got) ** 2 == area // got:
                yield math.isqrt(area // got)
            if got % size == 0 and size * wanted % got == 0:
                yield size * wanted // got

    def _divisible(self, group: Group) -> list[int]:
        """The next multiple of a patch, a window or a stride."""
        size = self._size(group[0])
        return [n * math.ceil(size / n) for n in (*self.strides, *self.nearby)] if size > 1 else []

    def _resized(self, sizes: Sequence[Sequence[int]]) -> Iterator[Recipe]:
        """Each group's best size comes before any group's second best."""
        for turn in itertools.zip_longest(*map(dict.fromkeys, sizes), fillvalue=0):
            for group, size in zip(self.groups, turn, strict=True):
                yield from self._with_sizes(dict.fromkeys(group, size)) if size > 1 else ()

    def _with_sizes(self, sizes: dict[Axis, int]) -> Iterator[Recipe]:
        shapes = {
            name: tuple(sizes.get((name, k), n) for k, n in enumerate(shape))
            for name, shape in self.recipe.shapes.items()
        }
        if all(math.prod(shapes[name]) <= MOST_ELEMENTS for name, _ in sizes):
            yield replace(self.recipe, shapes=shapes)

    def _refilled(self) -> Iterator[Recipe]:
        """One input at a time, and then all the integers at once."""
        recipe = self.recipe
        for turn in itertools.zip_longest(*map(self._fills, self.suspects)):
            for name, fill in zip(self.suspects, turn, strict=True):
                if fill is not None:
                    yield replace(recipe, fills={**recipe.fills, name: fill})
        integers = [name for name in self.suspects if dtype_of(self.graph.inputs[name]).kind in "iu"]
        for each in (0,), (1,):
            yield replace(recipe, fills={**recipe.fills, **dict.fromkeys(integers, each)})

    def _fills(self, name: str) -> list[Fill]:
        shape, dtype = self.recipe.shapes[name], dtype_of(self.graph.inputs[name])
        count = math.prod(shape)
        if is_float(dtype):
            # Many floats are data. A few are scales, limits or sizes.
            return [(1,), (2,), (0,), (16,)] if count <= MOST_LISTED_ELEMENTS else ["fractions"]
        if dtype.kind not in "iu":
            return [(0,), (1,)] if dtype.kind == "b" else []
        if count > MOST_LISTED_ELEMENTS:
            return ["bits", "counting", (0,), (1,)]
        others = [other for key, other in self.recipe.shapes.items() if key != name]
        like_shapes = [other[-count:] for other in others if len(other) >= count > 1]
        numbers = _distinct([*(n for other in others for n in other), *self.nearby, *self.said])
        limit = 1 << 8 * dtype.itemsize - 1
        listed = [fill for fill in (*like_shapes, *((n,) for n in numbers)) if max(fill) < limit]
        return list(dict.fromkeys([*listed[: len(like_shapes)], (1,), (0,), "counting", *listed]))


def _distinct(numbers: Iterable[int]) -> list[int]:
    return [n for n in dict.fromkeys(numbers) if 1 < n <= MOST_ELEMENTS]


def _numbers_at(graph: Graph, nodes: Sequence[int]) -> Iterator[int]:
    """The small integer constants of these nodes, and the dims of their weights."""
    for node in nodes:
        yield from (a.i for a in graph.nodes[node].attribute if a.name == "blocksize")
        for tensor in filter(None, map(graph.literal, graph.reads[node])):
            is_listed = math.prod(tensor.dims) <= MOST_LISTED_ELEMENTS
            values = weights.to_array(tensor, graph.folder) if is_listed else None
            yield from values.ravel().tolist() if values is not None and values.dtype.kind in "iu" else tensor.dims
