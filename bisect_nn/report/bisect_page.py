"""Writes `report.html`, and draws its pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bisect_nn.core.results import Finding, Report
from bisect_nn.core.store import LazyValue, fetch
from bisect_nn.core.tolerance import errors_between
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.report.document import Picture
from bisect_nn.report.error_chart import error_chart
from bisect_nn.report.summary import describe
from bisect_nn.report.templating import write_document
from bisect_nn.report.text import node_label, plain

BOX_WIDTH, BOX_HEIGHT, GAP_X, GAP_Y = 132, 38, 14, 22
MOST_DRAWN, MOST_NEIGHBOURS = 24, 3
MOST_CELLS = 40


@dataclass(frozen=True)
class ErrorSeries:
    """One side's error at each node, by its position."""

    side: str
    local: Mapping[int, float]
    accumulated: Mapping[int, float]


@dataclass(frozen=True)
class FindingPicture:
    """What the page draws for one finding."""

    nodes: Nodes  # in the top-level graph
    differing: tuple[LazyValue, LazyValue] | None  # the worst tensor on each side, when their values can be compared


def write_page(
    path: Path, report: Report, graph: Graph, scans: Sequence[ErrorSeries], evidence: Sequence[FindingPicture]
) -> None:
    def label(node: int) -> str:
        return node_label(graph.describe([node])[0])

    marked, count = [node for each in evidence for node in each.nodes], len(graph.nodes)
    charts = {s.side: error_chart(count, {"line": s.accumulated, "dots": s.local}, marked, label) for s in scans}
    pictures = [_draw(*pair, report, graph) for pair in zip(report.findings, evidence, strict=False)]
    write_document(path, describe(report, pictures, charts), report.out)


def _draw(finding: Finding, evidence: FindingPicture, report: Report, graph: Graph) -> Picture:
    a, b = map(fetch, evidence.differing) if evidence.differing else (None, None)
    tensor = tensor_picture(a, b) if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else None
    columns = ["one run", "another"] if finding.mismatch.side else [each.spec for each in report.backends.values()]
    around = neighbourhood(graph, evidence.nodes)
    return Picture("finding.html", {"around": around, "tensor": tensor, "columns": columns})


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    op_type: str
    name: str
    is_culprit: bool


def neighbourhood(graph: Graph, culprit: Sequence[int]) -> dict[str, object]:
    """Lays the culprit out in rows by depth, between the nodes that feed it and those that read it."""
    inside = sorted(culprit)[:MOST_DRAWN]
    before = list(dict.fromkeys(p for i in inside for p in graph.parents(i) if p not in culprit))[:MOST_NEIGHBOURS]
    after = [c for c in dict.fromkeys(c for i in inside for c in graph.children(i)) if c not in (*culprit, *before)]
    depth: dict[int, int] = {}
    for node in sorted([*before, *inside, *after[:MOST_NEIGHBOURS]]):
        depth[node] = 1 + max((depth[p] for p in graph.parents(node) if p in depth), default=-1)
    layers = [[node for node in depth if depth[node] == level] for level in range(max(depth.values()) + 1)]
    edges = [(p, node) for node in depth for p in dict.fromkeys(graph.parents(node)) if p in depth]
    margin = 44 if any(depth[node] - depth[p] > 1 for p, node in edges) else 2
    width = max(map(len, layers)) * (BOX_WIDTH + GAP_X) - GAP_X + 2 * margin
    boxes = {}
    for level, layer in enumerate(layers):
        left = (width - len(layer) * (BOX_WIDTH + GAP_X) + GAP_X) / 2
        for k, node in enumerate(layer):
            proto = graph.nodes[node]
            name = plain(proto.name or next(iter(graph.writes[node]), ""), 300)
            x, y = left + k * (BOX_WIDTH + GAP_X), 2 + level * (BOX_HEIGHT + GAP_Y)
            boxes[node] = Box(x, y, plain(proto.op_type, 22), name, node in culprit)
    paths = [_edge(boxes[p], boxes[node], depth[node] - depth[p] > 1) for p, node in edges]
    height = len(layers) * (BOX_HEIGHT + GAP_Y) - GAP_Y + 4
    return {"width": width, "height": height, "boxes": boxes.values(), "edges": paths, "size": (BOX_WIDTH, BOX_HEIGHT)}


def _edge(start: Box, end: Box, skips_rows: bool) -> str:
    if skips_rows:  # go round the rows between
        x1, y1, x2, y2 = start.x + BOX_WIDTH, start.y + BOX_HEIGHT / 2, end.x + BOX_WIDTH, end.y + BOX_HEIGHT / 2
        return f"M{x1},{y1} C{x1 + 52},{y1} {x2 + 52},{y2} {x2},{y2}"
    return f"M{start.x + BOX_WIDTH / 2},{start.y + BOX_HEIGHT} L{end.x + BOX_WIDTH / 2},{end.y}"


def tensor_picture(a: np.ndarray, b: np.ndarray, most_rows: int = 8) -> dict[str, object]:
    """Maps where two tensors of one shape differ, over their last two longer axes, and lists the worst elements."""
    errors = errors_between(a, b)
    size = np.array(errors.absolute, np.float64)
    if errors.nonfinite is not None:
        size[errors.nonfinite] = np.inf
    top = np.argpartition(-size, min(most_rows, size.size) - 1)[:most_rows]
    order = [int(k) for k in sorted(top, key=lambda k: (-size[k], k)) if size[k]]
    worst = [(list(map(int, np.unravel_index(k, a.shape))), plain(a.flat[k]), plain(b.flat[k]), size[k]) for k in order]
    axes = [k for k, n in enumerate(a.shape) if n > 1][-2:]
    plane = np.atleast_2d(size.reshape(a.shape).max(axis=tuple(k for k in range(a.ndim) if k not in axes)))
    for axis, length in enumerate(plane.shape):
        plane = np.maximum.reduceat(plane, np.unique(np.arange(MOST_CELLS) * length // MOST_CELLS), axis)
    shade = np.minimum(plane / (plane[np.isfinite(plane)].max(initial=0) or 1), 1)
    cells = [(int(c), int(r), round(float(shade[r, c]), 2)) for r, c in np.argwhere(shade >= 0.01)]
    return {
        "rows": plane.shape[0],
        "columns": plane.shape[1],
        "cells": cells,
        "axes": axes,
        "shape": list(a.shape),
        "worst": worst,
    }
