"""Finds the op that makes an ONNX model differ between two backends."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "Finding",
    "Job",
    "Report",
    "Script",
    "UsageError",
    "bisect",
    "check",
    "compare",
    "fix",
    "precision",
    "releases",
    "serve",
    "triage",
]

if TYPE_CHECKING:
    from bisect_nn.backends.protocol import Backend, Job, Script
    from bisect_nn.errors import UsageError
    from bisect_nn.results import Finding, Report
    from bisect_nn.web.server import serve
    from bisect_nn.workflows.bisect import bisect
    from bisect_nn.workflows.check import check
    from bisect_nn.workflows.compare.workflow import compare
    from bisect_nn.workflows.fix.workflow import fix
    from bisect_nn.workflows.precision.workflow import precision
    from bisect_nn.workflows.releases.workflow import releases
    from bisect_nn.workflows.triage.workflow import triage

# Resolved on first use: `--help` and the workers import this package and need none of them.
_HOMES = {
    "bisect": "workflows.bisect",
    "check": "workflows.check",
    "compare": "workflows.compare.workflow",
    "fix": "workflows.fix.workflow",
    "precision": "workflows.precision.workflow",
    "releases": "workflows.releases.workflow",
    "serve": "web.server",
    "triage": "workflows.triage.workflow",
    "Backend": "backends.protocol",
    "Job": "backends.protocol",
    "Script": "backends.protocol",
    "UsageError": "errors",
    "Finding": "results",
    "Report": "results",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'bisect_nn' has no attribute {name!r}")
    return getattr(import_module(f"bisect_nn.{_HOMES[name]}"), name)
