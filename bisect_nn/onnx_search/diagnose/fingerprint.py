"""What goes into the fingerprint of a bug in an ONNX graph: its ops and what they need, and then their settings."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from bisect_nn.core.results import Source
from bisect_nn.graph import edit, ops
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.search.fingerprint import fingerprint_from

# Attributes and operands that grow with the model, so that only their signs count.
_SIZES = {
    *("shape", "sizes", "output_shape", "image_shape", "split", "num_outputs", "repeats", "starts", "ends", "pads"),
    *("group", "num_groups", "hidden_size", "q_num_heads", "kv_num_heads", "k", "K", "depth", "indices", "seed"),
}
# Constant operands that choose what an op does. All others are data.
_CHOICES = {"axes", "axis", "steps", "scales", "roi", "min", "max", "constant_value"}


def fingerprint_of(
    essence: Case,
    symptom: Symptom,
    blamed: Sequence[str],
    passes: Sequence[str],
    root: Sequence[object] | None,
    source: Source | None,
) -> str:
    """Names the bug. `essence` has lost the attributes, optional inputs and dtypes that do not matter.

    A failure with a `root` goes by that and by its `source`. The nodes in between play no part.
    """
    code = source and [source.file, source.symbol]  # its line moves with every commit
    family = (
        ["root", sorted(blamed), root]
        if root
        else [symptom.kind, sorted(blamed), sorted(passes), *_ops(essence, symptom)]
    )
    if root:
        details: list[object] = [code]
    elif symptom.kind in ("error", "unsupported"):
        details = [code, symptom.last_stage, symptom.words]
    else:
        details = [sorted(json.dumps([_op(node), sorted(_choices(node, essence))]) for node in essence.operators)]
    return fingerprint_from(family, details)


def _ops(essence: Case, symptom: Symptom) -> list[object]:
    if symptom.kind == "unsupported":
        return [sorted([_op(node)] for node in essence.operators), []]
    return [sorted([_op(node), *traits(node, essence)] for node in essence.operators), dtypes(essence)]


def _choices(node: onnx.NodeProto, case: Case) -> Iterator[str]:
    """The numbers that say what a standard op does. Others may be the user's data, as a tree's thresholds are."""
    if node.domain not in ("", "ai.onnx"):
        return
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.FLOAT and attribute.name not in _SIZES:
            yield f"{attribute.name}={attribute.f:.2g}"
        elif attribute.type in (onnx.AttributeProto.INT, onnx.AttributeProto.INTS):
            yield _described(attribute.name, np.ravel(onnx.helper.get_attribute_value(attribute)))
    arrays = edit.arrays_of(case)
    for slot, name in enumerate(node.input):
        if slot and name in arrays and name not in case.feeds and (formal := ops.formal_input(node, slot, case.model)):
            is_exponent = node.op_type == "Pow" and arrays[name].size == 1
            if is_exponent or formal.name in _SIZES | _CHOICES:
                yield _described(formal.name, arrays[name].ravel())


def _described(name: str, values: np.ndarray) -> str:
    if values.dtype.kind in "OUS":
        return name
    if name in _SIZES or values.size > edit.MOST_SETTING_ELEMENTS:
        return f"{name} {'below 0' * bool(np.any(values < 0))}"
    if name == "perm":  # leading axes that stay where they are make no other bug
        moved = np.flatnonzero(values != np.arange(values.size))
        values = (values - values.size)[min(moved, default=values.size) :]
    # An op that is wrong for one fraction is nearly always wrong for the others.
    return f"{name}={[x if x.is_integer() else f'{np.sign(x)} fraction' for x in map(float, values)]}"


def _op(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def traits(node: onnx.NodeProto, case: Case) -> list[str]:
    """Attributes and operands that the fault needs. Their numbers are left out."""
    schema, found = ops.schema_of(node, case.model), []
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.STRING:
            found.append(f"{attribute.name}={attribute.s.decode(errors='replace')}")
        elif schema and attribute.name in schema.attributes and not schema.attributes[attribute.name].required:
            found.append(attribute.name)
    for slot, name in enumerate(node.input):
        if name and slot and (formal := ops.formal_input(node, slot, case.model)):
            fed = case.feeds.get(name)
            if isinstance(fed, np.ndarray) and fed.dtype == np.int64:
                found.append(f"run-time {formal.name}")
            elif ops.is_optional_input(node, slot, case.model):
                found.append(formal.name)
    return sorted(found)


def dtypes(case: Case) -> list[str]:
    """Of the data that goes in and comes out."""
    arrays = edit.arrays_of(case)
    going_in = {arrays[n.input[0]].dtype.name for n in case.operators if n.input and n.input[0] in arrays}
    elements = (entry.type.tensor_type.elem_type for entry in case.model.graph.output)
    return sorted(going_in | {onnx.helper.tensor_dtype_to_np_dtype(element).name for element in elements if element})
