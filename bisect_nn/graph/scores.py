"""Outputs that are scores, of which a user takes the largest."""

import re

import numpy as np

from bisect_nn.graph.index import Graph


def same_winners(graph: Graph, name: str, a: np.ndarray, b: np.ndarray) -> list[bool]:
    """For each row of scores, whether both have the largest in one place. Empty for any other output."""
    if a.dtype.kind != "f" or a.shape != b.shape or not _holds_scores(graph, name, a):
        return []
    same = (a.argmax(-1) == b.argmax(-1)) & ~np.isnan(b).any(-1)
    return np.asarray(same)[a.any(-1)].ravel().tolist()


def _holds_scores(graph: Graph, name: str, value: np.ndarray) -> bool:
    """By its name, by the op that makes it, or by being one row of numbers for each item."""
    if not value.size or not value.ndim or value.shape[-1] < 2:
        return False
    op_type = graph.nodes[graph.producer[name]].op_type if name in graph.producer else ""
    is_other = re.search("embed|hidden|pool|feature|box", name, re.IGNORECASE) or op_type == "Concat"
    return bool(
        "Softmax" in op_type or re.search("logit|prob", name, re.IGNORECASE) or (value.ndim <= 2 and not is_other)
    )
