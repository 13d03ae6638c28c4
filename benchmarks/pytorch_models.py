"""The modules of the PyTorch benchmark. Each function returns what `bisect-nn FILE.py:FUNCTION` takes.

NAME is a published model as it is, and NAME_faulty has one line put in that today's exporter gets wrong.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Divisor(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 3, 1, 1, divisor_override=7)  # fault


class Epsilon(nn.Module):
    def forward(self, x):
        return 0.05 * torch.log(F.relu(x) + 1e-9)  # fault


class Clamps(nn.Module):
    def forward(self, x):
        return x + x.clamp(-3.0, -0.1).relu()  # fault


class ExportOnly(nn.Module):
    def forward(self, x):
        if torch.onnx.is_in_onnx_export():
            x = x.clamp(-0.5, 0.5)  # fault
        return x


class LongInputs(nn.Module):
    def forward(self, x):
        if x.shape[1] > 6:
            x = x * 0.8  # fault
        return x


class Outputs(nn.Module):
    """The hidden states of a model that takes keywords."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(**inputs)[0]


class WithCache(nn.Module):
    """One step of a decoder, with its cache as plain tensors on both ends."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for number, (keys, values) in enumerate(past):
            cache.update(keys, values, number)
        logits = self.model(input_ids=ids, past_key_values=cache, use_cache=True).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


def _load(kind, name, fault, beside):
    """The fault goes behind the middle one of the modules whose names end in `beside`."""
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, kind).from_pretrained(name, use_kernels=False)  # PyTorch's own operators
    if fault:
        names = [own for own, _ in model.named_modules() if own.endswith(beside)]
        middle = names[len(names) // 2]
        model.set_submodule(middle, nn.Sequential(model.get_submodule(middle), fault()))
    return model


def minilm(fault=None):
    model = _load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", fault, "intermediate.dense")
    inputs = {"input_ids": torch.randint(1000, 20000, (2, 12)), "attention_mask": torch.ones(2, 12, dtype=torch.int64)}
    inputs["attention_mask"][1, 9:] = 0
    sizes = {"inputs": {name: {0: "batch", 1: "tokens"} for name in inputs}}
    return Outputs(model).eval(), (), {"kwargs": {"inputs": inputs}, "dynamic_shapes": sizes}


def distilgpt2(fault=None):
    model = _load("AutoModelForCausalLM", "distilbert/distilgpt2", fault, "mlp.act")
    past = [(torch.randn(1, 12, 7, 64), torch.randn(1, 12, 7, 64)) for _ in range(6)]
    sizes = {"ids": {1: "new"}, "past": [({2: "past"}, {2: "past"})] * 6}
    return WithCache(model).eval(), (torch.randint(1000, 20000, (1, 4)), past), {"dynamic_shapes": sizes}


def resnet50(fault=None):
    model = _load("AutoModelForImageClassification", "microsoft/resnet-50", fault, "layer.1.activation")
    return Outputs(model).eval(), (), {"kwargs": {"inputs": {"pixel_values": torch.randn(1, 3, 224, 224)}}}


def dinov2(fault=None):
    model = _load("AutoModel", "facebook/dinov2-small", fault, "mlp.fc1")
    return Outputs(model).eval(), (), {"kwargs": {"inputs": {"pixel_values": torch.randn(1, 3, 224, 224)}}}


def whisper(fault=None):
    encoder = _load("AutoModel", "openai/whisper-tiny", fault, "encoder.layers.1.fc1").encoder
    return Outputs(encoder).eval(), (), {"kwargs": {"inputs": {"input_features": 0.5 * torch.randn(1, 80, 3000)}}}


def minilm_faulty():
    return minilm(Clamps)


def distilgpt2_faulty():
    return distilgpt2(LongInputs)


def resnet50_faulty():
    return resnet50(Divisor)


def dinov2_faulty():
    return dinov2(ExportOnly)


def whisper_faulty():
    return whisper(Epsilon)
