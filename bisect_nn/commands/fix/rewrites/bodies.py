"""Rewrites that put a body in the place of its node: a function, a branch, or the steps of a loop."""

import numpy as np
import onnx
import onnx.inliner
from onnx import helper

from bisect_nn.commands.fix.building import NotApplicable, require
from bisect_nn.commands.fix.site import Built, Site, Tensor, always, rewrite
from bisect_nn.graph import walk
from bisect_nn.graph.edit import INVALID
from bisect_nn.graph.slicing import empty_like, untyped

MOST_UNROLLED_NODES = 4096
# The spec's bodies for these are the same function at all values. Others overflow, as Softplus's does, lose their
# digits, as LayerNormalization's does, forget a default, as Clip's does, or fail at a size of 1, as AffineGrid's does.
SOUNDLY_DEFINED = (
    "Attention BlackmanWindow CastLike CenterCropPad DynamicQuantizeLinear GreaterOrEqual "
    "HammingWindow HannWindow HardSwish LessOrEqual NegativeLogLikelihoodLoss RotaryEmbedding SequenceMap Shrink "
    "SoftmaxCrossEntropyLoss Softsign Swish"
)


@rewrite("replaced by the body of its function", when=lambda site: site.graph.function_of(site.node))
def expand_function(site: Site) -> Built:
    return _inlined(site)


@rewrite("replaced by the ops that the spec defines it with", SOUNDLY_DEFINED, when=always, widens=True)
def expand_definition(site: Site) -> Built:
    return _inlined(site)


def _inlined(site: Site) -> Built:
    schema, node = site.schema, site.node
    inputs = [site.tensor(name) for name in walk.reads(node)]
    require(all(x.dtype for x in inputs))
    model = empty_like(site.graph)
    model.functions.extend(site.graph.model.functions)
    call = model.graph.node.add()
    call.CopyFrom(node)
    for name, formal in schema.attributes.items() if schema else ():  # the inliner leaves defaults out
        if name not in site.given and formal.default_value.name:
            call.attribute.append(formal.default_value)
    for x in inputs:
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(x.name, element, [None] * site.rank(x)))
    model.graph.output.extend(untyped(name) for name in node.output if name)
    try:
        body = onnx.inliner.inline_selected_functions(
            model, [(node.domain, node.op_type)], inline_schema_functions=True
        )
    except INVALID:
        raise NotApplicable from None
    results = iter(site.splice(body.graph, inputs))
    return [next(results) if name else None for name in node.output]


@rewrite("replaced by the branch that it always takes", "If", when=always)
def take_branch(site: Site) -> Built:
    return site.splice(site.given["then_branch" if site.value(site.input()).all() else "else_branch"], [])


def _stacked(site: Site, steps: list[Tensor], axis: int = 0) -> Tensor:
    return site.op("Concat", *(site.op("Unsqueeze", step, axes=[axis]) for step in steps), axis=axis)


def _never_ends_early(site: Site, body: onnx.GraphProto) -> bool:
    """Whether the body hands its condition on as it came, or as a constant true."""
    name, sources = body.output[0].name, {node.output[0]: node for node in body.node}
    while name in sources and sources[name].op_type == "Identity":
        name = sources[name].input[0]
    if name in sources:
        node = sources[name]
        return node.op_type == "Constant" and bool(onnx.numpy_helper.to_array(node.attribute[0].t).all())
    if name in walk.captures(body):
        return bool(site.value(site.tensor(name)).all())
    own = (onnx.numpy_helper.to_array(tensor).all() for tensor in body.initializer if tensor.name == name)
    return name == body.input[1].name or bool(next(own, False))


def _takes_few_and_fixed_steps(site: Site) -> bool:
    body, count = site.given["body"], int(site.value(site.input()).item())
    starts = not site.optional(1) or site.value(site.input(1)).all()
    return bool(starts) and 0 < count * len(body.node) <= MOST_UNROLLED_NODES and _never_ends_early(site, body)


@rewrite("unrolled, since its number of steps is fixed", "Loop", when=_takes_few_and_fixed_steps)
def unroll_loop(site: Site) -> Built:
    body, count = site.given["body"], int(site.value(site.input()).item())
    state, scans = [site.tensor(name) for name in site.node.input[2:]], []
    for step in range(count):
        _, *results = site.splice(body, [site.constant(step, np.int64), site.constant(True), *state])
        state = results[: len(state)]
        scans.append(results[len(state) :])
    return [*state, *(_stacked(site, list(steps)) for steps in zip(*scans, strict=True))]


def _scan_length(site: Site) -> int:
    first = site.inputs[-site.given["num_scan_inputs"]]
    return site.size(first, site.given.get("scan_input_axes", [0])[0])


@rewrite(
    "unrolled, since its number of steps is fixed",
    "Scan",
    when=lambda site: site.opset > 8 and 0 < _scan_length(site) * len(site.given["body"].node) <= MOST_UNROLLED_NODES,
)
def unroll_scan(site: Site) -> Built:
    body, count = site.given["body"], site.given["num_scan_inputs"]
    state, scanned, scans = site.inputs[:-count], site.inputs[-count:], []

    def layout(kind: str, n: int) -> list[tuple[int, int]]:
        axes, directions = (site.given.get(f"scan_{kind}_{key}", [0] * n) for key in ("axes", "directions"))
        return list(zip(axes, directions, strict=True))

    length = _scan_length(site)
    for step in range(length):
        items = [
            site.take(x, np.array(length - 1 - step if backwards else step), axis)
            for x, (axis, backwards) in zip(scanned, layout("input", count), strict=True)
        ]
        results = site.splice(body, [*state, *items])
        state = results[: len(state)]
        scans.append(results[len(state) :])
    columns = zip(zip(*scans, strict=True), layout("output", len(scans[0])), strict=True)
    return [*state, *(_stacked(site, list(steps[:: -1 if back else 1]), axis) for steps, (axis, back) in columns)]
