"""Tools that rewrite a model before a runtime gets it: `SPEC:rewrite=NAME`. Each NAME/rewriter.py has one."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from bisect_nn.backends.issue_form import IssueForm
from bisect_nn.environments.distribution import Distribution

if TYPE_CHECKING:
    import onnx


class Rewriter:
    """A tool that rewrites a model. `passes` and `rewrite` run in a worker."""

    name: ClassVar[str]  # also of its package
    imports: ClassVar[str]  # the module that `statement` needs
    distribution: ClassVar[Distribution]
    issue_form: ClassVar[IssueForm] = IssueForm()

    def passes(self) -> list[str]:
        """The passes that can be left out, the narrowest first."""
        raise NotImplementedError

    def rewrite(self, model: onnx.ModelProto, skipped: Sequence[str]) -> onnx.ModelProto:
        """Rewrite the model at the tool's own defaults, less these passes. `model` is used up."""
        raise NotImplementedError

    def statement(self, skipped: Sequence[str]) -> str:
        """Source that does what `rewrite` does to the variable `model`."""
        raise NotImplementedError

    def advice(self, skipped: Sequence[str]) -> str:
        """How a user of the tool leaves these passes out."""
        return self.statement(skipped)

    def helpers(self, skipped: Sequence[str]) -> str:
        """Source of what `statement` calls besides the tool."""
        return ""


def rewriter_names() -> tuple[str, ...]:
    return tuple(sorted(path.parent.name for path in Path(__file__).parent.glob("*/rewriter.py")))


def rewriter_named(name: str) -> Rewriter:
    return import_module(f"{__package__}.{name}.rewriter").REWRITER
