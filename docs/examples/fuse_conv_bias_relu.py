"""A Relax pipeline that fuses Conv, its bias and Relu into one kernel.

bisect-nn model.onnx --a tvm --b tvm:pipeline=docs/examples/fuse_conv_bias_relu.py:pipeline
"""

import tvm
from tvm import relax
from tvm.relax.backend.patterns import make_conv2d_pattern


def pipeline(module: tvm.IRModule) -> tvm.IRModule:
    pattern = make_conv2d_pattern(with_bias=True, activation="relax.nn.relu")
    passes = [
        # The importer reshapes the bias. Folded, it is a constant that the pattern can match.
        relax.transform.FoldConstant(),
        # With bind_constants=True, FuseTIR fails.
        relax.transform.FuseOpsByPattern([("conv_bias_relu", *pattern)], bind_constants=False),
        relax.transform.LegalizeOps(),
        relax.transform.FuseTIR(),
    ]
    return tvm.transform.Sequential(passes)(module)
