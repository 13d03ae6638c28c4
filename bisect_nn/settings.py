"""The options of a run. Imports nothing heavy, so that the command line can check them first."""

from dataclasses import dataclass

from bisect_nn.errors import UsageError

DEFAULT_TIMEOUT = 300.0
STRATEGIES = ("auto", "bisect")


@dataclass(frozen=True)
class Settings:
    a: str = "ort"
    b: str = "tvm"
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    strategy: str = "auto"
    timeout: float = DEFAULT_TIMEOUT
    budget: float | None = None
    shrink: bool = True

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise UsageError(f"There is no strategy {self.strategy!r}. Use auto or bisect.")
        for name, seconds in ("timeout", self.timeout), ("budget", self.budget):
            if seconds is not None and not seconds > 0:
                raise UsageError(f"--{name} is {seconds}. Give a number of seconds above 0.")
        for name, value in ("rtol", self.rtol), ("atol", self.atol), ("seed", self.seed):
            if value is not None and not 0 <= value < float("inf"):
                raise UsageError(f"--{name} is {value}. Give a number that is 0 or more.")
