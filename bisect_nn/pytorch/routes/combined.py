"""Between two sides that differ in more than one way, such as a port that is compiled. Each way is a leg of its own."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import CodeLine, Failure, Mismatch, Noise, SideName
from bisect_nn.core.sample import Dim, Sample
from bisect_nn.core.side import Outputs, mismatch_of
from bisect_nn.core.tolerance import Tolerance, largest_error
from bisect_nn.core.watch import Forced, WatchedRun
from bisect_nn.pytorch.messages import Bits, Variant
from bisect_nn.pytorch.routes.capturing import module_of
from bisect_nn.pytorch.routes.compile import Compile
from bisect_nn.pytorch.routes.fewer_bits import FewerBits, bits_of
from bisect_nn.pytorch.routes.port import Port
from bisect_nn.pytorch.routes.two_modules import TwoModules
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.search.found import Found
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.stages import Stage

if TYPE_CHECKING:
    from bisect_nn.run import Run


@dataclass(frozen=True, eq=False)
class _End(ModuleSide):
    """What Python takes from tensors can be watched only in eager mode."""

    def watch(self, sample: Sample, forced: Forced | None = None) -> WatchedRun:
        return ModuleSide(self.host, replace(self.subject, variant=Variant())).watch(sample, forced)


class Combined(TwoModules):
    """Each side's code is taken in float32 and eager mode. The legs lead from one to the other, and to each side."""

    runs_excerpts = False

    def __init__(self, a: ModuleSide, specs: tuple[Spec, Spec], run: "Run") -> None:
        """`a` holds side a's code."""
        a = a.changed(bits=Bits("float32" if a.description.narrow else ""))
        self.legs: list[tuple[SideName, TwoModules]] = []
        plain = [a, a]
        if any(specs[0].options.get(each.key) != specs[1].options.get(each.key) for each in Port.options):
            self.legs.append(("b", port := Port(a, specs[1], run)))
            plain = [port.a, ModuleSide(port.b.host, port.b.subject)]
        sides: tuple[SideName, SideName] = "a", "b"
        ends = [self._end(*each, run) for each in zip(sides, plain, specs, strict=True)]
        if not any(isinstance(leg, Port) for _, leg in self.legs):
            state = next((leg.a.subject.state for _, leg in self.legs if leg.a.subject.state is not None), None)
            ends = [end.changed(state=state) for end in ends]
        super().__init__(_End(ends[0].host, ends[0].subject), specs[1], run)
        self.is_bound_to_a_scale = any(leg.is_bound_to_a_scale for _, leg in self.legs)
        self.stages = [Stage("model", lambda _: ends[1], search=self._add_the_culprits)]
        self._plain, self._sample, self._tolerance, self._doubt = plain[0], a.example, Tolerance(), ""
        self._found: list[tuple[SideName, TwoModules, Found]] | None = None

    def _end(self, name: SideName, plain: ModuleSide, spec: Spec, run: "Run") -> ModuleSide:
        side, bits = replace(plain, name="PyTorch").changed(bits=bits_of(spec)), bits_of(spec)
        if bits.autocast or (bits.dtype or plain.description.narrow) not in ("", "float32"):
            self.legs.append((name, FewerBits(replace(plain, name="PyTorch"), spec, run)))
        if Compile.takes(spec):
            self.legs.append((name, compiling := Compile(side, spec, run)))
            side = module_of(compiling.b)
        return side.changed(as_float32=True)

    @cached_property
    def remembers_calls(self) -> bool:
        return any(leg.remembers_calls for _, leg in self.legs)

    @property
    def stage_names(self) -> set[str]:
        return {name for _, leg in self.legs for name in leg.stage_names}

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        return [note for _, leg in self.legs for note in leg.notes]

    def version_of_b(self) -> str:
        return module_of(self.b).description.version

    def open_dims(self, sample: Sample) -> list[Dim]:
        return TwoModules(self._plain, self.spec, self.run).open_dims(sample)

    def most_sizes(self) -> int:
        return min((leg.most_sizes() for _, leg in self.legs), default=1)

    def bounds(self) -> tuple[()] | None:
        return () if any(leg.bounds() is not None for _, leg in self.legs) else None

    def differs(self, expected: Outputs, got: Outputs) -> bool:
        return all(leg.differs(expected, got) for _, leg in self.legs)

    def is_meant_for(self, sample: Sample) -> bool:
        return all(leg.is_meant_for(sample) for _, leg in self.legs)

    def rounding_on(self, sample: Sample, tolerance: Tolerance) -> "Combined":
        if sample is not self._sample:
            self._sample, self._tolerance, self._found = sample, tolerance, None
        return self

    def _on_each_leg(self) -> list[tuple[SideName, TwoModules, Found]]:
        """Fewer bits count only if the sides differ by that much. Both may lose the same, or a compiler nothing."""
        if self._found is None:
            a, b = (side.outputs(self._sample) for side in (self.a, self.b))
            is_near = not (isinstance(a, Failure) or isinstance(b, Failure) or len(a) != len(b) or self.differs(a, b))
            found = []
            for side, leg in self.legs:
                if not (is_near and isinstance(leg, FewerBits)):
                    search = RouteSearch(leg, self._tolerance, progress=self.run.progress)
                    try:
                        search.agrees(self._sample)
                    except Stuck as reason:
                        search.doubts.append(str(reason))
                    found.append((side, leg, search))
            doubts = [doubt for *_, search in found for doubt in search.doubts]
            if doubts and not any(search.found.culprits for *_, search in found):
                raise Stuck(doubts[0])
            self._found = [(side, leg, search.found) for side, leg, search in found]
            self._doubt = next(iter(doubts), "")
        return self._found

    def mismatch(self, expected: Outputs, got: Outputs) -> Mismatch | None:
        is_faulty = any(found.culprits for *_, found in self._on_each_leg())
        return mismatch_of(expected, got, self._tolerance.closer) if is_faulty else None

    def noise(self, expected: Outputs, got: Outputs, names: tuple[str, str]) -> Noise:
        error = largest_error(expected, got)
        said = [f"The sides differ by {error:.2g} of the outputs' size."]
        said += (
            ["In float32 their code agrees."]
            if isinstance(self.legs[0][1], Port) and not self._on_each_leg()[0][2].noise
            else []
        )
        said += [f"Side {side}: {found.noise.summary}" for side, _, found in self._on_each_leg() if found.noise]
        return Noise(None, None, error, error, " ".join(said if said[1:] else [*said, "That is usual in 16 bits."]))

    def look_behind(self, search: RouteSearch, sample: Sample) -> bool:
        self._add_the_culprits(search, sample, None)
        return True

    def _add_the_culprits(self, search: RouteSearch, sample: Sample, _: CodeLine | None) -> None:
        self.rounding_on(sample, search.tolerance)
        for side, leg, found in self._on_each_leg():
            search.found.traces = search.found.traces or found.traces
            for each in found.culprits:
                own = (
                    each
                    if isinstance(leg, Port)
                    else each.saying(blame=side, notes=(*each.finding.notes, f"This is on side {side}."))
                )
                if side == "b" and leg.a.host is not self.a.host:
                    own = own.saying(pytorch_b=own.line)
                search.found.culprits.append(replace(own, via=leg, doubt=own.doubt or self._doubt))

    def after_agreement(self, search: RouteSearch, sample: Sample) -> None:
        for _, leg in self.legs:
            leg.after_agreement(search, sample)
