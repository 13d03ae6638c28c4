"""Writes the published models of the benchmark: python benchmarks/export_models.py FOLDER

It needs torch 2.13, transformers and onnxscript, and downloads the models from Hugging Face.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

TEXT = {0: "batch", 1: "seq"}
PUBLISHED_AS_ONNX = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


class Called(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def t5():
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    inputs = {"input_ids": (torch.randint(5, 90, (2, 8)), TEXT), "attention_mask": (torch.ones(2, 8).long(), TEXT)}
    return Called(model, lambda m, ids, mask: m(input_ids=ids, attention_mask=mask).last_hidden_state), inputs


def dinov2():
    model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    inputs = {"pixel_values": (torch.randn(2, 3, 224, 224), {0: "batch", 2: "height", 3: "width"})}
    return Called(model, lambda m, x: m(x).last_hidden_state), inputs


def distilgpt2():
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    layers = range(model.config.n_layer)

    def call(m, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer in layers:
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        return m(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits

    inputs = {
        "input_ids": (torch.randint(5, 90, (2, 3)), TEXT),
        "attention_mask": (torch.ones(2, 8).long(), {0: "batch", 1: "total_seq"}),
        "position_ids": (torch.arange(5, 8).repeat(2, 1), TEXT),
    }
    for name in (f"past_key_values.{layer}.{part}" for layer in layers for part in ("key", "value")):
        inputs[name] = torch.randn(2, 12, 5, 64), {0: "batch", 2: "past_seq"}
    return Called(model, call), inputs


def export(build, folder):
    model, inputs = build()
    values, axes = zip(*inputs.values(), strict=True)
    exporters = {
        "dynamo": {"dynamic_shapes": (axes,), "external_data": False},
        "legacy": {"dynamo": False, "opset_version": 17, "dynamic_axes": dict(zip(inputs, axes, strict=True))},
    }
    for exporter, how in exporters.items():
        path = folder / f"{build.__name__}-{exporter}.onnx"
        with torch.no_grad():
            torch.onnx.export(model.eval(), values, path, input_names=list(inputs), output_names=["output"], **how)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for each in t5, dinov2, distilgpt2:
        export(each, out)
    for name, where in PUBLISHED_AS_ONNX.items():
        shutil.copy(hf_hub_download(*where), out / f"{name}.onnx")
