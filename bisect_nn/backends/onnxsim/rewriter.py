"""ONNX Simplifier."""

from collections.abc import Sequence
from typing import Any

from bisect_nn.backends.issue_form import Draft, IssueForm, paragraphs
from bisect_nn.backends.protocol import TRIAL_MODEL
from bisect_nn.backends.rewriter import Rewriter
from bisect_nn.environments.distribution import Distribution

# The steps around the named optimisers, each with the argument that leaves it out.
_STEPS = {
    "constant_folding": ("skip_constant_folding", True),
    "shape_inference": ("skip_shape_inference", True),
    "optimization": ("perform_optimization", False),
}


class OnnxSimIssueForm(IssueForm):
    bug_prefix = "[BUG] "

    def bug(self, draft: Draft) -> dict[str, str]:
        described = paragraphs(draft.expected, draft.actual, draft.traceback, draft.environment)
        return {"Describe the bug": described, "Model": draft.steps}


class OnnxSim(Rewriter):
    name = imports = "onnxsim"
    distribution = Distribution("onnxsim", repository="https://github.com/onnxsim/onnxsim")
    issue_form = OnnxSimIssueForm()

    def passes(self) -> list[str]:
        import onnx
        from onnxsim.onnxsim_cpp2py_export import _list_optimizers

        self.rewrite(onnx.parser.parse_model(TRIAL_MODEL), [])  # its own passes are registered on first use
        return [*_list_optimizers(), *_STEPS]

    def rewrite(self, model: Any, skipped: Sequence[str]) -> Any:
        import onnxsim

        return onnxsim.simplify(model, **_arguments(skipped))[0]

    def statement(self, skipped: Sequence[str]) -> str:
        return f"model, _ = onnxsim.simplify(model{''.join(f', {k}={v}' for k, v in _arguments(skipped).items())})"


def _arguments(skipped: Sequence[str]) -> dict[str, Any]:
    optimisers = [name for name in skipped if name not in _STEPS]
    steps = dict(_STEPS[name] for name in skipped if name in _STEPS)
    return {**steps, "skipped_optimizers": optimisers} if optimisers else steps


REWRITER = OnnxSim()
