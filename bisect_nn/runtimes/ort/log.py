"""What only ONNX Runtime's verbose log tells: its optimisers' names and, in old releases, where nodes run."""

import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable

# No API lists the rewrite rules, and the log shows them only as one RuleBasedTransformer.
REWRITE_RULES = (
    *("EliminateIdentity", "EliminateSlice", "UnsqueezeElimination", "EliminateDropout", "ExpandElimination"),
    *("CastElimination", "CastChainElimination", "PreShapeNodeElimination", "NoopElimination", "DivMulFusion"),
    *("FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "ConvAddFusion", "ConvMulFusion"),
    *("ConvBNFusion", "Pad_Fusion", "MatMul_BatchNormalization_Fusion", "LabelEncoderFusion", "ClipQuantRewrite"),
    "ReluQuantRewrite",
)
# For releases whose log names no transformer, from the last that they apply to the first.
OLD_TRANSFORMERS = (
    *("ConvAddActivationFusion", "NhwcTransformer", "NchwcTransformer", "QDQFinalCleanupTransformer"),
    *("MatMulScaleFusion", "MatmulTransposeFusion", "FastGeluFusion", "SkipLayerNormFusion", "BiasSoftmaxFusion"),
    *("BiasGeluFusion", "QuickGeluFusion", "GatherToSliceFusion", "GatherToSplitFusion", "EmbedLayerNormFusion"),
    *("AttentionFusion", "SimplifiedLayerNormFusion", "LayerNormFusion", "GeluFusion", "ConvActivationFusion"),
    *("DynamicQuantizeMatMulFusion", "MatMulIntegerToFloatFusion", "GemmActivationFusion"),
    *("QDQSelectorActionTransformer", "QDQS8ToU8Transformer", "TransposeOptimizer", "QDQPropagationTransformer"),
    *("ReshapeFusion", "MatMulAddFusion", "ConstantFolding", "CommonSubexpressionElimination", "ConstantSharing"),
    "DoubleQDQPairsRemover",
)


def log_of(make_session: Callable[[], object]) -> str:
    """Up to the error, if there is one."""
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        with contextlib.suppress(Exception):
            make_session()
        os.dup2(saved, 2)
        os.close(saved)
        log.seek(0)
        return log.read().decode(errors="replace")


def optimisers_in(log: str) -> list[str]:
    started = re.findall(r"Applying graph transformer (\S+) on step", log)
    changed = re.findall(r"GraphTransformer (\S+) modified: 1", log)
    # The last to change the graph comes first: earlier ones often only prepare the ground.
    names = list(dict.fromkeys([*reversed(changed), *(reversed(started) if started else OLD_TRANSFORMERS)]))
    rules_at = next((k for k, name in enumerate(names) if "RuleBased" in name), len(names))
    return [*names[:rules_at], *REWRITE_RULES, *names[rules_at:]]


def nodes_by_provider(log: str) -> Counter[str]:
    return Counter(
        {name: int(count) for name, count in re.findall(r"placed on \[(\w+)\]\. Number of nodes: (\d+)", log)}
    )
