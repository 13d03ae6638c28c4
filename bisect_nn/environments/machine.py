"""Describes this machine, for reports and issues."""

import platform
import re
from pathlib import Path

import numpy as np
import onnx

import bisect_nn

_CPU_FEATURES = r"avx2?|avx_vnni|avx512(f|bw|_vnni|_bf16|_fp16)|amx_\w+|fma|f16c|sse4_2|asimd(dp|hp)?|sve2?|i8mm|bf16"


def environment() -> dict[str, str]:
    try:
        cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        cpu = ""
    name = re.search(r"model name\s*:\s*(.+)", cpu)
    return {
        "bisect-nn": bisect_nn.__version__,
        "onnx": onnx.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": platform.system(),
        "release": platform.release(),
        "architecture": platform.machine(),
        "cpu": name[1] if name else "unknown",
        "cpu features": " ".join(sorted({word for word in cpu.split() if re.fullmatch(_CPU_FEATURES, word)})),
    }
