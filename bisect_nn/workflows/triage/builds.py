"""What a result depends on besides the model: the backends' files, bisect-nn's own, and the machine."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from bisect_nn.run.session import environment
from bisect_nn.runtimes.spec import BUILT_IN, REFERENCE, TRUSTED, Spec
from bisect_nn.workers.runner import Runner

# Runtimes and their maths libraries read these. The whole environment would differ in every shell and CI job.
_RUNTIME_VARIABLES = ("TVM_", "ORT_", "OV_", "OPENVINO_", "OMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_", "LD_")
_DEVICE_OPTIONS, _CPU = ("provider", "device", "target"), ("cpu", "cpuexecutionprovider", "llvm")


def why_unstampable(spec: Spec) -> str | None:
    """Why this side could behave otherwise tomorrow while its stamp stays the same."""
    backend, is_built_in = spec.backend, spec.name in BUILT_IN
    if backend.user_code or not backend.package:
        return "runs code that bisect-nn cannot see"
    for key, value in spec.items:
        if key in _DEVICE_OPTIONS and value.lower() not in _CPU:
            return "depends on a device and its driver"
        if any(map(os.path.exists, re.split("[:+]", value))) and not (key == "python" and is_built_in):
            return "reads files of yours"
    return None


def build_stamp(runner: Runner, sides: Sequence[Spec]) -> str | None:
    """Equal on two days only if the same model would give the same result. None where that cannot be known."""
    if any(map(why_unstampable, sides)):
        return None
    their_onnx = [REFERENCE.with_options({"python": s.options["python"]}) for s in sides if "python" in s.options]
    stamps = [runner.stamp(spec) for spec in (*sides, TRUSTED, REFERENCE, *their_onnx)]
    if not all(stamps):
        return None
    plugins = [source_digest(spec.target.partition(":")[0].partition(".")[0]) for spec in sides]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_RUNTIME_VARIABLES))
    versions = [runner.version(spec) for spec in sides]
    parts = [versions, stamps, plugins, source_digest("bisect_nn"), variables, environment(), runner.pool.memory]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def source_digest(package: str) -> str:
    """Of an imported package or lone module. Its version may stay the same from commit to commit."""
    module = sys.modules[package]
    files = [path for folder in getattr(module, "__path__", ()) for path in Path(folder).rglob("*")]
    sources = [path for path in files if path.suffix in (".py", ".jinja", ".html", ".so")] or [
        Path(str(module.__file__))
    ]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16]
