"""ONNX Runtime as a project: its releases, and how its maintainers want a bug reported."""

from collections.abc import Mapping
from dataclasses import replace

from bisect_nn.backends.issue_form import Draft, IssueForm, paragraphs
from bisect_nn.environments.distribution import Distribution

_ARCHITECTURES = {"x86_64": "X64", "aarch64": "ARM64", "arm64": "ARM64"}


class _ByProvider(Distribution):
    def for_options(self, options: Mapping[str, str]) -> Distribution:
        is_for_gpu = options.get("provider", "").startswith(("CUDA", "Tensorrt"))
        return replace(self, name="onnxruntime-gpu") if is_for_gpu else self


DISTRIBUTION = _ByProvider(
    "onnxruntime",
    companions={"<1.19": "numpy<2"},  # they were built against NumPy 1, and most do not say so
    repository="https://github.com/microsoft/onnxruntime",
)


class OrtIssueForm(IssueForm):
    request_prefix = "[Feature Request] "
    admits_a_limit = r"(?i)\bnot (yet |currently )?(supported|implemented)|\bonly supports?\b"

    def bug(self, draft: Draft) -> dict[str, str]:
        provider, machine = draft.options.get("provider", "CPU"), draft.machine
        return {
            "Describe the issue": paragraphs(draft.expected, draft.actual, draft.traceback, draft.environment),
            "To reproduce": draft.steps,
            "Platform": "Mac" if machine["system"] == "Darwin" else machine["system"],
            "OS Version": machine["release"],
            "ONNX Runtime Installation": "Released Package",
            "ONNX Runtime Version or Commit ID": draft.version,
            "ONNX Runtime API": "Python",
            "Architecture": _ARCHITECTURES.get(machine["architecture"], machine["architecture"]),
            "Execution Provider": "Default CPU" if provider.startswith("CPU") else provider,
        }

    def request(self, draft: Draft) -> dict[str, str]:
        return {
            "Describe the feature request": paragraphs(draft.expected, draft.actual, draft.traceback),
            "Describe scenario use case": paragraphs(draft.steps, draft.environment),
        }


ISSUE_FORM = OrtIssueForm()
