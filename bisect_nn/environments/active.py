"""The environment that the user works in, when bisect-nn is installed apart from it."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

# A folder of that name in the working folder, such as a clone, is no installed package.
_FINDS = """
import sys
sys.path[:] = filter(None, sys.path)
from importlib.util import find_spec
sys.exit(not getattr(find_spec(sys.argv[1]), "origin", None))
"""
_LEFT_BY_TOOL_INSTALLERS = ("uv-receipt.toml", "pipx_metadata.json")


def active_python(package: str) -> str | None:
    """The active environment's interpreter, if it has this runtime. onnx does not count: it judges the others."""
    python = _active_interpreter()
    return python if python and package not in ("", "onnx") and _has(python, package) else None


def _active_interpreter() -> str | None:
    if home := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX"):
        python = shutil.which("python", path=Path(home, "bin").absolute())
    else:  # as in a container, where the runtime is built for the system's Python
        is_apart = any(Path(sys.prefix, name).exists() for name in _LEFT_BY_TOOL_INSTALLERS)
        python = shutil.which("python3") if is_apart else None
    return python if python and not Path(python).parent.parent.samefile(sys.prefix) else None


@cache
def _has(python: str, package: str) -> bool:
    return subprocess.run([python, "-c", _FINDS, package], capture_output=True).returncode == 0
