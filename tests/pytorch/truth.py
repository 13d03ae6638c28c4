"""Whether an export is right, from plain runs alone: `torch.onnx.export`, ONNX Runtime and the module in eager mode.

It imports nothing of bisect-nn, so it shares no mistake with it, and runs in any environment that has PyTorch.
"""

import numpy as np
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

LIMIT = 1e-3  # of an output's scale
TIES = 0.01  # rounding may turn an argmax here and there


def export(module, args, options, file):
    """Why the export fails, or None."""
    try:
        torch.onnx.export(module, args, str(file), **options)
    except Exception as error:
        return f"the export fails: {_gist(error.__cause__ or error)}"
    return None


def runner(file, options):
    """A function from the arguments of a call to the file's outputs."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    session = onnxruntime.InferenceSession(str(file), settings, providers=["CPUExecutionProvider"])
    kept = [each.name for each in session.get_inputs()]  # tracing drops an input that only Python reads
    names = options.get("input_names", kept)

    def run(args, kwargs):
        given = zip(names, tree_leaves((args, kwargs)), strict=True)
        return session.run(None, {name: tensor.numpy() for name, tensor in given if name in kept})

    return run


def why_wrong(module, options, file, calls):
    """How the file first differs from the module on these `(args, kwargs)`, or None.

    The module must be fresh, since an export may change its state. An error of its own is raised: that call is invalid.
    """
    try:
        run = runner(file, options)
    except Exception as error:
        return f"the file does not load: {_gist(error)}"
    for number, (args, kwargs) in enumerate(calls, 1):
        shapes = dict.fromkeys("x".join(map(str, each.shape)) or "scalar" for each in tree_leaves((args, kwargs)))
        call = f"call {number} ({', '.join(shapes)})"
        with torch.no_grad():
            expected = [each.numpy() for each in tree_leaves(module(*args, **kwargs))]
        try:
            actual = run(args, kwargs)
        except Exception as error:
            return f"{call} is refused: {_gist(error)}"
        if len(actual) != len(expected):
            return f"{call} gives {len(actual)} outputs for {len(expected)}"
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            if difference := _difference(*pair):
                return f"{call} differs in output {index}: {difference}"
    return None


def _difference(expected, actual):
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"{actual.dtype}{list(actual.shape)} for {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind != "f":
        share = np.mean(expected != actual)
        return f"{share:.0%} of its elements" if share > TIES else None
    finite = np.isfinite(expected)
    if not (np.isfinite(actual[finite]).all() and np.array_equal(expected[~finite], actual[~finite], equal_nan=True)):
        return "NaN or infinity"
    error = np.abs(expected[finite] - actual[finite]).max(initial=0) / np.abs(expected[finite]).max(initial=1e-2)
    return f"{error:.1e} of its scale" if error > LIMIT else None


def _gist(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:160]
