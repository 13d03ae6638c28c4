"""Small PyTorch models, written as a user's file. `# here` marks each line that a finding must name."""

import sys
import textwrap
import types

import numpy as np

TRACED = "dict(dynamo=False)"
TRACED_AT_ANY_SIZE = "dict(dynamo=False, input_names=['x'], dynamic_axes={'x': {0: 'batch', 2: 'rows', 3: 'columns'}})"
ANY_SIZE = "dict(dynamic_shapes={'x': {0: 'batch', 2: 'rows'}})"
RELAX = "tvm:frontend=torch"
POOL = "x = F.avg_pool2d(x, 3, 1, 1, divisor_override=4)  # here"
LOG = "x = torch.log(F.relu(x) + 1e-9) * 0.1  # here"

# `Sound` uses the same operators in forms that export well, so an operator's name alone finds nothing.
_NET = """
import torch
import torch.nn.functional as F
from torch import nn


class Sound(nn.Module):
    def forward(self, x):
        return torch.log(F.relu(F.avg_pool2d(x, 3, 1, 1) + torch.roll(x, -1, 2)) + 0.5)


class Confidential(nn.Module):
    def forward(self, x):
        x = x * 3.0 - 0.25
{lines}
        return x * 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Linear(4, 5)
        self.sound, self.mix = Sound(), Confidential()

    def forward(self, x):
        x = self.norm(self.stem(x))
        x = x + self.mix(self.sound(x) - x)
        return self.head(self.sound(x).square().mean((2, 3)))


def build():
    torch.manual_seed(0)
    net, x = Net().eval(), torch.randn(2, 3, 8, 8)
    {setup}
    return net, (x,), {options}
"""


def net(lines="pass", options="{}", setup="pass"):
    return _NET.format(lines=textwrap.indent(lines, " " * 8), options=options, setup=setup)


def marked(source):
    return [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# here")]


def built(source, path):
    """The arguments of `bisect`, for a search in this process."""
    path.write_text(source)
    sys.modules["users_model"] = loaded = types.ModuleType("users_model")  # torch.cond looks its globals up there
    exec(compile(source, str(path), "exec"), vars(loaded))
    module, args, *options = loaded.build()
    return {"model": module, "inputs": args, "export_options": dict(*options)}


def image(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def places(report):
    return [(finding.stage, finding.pytorch.line) for finding in report.findings]


_SMALL = """
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

R, T = torch.randn, torch.tensor


class Small(nn.Module):
    def forward(self, {arguments}):
{lines}


def build():
    torch.manual_seed(0)
    net = Small()
    {setup}
    return net.eval(), ({example},), {options}
"""
TRACED_SEQ = "dict(dynamo=False, input_names=['x'], dynamic_axes={'x': {1: 'seq'}})"
SEQ = "dict(dynamic_shapes={'x': {1: 'seq'}})"


def small(lines, options=TRACED, setup="pass", x="R(2, 5, 4)", **others):
    """A module whose `forward` is these lines. The keywords are its arguments, with the source of their examples."""
    arguments = {"x": x, **others}
    return _SMALL.format(
        arguments=", ".join(arguments),
        lines=textwrap.indent(lines, " " * 8),
        setup=setup,
        example=", ".join(arguments.values()),
        options=options,
    )
