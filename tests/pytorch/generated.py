"""Small PyTorch modules from a seed, as a user's file: about half healthy, and half with one or two known faults.

A planted fault is only an intention. `truth` says whether the export is wrong, from plain runs on many valid inputs.
"""

import random
import re
import sys
import textwrap
from dataclasses import dataclass, field

import torch

from tests.pytorch.blocks import BLOCKS, LONGEST
from tests.pytorch.models import built, marked
from tests.pytorch.truth import export, why_wrong

MARK = "  # here"
OTHER_INPUTS = ("memory", "mask", "lengths", "step")
VOCABULARY = 50
UNBOUNDED = 10**9
IMPORTS = "import math\n\nimport numpy as np\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn"


class Plan:
    """What the blocks of one module share: its kind of input, its exporter and its declared dims."""

    def __init__(self, rng):
        self.rng = rng
        self.dynamo = self.pick(True, False)
        self.image = self.pick(True, False, False)
        self.tokens = not self.image and self.pick(True, False, False)
        self.width, self.features = self.pick(8, 12, 16), self.pick(3, 6, 10)
        self.length, self.axis = ("rows", 2) if self.image else ("seq", 1)
        self.mask_type, self.step_shape = self.pick("long", "bool"), self.pick((), (1,))
        lengths = ["rows", "columns"] if self.image else ["seq"]
        self.sizes = {"batch": self.pick(2, 3, 4)} | {dim: rng.randint(5, 13) for dim in lengths}
        dynamic = self.pick([], ["batch"], lengths, ["batch", *lengths], ["batch", *lengths])
        self.style = self.pick("names", "Dim", "Dim", "DYNAMIC") if self.dynamo else "axes"
        self.ranges = {dim: self._range(dim) for dim in dynamic}

    def _range(self, dim):
        if self.style != "Dim":
            return 1, UNBOUNDED
        return (1, self.pick(8, 64)) if dim == "batch" else (self.pick(1, 2, 4), self.pick(48, 128, 300, 512, 1000))

    def pick(self, *choices):
        return self.rng.choice(choices)

    def number(self):
        """A factor that is far from 1."""
        return self.pick(0.25, 0.4, 0.5, 0.7, 1.3, 1.5, 1.8)

    def dims(self, name):
        features = ("batch", 3, "rows", "columns") if self.image else ("batch", "seq", self.features)
        by_token = {"ids": ("batch", "seq"), "mask": ("batch", "seq")}
        return (by_token | {"lengths": ("batch",), "step": self.step_shape}).get(name, features)

    def shape(self, name, sizes):
        return tuple(sizes.get(dim, dim) for dim in self.dims(name))


@dataclass
class Case:
    seed: int
    plan: Plan
    faults: list  # the names of the blocks that are meant to break
    healthy: list
    source: str = ""
    inputs: list = field(default_factory=list)  # in the order of `forward`
    thresholds: list = field(default_factory=list)
    positional: int = 0

    @property
    def lines(self):
        return marked(self.source)

    def __str__(self):
        exporter, dims = "dynamo" if self.plan.dynamo else "traced", "+".join(self.plan.ranges) or "static"
        return f"{exporter}, {dims}, {'+'.join(self.faults) or 'healthy'}"

    def calls(self, count=40):
        """Valid `(args, kwargs)`: other values at the example's sizes, each dim's edges, then both at random."""
        rng, plan = random.Random(self.seed), self.plan
        generator = torch.Generator().manual_seed(self.seed)
        edges = [
            plan.sizes | {dim: size}
            for dim, (least, most) in plan.ranges.items()
            for size in self._edges(dim, least, most)
            if least <= size <= min(most, LONGEST)
        ]
        mixed = [
            plan.sizes
            | {dim: rng.randint(least, 6 if dim == "batch" else 40) for dim, (least, _) in plan.ranges.items()}
            for _ in range(count)
        ]
        for sizes in [plan.sizes] * 8 + edges + mixed:
            values = [_draw(name, plan, sizes, rng, generator) for name in self.inputs]
            named = dict(zip(self.inputs, values, strict=True))
            yield tuple(values[: self.positional]), {name: named[name] for name in self.inputs[self.positional :]}

    def _edges(self, dim, least, most):
        if dim == "batch":
            return least, min(most, 17)
        near = [size for each in self.thresholds for size in (each - 1, each, each + 1, 2 * each)]
        return least, least + 1, *(near if dim == self.plan.length else ()), min(most, 600)


def _draw(name, plan, sizes, rng, generator):
    shape = plan.shape(name, sizes)
    if name == "ids":
        return torch.randint(VOCABULARY, shape, generator=generator)
    if name == "step":
        return torch.full(shape, rng.choice([0, 999, rng.randrange(1000), rng.randrange(1000)]))
    if name in ("mask", "lengths"):
        longest = rng.choice([sizes["seq"], rng.randint(1, sizes["seq"])])
        lengths = torch.randint(rng.choice([1, 1, longest]), longest + 1, shape[:1], generator=generator)
        mask = torch.arange(sizes["seq"]) < lengths[:, None]
        return lengths if name == "lengths" else mask.to(getattr(torch, plan.mask_type))
    return (torch.randn(shape, generator=generator) + rng.choice([0, 0, -1, 1])) * rng.choice([0.3, 1, 1, 3, 10])


def case(seed):
    rng = random.Random(seed)
    # The fault comes before the plan, so that one which few plans allow is as common as the rest.
    plans = [Plan(rng) for _ in range(200)]
    count = rng.choice([0, 0, 0, 0, 1, 1, 1, 2])
    hosts = {each: [plan for plan in plans if each.fits(plan) and each.breaks(plan)] for each in BLOCKS}
    faults = rng.sample([each for each in BLOCKS if hosts[each]], min(count, 1))
    plan = hosts[faults[0]][0] if faults else plans[0]
    if count == 2:
        faults.append(rng.choice([each for each in BLOCKS if plan in hosts[each] and each not in faults]))
    healthy = [each for each in BLOCKS if each.fits(plan) and not each.breaks(plan)]
    return composed(seed, plan, faults, rng.sample(healthy, rng.randint(2, 5)))


def composed(seed, plan, faults, healthy):
    made = Case(seed, plan, [each.name for each in faults], [each.name for each in healthy])
    blocks = sorted(plan.rng.sample(faults + healthy, len(faults + healthy)), key=lambda each: not each.first)
    classes, init, forward = [], [], []
    for number, each in enumerate(blocks, 1):
        code = each.write(plan)
        lines = code.forward if each in faults else code.forward.replace(MARK, "")
        made.thresholds += [code.threshold] if code.threshold else []
        if plan.pick(True, False):
            init.append(code.init.replace("$", str(number)))
            forward.append(lines.replace("$", str(number)))
            continue
        name, arguments = each.name.title().replace("_", ""), ["x", *_inputs_in(lines)]
        classes.append(_class(name, code.init.replace("$", ""), arguments, lines.replace("$", "") + "\nreturn x"))
        init.append(f"self.block{number} = {name}()")
        forward.append(f"x = self.block{number}({', '.join(arguments)})")
    made.inputs = ["ids" if plan.tokens else "x", *_inputs_in("\n".join(forward))]
    made.positional = plan.pick(len(made.inputs), len(made.inputs), 1)
    # With one tensor given twice, the input that the file ignores may be either, and the example is at fault too.
    twice = MARK if "given_twice" in made.faults else ""
    (stem, enter), (head, leave) = _stem(plan), _head(plan)
    init, forward = [stem, *filter(None, init), head], [enter + twice, *forward, leave]
    net = _class("Net", "\n".join(init), made.inputs, "\n".join(forward))
    made.source = "\n\n\n".join([IMPORTS, *classes, net, _build(made, twice)]) + "\n"
    return made


def _inputs_in(lines):
    return [name for name in OTHER_INPUTS if re.search(rf"\b{name}\b", lines)]


def _class(name, init, arguments, forward):
    methods = [f"def __init__(self):\n    super().__init__()\n{_indented(init)}"] if init else []
    methods.append(f"def forward(self, {', '.join(arguments)}):\n{_indented(forward)}")
    return f"class {name}(nn.Module):\n" + _indented("\n\n".join(methods))


def _indented(text):
    return textwrap.indent(text, "    ")


def _stem(plan):
    if plan.tokens:
        return f"self.embed = nn.Embedding({VOCABULARY}, {plan.width})", "x = self.embed(ids)"
    layer = f"nn.Conv2d(3, {plan.width}, 3, padding=1)" if plan.image else f"nn.Linear({plan.features}, {plan.width})"
    return f"self.stem = {layer}", "x = self.stem(x)"


def _head(plan):
    features = plan.pick("x.mean((2, 3))", "x.permute(0, 2, 3, 1)") if plan.image else plan.pick("x", "x", "x[:, -1]")
    result = plan.pick(
        "logits",
        "logits",
        "logits.argmax(-1)",
        "logits.softmax(-1), logits.argmax(-1)",
        "{'logits': logits, 'hidden': x}",
    )
    return (
        f"self.head = nn.Linear({plan.width}, {plan.pick(5, 7, 20)})",
        f"logits = self.head({features})\nreturn {result}",
    )


def _build(made, mark):
    plan = made.plan
    lines = [f"torch.manual_seed({made.seed})", "model = Net().eval()"]
    lines += [f"{name} = {_example(name, plan)}" for name in made.inputs if name != "memory"]
    if plan.style == "Dim":
        lines += [
            f"{dim} = torch.export.Dim('{dim}', min={low}, max={high})" for dim, (low, high) in plan.ranges.items()
        ]
    given = ["x" if name == "memory" else name for name in made.inputs]
    options = {} if plan.dynamo and plan.pick(True, False) else {"dynamo": plan.dynamo, "input_names": made.inputs}
    if keywords := list(zip(made.inputs, given, strict=True))[made.positional :]:
        options["kwargs"] = _dict(keywords)
    if plan.ranges:
        options["dynamic_shapes" if plan.dynamo else "dynamic_axes"] = _dynamic(made)
    args = ", ".join(given[: made.positional]) + ("," if made.positional == 1 else "")
    lines += [f"options = {_dict(options.items())}", f"return model, ({args}), options{mark}"]
    return "def build():\n" + _indented("\n".join(lines))


def _example(name, plan):
    shape = plan.shape(name, plan.sizes)
    if name == "ids":
        return f"torch.randint({VOCABULARY}, {shape})"
    if name == "step":
        return f"torch.full({shape}, {plan.rng.randrange(1000)})"
    if name == "x":
        return f"torch.randn{shape}"
    seq, padded = plan.sizes["seq"], plan.pick(True, False)
    lengths = f"torch.tensor({[plan.rng.randint(2, seq - 1) if padded and row else seq for row in range(shape[0])]})"
    return lengths if name == "lengths" else f"(torch.arange({seq}) < {lengths}[:, None]).{plan.mask_type}()"


def _dynamic(made):
    plan = made.plan
    form = {"Dim": "{}", "DYNAMIC": "torch.export.Dim.DYNAMIC"}.get(plan.style, "'{}'")
    axes = {
        name: [(axis, form.format(dim)) for axis, dim in enumerate(plan.dims(name)) if dim in plan.ranges]
        for name in made.inputs
    }
    return _dict((name, _dict(own) if own else None) for name, own in axes.items() if own or plan.dynamo)


def _dict(items):
    return "{" + ", ".join(f"{key!r}: {value}" for key, value in items) + "}"


def truth(made, folder):
    """Why the plain export of this case is wrong, or None if it is right."""
    built(made.source, folder / "plain.py")  # as a module that can be imported, which Dynamo's strict export needs
    build = sys.modules["users_model"].build
    module, args, options = build()
    example = args, options.get("kwargs", {})
    with torch.no_grad():
        build()[0](*args, **example[1])  # a module that raises is a fault of the generator, and not of the export
    file = folder / "plain.onnx"
    failure = export(module, args, options, file)
    return failure or why_wrong(build()[0], options, file, [example, example, *made.calls()])
