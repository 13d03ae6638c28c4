"""Tells in which outputs onnx2tf has put the channels last, which it does not say.

Only shapes and ops are asked. The reading that is nearer to the right values would hide a lost transpose.
These functions go into `repro.py` as they stand.
"""

import re
from typing import Any


def channel_axes(ops: Any, ranks: Any, start: Any, is_last: Any) -> Any:
    """Follows the channels from the tensors in `start`, and from convolutions and pools, to each tensor's axis.

    An op is its type, inputs, outputs and permutation. None stands for a tensor in which the channels got lost.
    """
    axes = dict(start)
    for kind, reads, writes, perm in ops:
        known = {axes[x] if ranks.get(x) == ranks.get(writes[0]) else None for x in reads if x in axes}
        if re.search("(?i)^(?!max_?unpool).*(conv|pool)", kind):
            known = {ranks[writes[0]] - 1 if is_last else 1}
        elif re.search(
            "(?i)reshape|matmul|connected|einsum|gather|scatter|lstm|gru|rnn|^if|while|loop|scan|flex", kind
        ):
            known = known and {None}
        elif kind.lower() == "transpose":
            known = {perm.index(axis) if perm and axis is not None else None for axis in known}
        if known:
            axes |= dict.fromkeys(writes, None if len(known) > 1 else known.pop())
    return axes


def output_layouts(converted: Any, model: Any) -> Any:
    """For each output "first" or "last", or None where the converted model does not show which."""
    from ai_edge_litert.interpreter import Interpreter

    def fits(found: Any, declared: Any) -> Any:
        return len(found) == len(declared) and all(n in (m, -1) for n, m in zip(declared, found, strict=True))

    graph, lite = model.graph, Interpreter(model_content=converted)
    dims = {
        entry.name: [dim.dim_value if dim.HasField("dim_value") else -1 for dim in entry.type.tensor_type.shape.dim]
        for entry in (*graph.value_info, *graph.input, *graph.output)
    }
    ends, tensors = lite.get_signature_runner(), {each["index"]: each for each in lite.get_tensor_details()}
    shapes = {index: each["shape_signature"].tolist() for index, each in tensors.items()}
    fed = {name: each["index"] for name, each in ends.get_input_details().items() if 3 <= len(dims[name]) <= 5}
    moved = {index: len(dims[name]) - 1 for name, index in fed.items() if not fits(shapes[index], dims[name])}
    lite_ops: Any = []
    for op in (op for op in lite._get_ops_details() if op["op_name"] != "DELEGATE"):
        is_fixed = op["op_name"] == "TRANSPOSE" and all(op["inputs"][1] not in each[2] for each in lite_ops)
        perm = lite.get_tensor(op["inputs"][1]).tolist() if is_fixed else None
        lite_ops.append((op["op_name"], list(op["inputs"]), list(op["outputs"]), perm))
    ranks = {index: len(shape) for index, shape in shapes.items()}
    behind_a_move = channel_axes(lite_ops, ranks, moved, True)
    theirs = channel_axes(lite_ops, ranks, dict.fromkeys(fed.values(), 1) | moved, True)
    own_ops = [
        (node.op_type, node.input, node.output, [k for a in node.attribute if a.name == "perm" for k in a.ints])
        for node in graph.node
    ]
    ours = channel_axes(own_ops, {name: len(each) for name, each in dims.items()}, dict.fromkeys(fed, 1), False)

    layouts: Any = {entry.name: "first" for entry in graph.output}
    for name, details in ends.get_output_details().items():
        shape, declared, index = shapes[details["index"]], dims.get(name, []), details["index"]
        if not 3 <= len(shape) <= 5 or set(shape[1:]) == {1}:
            continue
        as_first, as_last = fits(shape, declared), fits([shape[0], shape[-1], *shape[1:-1]], declared)
        if as_first != as_last:
            layouts[name] = "last" if as_last else "first"
        elif index in behind_a_move and (as_first or -1 in shape or not declared):  # or else the shape is wrong
            axis, own, last = theirs[index], ours.get(name), len(shape) - 1
            is_shown = own is not None and axis in (own, 1, last)
            layouts[name] = None if not is_shown else "last" if (own, axis) == (1, last) else "first"
    return layouts


def with_flat_outputs(original: Any, names: Any) -> Any:
    """A copy that gives each of these outputs as a vector and a shape, which have no layout."""
    import onnx

    model, make = onnx.ModelProto.FromString(original.SerializeToString()), onnx.helper
    model.graph.initializer.append(make.make_tensor("all_elements", onnx.TensorProto.INT64, [1], [-1]))
    del model.graph.output[:]
    for entry in original.graph.output:
        if entry.name not in names:
            model.graph.output.append(entry)
            continue
        flat, shape, element = f"{entry.name}_flat", f"{entry.name}_shape", entry.type.tensor_type.elem_type
        model.graph.node.append(make.make_node("Reshape", [entry.name, "all_elements"], [flat]))
        model.graph.node.append(make.make_node("Shape", [entry.name], [shape]))
        model.graph.output.append(make.make_tensor_value_info(flat, element, [None]))
        model.graph.output.append(make.make_tensor_value_info(shape, onnx.TensorProto.INT64, [None]))
    return onnx.shape_inference.infer_shapes(model, data_prop=True)
