"""SmolLM2-135M, written anew: fused projections, attention by hand with the heads behind the tokens, and a cache."""

import math

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEADS, GROUPS, SIZE = 30, 9, 3, 64


def normed(x, gain):
    spread = (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return gain * (x / spread)


def turned(x, start):
    positions = torch.arange(start, start + x.shape[1])
    speeds = 100000.0 ** -(torch.arange(0, SIZE, 2) / SIZE)
    angles = torch.outer(positions, speeds)[:, None]
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Block(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.gain_in, self.gain_mid = map(nn.Parameter, map(weight, ("input_layernorm", "post_attention_layernorm")))
        self.qkv = nn.Parameter(torch.cat([weight(f"self_attn.{each}_proj") for each in "qkv"]).T)
        self.out = nn.Parameter(weight("self_attn.o_proj").T)
        self.wide = nn.Parameter(torch.cat([weight("mlp.gate_proj"), weight("mlp.up_proj")]).T)
        self.back = nn.Parameter(weight("mlp.down_proj").T)

    def forward(self, x, cache):
        start, count = cache[0].shape[1] if cache else 0, x.shape[1]
        heads = (normed(x, self.gain_in) @ self.qkv).unflatten(-1, (-1, SIZE))
        q, k, v = heads.split([HEADS, GROUPS, GROUPS], 2)
        q, k = turned(q, start), turned(k, start)
        cache[:] = k, v = (torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)) if cache else (k, v)
        k, v = (each.repeat_interleave(HEADS // GROUPS, 2) for each in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(SIZE)
        scores = scores.masked_fill(torch.ones(count, start + count).triu(start + 1) > 0, -math.inf)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        x = x + mixed.flatten(2) @ self.out
        gate, up = (normed(x, self.gain_mid) @ self.wide).chunk(2, -1)
        hidden = gate * gate.sigmoid() * up
        return x + hidden @ self.back


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        saved = load_file(hf_hub_download(NAME, "model.safetensors"))

        def under(prefix):
            return lambda name: saved.pop(f"model.{prefix}{name}.weight").float()

        self.table, self.gain = map(nn.Parameter, map(under(""), ("embed_tokens", "norm")))
        self.blocks = nn.ModuleList(Block(under(f"layers.{k}.")) for k in range(LAYERS))

    def forward(self, input_ids, caches=None):
        x = self.table[input_ids]
        for block, cache in zip(self.blocks, caches or [[] for _ in self.blocks], strict=True):
            x = block(x, cache)
        return normed(x, self.gain) @ self.table.T


def build():
    return Decoder().eval()


def generating(tokens=16):
    decoder = build()

    def generate(ids):
        caches, new = [[] for _ in decoder.blocks], ids
        for _ in range(tokens):
            new = decoder(new, caches)[:, -1].argmax(-1, keepdim=True)
            ids = torch.cat([ids, new], 1)
        return ids

    return generate


def generating_long():
    return generating(128)
