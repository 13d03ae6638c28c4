"""Settings of ONNX Runtime that change how its kernels compute, and the ops that they bear on."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from bisect_nn.backends.protocol import Options, Switch

_INT8 = "DequantizeLinear QLinear QGemm QAttention Integer DynamicQuantize"
_PRODUCTS = "MatMul Gemm Conv Attention Einsum LSTM GRU RNN"


class _Setting(NamedTuple):
    provider: str
    ops: str  # parts of op types
    option: str
    value: str
    cause: str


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
        "CUDA", _PRODUCTS, "provider.use_tf32", "0", "TF32, which is on by default and keeps 10 of float32's 23 bits"
    ),
    _Setting("CUDA", "Conv", "provider.cudnn_conv_algo_search", "DEFAULT", "the algorithm that cuDNN's search picks"),
)


def switches_for(provider: str, options: Options, op_types: Collection[str]) -> Iterator[Switch]:
    for setting in _SETTINGS:
        bears = any(part in op_type for part in setting.ops.split() for op_type in op_types)
        if (
            bears
            and provider == f"{setting.provider}ExecutionProvider"
            and options.get(setting.option) != setting.value
        ):
            kind, _, key = setting.option.partition(".")
            how = (
                f'options.add_session_config_entry("{key}", "{setting.value}")'
                if kind == "config"
                else f'InferenceSession(..., providers=[("{provider}", {{"{key}": "{setting.value}"}})])'
            )
            yield Switch({setting.option: setting.value}, how, setting.cause)
