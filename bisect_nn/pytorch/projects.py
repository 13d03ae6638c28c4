"""The projects that a fault on the way from PyTorch belongs to: their releases, and their forms for an issue."""

import re

from bisect_nn.backends import registry
from bisect_nn.backends.issue_form import Draft, IssueForm, paragraphs
from bisect_nn.backends.onnxscript.rewriter import OnnxScript
from bisect_nn.backends.spec import parse_spec
from bisect_nn.environments.distribution import Distribution

PYTORCH = Distribution("torch", {"<2.3": "numpy<2"}, "https://github.com/pytorch/pytorch")


class PyTorchIssueForm(IssueForm):
    bug_prefix = "[ONNX] "

    def bug(self, draft: Draft) -> dict[str, str]:
        return {
            "🐛 Describe the bug": paragraphs(draft.expected, draft.steps, draft.actual),
            "Versions": draft.environment,
        }


class CompileIssueForm(IssueForm):
    bug_prefix = "[torch.compile] "

    def bug(self, draft: Draft) -> dict[str, str]:
        return {
            "🐛 Describe the bug": paragraphs(draft.expected, draft.steps),
            "Error logs": draft.actual,
            "Versions": draft.environment,
        }


def converter_of(script: str) -> Distribution:
    """Finds the package that converts the module in this repro script. The older exporter is PyTorch's own."""
    for name, kind in registry.built_in().items():
        if kind.package and re.search(rf"(?m)^\s*from {re.escape(kind.package)}\.\S*torch\b", script):
            return parse_spec(name, is_users=False).distribution
    return OnnxScript.distribution if re.search(rf"(?m)^\s*import {OnnxScript.name}\b", script) else PYTORCH
