"""The published models that benchmarks/twins.py sets against each other."""

from functools import partial

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The tide rises twice a day because the Moon pulls on the water, and"


def _ids(name, text=TEXT):
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids


def _language_model(name, attention):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention, dtype=torch.float32)
    return model.eval(), {"input_ids": _ids(name)}


def _minilm(attention):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = transformers.AutoTokenizer.from_pretrained(name)([TEXT, "Too short."], padding=True, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name, attn_implementation=attention).eval(), dict(inputs)


def _dinov2(attention):
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation=attention)
    return model.eval(), (torch.randn(1, 3, 224, 224),)


smollm2, smollm2_eager = (partial(_language_model, SMOLLM2, each) for each in ("sdpa", "eager"))
minilm, minilm_eager = (partial(_minilm, each) for each in ("sdpa", "eager"))
dinov2, dinov2_eager = (partial(_dinov2, each) for each in ("sdpa", "eager"))


def generating(tokens=16):
    model, inputs = smollm2()

    def generate(ids):
        settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)

    return generate, (inputs["input_ids"],)


def generating_long():
    return generating(128)


def flan_t5():
    name = "google/flan-t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    inputs = {"input_ids": _ids(name, f"Translate to German: {TEXT}"), "decoder_input_ids": _ids(name, "Die Flut")}
    return model.eval(), {**inputs, "use_cache": False}
