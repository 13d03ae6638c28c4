"""Relax pipelines with a faulty rewrite, which turns Relu into a leaky one."""

import tvm
from tvm import relax
from tvm.relax.dpl import is_op, rewrite_call, wildcard


def leak(pattern, name):
    @relax.transform.function_pass(opt_level=0, name=name)
    def rewrite(function, _module, _context):
        return rewrite_call(
            is_op("relax.nn.relu")(pattern), lambda _, found: relax.op.nn.leakyrelu(found[pattern], 0.1), function
        )

    return rewrite


def pipeline(module):
    return leak(wildcard(), "LeakEveryRelu")(module)


def after_conv(module):
    """Only where Relu follows a Conv and its bias."""
    biased = is_op("relax.add")(is_op("relax.nn.conv2d")(wildcard(), wildcard()), wildcard())
    return tvm.transform.Sequential([relax.transform.FoldConstant(), leak(biased, "FuseConvRelu")])(module)
