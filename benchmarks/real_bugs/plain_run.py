"""One run of one side, without bisect-nn: python plain_run.py MODEL TENSORS.npz RUNTIME [REWRITER]

TENSORS holds the right value of every tensor, so MODEL may be any cut of the whole. It exits 1 when the side fails or
differs. It runs in the release's own environment, and is Polygraphy's check.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None  # it would send telemetry

import numpy as np  # noqa: E402
import onnx  # noqa: E402


def run_ort(model, feeds, optimise=True):
    import onnxruntime as ort

    options = ort.SessionOptions()
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {entry.name: feeds[entry.name] for entry in session.get_inputs()})


def run_tvm(model, feeds):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(model, shape_dict={name: list(value.shape) for name, value in feeds.items()})
    machine = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())
    result = machine["main"](*map(tvm.runtime.tensor, feeds.values()))
    return [
        y.numpy() if hasattr(y, "numpy") else np.array(y)
        for y in ([result] if len(model.graph.output) == 1 else result)
    ]


def run_openvino(model, feeds):
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return list(compiled([feeds[next(iter(port.names & feeds.keys()))] for port in compiled.inputs]).values())


def rewritten(model, tool):
    if tool == "onnxscript":
        import onnxscript.optimizer

        return onnxscript.optimizer.optimize(model)
    return __import__(tool).slim(model) if tool == "onnxslim" else __import__(tool).simplify(model)[0]


def agrees(expected, got):
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, got)
    return np.allclose(expected, got, 0, 1e-4 * np.nanmax(np.abs(expected), initial=0), equal_nan=True)


def outcome(model, tensors, runtime, tool=None):
    expected = [tensors[entry.name] for entry in model.graph.output]
    feeds = {entry.name: tensors[entry.name] for entry in model.graph.input}
    try:
        if tool:
            got = run_ort(rewritten(model, tool), feeds, optimise=False)
        else:
            got = {"ort": run_ort, "tvm": run_tvm, "openvino": run_openvino}[runtime](model, feeds)
    except ImportError:
        raise
    except Exception as error:
        print(repr(error))
        return "fails"
    return "agrees" if all(map(agrees, expected, got)) else "differs"


if __name__ == "__main__":
    result = outcome(onnx.load(sys.argv[1]), np.load(sys.argv[2]), *sys.argv[3:])
    print("\nRESULT", result)
    sys.exit(result != "agrees")
