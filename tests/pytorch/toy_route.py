"""A route in one file. Its side clips each sum to the size that `clip` gives, and rounds each product differently."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from bisect_nn.backends.protocol import Option, Script
from bisect_nn.pytorch.messages import Variant
from bisect_nn.pytorch.routes.base import ModuleRoute
from bisect_nn.search.stages import Stage

BODY = """class Toy(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {{}}))
        if op.overloadpacket is torch.ops.aten.cumsum:
            return result.clamp(max={limit})
        return result * 1.0000002 if op.overloadpacket is torch.ops.aten.mul else result
"""


@dataclass(frozen=True)
class Clipping(Variant):
    limit: float = 0
    runner = f"{__name__}:clipping"


@contextmanager
def clipping(variant, loaded, subject, example, feeds):
    import torch

    exec(BODY.format(limit=variant.limit), scope := {"torch": torch})

    def call(*args):
        with scope["Toy"]():
            return example.module(*args)

    yield call


class Toy(ModuleRoute):
    options = (Option("clip", "the largest sum"),)

    @cached_property
    def stages(self):
        variant = Clipping(float(self.spec.options["clip"]))
        return [Stage("runtime", lambda a: replace(a.changed(variant=variant), name="The toy"))]

    def script(self, stage, excerpt, fails_in):
        run = "with Toy():\n    return [module(*map(torch.from_numpy, feeds)).numpy()]\n"
        return Script("", BODY.format(limit=self.spec.options["clip"]) + run)


ROUTE = Toy
