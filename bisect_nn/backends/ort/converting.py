"""ONNX Runtime's quantiser. It is plain Python and runs no model, so the main process calls it."""

import io
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bisect_nn.backends.ort.backend import OnnxRuntime
from bisect_nn.core.errors import Stuck

Range = tuple[float, float]
FUNCTIONS = {"int8": "quantize_static", "int8-dynamic": "quantize_dynamic"}
_HISTOGRAM_BINS = 2048  # as in quantize_static


@cache
def _tools() -> Any:
    OnnxRuntime.load()
    from onnxruntime import quantization

    return quantization


@contextmanager
def _quantising() -> Iterator[None]:
    """It logs to the root logger, which would gain a handler for good. Raises Stuck when it gives up."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with np.errstate(all="ignore"):
            yield
    except (ValueError, TypeError, LookupError, RuntimeError, AssertionError) as error:
        raise Stuck(f"ONNX Runtime's quantiser fails: {error!r}") from None
    finally:
        logging.root.removeHandler(handler)


def default_int8_op_types() -> set[str]:
    registry = _tools().registry
    return {*registry.QLinearOpsRegistry, *registry.QDQRegistry}


def _calibration(ranges: Mapping[str, Range]) -> Any:
    limits = {name: (np.array(low, np.float32), np.array(high, np.float32)) for name, (low, high) in ranges.items()}
    return _tools().TensorsData(_tools().CalibrationMethod.MinMax, limits)


def ranges_arguments(ranges: Mapping[str, Range], path: Path) -> dict[str, Any] | None:
    """Saves the ranges, and returns what makes `quantize_static` take them. None where the release cannot."""
    if not hasattr(calibrate := _tools().calibrate, "save_tensors_data"):
        return None
    calibrate.save_tensors_data(_calibration(ranges), path)
    return {"calibration_data_reader": None, "calibration_cache_path": path.name}


def dynamic_exclusions(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """`quantize_dynamic` makes a MatMul of a Gemm, and renames it, before it reads `nodes_to_exclude`."""
    return [node.name + suffix for node in nodes for suffix in (("", "_MatMul") if node.op_type == "Gemm" else ("",))]


def script(to: str, source: Path, target: Path, arguments: str) -> str:
    """Source that calls the runtime's own function with these arguments."""
    call = f"{FUNCTIONS[to]}({str(source)!a}, {str(target)!a},\n{arguments}\n)"
    return f"from onnxruntime.quantization import {FUNCTIONS[to]}\n{call}\n"


def quantised(
    model: onnx.ModelProto,
    ranges: Mapping[str, Range],
    op_types: Sequence[str],
    excluded: Iterable[str],
    per_channel: bool,
    reduce_range: bool,
    extra_options: Mapping[str, Any],
) -> onnx.ModelProto:
    """Quantise as `quantize_static` does after calibrating, with no file written. `model` is used up.

    It needs its weights in memory, and a declared type for each tensor.
    """
    tools = _tools()
    tools.quant_utils.add_infer_metadata(model)  # or the tool saves the model, to infer the types
    calibration, int8 = _calibration(ranges), tools.QuantType.QInt8
    which: tuple[Any, ...] = [], set(excluded), list(op_types)
    with _quantising():
        quantiser = tools.QDQQuantizer(
            model, per_channel, reduce_range, int8, int8, calibration, *which, dict(extra_options)
        )
        return quantiser.quantize_model()


def dynamically_quantised(model: onnx.ModelProto, per_channel: bool, reduce_range: bool) -> onnx.ModelProto:
    """Quantise as `quantize_dynamic` does, with no file written. `model` is used up."""
    tools = _tools()
    tools.quant_utils.add_infer_metadata(model)
    how = tools.quant_utils.QuantizationMode.IntegerOps, False, tools.QuantType.QInt8, tools.QuantType.QUInt8, None
    which: tuple[Any, ...] = [], [], list(tools.registry.IntegerOpsRegistry), {"MatMulConstBOnly": True}
    with _quantising():
        return tools.onnx_quantizer.ONNXQuantizer(model, per_channel, reduce_range, *how, *which).quantize_model()


class Histograms:
    """ONNX Runtime's percentile calibration, on tensors that were recorded elsewhere."""

    def __init__(self, extremes: Mapping[str, Range]) -> None:
        self._collector = _tools().calibrate.HistogramCollector(
            "percentile", False, _HISTOGRAM_BINS, _HISTOGRAM_BINS, 100, "same"
        )
        for name, limits in extremes.items():  # a histogram that has to grow may take any amount of memory
            self.add(name, np.array(limits, np.float32))

    def add(self, name: str, values: np.ndarray) -> None:
        self._collector.collect_value({name: values})

    def ranges(self, percentile: float) -> dict[str, Range]:
        self._collector.percentile = percentile
        with redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            found = self._collector.compute_percentile()
        return {name: (float(low), float(high)) for name, (low, high, *_) in found.items()}
