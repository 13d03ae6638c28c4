"""One step of a transformers decoder. Run: bisect-nn decoder_with_cache.py:build"""

import torch
from transformers import AutoModelForCausalLM, DynamicCache


class Step(torch.nn.Module):
    """The exporter takes no cache object, so the cache goes in and out as tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, past):
        cache = DynamicCache()
        for number, (keys, values) in enumerate(past):
            cache.update(keys, values, number)
        logits = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


def build(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    step, ids = Step(model).eval(), torch.randint(model.config.vocab_size, (2, 11))
    mask = torch.ones_like(ids)
    with torch.no_grad():  # seven tokens fill the cache, and the other four are new
        past = step(ids[:, :7], mask[:, :7], [])[1]
    cached = [({0: "batch", 2: "past"},) * 2] * len(past)
    dims = {"ids": {0: "batch", 1: "new"}, "mask": {0: "batch", 1: "total"}, "past": cached}
    return step, (ids[:, 7:].clone(), mask, past), {"dynamic_shapes": dims}
