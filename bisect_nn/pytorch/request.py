"""What a user asks about a PyTorch module. Imports nothing heavy, since every command first asks if it has one."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bisect_nn.core.errors import UsageError
from bisect_nn.core.settings import BELIEVED, PYTORCH_SIDE, Settings

FUNCTION = re.compile(r"(?s)(.+\.py)(?::(\w*))?")
DEFAULT_SIDE = BELIEVED.partition(":")[0]


def is_pytorch(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        match = FUNCTION.fullmatch(os.fspath(model))
        return match is not None and not (match[2] and os.path.lexists(model))  # a file so named is no function
    return "torch" in sys.modules and callable(model)


def is_pytorch_side(spec: str) -> bool:
    return spec.strip().partition(":")[0] == PYTORCH_SIDE


@dataclass(frozen=True)
class Request:
    """The model and its inputs. `model` is FILE.py:FUNCTION, or a module whose example is `inputs`, or ONNX."""

    model: Any
    inputs: Any = None
    shapes: Any = None
    onnx: str | os.PathLike[str] | None = None
    b_inputs: Any = None
    export_options: Mapping[str, Any] | None = None
    has_default_side: bool = False  # side b is then the compiled module, if that is what the function returns

    def __post_init__(self) -> None:
        own = {"--onnx": self.onnx, "--b-inputs": self.b_inputs, "export_options": self.export_options}
        if not self.is_pytorch:
            for flag in (flag for flag, value in own.items() if value is not None):
                raise UsageError(f"{flag} goes with a PyTorch module. Give FILE.py:FUNCTION in place of the model.")
        elif self.is_function and self.export_options is not None:
            raise UsageError("export_options goes with a module. Let the function return (module, args, options).")
        elif not self.is_function and self.inputs is None:
            raise UsageError("A module needs its example: bisect(module, inputs=args).")

    @property
    def is_pytorch(self) -> bool:
        return is_pytorch(self.model)

    @property
    def is_function(self) -> bool:
        return isinstance(self.model, str | os.PathLike)

    @property
    def files(self) -> Any:
        return self.inputs if self.is_function else None

    def sides(self, a: str | None, b: str | None) -> tuple[str, str]:
        """Fills in the default sides. A module is side a itself, so there the default one is never run."""
        if not self.is_pytorch:
            return a or Settings.a, b or Settings.b
        if a in (None, PYTORCH_SIDE):
            return Settings.a, b or DEFAULT_SIDE
        if not (a and is_pytorch_side(a)):
            raise UsageError("Side a is the PyTorch module itself. Leave out --a, and name the runtime with --b.")
        if not is_pytorch_side(b or PYTORCH_SIDE):
            raise UsageError(f"--a takes options only beside --b {PYTORCH_SIDE}. For an export, change the function.")
        return a, b or PYTORCH_SIDE
