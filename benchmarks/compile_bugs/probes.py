"""What runs in a case's own process: the plain run, and PyTorch's two tools. None of it uses bisect-nn.

Usage, beside model.py: python probes.py {plain,minifier,bisector} [--grad] [--inputs X.npz]...
Each fact is printed as soon as it is known, so that a run that is cut short keeps it.
"""

import argparse
import json
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
from torch._dynamo.debug_utils import AccuracyError
from torch._inductor.compiler_bisector import CompilerBisector

TOLERANCE = 1e-3  # of a tensor's largest value


def tell(**facts):
    print("\nFACTS", json.dumps(facts), flush=True)


def observe(options, backend=None):
    """The outputs, buffers and gradients of a new model, over two calls or one for each input."""
    torch._dynamo.reset()
    model = sys.modules["model"] = type(sys)("model")  # anew, since a case may keep state in its globals
    model.__file__ = str(Path("model.py").resolve())
    exec(compile(Path(model.__file__).read_text(), model.__file__, "exec"), vars(model))
    module, example = model.build()
    call, seen = torch.compile(module, backend=backend) if backend else module, []
    for args in [(torch.tensor(np.load(path)["x"]),) for path in options.inputs] or [example, example]:
        with torch.set_grad_enabled(options.grad):
            seen.append(call(*(x.clone() for x in args)))
        if options.grad:
            seen += torch.autograd.grad(seen[-1].square().sum(), list(module.parameters()), materialize_grads=True)
        seen += [buffer.clone() for buffer in module.buffers()]
    return seen


def is_close(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype) and bool((a - b).abs().max() <= TOLERANCE * a.abs().max())


def outcome(options, backend):
    right = observe(options)
    try:
        compiled = observe(options, backend)
    except Exception:
        traceback.print_exc()
        return "raises"
    return "agrees" if all(is_close(a, b) for a, b in zip(right, compiled, strict=True)) else "differs"


def plain(options):
    tell(outcome=outcome(options, "inductor"))


def minifier(options):
    """The TORCHDYNAMO_REPRO_* variables switch it on. It writes minifier_launcher.py if it finds a fault."""
    try:
        observe(options, "inductor")
    except Exception as error:
        traceback.print_exc()
        tell(noticed=isinstance(getattr(error, "inner_exception", error), AccuracyError))


def bisector(options):
    def is_right():
        """The bisector swaps the backend itself."""
        if outcome(options, "inductor") == "agrees":
            return True
        tell(noticed=True)
        return False

    # A cached graph would skip the passes under test. Compiled kernels stay cached.
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    if result := CompilerBisector.do_bisect(is_right):
        culprit = result.subsystem and f"{result.subsystem}: {result.debug_info}"
        tell(stage=result.backend, passes=[culprit] if culprit else [])


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (plain, minifier, bisector)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", choices=probes)
    parser.add_argument("--grad", action="store_true")
    parser.add_argument("--inputs", action="append", default=[])
    arguments = parser.parse_args()
    probes[arguments.probe](arguments)
