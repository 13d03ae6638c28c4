"""Publicly reported faults of torch.compile, each rebuilt from the facts of its report inside one healthy model.

All are live on PyTorch 2.13.0 on the CPU. Tune bisect-nn on DEVELOPMENT only: HELD_OUT is for measuring it.
"""

import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# 101 ops in Dynamo's graph, without the fault. The other blocks use common ops in forms that compile well.
HOST = """\
import torch
import torch.nn.functional as F
from torch import nn

{helper}


class Attends(nn.Module):
    def forward(self, x):
        q = x.unflatten(2, (2, 8)).transpose(1, 2)
        y = ((q @ q.transpose(-2, -1)) / 4.0).softmax(dim=-1) @ q
        y = y.transpose(1, 2).flatten(2) + 1
        y[:, :2].mul_(0.5)
        return F.dropout(y, 0.1, training=False) + x.amin(-1, keepdim=True)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.randn(5, 16))
{state}

    def forward(self, x):
        x = x * 1.5 - 0.25
{lines}
        return x * 0.5


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.norm, self.dense, self.mix = nn.LayerNorm(16), nn.Linear(16, 16), mix

    def forward(self, x):
        return x + self.mix(self.dense(self.norm(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(Mixer() if k == 3 else Attends()) for k in range(6)))
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = F.leaky_relu(self.blocks(x), 0.5) * 2
        return self.head(x + x.mean(1, keepdim=True))


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(2, 6, 16),)
"""


def tidy(code, indent=0):
    return textwrap.indent(textwrap.dedent(code).strip(), " " * indent)


@dataclass(frozen=True)
class Case:
    name: str
    report: str  # under github.com/pytorch/pytorch
    part: str  # Dynamo, AOTAutograd or Inductor, by the first of the backends eager, aot_eager and inductor to differ
    lines: str  # the faulty lines of Mixer.forward
    helper: str = ""  # a definition that those lines call, whose lines count as faulty too
    state: str = ""  # more lines for Mixer.__init__
    grad: bool = False
    raises: bool = False  # otherwise the fault is silent
    lengths: tuple[int, ...] = ()  # of the input, for one call each, in this order

    @property
    def address(self):
        return f"https://github.com/pytorch/pytorch/{self.report}"

    @property
    def source(self):
        return HOST.format(helper=tidy(self.helper), state=tidy(self.state, 8), lines=tidy(self.lines, 8))

    @property
    def faulty_lines(self):
        numbers = []
        for code in filter(None, [tidy(self.helper), tidy(self.lines, 8)]):
            first = self.source[: self.source.index(code)].count("\n") + 1
            numbers += range(first, first + code.count("\n") + 1)
        return numbers

    def write(self, folder: Path):
        """Saves model.py and the inputs, and returns the flags to run it with from that folder."""
        (folder / "model.py").write_text(self.source)
        flags = ["--grad"] * self.grad
        for length in self.lengths:
            x = np.random.default_rng(length).normal(size=(2, length, 16)).astype(np.float32)
            np.savez(folder / f"{length}.npz", x=x)
            flags += ["--inputs", f"{length}.npz"]
        return flags


DEVELOPMENT = [
    Case("legacy_constructor", "issues/196467", "Dynamo", "x = x + torch.Tensor(x[0, :, :1].size()).fill_(0.25).sum()"),
    Case(
        "size_rounded_on_the_second_call",
        "issues/198064",
        "Dynamo",
        "x = x * 10 / round(x.shape[1], -1)",
        lengths=(13, 17),
    ),
    Case(
        "write_through_a_gapped_unfold",
        "issues/198102",
        "AOTAutograd",
        """
        x = x + 1
        x.unfold(2, 2, 4).mul_(3)
        """,
    ),
    Case(
        "write_to_overlapping_windows_raises",
        "issues/183888",
        "AOTAutograd",
        """
        x = x + 1
        x.unfold(2, 4, 2).relu_()
        """,
        raises=True,
    ),
    Case(
        "nearest_resize",
        "issues/198201",
        "AOTAutograd",
        'x = F.interpolate(x[:, None, :4], scale_factor=(1.2, 2.0), mode="nearest")[:, 0, 1:2, :16] + x',
    ),
    Case(
        "attention_rewritten_wrongly",
        "issues/196468",
        "Inductor",
        """
        q = x.view(2, 2, 6, 8)
        k, v = q.cos(), q.sin()
        y = ((q @ k.transpose(-2, -1)) / 4.0).softmax(dim=1) @ v
        x = y.view(2, 6, 16)
        """,
    ),
    Case(
        "argmin_of_a_fused_transpose",
        "issues/197739",
        "Inductor",
        """
        best = (x[0].t() * 3).argmin()
        x = x + best / 50
        """,
    ),
    Case(
        "cache_shifted_in_place",
        "issues/197829",
        "Inductor",
        """
        self.memory[1:] = self.memory[:-1].clone()
        x = x + self.memory.sum(0)
        """,
    ),
    Case(
        "flip_after_an_indexed_write",
        "issues/198270",
        "Inductor",
        """
        self.memory[torch.arange(5)] = x[0, :5]
        self.memory.add_(self.memory.flip(0))
        x = x + self.memory[4]
        """,
    ),
    Case(
        "gradient_alone_is_wrong",
        "issues/186799",
        "Inductor",
        "x = x + torch.atan2(x[..., :3], x[..., 3:6].detach()).amin(-1, keepdim=True)",
        grad=True,
    ),
]

HELD_OUT = [
    Case(
        "append_in_a_method_is_lost",
        "issues/197896",
        "Dynamo",
        """
        self.note().take(0.5)
        x = x * (1 + sum(self.notes))
        """,
        helper="""
        def note_taker(notes):
            class Note:
                def take(self, value):
                    notes.append(value)

            return Note
        """,
        state="""
        self.notes = []
        self.note = note_taker(self.notes)
        """,
    ),
    Case(
        "custom_backward_dropped",
        "issues/193279",
        "Dynamo",
        "x = x + torch.func.grad(lambda y: Reverse.apply(y).square().sum())(x)",
        helper="""
        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(x):
                return x * 0.5

            @staticmethod
            def setup_context(ctx, inputs, output):
                pass

            @staticmethod
            def backward(ctx, grad):
                return -grad
        """,
    ),
    Case(
        "write_through_idle_dropout",
        "issues/195422",
        "AOTAutograd",
        """
        kept = F.dropout(x, 0.2, training=False)
        kept.mul_(3)
        x = x + kept
        """,
    ),
    Case(
        "strides_lost_after_a_write",
        "issues/133512",
        "AOTAutograd",
        """
        self.gates.mul_(0.9)
        x = x + torch.as_strided_copy(self.gates, (8,), (2,)).repeat(2)
        """,
        state='self.register_buffer("gates", torch.randn(32)[::2])',
    ),
    Case(
        "hook_after_a_graph_break",
        "issues/91468",
        "AOTAutograd",
        """
        gate = x.tanh()
        x = x * gate
        torch._dynamo.graph_break()
        gate.register_hook(lambda grad: None if grad is None else grad * 4)
        """,
        grad=True,
    ),
    Case(
        "snapshot_taken_too_late",
        "issues/198131",
        "Inductor",
        """
        self.before[0:, :] = self.memory[0:, :]
        self.memory.mul_(0.5)
        x = x + self.memory[0]
        """,
        state='self.register_buffer("before", torch.zeros(5, 16))',
    ),
    Case(
        "cumsum_drops_its_dtype",
        "issues/189518",
        "Inductor",
        """
        steps = torch.full((2, 6, 16), 1.5).cumsum(1, dtype=torch.int64)
        x = x + steps / 4
        """,
    ),
    Case(
        "stale_float_argument",
        "issues/197889",
        "Inductor",
        """
        self.eps *= 3
        x = F.rms_norm(x * self.eps, (16,), eps=self.eps + 0.01)
        """,
        state="self.eps = 0.1",
        lengths=(6, 6, 6, 6),
    ),
    Case(
        "ldexp_keeps_a_narrow_dtype",
        "issues/197091",
        "Inductor",
        "self.memory = torch.ldexp(x[0, :5].half(), x[1, :5].round())",
    ),
    Case(
        "unsigned_abs_turns_signed",
        "issues/187018",
        "Inductor",
        """
        levels = -self.levels.abs()
        x = x + torch.cat([levels, levels]).sum() / 500
        """,
        state='self.register_buffer("levels", torch.tensor([180, 90], dtype=torch.uint8))',
    ),
    Case(
        "scatter_result_aliases_a_buffer",
        "issues/195451",
        "Inductor",
        """
        new = torch.slice_scatter(self.memory, x[0, :2], 0, 1, 3)
        self.memory.copy_(new)
        torch._dynamo.graph_break()
        x = x + new.mul_(0.5).sum(0)
        """,
    ),
    Case(
        "normal_widens_its_dtype",
        "issues/194547",
        "Inductor",
        "self.memory = torch.normal(x[0, :5].half(), torch.zeros(5, 16))",
    ),
]

SETS = {"development": DEVELOPMENT, "held_out": HELD_OUT}
