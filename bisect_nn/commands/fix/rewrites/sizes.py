"""Rewrites that work a node's sizes out anew, straight from the dims that they stem from.

Exporters reach a size by long ways round, on which a compiler loses track of it. These read tensors far above
the node, so they are made on the whole model and not on a slice.
"""

from typing import Any

import numpy as np

from bisect_nn.commands.fix.building import has_formula
from bisect_nn.commands.fix.lengths import AxisSize, Formula, Length
from bisect_nn.commands.fix.site import Built, Site, rewrite
from bisect_nn.commands.fix.size_rules import range_length, slice_position
from bisect_nn.graph import walk

# The operands that compilers want as shapes. Any other is data.
_SHAPE_SLOTS = {"Reshape": [1], "Expand": [1], "ConstantOfShape": [0], "Slice": [1, 2], "Resize": [3]}


def _operand(site: Site, slot: int) -> Any:
    """Its elements as lengths, or None."""
    lengths = site.known.lengths(site.node.input[slot]) if any(site.node.input[slot : slot + 1]) else None
    return None if lengths is None else lengths.tolist()


def _result_dims(site: Site) -> list[Length | None]:
    """None for a size that can be read from the result alone."""
    name = site.node.output[0]

    def is_own(length: Length) -> bool:
        unknowns = length.unknowns if isinstance(length, Formula) else ()
        return any(isinstance(unknown, AxisSize) and unknown.tensor == name for unknown in unknowns)

    return [None if is_own(length) else length for length in site.known.dims(name) or ()]


def _counts_up_to_an_open_size(site: Site) -> bool:
    ends = [_operand(site, slot) for slot in range(3)]
    return all(isinstance(end, int | Formula) for end in ends) and range_length(*ends) is not None


@rewrite("written as a running sum of ones", "Range", when=_counts_up_to_an_open_size)
def range_by_counting(site: Site) -> Built:
    start, limit, delta = (_operand(site, slot) for slot in range(3))
    y = site.positions(range_length(start, limit, delta) or 0)
    y = y if delta == 1 else site.compute("Mul", y, delta)
    y = y if start == 0 else site.op("Add", y, start)
    return site.cast(y, site.output().dtype)


def _has_an_open_result(site: Site) -> bool:
    """Without `allowzero`, a -1 cannot be replaced by a size that may be 0."""
    dims = _result_dims(site)
    if site.op_type == "Tile":
        sizes, repeats = site.known.dims(site.node.input[0]), _operand(site, 1)
        is_expand = sizes and repeats and all(1 in pair for pair in zip(sizes, repeats, strict=True))
        return bool(is_expand) and has_formula(repeats) and None not in dims
    return has_formula(dims) and None not in dims and 0 not in dims and (site.op_type == "Expand" or site.opset >= 14)


@rewrite("its whole target shape is worked out", "Reshape Expand Tile", when=_has_an_open_result)
def spell_open_shape(site: Site) -> Built:
    dims: Any = _result_dims(site)
    if dims == site.known.dims(site.node.input[0]):
        return site.input()
    return (
        site.reshape(site.input(), dims) if site.op_type == "Reshape" else site.op("Expand", site.input(), shape=dims)
    )


def _bounds(site: Site) -> list[tuple[int, Length, Length]] | None:
    """Of a Slice in steps of 1 that no size makes clamp: the axes that it shortens, with its start and end there."""
    dims, starts, ends = site.known.dims(site.node.input[0]), _operand(site, 1), _operand(site, 2)
    if not (dims and starts and ends) or (site.optional(4) and set(_operand(site, 4) or [0]) != {1}):
        return None
    axes = _operand(site, 3) if site.optional(3) else range(len(starts))
    if axes is None or has_formula(axes) or not has_formula([*starts, *ends, *(dims[axis] for axis in axes)]):
        return None
    found: Any = [
        (axis, slice_position(start, dims[axis]), slice_position(end, dims[axis]))
        for axis, start, end in zip(axes, starts, ends, strict=True)
    ]
    return None if any(None in each for each in found) else [b for b in found if b[1:] != (0, dims[b[0]])]


@rewrite("its bounds are worked out", "Slice", when=lambda site: _bounds(site) is not None)
def spell_open_bounds(site: Site) -> Built:
    if not (bounds := _bounds(site)):
        return site.input()
    axes, starts, ends = map(list, zip(*bounds, strict=True))
    return site.op("Slice", site.input(), starts=starts, ends=ends, axes=axes)


def _reads_an_open_size(site: Site) -> bool:
    return not walk.subgraphs(site.node) and any(name in site.known.formulas for name in site.node.input)


@rewrite("the sizes that it reads are worked out", when=_reads_an_open_size)
def spell_open_operands(site: Site) -> Built:
    operands = site.operands
    for slot, name in enumerate(site.node.input):
        if (lengths := site.known.formulas.get(name)) is not None:
            dtype = site.input(slot).dtype
            is_shape = slot in _SHAPE_SLOTS.get(site.op_type, ()) and dtype == np.int64
            operands[slot] = site.sizes(lengths.tolist()) if is_shape else site.numbers(lengths, dtype)
    return site.again(*operands)


# The first that applies to a node is taken.
SIZE_REWRITES = (range_by_counting, spell_open_shape, spell_open_bounds, spell_open_operands)
