"""Lets LLVM work on several of a model's kernels at once. It takes most of TVM's compile time, on one core.

All of TVM's own passes still see the whole model. The kernels of the default pipeline do not call each other,
so each gets the code that it would get in one module.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_BUILD = "target.build.llvm"
# A part costs about as much as one more kernel.
LEAST_KERNELS_IN_A_PART = 4


@contextlib.contextmanager
def on_threads(threads: int) -> Iterator[None]:
    """Let one call of `tvm.compile` generate its code on this many threads."""
    import tvm

    usual = tvm.get_global_func(_BUILD, allow_missing=True)
    if threads < 2 or usual is None or not hasattr(tvm, "register_global_func"):
        yield
        return

    def build(module: Any, target: Any) -> Any:
        kernels = sorted(module.functions.items(), key=lambda kernel: kernel[0].name_hint)
        parts = min(threads, len(kernels) // LEAST_KERNELS_IN_A_PART)

        def build_part(k: int) -> Any:
            built = usual(tvm.IRModule(dict(kernels[k::parts]), attrs=module.attrs), target)
            built.get_function(kernels[k][0].name_hint)  # machine code is made at the first look-up
            return built

        if parts > 1:
            # Only the usual way may give an error that is put down to TVM.
            with contextlib.suppress(Exception), ThreadPoolExecutor(parts) as executor:
                first, *others = executor.map(build_part, range(parts))
                for other in others:
                    first.import_module(other)
                return first
        return usual(module, target)

    tvm.register_global_func(_BUILD, build, override=True)
    try:
        yield
    finally:
        tvm.register_global_func(_BUILD, usual, override=True)
