"""Rewrites that suit any op: fold it, cast around it, or keep it apart from its neighbours."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import defs

from bisect_nn.commands.fix.building import require
from bisect_nn.commands.fix.rewrites.explicit import limits_of
from bisect_nn.commands.fix.rewrites.formulas import clamped
from bisect_nn.commands.fix.site import Built, Rewrite, Site, Tensor, always, rewrite

# They only move or choose elements, so any dtype that holds the values gives the same result.
CHOOSING = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split"),
    *("Concat", "Gather", "GatherElements", "GatherND", "Pad", "Trilu", "DepthToSpace", "SpaceToDepth", "Compress"),
    *("Where", "Max", "Min", "Clip", "Relu", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "MaxPool", "Sign"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "NonZero", "ReverseSequence"),
}
# Their result depends on the width of the dtype, or on what a narrow one rounds away.
_TIED_TO_WIDTH = {"Cast", "CastLike", "BitCast", "BitShift", "QuantizeLinear", "DynamicQuantizeLinear", "Range"}


@rewrite(
    "replaced by its value, which no input data can change",
    when=lambda site: site.op_type != "Constant" or "value" not in site.given,
)
def fold(site: Site) -> Built:
    used = [site.uses(slot) for slot in range(len(site.node.output))]
    return [site.constant(site.value(site.output(slot))) if is_used else None for slot, is_used in enumerate(used)]


@rewrite(
    "its result is cast to the dtype that the spec gives it",
    when=lambda site: site.op_type != "Cast" and site.output().dtype.kind != "O",
)
def cast_result(site: Site) -> Built:
    return [site.cast(y, y.dtype) if y.dtype else y for y in site.again()]


@rewrite(
    "its result is reshaped to the shape that the spec gives it",
    when=lambda site: site.op_type != "Reshape" and all(site.shape(site.output())),  # a 0 would copy a dim
)
def reshape_result(site: Site) -> Built:
    first, *others = site.again()
    return [site.reshape(first, site.shape(site.output())), *others]


def _data_type(site: Site) -> np.dtype:
    return site.input(int(site.op_type == "Where")).dtype


def _ignores_the_width(site: Site) -> bool:
    if site.schema is None or not site.schema.inputs or "dtype" in site.schema.attributes:
        return False
    has_default_limits = site.op_type == "Clip" and not (site.optional(1) and site.optional(2))
    is_quantised = "Linear" in site.op_type or "Integer" in site.op_type
    return not (site.op_type in _TIED_TO_WIDTH or is_quantised or (has_default_limits and _data_type(site).kind == "f"))


def _in_dtype(site: Site, wide: type | None) -> Built:
    """Cast the operands that share the data's type parameter, and cast the results back."""
    assert site.schema is not None
    parameter, narrow = site.schema.inputs[int(site.op_type == "Where")].type_str, _data_type(site)

    def shares(formals: Sequence[defs.OpSchema.FormalParameter], slot: int) -> bool:
        return formals[min(slot, len(formals) - 1)].type_str == parameter

    operands = (site.cast(x, wide) if x and shares(site.schema.inputs, k) else x for k, x in enumerate(site.operands))
    results = site.again(*operands)
    if site.op_type in ("ReduceMax", "ReduceMin") and narrow.kind in "iub":  # of nothing, they give the dtype's limit
        results[0].dtype = np.dtype(wide)
        results[0] = clamped(site, results[0], *((0, 1) if narrow.kind == "b" else limits_of(narrow)))
    return [site.cast(y, narrow) if shares(site.schema.outputs, k) else y for k, y in enumerate(results)]


def _wider(site: Site) -> type | None:
    dtype = _data_type(site)
    if dtype.kind in "iu" or (dtype.kind == "b" and site.op_type in CHOOSING):
        return np.int32 if dtype.itemsize < 4 else np.int64 if dtype.itemsize == 4 else None
    return {"float16": np.float32, "bfloat16": np.float32, "float32": np.float64}.get(dtype.name)


@rewrite("computed in a wider dtype between Casts", when=lambda site: _ignores_the_width(site) and _wider(site))
def widen(site: Site) -> Built:
    return _in_dtype(site, _wider(site))


def _exact_float(site: Site) -> type | None:
    dtype = _data_type(site)
    return {1: np.float32, 2: np.float32, 4: np.float64}.get(dtype.itemsize) if dtype.kind in "iub" else None


@rewrite("computed in a float dtype that holds every value exactly", CHOOSING, when=_exact_float)
def choose_among_floats(site: Site) -> Built:
    return _in_dtype(site, _exact_float(site))


def _negated_twice(site: Site, x: Tensor) -> Tensor:
    require(x.dtype.kind in "fib")
    op_type = "Not" if x.dtype.kind == "b" else "Neg"
    return site.op(op_type, site.op(op_type, x))


def _joined_alone(site: Site, x: Tensor) -> Tensor:
    return site.op("Concat", x, axis=0) if site.rank(x) else site.reshape(x, [])


# Each gives its input back bit for bit, and the later ones are harder for an optimiser to see through.
NEUTRAL_OPS: dict[str, Callable[[Site, Tensor], Tensor]] = {
    "an Identity": lambda site, x: site.op("Identity", x),
    "a Concat of one tensor": _joined_alone,
    "a double negation": _negated_twice,
    "a Where with two equal choices": lambda site, x: site.op("Where", np.array(True), x, x),
}


def separate(slot: int, neutral: str) -> Rewrite:
    """Puts a neutral op before one input, so that the node cannot be fused with what makes that input."""

    def build(site: Site) -> Built:
        operands = site.operands
        operands[slot] = NEUTRAL_OPS[neutral](site, site.input(slot))
        return site.again(*operands)

    return Rewrite("separate", f"kept apart from the node before it by {neutral}", frozenset(), always, build)
