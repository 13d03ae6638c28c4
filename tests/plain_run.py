"""One plain run on ONNX Runtime and TVM, without bisect-nn: python plain_run.py MODEL INPUTS.npz

The benchmarks count time in such runs, and it is Polygraphy's check. It adds a dot to runs.log.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort


def run_ort(model, feeds):
    session = ort.InferenceSession(model.SerializeToString())
    return session.run(None, {entry.name: feeds[entry.name] for entry in session.get_inputs()})


def run_tvm(model, feeds):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    weights = {tensor.name for tensor in model.graph.initializer}
    given = {entry.name: feeds[entry.name] for entry in model.graph.input if entry.name not in weights}
    module = from_onnx(model, shape_dict={name: list(value.shape) for name, value in given.items()})
    machine = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())
    result = machine["main"](*map(tvm.runtime.tensor, given.values()))
    results = [result] if len(model.graph.output) == 1 else result
    return [y.numpy() if hasattr(y, "numpy") else np.array(y) for y in results]


def compare(model, feeds):
    try:
        pairs = list(zip(run_ort(model, feeds), run_tvm(model, feeds), strict=True))
    except Exception:
        return "error"
    agrees = all(a.shape == b.shape and np.allclose(a, b, 0, 1e-4 * np.abs(a).max()) for a, b in pairs)
    return "agree" if agrees else "values"


if __name__ == "__main__":
    with open("runs.log", "a") as log:
        log.write(".")
    kind = compare(onnx.load(sys.argv[1]), np.load(sys.argv[2]))
    print("\nRESULT", kind)
    sys.exit(kind != "agree")
