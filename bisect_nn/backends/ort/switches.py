"""What can be switched off in ONNX Runtime: kernel settings, and optimisers, which only its verbose log names."""

import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from bisect_nn.backends.protocol import Options, Switch

_INT8 = "DequantizeLinear QLinear QGemm QAttention Integer DynamicQuantize"
_PRODUCTS = "MatMul Gemm Conv Attention Einsum LSTM GRU RNN"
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


class _Setting(NamedTuple):
    provider: str
    ops: str  # parts of op types
    option: str
    value: str
    cause: str
    adds_bits: bool = False


_SETTINGS = (
    _Setting(
        "CPU",
        _INT8,
        "config.session.x64quantprecision",
        "1",
        "int8 products that saturate at 16 bits, as they do on x86 without VNNI",
    ),
    _Setting(
        "CPU",
        "DequantizeLinear",
        "config.session.qdq_matmulnbits_accuracy_level",
        "1",
        "MatMulNBits, which by default rounds its float input to int8",
    ),
    _Setting(
        "CPU", _PRODUCTS, "config.session.disable_prepacking", "1", "the kernel for weights that were packed ahead"
    ),
    _Setting(
        "CUDA",
        _PRODUCTS,
        "provider.use_tf32",
        "0",
        "TF32, which is on by default and keeps 10 of float32's 23 bits",
        True,
    ),
    _Setting("CUDA", "Conv", "provider.cudnn_conv_algo_search", "DEFAULT", "the algorithm that cuDNN's search picks"),
)


def for_ops(provider: str, options: Options, op_types: Collection[str]) -> Iterator[Switch]:
    for setting in _SETTINGS:
        bears = any(part in op_type for part in setting.ops.split() for op_type in op_types)
        is_set = options.get(setting.option) == setting.value
        if bears and provider == f"{setting.provider}ExecutionProvider" and not is_set:
            kind, _, key = setting.option.partition(".")
            how = (
                f'options.add_session_config_entry("{key}", "{setting.value}")'
                if kind == "config"
                else f'InferenceSession(..., providers=[("{provider}", {{"{key}": "{setting.value}"}})])'
            )
            yield Switch({setting.option: setting.value}, how, setting.cause, setting.adds_bits)


def log_of(make_session: Callable[[], object]) -> str:
    """What ONNX Runtime logs while it makes a session, up to the error if there is one."""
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
    placed = re.findall(r"placed on \[(\w+)\]\. Number of nodes: (\d+)", log)
    return Counter({name: int(count) for name, count in placed})
