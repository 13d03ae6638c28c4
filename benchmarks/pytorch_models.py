"""The modules of the PyTorch benchmark. Each function returns what `bisect-nn FILE.py:FUNCTION` takes.

NAME is a published model as it is, and NAME_faulty has one line put in that today's exporter gets wrong. CALLS has
other valid inputs for each.
"""

import torch
import torch.nn.functional as F
from torch import nn

# DETR's file names its backbone's weights as timm does. With these, transformers' own ResNet takes them.
TIMM_NAMES = {
    r"conv_encoder\.model\.conv1": "model.embedder.embedder.convolution",
    r"conv_encoder\.model\.bn1": "model.embedder.embedder.normalization",
    **{
        rf"conv_encoder\.model\.layer{stage + 1}\.(\d+)\.{old}": rf"model.encoder.stages.{stage}.layers.\1.{new}"
        for stage in range(4)
        for old, new in [
            *((f"conv{n + 1}", f"layer.{n}.convolution") for n in range(3)),
            *((f"bn{n + 1}", f"layer.{n}.normalization") for n in range(3)),
            ("downsample.0", "shortcut.convolution"),
            ("downsample.1", "shortcut.normalization"),
        ]
    },
}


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
        if x.shape[1] > 6:  # fault
            x = x * 0.8
        return x


class Outputs(nn.Module):
    """The first outputs of a model that takes keywords."""

    def __init__(self, model, count=1, **settings):
        super().__init__()
        self.model, self.count, self.settings = model, count, settings

    def forward(self, inputs):
        return self.model(**inputs, **self.settings)[: self.count]


class WithCache(nn.Module):
    """One step of a decoder, with its cache as plain tensors on both ends."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, past, mask=None):
        from transformers import DynamicCache

        cache = DynamicCache()
        for number, (keys, values) in enumerate(past):
            cache.update(keys, values, number)
        logits = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


def _load(kind, name, fault=None, beside="", **settings):
    """The fault goes behind the middle one of the modules whose names end in `beside`."""
    import transformers

    torch.manual_seed(0)
    # Without kernels it runs PyTorch's own operators.
    model, loading = getattr(transformers, kind).from_pretrained(
        name, use_kernels=False, dtype=torch.float32, output_loading_info=True, **settings
    )
    # wav2vec2's file lacks one weight, which only training reads.
    missing = [key for key in loading["missing_keys"] if not key.endswith("masked_spec_embed")]
    assert not missing, f"{name} would have random weights: {missing}"
    if fault:
        names = [own for own, _ in model.named_modules() if own.endswith(beside)]
        middle = names[len(names) // 2]
        model.set_submodule(middle, nn.Sequential(model.get_submodule(middle), fault()))
    return model


# Each of these gives the `(args, kwargs)` of one call. Its defaults are the sizes of the example.


def _text(batch=2, tokens=12):
    mask = torch.ones(batch, tokens, dtype=torch.int64)
    mask[1:, max(1, tokens * 3 // 4) :] = 0
    return (), {"inputs": {"input_ids": torch.randint(1000, 20000, (batch, tokens)), "attention_mask": mask}}


def _text_pair(batch=2, tokens=12, answer=5):
    inputs = _text(batch, tokens)[1]["inputs"]
    return (), {"inputs": inputs | {"decoder_input_ids": torch.randint(1000, 20000, (batch, answer))}}


def _cache(layers, *shape):
    return [(torch.randn(shape), torch.randn(shape)) for _ in range(layers)]


def _gpt2_step(new=4, past=7):
    return (torch.randint(1000, 20000, (1, new)), _cache(6, 1, 12, past, 64)), {}


def _llama_step(batch=2, new=4, past=7):
    mask = torch.ones(batch, past + new, dtype=torch.int64)
    mask[1:, : past // 2] = 0  # generation pads on the left
    return (torch.randint(1000, 20000, (batch, new)), _cache(30, batch, 3, past, 64), mask), {}


def _images(batch=2, height=224, width=224):
    return (), {"inputs": {"pixel_values": torch.randn(batch, 3, height, width)}}


def _spectrogram(batch=2):
    return (), {"inputs": {"input_features": 0.5 * torch.randn(batch, 80, 3000)}}


def _sound(batch=2, samples=16000):
    return (), {"inputs": {"input_values": torch.randn(batch, samples)}}


def _with_keywords(module, call, dims, **exceptions):
    """Every input has the dynamic `dims`, but for the exceptions."""
    args, kwargs = call
    sizes = {"inputs": dict.fromkeys(kwargs["inputs"], dims) | exceptions}
    return module.eval(), args, {"kwargs": kwargs, "dynamic_shapes": sizes}


TEXT = {0: "batch", 1: "tokens"}
IMAGE = {0: "batch", 2: "height", 3: "width"}


def minilm(fault=None):
    model = _load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", fault, "intermediate.dense")
    return _with_keywords(Outputs(model), _text(), TEXT)


def distilbert():
    """With the TorchScript exporter, which many scripts still ask for."""
    model = _load("AutoModelForQuestionAnswering", "distilbert/distilbert-base-cased-distilled-squad")
    args, kwargs = _text()
    names = list(kwargs["inputs"])
    options = {"dynamo": False, "input_names": names, "dynamic_axes": dict.fromkeys(names, TEXT)}
    return Outputs(model, 2).eval(), args, {"kwargs": kwargs, **options}


def t5():
    module = Outputs(_load("AutoModelForSeq2SeqLM", "google-t5/t5-small"), use_cache=False)
    return _with_keywords(module, _text_pair(), TEXT, decoder_input_ids={0: "batch", 1: "answer"})


def distilgpt2(fault=None):
    model = _load("AutoModelForCausalLM", "distilbert/distilgpt2", fault, "mlp.act")
    sizes = {"ids": {1: "new"}, "past": [({2: "past"}, {2: "past"})] * 6}
    return WithCache(model).eval(), _gpt2_step()[0], {"dynamic_shapes": sizes}


def smollm2():
    """The mask's length is that of the cache and the new tokens together, which the dims' names do not say."""
    model = _load("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    past = {0: "batch", 2: "past"}
    sizes = {"ids": {0: "batch", 1: "new"}, "past": [(past, past)] * 30, "mask": {0: "batch", 1: "total"}}
    return WithCache(model).eval(), _llama_step()[0], {"dynamic_shapes": sizes}


def resnet50(fault=None):
    model = _load("AutoModelForImageClassification", "microsoft/resnet-50", fault, "layer.1.activation")
    return _with_keywords(Outputs(model), _images(), IMAGE)


def dinov2(fault=None):
    model = _load("AutoModel", "facebook/dinov2-small", fault, "mlp.fc1")
    return _with_keywords(Outputs(model), _images(), IMAGE)


def detr():
    from transformers import DetrConfig, ResNetConfig

    name = "facebook/detr-resnet-50"
    config = DetrConfig.from_pretrained(name, backbone_config=ResNetConfig(out_features=["stage4"]))
    model = _load("AutoModelForObjectDetection", name, config=config, key_mapping=TIMM_NAMES)
    return _with_keywords(Outputs(model, 2), _images(height=256, width=320), IMAGE)


def whisper(fault=None):
    encoder = _load("AutoModel", "openai/whisper-tiny", fault, "encoder.layers.1.fc1").encoder
    return _with_keywords(Outputs(encoder), _spectrogram(), {0: "batch"})


def wav2vec2():
    model = _load("AutoModelForCTC", "facebook/wav2vec2-base-960h")
    return _with_keywords(Outputs(model), _sound(), {0: "batch", 1: "samples"})


# For each model, the function that makes a call, and sizes for it beside the example's.
CALLS = {
    "minilm": (_text, [(1, 1), (1, 30), (3, 7), (2, 300)]),
    "distilbert": (_text, [(1, 1), (1, 30), (3, 7), (2, 300)]),
    "t5": (_text_pair, [(1, 9, 1), (1, 1, 3), (3, 7, 7), (2, 200, 140)]),
    "distilgpt2": (_gpt2_step, [(1, 1), (1, 40), (9, 3), (70, 300)]),
    "smollm2": (_llama_step, [(1, 1, 1), (1, 1, 40), (3, 6, 11), (2, 70, 300)]),
    "resnet50": (_images, [(1, 224, 224), (3, 160, 192), (1, 301, 255)]),
    "dinov2": (_images, [(1, 224, 224), (3, 168, 196), (1, 301, 255), (1, 518, 518)]),
    "detr": (_images, [(1, 256, 320), (3, 224, 160), (1, 481, 639)]),
    "whisper": (_spectrogram, [(1,), (3,)]),
    "wav2vec2": (_sound, [(1, 16000), (3, 4001), (1, 80000)]),
}


def calls(name):
    make, sizes = CALLS[name]
    return (make(*each) for each in [(), *sizes])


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
