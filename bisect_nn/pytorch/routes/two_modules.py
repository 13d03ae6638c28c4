"""What the routes share whose side b is a module too: all that a caller sees is compared, call after call."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.backends.spec import Spec
from bisect_nn.core.results import BackendInfo, Failure, SideName
from bisect_nn.core.sample import Dim, Sample
from bisect_nn.core.store import tensors_in
from bisect_nn.core.trace import Trace
from bisect_nn.pytorch.inputs import OpenAxes, dims_among, open_axes
from bisect_nn.pytorch.messages import OpenAxis, Variant
from bisect_nn.pytorch.routes.base import ModuleRoute
from bisect_nn.pytorch.routes.capturing import module_of
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.search.sizes import dims_taken

if TYPE_CHECKING:
    from bisect_nn.run import Run

_SPECIAL = re.compile(r"aten\.(embedding\.default|eq\.Scalar|ne\.Scalar)\((?:[twx]\d+, )+(-?\d+)[,)]")
_CLIPS = re.compile(r"clamp|clip|hardtanh|relu6")
MOST_SPECIAL_IDS = 3
MOST_WATCHED_WEIGHTS = 1 << 29  # over all passes of a loop


class TwoModules(ModuleRoute):
    is_a_module = True

    def __init__(self, a: ModuleSide, spec: Spec, run: "Run", file: Path | None = None) -> None:
        super().__init__(a, spec, run, file)
        self.plain: Variant = a.subject.variant  # how side a runs an excerpt

    @classmethod
    def side_a(cls, a: ModuleSide, grad: bool) -> ModuleSide:
        return a.changed(sees="gradients" if grad else "everything", has_fast_path=True)

    @cached_property
    def builds(self) -> dict[SideName, BackendInfo]:
        """No exporter has a part in it."""
        return {side: replace(each, version=each.version.partition(",")[0]) for side, each in super().builds.items()}

    @cached_property
    def operators(self) -> Trace:
        """Those that side a runs on the example, without values."""
        a = self.a.changed(variant=self.plain)
        return a.trace(a.example, has_values=False)

    @property
    def draws_random_numbers(self) -> bool:
        return any(op.is_random for op in self.operators.ops)

    @cached_property
    def remembers_calls(self) -> bool:
        """A compiler always does."""
        sides = (module_of(side).changed(variant=self.plain, bits=self.a.subject.bits) for side in (self.a, self.b))
        if self.runs_excerpts or self.is_too_long_to_watch:
            return self.runs_excerpts
        return any(side.watch(self.a.example).changes_state for side in sides)

    @property
    def is_too_long_to_watch(self) -> bool:
        passes = 0 if self.runs_excerpts else self.a.survey.picks
        return passes > 1 and passes * self.a.description.elements > MOST_WATCHED_WEIGHTS

    def lacks_a_threshold(self, sample: Sample) -> bool:
        """Side b may lack any, since nothing shows what it holds."""
        return not self.is_bound_to_a_scale and any(_CLIPS.match(op.where.short_op) for op in self.operators.ops)

    def special_ids(self, sample: Sample) -> Sequence[int]:
        """Those that side a pads with, ignores or tests for."""
        found = (_SPECIAL.search(op.statement) for op in self.operators.ops)
        return list(dict.fromkeys(int(each[2]) for each in found if each and each[2] != "-1"))[:MOST_SPECIAL_IDS]

    @cached_property
    def axes(self) -> OpenAxes:
        """A module may be given any shape."""
        ranks = {name: len(tensors_in(value)[0].shape) for name, value in self.a.example.feeds.items()}
        return {name: [OpenAxis(k, f"{name}_{k}") for k in range(rank)] for name, rank in ranks.items()}

    def open_dims(self, sample: Sample) -> list[Dim]:
        """Those that the options declare. Without any, those that the module takes another size of."""
        if any(each.axes for each in self.a.description.arguments):
            return dims_among(open_axes(self.a.description.arguments, self.a.description.example, {}), sample)
        a, alone = self.a.narrowed(["output 0"]).changed(sees="outputs"), replace(sample, earlier=())
        key = "dims", *a.key_of(alone)
        return a.host.once(key, lambda: dims_taken(alone, lambda each: not isinstance(a.outputs(each), Failure)))
