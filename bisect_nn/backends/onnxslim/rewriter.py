"""OnnxSlim."""

from collections.abc import Sequence
from typing import Any

from bisect_nn.backends.rewriter import Rewriter
from bisect_nn.environments.distribution import Distribution

_STEPS = ("dead_node_elimination", "subexpression_elimination", "weight_tying", "graph_fusion", "constant_folding")
_SHAPES = "shape_inference"


class OnnxSlim(Rewriter):
    name = imports = "onnxslim"
    distribution = Distribution(
        "onnxslim",
        companions={"<0.1.78": "onnx<1.20"},  # they use a helper that onnx has dropped
        repository="https://github.com/inisis/OnnxSlim",
    )

    def passes(self) -> list[str]:
        from onnxslim.core.pattern.registry import get_fusion_patterns

        return [*get_fusion_patterns(), *_STEPS, _SHAPES]

    def rewrite(self, model: Any, skipped: Sequence[str]) -> Any:
        import onnxslim

        return onnxslim.slim(model, **_arguments(skipped))

    def statement(self, skipped: Sequence[str]) -> str:
        return f"model = onnxslim.slim(model{''.join(f', {k}={v}' for k, v in _arguments(skipped).items())})"


def _arguments(skipped: Sequence[str]) -> dict[str, Any]:
    arguments = {
        "skip_fusion_patterns": [name for name in skipped if name not in (*_STEPS, _SHAPES)],
        "skip_optimizations": [name for name in skipped if name in _STEPS],
        "no_shape_infer": _SHAPES in skipped,
    }
    return {key: value for key, value in arguments.items() if value}


REWRITER = OnnxSlim()
