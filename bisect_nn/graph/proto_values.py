"""Reads and writes the .pb files of ONNX's test data."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from bisect_nn.core.errors import UsageError
from bisect_nn.core.store import Value


def read_proto_value(path: Path, declared: onnx.TypeProto) -> Value:
    try:
        content = path.read_bytes()
        if declared.HasField("sequence_type"):
            return numpy_helper.to_list(onnx.SequenceProto.FromString(content))
        if declared.HasField("optional_type"):
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(content))
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        return numpy_helper.to_array(tensor)
    except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{path} is not a readable ONNX value ({error}). Save it again.") from None


def write_proto_value(path: Path, value: Value, declared: onnx.ValueInfoProto) -> None:
    proto: onnx.OptionalProto | onnx.SequenceProto | onnx.TensorProto
    if value is None or declared.type.HasField("optional_type"):
        proto = numpy_helper.from_optional(value, declared.name)
    elif isinstance(value, list):
        proto = numpy_helper.from_list(value, declared.name)
    else:
        proto = numpy_helper.from_array(value, declared.name)
    path.write_bytes(proto.SerializeToString())
