"""TVM as a project: its releases, and how its maintainers want a bug reported."""

import textwrap

from bisect_nn.backends.issue_form import Draft, IssueForm, TestCase, paragraphs
from bisect_nn.core.results import Finding
from bisect_nn.core.settings import BELIEVED
from bisect_nn.environments.distribution import Distribution

FRONTEND_TESTS = "tests/python/relax/test_frontend_onnx.py"
# The suite's `check_correctness` builds for the CPU with the default pipeline, so other options would be lost.
_NEUTRAL_OPTIONS = {"python", "version"}
DISTRIBUTION = Distribution(
    "apache-tvm",
    # Its own bound is too loose. With a later one, 0.25 does not import, and 0.27 segfaults in MetaSchedule.
    companions={"==0.25.*": "apache-tvm-ffi==0.1.12", ">=0.26.dev0,<0.28.dev0": "apache-tvm-ffi<0.1.15"},
    repository="https://github.com/apache/tvm",
    redirects=("TVM_LIBRARY_PATH",),
)


class TvmIssueForm(IssueForm):
    bug_prefix = "[Bug] "
    request_prefix = "[Feature Request] "
    admits_a_limit = (
        r"(?i)\bnot (yet |currently )?(supported|implemented)|\bunsupported\b|\bdoes not support\b"
        r"|\bonly\b.{0,80}\bsupport|\bsupported only\b"
    )

    def contested(self, finding: Finding) -> str:
        if finding.kind != "nonfinite":
            return ""
        return (
            "TVM's maintainers contest differences in NaN handling: they reverted fixes of this kind for their cost "
            "(apache/tvm pull request 19847). Say why your model needs it."
        )

    def bug(self, draft: Draft) -> dict[str, str]:
        return super().bug(draft) | _closing_sections(draft)

    def request(self, draft: Draft) -> dict[str, str]:
        return super().request(draft) | _closing_sections(draft)


def _closing_sections(draft: Draft) -> dict[str, str]:
    labels = ["needs-triage"] if draft.finding.origin == "optimiser" else ["needs-triage", "frontend:onnx"]
    return {"Test": _test_section(draft), "Triage": "\n".join(f"* {label}" for label in labels)}


def _test_section(draft: Draft) -> str:
    test = draft.test
    if test is None or test.other_side != BELIEVED.partition(":")[0] or draft.options.keys() - _NEUTRAL_OPTIONS:
        return ""
    if draft.finding.kind in ("timeout", "nondeterministic"):
        return ""
    where = f"For `{FRONTEND_TESTS}`. It was written from the script above, and has not been run in that suite."
    return paragraphs(where, f"```python\n{frontend_test(test)}\n```")


def frontend_test(test: TestCase) -> str:
    """Source of a test for TVM's suite, whose `check_correctness` compares with the believed runtime."""
    opset = test.opsets.get("", test.opsets.get("ai.onnx", 14))
    others = {domain: version for domain, version in test.opsets.items() if domain not in ("", "ai.onnx")}
    imports = ", ".join(f"helper.make_opsetid({d!r}, {v})" for d, v in {"": opset, **others}.items())
    arguments = ["model", "inputs", f"ir_version={test.ir_version}", f"opset={opset}"]
    arguments += ["check_dtypes=True"] if test.mismatch.kind == "dtype" else []
    difference = test.mismatch.difference
    if difference and difference.max_abs and difference.error and test.mismatch.kind == "values":
        # Well under the fault, and over the rounding that will be left once it is mended.
        arguments.append(f"atol={difference.max_abs * min(0.25, 0.004 / difference.error):.1g}")
    lines = [
        f"graph = {test.graph}",
        f"model = helper.make_model(graph, opset_imports=[{imports}])"
        if others
        else "model = helper.make_model(graph)",
        f"inputs = {test.feeds}",
        f"check_correctness({', '.join(arguments)})",
    ]
    return f"def test_{test.name}():\n" + textwrap.indent("\n".join(lines), "    ")


ISSUE_FORM = TvmIssueForm()
