"""Tells the user's data from the settings that say what an operator does, and lists what is left of both."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx

from bisect_nn.core.results import Retained
from bisect_nn.graph import edit, ops
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.shrink.holdings import Holding, holdings
from bisect_nn.search.plain_values import is_round, special_elements

# What ONNX's schemas call the operands that act as attributes.
_STEERING_OPERANDS = {
    *("shape", "axes", "axis", "pads", "starts", "ends", "steps", "scales", "sizes", "roi", "split", "repeats"),
    *("k", "K", "M", "depth", "size", "output_shape", "image_shape", "block_shape", "position", "cond"),
    *("dft_length", "frame_step", "frame_length", "max_output_boxes_per_class"),
}
_TAKE_ONLY_SIZES = {"ConstantOfShape", "Range"}
_SHAPE_ARITHMETIC = {
    *("Gather", "Slice", "Squeeze", "Unsqueeze", "Concat", "Reshape", "Cast", "Identity", "ReduceProd", "Where"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Min", "Max", "Equal", "Less", "Greater", "Not"),
}
# A larger number in shape arithmetic is more likely an id than a size.
_LARGEST_SIZE = 2**16
# Of the standard ops, these keep vocabularies and patterns in their attributes.
_TEXT_OPS = {"TfIdfVectorizer", "StringNormalizer", "RegexFullMatch", "StringSplit"}
# In other domains, a list or a string is data unless it has one of these names.
_SETTING_ATTRIBUTES = {
    *("kernel_shape", "pads", "strides", "dilations", "axes", "perm", "auto_pad", "mode", "activation"),
    *("post_transform", "aggregate_function", "kernel_type", "norm", "cast_to", "map_form", "case_change_action"),
}
# These give a tree its form. Other numbers in their place make no tree, so only pruning changes them.
_TREE_FORM = ("ids", "leafs", "modes", "roots", "tracks_true")


def is_tree_form(holding: Holding) -> bool:
    is_tree = holding.node is not None and holding.node.op_type.startswith("TreeEnsemble")
    return is_tree and holding.attribute.endswith(_TREE_FORM)


def is_setting_attribute(holding: Holding) -> bool:
    """Modes, axes, window sizes and round coefficients."""
    node = holding.node
    if node is None or holding.size > edit.MOST_SETTING_ELEMENTS:
        return False
    if is_tree_form(holding) or holding.attribute in _SETTING_ATTRIBUTES:
        return True
    values = holding.read()
    if node.domain in ("", "ai.onnx") and node.op_type not in _TEXT_OPS and holding.attribute != "value":
        return values.dtype.kind in "iO" or is_round(values)
    is_count = values.dtype.kind == "i" and not holding.attribute.startswith(("default_", "replaced_"))
    return not values.ndim and (is_round(values) or (is_count and _are_sizes(values)))


def _are_sizes(values: np.ndarray) -> bool:
    plain = values[~special_elements(values)]
    return values.dtype.kind in "iu" and bool(np.all((plain <= _LARGEST_SIZE) & (plain >= -_LARGEST_SIZE)))


def steering_tensors(case: Case) -> set[str]:
    """Small tensors that serve only as shapes, axes, pads and the like, or in working those out."""
    model, nodes = case.model, list(edit.all_nodes(case.model))
    stored = [holding for holding in holdings(case) if holding.node is None]
    small = {h.key: h.read() for h in stored if h.size <= edit.MOST_SETTING_ELEMENTS}
    small = {key: values for key, values in small.items() if values.ndim <= 1}
    uses = defaultdict(list)
    sizes: set[str] = set()  # what is computed from shapes and small constants alone
    for node in nodes:
        for slot, name in enumerate(node.input):
            uses[name].append((node, slot))
        operands = set(node.input) - {""}
        is_arithmetic = node.op_type in _SHAPE_ARITHMETIC and operands & sizes and operands - sizes <= small.keys()
        if is_arithmetic or node.op_type in ops.READS_SHAPE_ONLY:
            sizes.update(node.output)

    def steers(node: onnx.NodeProto, slot: int) -> bool:
        formal = ops.formal_input(node, slot, model)
        return formal is not None and formal.name in _STEERING_OPERANDS

    def serves_sizes(name: str) -> bool:
        return bool(uses[name]) and all(
            steers(node, slot)
            or node.op_type in _TAKE_ONLY_SIZES
            or (node.op_type in _SHAPE_ARITHMETIC and node.output[0] in sizes)
            for node, slot in uses[name]
        )

    for node in reversed(nodes):  # what only goes on to become a shape
        if node.op_type in _SHAPE_ARITHMETIC and serves_sizes(node.output[0]):
            sizes.add(node.output[0])
    return {
        name
        for name, values in small.items()
        if uses[name] and (all(steers(*use) for use in uses[name]) or (_are_sizes(values) and serves_sizes(name)))
    }


def retained(case: Case, replaced: Collection[str], is_renamed: bool) -> Retained:
    """What the case still holds of the user's model and inputs."""
    steering = steering_tensors(case)
    kept = [holding for holding in holdings(case) if holding.size and holding.key not in replaced]

    def is_setting(holding: Holding) -> bool:
        is_coefficient = holding.size == 1 and not holding.is_fed and is_round(holding.read())
        return holding.key in steering or is_coefficient or is_setting_attribute(holding)

    data = {holding.key: holding.is_fed for holding in kept if not is_setting(holding)}
    return Retained(
        weights=tuple(key for key, is_fed in data.items() if not is_fed),
        inputs=tuple(key for key, is_fed in data.items() if is_fed),
        settings=tuple(dict.fromkeys(holding.key for holding in kept if holding.key not in data)),
        names=not is_renamed,
    )
