"""ONNX's reference evaluator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bisect_nn.backends.protocol import Backend, Job, Run, Script, Traits
from bisect_nn.core.results import Failure, Source

if TYPE_CHECKING:
    import onnx


class Reference(Backend):
    name = "reference"
    title = "ONNX's reference evaluator"
    package = "onnx"
    install = "pip install onnx"
    traits = Traits(shares_process=True)
    can_run_unoptimised = True

    @classmethod
    def load(cls) -> None:
        import onnx.reference.ops  # noqa: F401

    def version(self) -> str:
        import onnx

        return onnx.__version__

    def compile(self, job: Job) -> Run:
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(job.model())
        return lambda feeds: evaluator.run(None, feeds)  # type: ignore[return-value]

    def raised_at(self, failure: Failure) -> Source | None:
        return failure.traceback[-1] if failure.traceback else None

    def script(self, model: onnx.ModelProto) -> Script:
        imports, made = "from onnx.reference import ReferenceEvaluator", "evaluator = ReferenceEvaluator(model)"
        return Script(imports, f"{made}\nreturn evaluator.run(None, feeds)", compile=made)


BACKEND = Reference
