"""Crops the tensors of an ONNX case. Sizes in its operands, attributes and bodies may follow."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from bisect_nn.core.sample import Axis
from bisect_nn.graph import edit, walk
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.shrink.holdings import Holding, attributes_of
from bisect_nn.onnx_search.shrink.private import is_setting_attribute
from bisect_nn.search.cropping import cropped_arrays, followed
from bisect_nn.search.shrinking import Follow

SIZE_ATTRIBUTES = {"kernel_shape", "output_shape", "group", "num_groups", "hidden_size", "split", "shape"}
INDEXING_OPS = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
# Attributes that say how long a list is.
COUNTS = ("n_supports", "targets")


def cropped(case: Case, windows: Mapping[Axis, slice], follow: Follow | None = None) -> Case | None:
    arrays, model = edit.arrays_of(case), walk.copy_of(case.model)
    changed = cropped_arrays(arrays, windows)
    if follow is not None:
        (name, k), old, new, aligned = follow
        place = k - arrays[name].ndim if aligned else None
        settings = edit.settings_of(case)
        for operand, array in arrays.items():
            readers = {node.op_type for node, slot in edit.nested_uses(case, operand) if slot == 1}
            if array.dtype.kind == "i" and readers & INDEXING_OPS:
                changed[operand] = np.asarray(changed.get(operand, array) % new)
            elif array.dtype == np.int64 and operand in settings and operand not in changed:
                sizes = followed(array.reshape(-1).tolist(), old, new, place, products="Reshape" in readers)
                changed[operand] = np.array(sizes, np.int64).reshape(array.shape)
        _follow_in_model(model, old, new, place)
    else:  # ONNX does not check what a loop's body declares, so a size that may have changed is left open
        old_sizes = {arrays[name].shape[k] for name, k in windows}
        for dim in (dim for dims in _dims_in_bodies(model) for dim in dims if dim.dim_value in old_sizes):
            dim.ClearField("dim_value")
    return edit.with_arrays(case, changed, model)


def _follow_in_model(model: onnx.ModelProto, old: int, new: int, place: int | None) -> None:
    for node in walk.nested_nodes(model.graph.node):
        for attribute in (a for a in node.attribute if a.name in SIZE_ATTRIBUTES):
            attribute.ints[:] = followed(attribute.ints, old, new, place)
            if attribute.i == old:
                attribute.i = new
        if node.domain == "ai.onnx.ml":  # these ops keep their weights for each feature in attributes
            scale_lists(node, old, new, multiples=True)
    for dims in _dims_in_bodies(model):
        for dim, size in zip(dims, followed([dim.dim_value for dim in dims], old, new, place), strict=True):
            if size != dim.dim_value:
                dim.dim_value = size


def _dims_in_bodies(model: onnx.ModelProto) -> list[Sequence[onnx.TensorShapeProto.Dimension]]:
    ends = (entry for body in edit.graphs(model)[1:] for entry in (*body.input, *body.output))
    return [entry.type.tensor_type.shape.dim for entry in ends]


def scale_lists(node: onnx.NodeProto, old: int, new: int, multiples: bool) -> None:
    """Crops the lists of `old` items to `new`. With `multiples`, those with several for each item keep their ratio."""
    for holding in data_lists(node):
        if holding.size == old or (multiples and holding.size % old == 0):
            holding.write(holding.read()[: holding.size // old * new])
    for count in (a for a in node.attribute if a.name in COUNTS and a.i == old):
        count.i = new


def data_lists(node: onnx.NodeProto) -> list[Holding]:
    """The lists of data in its attributes. A tree's refer to each other by position, and have a pass of their own."""
    found = () if node.op_type.startswith("TreeEnsemble") else attributes_of(node)
    return [h for h in found if h.node and h.size > 1 and h.read().ndim == 1 and not is_setting_attribute(h)]
