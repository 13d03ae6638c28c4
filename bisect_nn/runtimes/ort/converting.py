"""ONNX Runtime's tools for float16 and int8. They are plain Python and run no model, so the main process calls them."""

import io
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bisect_nn.errors import Stuck
from bisect_nn.runtimes.ort import OnnxRuntime

Range = tuple[float, float]
FUNCTIONS = {"fp16": "convert_float_to_float16", "int8": "quantize_static"}
_HISTOGRAM_BINS = 2048  # as in quantize_static


@cache
def _tools() -> tuple[Any, Any]:
    """They import their own files under bare names such as `onnx_model`, which a user's script may have too."""
    OnnxRuntime.load()
    import onnxruntime

    home = Path(onnxruntime.__file__).with_name("transformers")
    bare, path = {file.stem for file in home.glob("*.py")}, list(sys.path)
    shadowed = {name: sys.modules.pop(name) for name in bare & sys.modules.keys()}
    sys.path.insert(0, str(home))
    try:
        from onnxruntime import quantization
        from onnxruntime.transformers import float16
    finally:
        sys.path[:] = path
        for name in bare:
            sys.modules.pop(name, None)
        sys.modules.update(shadowed)
    return float16, quantization


@contextmanager
def _quietly() -> Iterator[None]:
    """The tools print, and log to the root logger, which would gain a handler for good."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)


def float16_values(values: np.ndarray) -> np.ndarray:
    """Finite values stay finite, and values other than zero stay so."""
    return np.asarray(_tools()[0].convert_np_to_float16(np.atleast_1d(values))).reshape(values.shape)


def float16_node(node: onnx.NodeProto) -> onnx.NodeProto:
    """A copy with its attributes and bodies converted. Its inputs and outputs keep their names."""
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "one node", [], []))
    return _tools()[0].convert_float_to_float16(model, disable_shape_infer=True, op_block_list=[]).graph.node[0]


def default_int8_op_types() -> set[str]:
    registry = _tools()[1].registry
    return {*registry.QLinearOpsRegistry, *registry.QDQRegistry}


def quantised(
    model: onnx.ModelProto,
    ranges: Mapping[str, Range],
    op_types: Sequence[str],
    excluded: Iterable[str],
    per_channel: bool,
    reduce_range: bool,
    extra_options: Mapping[str, Any],
) -> onnx.ModelProto:
    """What `quantize_static` does after calibrating, with no file written. `model` is used up.

    It needs its weights in memory, and a declared type for each tensor. Raises Stuck when the tool gives up.
    """
    tools = _tools()[1]
    tools.quant_utils.add_infer_metadata(model)  # or the tool saves the model, to infer the types
    limits = {name: (np.array(low, np.float32), np.array(high, np.float32)) for name, (low, high) in ranges.items()}
    calibration, int8 = tools.TensorsData(tools.CalibrationMethod.MinMax, limits), tools.QuantType.QInt8
    which: tuple[Any, ...] = [], set(excluded), list(op_types)
    try:
        with _quietly():
            quantiser = tools.QDQQuantizer(
                model, per_channel, reduce_range, int8, int8, calibration, *which, dict(extra_options)
            )
            return quantiser.quantize_model()
    except (ValueError, TypeError, LookupError, RuntimeError, AssertionError) as error:
        raise Stuck(f"ONNX Runtime's quantiser fails: {error!r}") from None


class Histograms:
    """ONNX Runtime's percentile calibration, on tensors that were recorded elsewhere."""

    def __init__(self, extremes: Mapping[str, Range]) -> None:
        self._collector = _tools()[1].calibrate.HistogramCollector(
            "percentile", False, _HISTOGRAM_BINS, _HISTOGRAM_BINS, 100, "same"
        )
        for name, limits in extremes.items():  # a histogram that has to grow may take any amount of memory
            self.add(name, np.array(limits, np.float32))

    def add(self, name: str, values: np.ndarray) -> None:
        self._collector.collect_value({name: values})

    def ranges(self, percentile: float) -> dict[str, Range]:
        self._collector.percentile = percentile
        with _quietly():
            found = self._collector.compute_percentile()
        return {name: (float(low), float(high)) for name, (low, high, *_) in found.items()}
