"""The pieces that `generated` builds modules from.

A block is a function of the plan. It returns lines for `__init__`, lines for `forward`, and for a branch on a size its
threshold. It turns `x` into another `x` of the same shape, at any size: (batch, seq, width) for a sequence, and
(batch, width, rows, columns) for an image. It may read the inputs `mask`, `lengths`, `step` and `memory` by name.
A `$` behind an attribute's name becomes a number where several blocks share a class.

`# here` marks each line that a finding may name. For a frozen value these are the line that reads it and the line that
uses it, and for a branch its test and its arms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

LONGEST = 1024  # no drawn input is longer


class Code(NamedTuple):
    init: str
    forward: str
    threshold: int | None = None


@dataclass(frozen=True)
class Block:
    write: Callable
    fits: Callable  # whether the plan has what it needs
    breaks: Callable  # whether that plan's export gets it wrong
    first: bool  # it needs the scale of the input, which a norm would take away

    @property
    def name(self):
        return self.write.__name__


BLOCKS = []


def block(fits=lambda plan: True, breaks=lambda plan: False, first=False):
    """Where a block fits and does not break, it is healthy. So most faults also come as harmless lookalikes."""

    def add(write):
        BLOCKS.append(Block(write, fits, breaks, first))
        return write

    return add


def always(plan):
    return True


def sequence(plan):
    return not plan.image


def image(plan):
    return plan.image


def dynamo(plan):
    return plan.dynamo


def traced(plan):
    return not plan.dynamo


def any_length(plan):
    return plan.length in plan.ranges


def _dense(plan):
    return f"nn.Conv2d({plan.width}, {plan.width}, 1)" if plan.image else f"nn.Linear({plan.width}, {plan.width})"


def _size(plan):
    return plan.pick(f"x.shape[{plan.axis}]", f"x.size({plan.axis})")


def _threshold(plan):
    most = min(plan.ranges.get(plan.length, (1, LONGEST))[1], LONGEST)
    return plan.pick(*(each for each in (14, 16, 24, 32, 50, 64, 100, 128, 200, 256, 384, 512) if each < most))


# Healthy under every plan that they fit


@block()
def dense(plan):
    activation = plan.pick("F.relu", "F.gelu", "F.silu", "torch.tanh", "F.leaky_relu", "F.hardswish")
    return Code(f"self.dense$ = {_dense(plan)}", f"x = {activation}(self.dense$(x))")


@block(sequence)
def feed_forward(plan):
    width, inner = plan.width, plan.width * plan.pick(2, 4)
    layers = f"nn.Linear({width}, {inner}), nn.GELU(), nn.Dropout(0.1), nn.Linear({inner}, {width})"
    return Code(f"self.mlp$ = nn.Sequential({layers})", "x = x + self.mlp$(x)")


@block(sequence)
def gated(plan):
    return Code(
        f"self.gate$ = nn.Linear({plan.width}, {2 * plan.width})",
        "value, gate = self.gate$(x).chunk(2, dim=-1)\nx = x + value * torch.sigmoid(gate)",
    )


@block()
def convolution(plan):
    kernel = plan.pick(3, 5)
    shape = f"{plan.width}, {plan.width}, {kernel}, padding={kernel // 2}, groups={plan.pick(1, 2, plan.width)}"
    if plan.image:
        return Code(
            f"self.conv$ = nn.Conv2d({shape})\nself.bn$ = nn.BatchNorm2d({plan.width})\n"
            "nn.init.uniform_(self.bn$.running_var, 0.5, 2.0)",
            "x = x + F.relu(self.bn$(self.conv$(x)))",
        )
    return Code(f"self.conv$ = nn.Conv1d({shape})", "x = x + self.conv$(x.transpose(1, 2)).transpose(1, 2)")


@block()
def norm(plan):
    """Behind a bias, since a norm alone would undo a fault that only scales."""
    kind = f"nn.GroupNorm(2, {plan.width})" if plan.image else f"nn.LayerNorm({plan.width})"
    return Code(f"self.dense$ = {_dense(plan)}\nself.norm$ = {kind}", "x = self.norm$(x + self.dense$(x))")


@block(sequence)
def rms_norm(plan):
    return Code(
        f"self.gain$ = nn.Parameter(torch.rand({plan.width}) + 0.5)",
        f"x = x + self.gain$ * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + {plan.pick(1e-5, 1e-6)})",
    )


@block(sequence)
def attention(plan):
    width, heads = plan.width, plan.pick(1, 2, 4)
    scores = f"scores = q @ k.transpose(-2, -1) / math.sqrt({plan.pick(width // heads, 'q.size(-1)')})\n"
    mix = "h = scores.softmax(-1) @ v"
    core = plan.pick(
        f"h = F.scaled_dot_product_attention(q, k, v, is_causal={plan.pick(True, False)})",
        scores + mix,
        scores + f"scores = scores.masked_fill(mask[:, None, None, :] == 0, {plan.pick(-1e4, -1e9)})\n" + mix,
        scores + "scores = scores + torch.full((seq, seq), float('-inf')).triu(1)\n" + mix,
    )
    return Code(
        f"self.ln$ = nn.LayerNorm({width})\nself.qkv$ = nn.Linear({width}, {3 * width})\nself.out$ = {_dense(plan)}",
        "batch, seq, width = x.shape\n"
        f"qkv = self.qkv$(self.ln$(x)).view(batch, seq, 3, {heads}, {width // heads})\n"
        "q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)\n"
        f"{core}\nx = x + self.out$(h.transpose(1, 2).reshape(batch, seq, width))",
    )


@block(sequence)
def masked_mean(plan):
    return Code(
        "",
        "keep = mask.unsqueeze(-1).to(x.dtype)\n"
        "x = x - 0.5 * (x * keep).sum(1, keepdim=True) / keep.sum(1, keepdim=True).clamp(min=1)",
    )


@block(sequence)
def mask_from_lengths(plan):
    return Code("", "valid = torch.arange(x.size(1))[None, :] < lengths[:, None]\nx = x * valid.unsqueeze(-1)")


@block(sequence)
def positions(plan):
    return Code(
        f"self.positions$ = nn.Embedding({LONGEST}, {plan.width})",
        plan.pick("x = x + self.positions$(torch.arange(x.size(1)))", "x = x + self.positions$.weight[: x.size(1)]"),
    )


@block()
def step_embedding(plan):
    shape = "1, -1, 1, 1" if plan.image else "1, 1, -1"
    return Code(f"self.steps$ = nn.Embedding(1000, {plan.width})", f"x = x + self.steps$(step).view({shape})")


@block()
def in_place(plan):
    return Code(
        f"self.dense$ = {_dense(plan)}",
        "h = self.dense$(x)\n"
        + plan.pick("h += x\nx = F.relu(h, inplace=True)", f"h.mul_({plan.number()}).add_(x)\nx = h.clamp_(min=-2.0)"),
    )


@block(image)
def squeeze_and_excite(plan):
    pooled = plan.pick("x.mean((2, 3), keepdim=True)", "F.adaptive_avg_pool2d(x, 1)")
    return Code(f"self.excite$ = {_dense(plan)}", f"x = x * torch.sigmoid(self.excite$({pooled}))")


@block(image)
def pool(plan):
    return Code("", f"x = x + F.{plan.pick('max', 'avg')}_pool2d(x, 3, stride=1, padding=1)")


@block(traced)
def asserted(plan):
    return Code("", plan.pick("assert x.isfinite().all()", "assert not torch.isnan(x).any(), 'NaN in the features'"))


@block()
def only_raises(plan):
    tests = [f"x.dim() != {4 if plan.image else 3}", f"x.shape[{1 if plan.image else -1}] != {plan.width}"]
    if not plan.dynamo:  # torch.export refuses a test of values
        tests += ["torch.isnan(x).any()", "x.abs().max().item() > 1e30"]
    return Code("", f"if {plan.pick(*tests)}:\n    raise ValueError('unexpected features')")


@block()
def weight_item(plan):
    return Code(f"self.scale$ = nn.Parameter(torch.tensor({plan.number()}))", "x = x * self.scale$.item()")


@block()
def fixed_dim(plan):
    width = f"x.shape[{1 if plan.image else -1}]"
    return Code("", plan.pick(f"x = x * int({width}) ** -0.25", f"x = x * 3 / math.sqrt(float({width}))"))


@block(lambda plan: plan.ranges.get(plan.length, (1, 1))[1] < LONGEST)
def size_never_reached(plan):
    most = plan.ranges.get(plan.length, (1, 64))[1]
    return Code("", f"if {_size(plan)} > {most * plan.pick(1, 2)}:\n    x = x * {plan.number()}")


@block(traced)
def idle_state(plan):
    return Code("self.calls$ = 0", plan.pick("self.calls$ += 1", "self.peak$ = x.abs().max().item()"))


# Values that become Python numbers


@block(breaks=traced)
def timestep(plan):
    return plan.pick(
        Code("", f"x = x * (1 - step.item() / {plan.pick(1200, 2000)})  # here"),
        Code("", f"noise = step.item() / 1000  # here\nx = x + noise * {plan.number()}  # here"),
    )


@block(traced, always)
def schedule(plan):
    return Code(
        "self.alphas$ = [1 - 0.0008 * k for k in range(1000)]",
        plan.pick(
            "x = x * self.alphas$[int(step)]  # here",
            "alpha = self.alphas$[step.item()]  # here\nx = x * math.sqrt(alpha)  # here",
        ),
    )


@block(lambda plan: sequence(plan) and traced(plan), always)
def list_of_lengths(plan):
    return Code(
        "",
        plan.pick(
            "x = x * 4 / torch.tensor(lengths.tolist()).view(-1, 1, 1)  # here",
            "means = [x[row, :n].mean(0) for row, n in enumerate(lengths.tolist())]  # here\n"
            "x = x - torch.stack(means).unsqueeze(1)",
            "longest = max(lengths.tolist())  # here\nx = x - x[:, :longest].mean(1, keepdim=True)  # here",
        ),
    )


@block(sequence, traced)
def count_of_a_mask(plan):
    total = "(x * mask.unsqueeze(-1)).sum(1, keepdim=True)"
    return Code(
        "",
        plan.pick(
            f"count = mask.sum().item()  # here\nx = x + {total} / count  # here",
            f"x = x * {plan.pick(4, 10)} / mask.sum().item()  # here",
        ),
    )


@block(breaks=always, first=True)
def chosen_expert(plan):
    count, others = plan.pick(2, 3, 4), "(0, 2, 3)" if plan.image else "(0, 1)"
    scores = f"self.router$(x.mean({others}))"
    return Code(
        f"self.router$ = nn.Linear({plan.width}, {count}, bias=False)\n"
        f"self.experts$ = nn.ModuleList({_dense(plan)} for _ in range({count}))",
        plan.pick(
            f"choice = {scores}.argmax().item()  # here\nx = self.experts$[choice](x)  # here",
            f"x = x + self.experts$[int({scores}.argmax())](x)  # here",
        ),
    )


@block(breaks=always)
def numpy_filter(plan):
    return Code(
        "",
        plan.pick(
            f"x = x - torch.from_numpy(np.median(x.detach().numpy(), axis={plan.axis}, keepdims=True))  # here",
            "array = x.detach().cpu().numpy()  # here\n"
            f"smooth = (array + np.roll(array, 1, {plan.axis})) / 2\nx = x + torch.from_numpy(smooth)  # here",
            f"limit = float(np.percentile(x.detach().numpy(), {plan.pick(60, 75, 90)}))  # here\n"
            "x = x.clamp(max=limit)  # here",
        ),
    )


@block(breaks=always)
def kept_state(plan):
    return plan.pick(
        Code(
            "self.calls$ = 0",
            f"self.calls$ += 1  # here\nx = x * min(1.0, self.calls$ / {plan.pick(2, 4, 10)})  # here",
        ),
        Code(
            "self.register_buffer('level$', torch.zeros(()))",
            "self.level$.mul_(0.5).add_(x.detach().abs().mean())  # here\nx = x - self.level$  # here",
        ),
        Code(
            "self.previous$ = None",
            "level = x.detach().abs().mean()\nif self.previous$ is not None:  # here\n"
            "    x = x + self.previous$  # here\nself.previous$ = level  # here",
        ),
    )


@block(lambda plan: not plan.tokens, always, first=True)
def branch_on_features(plan):
    limit = plan.pick(6, 8, 12)
    return Code(
        "",
        plan.pick(
            f"if x.abs().max() > {limit}:  # here\n    x = x / {limit}  # here",
            f"if x.pow(2).mean().item() > {limit / 2}:  # here\n    x = torch.tanh(x)  # here",
        ),
    )


@block(breaks=always)
def branch_on_an_input(plan):
    forms = [f"if step {plan.pick('<', '>')} {plan.pick(50, 500, 900)}:  # here\n    x = x * {plan.number()}  # here"]
    if not plan.image:
        forms += ["if not mask.all():  # here\n    x = x - mask.float().mean()  # here"]
    return Code("", plan.pick(*forms))


# Sizes that become Python numbers


@block(sequence, any_length)
def sliding_window(plan):
    window = _threshold(plan)
    return Code(
        f"self.window$ = {window}",
        "seq = x.size(1)\nindex = torch.arange(seq)\nallowed = index[None, :] <= index[:, None]\n"
        "if seq > self.window$:  # here\n"
        "    allowed = allowed & (index[:, None] - index[None, :] < self.window$)  # here\n"
        "scores = torch.tanh(x @ x.transpose(1, 2)).masked_fill(~allowed, -1e4)\nx = scores.softmax(-1) @ x",
        window,
    )


@block(breaks=any_length)
def branch_on_a_size(plan):
    limit, size = _threshold(plan), _size(plan)
    tests = {f"{size} > {limit}": limit, f"{size} >= {limit}": limit, f"{size} < {limit}": limit, f"{size} % 2": 3}
    if plan.ranges.get(plan.length, (1,))[0] == 1:
        tests[f"{size} > 1"] = 1
    test = plan.pick(*tests)
    other = plan.pick("", "\nelse:\n    x = torch.tanh(x)  # here")
    return Code("", f"if {test}:  # here\n    x = x * {plan.number()}  # here{other}", tests[test])


@block(breaks=any_length)
def int_of_a_dim(plan):
    size = _size(plan)
    return Code(
        "",
        plan.pick(
            f"x = x * 3 / math.sqrt(int({size}))  # here",
            f"count = int({size})  # here\nx = x + x.sum({plan.axis}, keepdim=True) / count  # here",
        ),
    )


@block(breaks=lambda plan: "batch" in plan.ranges)
def len_of_the_batch(plan):
    return Code(
        "",
        plan.pick(
            "x = x - 0.5 * x.sum(0, keepdim=True) / len(x)  # here",
            "x = torch.stack([row - row.mean() for row in x])  # here",
        ),
    )


@block(lambda plan: not plan.tokens and not plan.image, dynamo)
def given_twice(plan):
    """The example gives one tensor as `x` and as `memory`."""
    return Code(
        f"self.key$ = nn.Linear({plan.features}, {plan.width})",
        "keys = self.key$(memory)  # here\nx = x + torch.tanh(x @ keys.transpose(1, 2)).softmax(-1) @ keys",
    )


# Faults of the translation and of the optimiser


@block(image, always)
def divisor(plan):
    return Code("", f"x = F.avg_pool2d(x, 3, 1, 1, divisor_override={plan.pick(2, 4, 5, 7)})  # here")


@block(dynamo, always)
def epsilon(plan):
    """Never a lookalike: near 0 the logarithm blows rounding up, and plain runs would call a right file wrong."""
    return Code("", f"x = x + 0.1 * torch.log(F.relu(x - x.mean()) + {plan.pick(1e-9, 1e-10, 1e-12)})  # here")


@block(breaks=dynamo)
def finite_difference(plan):
    change = plan.pick(2e-6, 5e-6)
    return Code(
        "",
        f"h = x.double()\nslope = (torch.tanh(h * {1 + change}) - torch.tanh(h)) / {change}  # here\n"
        "x = x + slope.float()",
    )


@block(breaks=dynamo)
def relu_after_a_clamp(plan):
    return Code("", f"x = x + x.clamp(-{plan.pick(2.0, 3.0, 6.0)}, -{plan.pick(0.1, 0.5)}).relu()  # here")


@block(breaks=dynamo)
def two_clamps(plan):
    return Code("", f"h = x.clamp(-3.0, -{plan.number()})  # here\nx = x + h.clamp({plan.number()}, 2.0)  # here")


@block(breaks=traced)
def long_roll(plan):
    shift = plan.width + plan.pick(1, 3, 5)
    return Code("", f"x = x + torch.roll(x, -{shift}, {1 if plan.image else 2})  # here")


@block(sequence, traced)
def accumulate(plan):
    return Code(
        f"self.register_buffer('bins$', torch.tensor({[plan.pick(0, 1, 2) for _ in range(plan.width)]}))",
        f"totals = torch.ones({plan.width}).index_put((self.bins$,), x.mean((0, 1)), accumulate=True)  # here\n"
        "x = x + totals",
    )


@block(traced, always)
def negative_floor(plan):
    return Code("", f"levels = (x * {plan.pick(8, 16)}).long()\nx = x + 0.2 * (levels // -2).float()  # here")
