"""Prunes tree ensembles: fewer trees, fewer branches, fewer classes and fewer features."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx

from bisect_nn.graph import edit, walk
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.shrink.holdings import Holding, attributes_of
from bisect_nn.onnx_search.shrink.problem import Problem

# Below this depth, single branches are not tried one by one.
MOST_DEPTH = 8
_MEMBER_MODE = 6


class Branch(NamedTuple):
    row: int  # its place in the lists that the node came with
    yes: "Tree"
    no: "Tree"


Tree = Branch | int  # a leaf is just its row


def columns(node: onnx.NodeProto) -> dict[str, Holding]:
    return {holding.attribute: holding for holding in attributes_of(node) if holding.size}


class Forest:
    def __init__(self, node: onnx.NodeProto) -> None:
        self._lists = {name: column.read() for name, column in columns(node).items()}
        # TreeEnsemble lists its leaves apart. The older Regressor and Classifier have them among the nodes.
        self._has_leaves_apart = node.op_type == "TreeEnsemble"
        self._votes = "class_" if node.op_type.endswith("Classifier") else "target_"
        self.trees = self._read_apart() if self._has_leaves_apart else self._read_together()

    def write(self, trees: list[Tree], node: onnx.NodeProto) -> None:
        lists = self._written_apart(trees) if self._has_leaves_apart else self._written_together(trees)
        for name, column in columns(node).items():
            if name in lists:
                column.write(np.array(lists[name], self._lists[name].dtype))

    def _rows(self, prefix: str, rows: list[int]) -> dict:
        return {name: values[rows] for name, values in self._lists.items() if name.startswith(prefix)}

    def _places(self, prefix: str) -> list[tuple[int, int]]:
        return list(zip(self._lists[f"{prefix}treeids"], self._lists[f"{prefix}nodeids"], strict=False))

    def _read_together(self) -> list[Tree]:
        places = self._places("nodes_")
        rows = {place: row for row, place in enumerate(places)}

        @cache
        def read(row: int) -> Tree:
            if self._lists["nodes_modes"][row] == "LEAF":
                return row
            children = (rows[places[row][0], self._lists[f"nodes_{way}nodeids"][row]] for way in ("true", "false"))
            return Branch(row, *map(read, children))

        roots = {tree: row for row, (tree, _) in reversed(list(enumerate(places)))}
        return [read(row) for row in sorted(roots.values())]

    def _written_together(self, trees: list[Tree]) -> dict:
        places, votes_of = self._places("nodes_"), defaultdict(list)
        for vote, place in enumerate(self._places(self._votes)):
            votes_of[place].append(vote)
        rows, votes, links = [], [], defaultdict(list)
        for number, tree in enumerate(trees):
            queue = [tree]
            for position, each in enumerate(queue):
                is_branch = isinstance(each, Branch)
                rows.append(each.row if isinstance(each, Branch) else each)
                own = {"treeids": number, "nodeids": position}
                children = {"truenodeids": len(queue) * is_branch, "falsenodeids": (len(queue) + 1) * is_branch}
                for name, value in (own | children).items():
                    links[f"nodes_{name}"].append(value)
                queue += each[1:] if isinstance(each, Branch) else ()
                for vote in votes_of[places[rows[-1]]]:
                    votes.append(vote)
                    for name, value in own.items():
                        links[self._votes + name].append(value)
        return self._rows("nodes_", rows) | self._rows(self._votes, votes) | links

    def _read_apart(self) -> list[Tree]:
        def child(row: int, way: str) -> Tree:
            index = int(self._lists[f"nodes_{way}nodeids"][row])
            return index if self._lists[f"nodes_{way}leafs"][row] else read(index)

        @cache
        def read(row: int) -> Tree:
            return Branch(row, child(row, "true"), child(row, "false"))

        return [read(int(root)) for root in self._lists["tree_roots"]]

    def _written_apart(self, trees: list[Tree]) -> dict:
        queue = [tree for tree in trees if isinstance(tree, Branch)]
        leaves: list[int] = []
        links = defaultdict(list, tree_roots=list(range(len(queue))))
        for branch in queue:
            for way, child in ("true", branch.yes), ("false", branch.no):
                links[f"nodes_{way}leafs"].append(not isinstance(child, Branch))
                links[f"nodes_{way}nodeids"].append(len(queue if isinstance(child, Branch) else leaves))
                (queue if isinstance(child, Branch) else leaves).append(child)  # type: ignore[arg-type]
        rows = [branch.row for branch in queue]
        return self._rows("nodes_", rows) | self._rows("leaf_", leaves) | links | self._members(rows)

    def _members(self, rows: list[int]) -> dict:
        """The sets that branches test for stand in one list, each ended by a NaN."""
        if (values := self._lists.get("membership_values")) is None:
            return {}
        tests = np.flatnonzero(self._lists["nodes_modes"] == _MEMBER_MODE).tolist()
        sets = dict(zip(tests, np.split(values, np.flatnonzero(np.isnan(values)) + 1), strict=False))
        return {"membership_values": [value for row in rows for value in sets.get(row, ())]}


def prune_trees(problem: Problem) -> None:
    for index, node in enumerate(edit.all_nodes(problem.case.model)):
        if node.domain == "ai.onnx.ml" and node.op_type.startswith("TreeEnsemble"):
            while problem.attempt(_pruned(problem.case, index)):
                pass
            problem.attempt_each(partial(change, index) for change in (_with_few_targets, _with_used_features))


def _edited(case: Case, index: int, change: Callable[[onnx.NodeProto], None], feeds: dict | None = None) -> Case | None:
    model = walk.copy_of(case.model)
    change(_node(model, index))
    if model == case.model and not feeds:
        return None
    return edit.rebuilt(model, {**case.feeds, **(feeds or {})}, case, keeps_dynamic=True)


def _node(model: onnx.ModelProto, index: int) -> onnx.NodeProto:
    return list(edit.all_nodes(model))[index]


def _pruned(case: Case, index: int) -> Iterator[Case | None]:
    try:
        forest = Forest(_node(case.model, index))
    except (LookupError, RecursionError):  # lists that make no trees
        return
    for trees in _smaller(forest.trees):
        if trees != forest.trees:
            yield _edited(case, index, partial(forest.write, trees))


def _smaller(trees: list[Tree]) -> Iterator[list[Tree]]:
    """The boldest first."""
    yield [_cut(trees[0], 1)]
    if half := len(trees) // 2:
        yield from (trees[:half], trees[half:])
    for depth in 1, 2, 4, 8:
        yield [_cut(tree, depth) for tree in trees]
    if len(trees) <= 4:
        for k, tree in enumerate(trees):
            if len(trees) > 2:
                yield trees[:k] + trees[k + 1 :]
            for smaller in _with_a_branch_less(tree, MOST_DEPTH):
                if isinstance(smaller, Branch):
                    yield [*trees[:k], smaller, *trees[k + 1 :]]


def _cut(tree: Tree, depth: int) -> Tree:
    """Each branch at this depth gives way to its first leaf."""
    if not isinstance(tree, Branch):
        return tree
    return Branch(tree.row, _cut(tree.yes, depth - 1), _cut(tree.no, depth - 1)) if depth else _cut(tree.yes, 0)


def _with_a_branch_less(tree: Tree, depth: int) -> list[Tree]:
    """The first few ways to put a child in its parent's place, nearest the root first."""
    if not isinstance(tree, Branch) or not depth:
        return []
    below = [tree._replace(yes=each) for each in _with_a_branch_less(tree.yes, depth - 1)[:8]]
    below += [tree._replace(no=each) for each in _with_a_branch_less(tree.no, depth - 1)[:8]]
    return [tree.yes, tree.no, *below]


def _with_few_targets(index: int, case: Case) -> Iterator[Case | None]:
    def keep(count: int, node: onnx.NodeProto) -> None:
        for name, column in columns(node).items():
            if name in ("class_ids", "target_ids", "leaf_targetids"):
                column.write(column.read() % count)
            elif name.startswith(("classlabels_", "base_values")):
                column.write(column.read()[:count])
            elif name == "n_targets":
                column.write(np.minimum(column.read(), count))

    # Two classes take a path of their own in the runtimes, so three are tried too.
    counts = (2, 3) if _node(case.model, index).op_type.endswith("Classifier") else (1, 2)
    return (_edited(case, index, partial(keep, count)) for count in counts)


def _with_used_features(index: int, case: Case) -> Iterator[Case | None]:
    node = _node(case.model, index)
    fed, features = case.feeds.get(node.input[0]), columns(node).get("nodes_featureids")
    if isinstance(fed, np.ndarray) and features:
        used, renumbered = np.unique(features.read(), return_inverse=True)
        feeds = {node.input[0]: np.take(fed, used, axis=-1, mode="clip")} if len(used) < fed.shape[-1] else {}
        yield _edited(case, index, lambda copy: columns(copy)["nodes_featureids"].write(renumbered), feeds)
