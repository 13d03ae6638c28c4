"""The options and constants of `precision`. Imports nothing heavy, so that the command line starts quickly."""

import math
from dataclasses import dataclass

from bisect_nn.core.errors import UsageError
from bisect_nn.core.interface import setting

TITLES = {"fp16": "float16", "bf16": "bfloat16", "int8": "int8", "int8-dynamic": "dynamic int8"}
DEFAULT_LIMITS = {"fp16": 0.01, "bf16": 0.05, "int8": 0.05, "int8-dynamic": 0.05}
LEAST_SAMPLES = 8  # for a claim
# Errors, sizes and times within this factor of each other differ by luck.
CLEARLY_LESS = 0.9


@dataclass(frozen=True)
class PrecisionRequest:
    to: str
    max_error: float | None = None
    weights_only: bool = False

    def __post_init__(self) -> None:
        if self.to not in DEFAULT_LIMITS:
            raise UsageError(
                f"There is no format {self.to!r}. Give {setting('to')} one of {', '.join(DEFAULT_LIMITS)}."
            )
        if self.max_error is not None and not 0 <= self.max_error < math.inf:
            raise UsageError(
                f"{setting('max_error')} is {self.max_error}. Give a number that is 0 or more, such as 0.01."
            )
        if self.weights_only and self.to == "int8-dynamic":
            raise UsageError("int8-dynamic computes in int8. For --weights-only, use --to int8.")

    @property
    def limit(self) -> float:
        return DEFAULT_LIMITS[self.to] if self.max_error is None else self.max_error
