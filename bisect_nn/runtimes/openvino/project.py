"""OpenVINO as a project: its releases, and how its maintainers want a bug reported."""

from bisect_nn.backends.distribution import Distribution
from bisect_nn.backends.issue_form import Draft, IssueForm, paragraphs

DISTRIBUTION = Distribution(
    "openvino",
    companions={"<2024.4": "numpy<2"},  # they were built against NumPy 1, and not all say so
    repository="https://github.com/openvinotoolkit/openvino",
    tag="{}",
)


class OpenVinoIssueForm(IssueForm):
    bug_prefix = "[Bug]: "
    request_prefix = "[Feature Request]: "

    def bug(self, draft: Draft) -> dict[str, str]:
        return {
            "OpenVINO Version": draft.version,
            "Operating System": f"{draft.machine['system']} {draft.machine['release']}",
            "Device used for inference": draft.options.get("device", "CPU").upper(),
            "Framework": "ONNX",
            "Issue description": paragraphs(draft.expected, draft.actual, draft.environment),
            "Step-by-step reproduction": draft.steps,
            "Relevant log output": draft.traceback,
        }


ISSUE_FORM = OpenVinoIssueForm()
