"""What a run is doing, for the progress line, and the probes that it made, for the report."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bisect_nn.core.results import ProbeAnswer, Step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    stage: str
    nodes_left: int
    compiles: int
    detail: str = ""  # how far the stage is, where that is not counted in nodes


@dataclass
class ProgressLog:
    """Made with no arguments, it tells nobody."""

    count_compiles: Callable[[], int] = lambda: 0
    listener: Callable[[Progress], None] | None = None
    stage: str = "start"
    nodes_left: int = 0
    steps: list[Step] = field(default_factory=list)

    def log_probe(self, stage: str, nodes: Sequence[int], answer: ProbeAnswer) -> None:
        log.info("%s: %d of the nodes %d to %d: %s", stage, len(nodes), nodes[0], nodes[-1], answer)
        self.steps.append(Step(stage, len(nodes), nodes[0], nodes[-1], answer))

    def update(self, stage: str | None = None, nodes_left: int | None = None, detail: str = "") -> None:
        if stage and stage != self.stage:
            log.info("%s", stage)
        self.stage = stage or self.stage
        self.nodes_left = self.nodes_left if nodes_left is None else nodes_left
        if self.listener:
            self.listener(Progress(self.stage, self.nodes_left, self.count_compiles(), detail))
