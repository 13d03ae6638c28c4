"""Published models with a few lines put in that torch.compile gets wrong in PyTorch 2.13."""

import torch
from torch import nn

from benchmarks import pytorch_models


class Argmin(nn.Module):
    def forward(self, x):
        return x + (x[0].t() * 3).argmin() / x[0].numel()  # fault


class SoftmaxOverHeads(nn.Module):
    def forward(self, x):
        q = x.reshape(len(x), 2, -1, 64)
        k, v = q.cos(), q.sin()
        y = ((q @ k.transpose(-2, -1)) / 8.0).softmax(dim=1) @ v  # fault
        return x + 0.01 * y.reshape(x.shape)


class Unfold(nn.Module):
    def forward(self, x):
        x = x + 0.01
        x.unfold(2, 2, 4).mul_(1.5)  # fault
        return x


class LegacyConstructor(nn.Module):
    def forward(self, x):
        return x * torch.Tensor(x[0, :3, :1].size()).fill_(0.25).sum()  # fault


class ShiftedMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.randn(5, 16))

    def forward(self, x):
        self.memory[1:] = self.memory[:-1].clone()  # fault
        return x + 0.1 * self.memory.sum()


def minilm_faulty():
    return pytorch_models.minilm(Argmin)


def distilgpt2_faulty():
    return pytorch_models.distilgpt2(SoftmaxOverHeads)


def resnet50_faulty():
    return pytorch_models.resnet50(Unfold)


def dinov2_faulty():
    return pytorch_models.dinov2(LegacyConstructor)


def whisper_faulty():
    return pytorch_models.whisper(ShiftedMemory)
