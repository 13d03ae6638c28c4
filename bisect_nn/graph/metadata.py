"""What an exporter wrote about the user's code, such as scopes and traces. Reports show it, and repros drop it."""

import re

import onnx
from google.protobuf.message import Message

from bisect_nn.graph import walk

_REMARKS = {
    *("doc_string", "metadata_props", "denotation", "producer_name", "producer_version", "model_version"),
    *("training_info", "quantization_annotation", "configuration", "device_configurations"),
}
MOST_FRAMES = 2


def exported_from(node: onnx.NodeProto) -> tuple[str, ...]:
    """Where a node came from: the module, and then the innermost lines of source."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    # PyTorch lists the path of each module around the op, and then the op's own name.
    modules = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))[:-1]
    trace = notes.get("pkg.torch.onnx.stack_trace", "")
    frames = re.findall(r'File "([^"]+)", line (\d+), in (\S+)(?:\n {4,}(.+))?', trace)[-MOST_FRAMES:]
    # Its older exporter writes "path(line): function", innermost first.
    older = re.findall(r"(?m)^(.+\.py)\((\d+)\): (\S+)", node.doc_string)[:MOST_FRAMES]
    frames = frames or [(*frame, "") for frame in reversed(older)]
    lines = [
        f"{path.rpartition('site-packages/')[2]}:{line} in {function}{': ' if code else ''}{code.strip()}"
        for path, line, function, code in frames
    ]
    return (*(f"module {module}" for module in modules[-1:] if module), *lines)


def without_metadata(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A copy without metadata, and each dim's new name. Dims that shared a name still do, as optimisers need."""
    model, dims = walk.copy_of(model), dict[str, str]()

    def strip(message: Message) -> None:
        if isinstance(message, onnx.TensorShapeProto.Dimension) and message.dim_param:
            message.dim_param = dims.setdefault(message.dim_param, f"dim{len(dims)}")
        for field in message.DESCRIPTOR.fields:
            if field.name in _REMARKS:
                message.ClearField(field.name)
            elif field.message_type is not None:
                part = getattr(message, field.name)
                if isinstance(part, Message):
                    part = [part] if message.HasField(field.name) else []
                for each in part:
                    strip(each)

    model.ClearField("domain")
    strip(model)
    return model, dims
