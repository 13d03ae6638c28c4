"""Makes a snippet of some statements, under names that say nothing of the user's."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence

import torch

from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.messages import Snippet


def is_public(source: str) -> bool:
    """Any other operator is the user's own, and its name is theirs too."""
    return not re.search(r"torch\.ops\.(?!aten\.|prims\.|quantized)", source)


def snippet_from(
    loaded: Loaded, source: str, held: Mapping[str, torch.Tensor], weights: Collection[str], outputs: Sequence[str]
) -> Snippet | None:
    """`held` has the tensors that the source reads. With gradients, those that need none count as the weights."""
    tree, fixed = ast.parse(source), [name for name in held if name in weights]
    if any(each.requires_grad for each in held.values()):
        fixed = [name for name, each in held.items() if not each.requires_grad and each.is_floating_point()]
    fed = [name for name in held if name not in fixed] or fixed[:1]
    stored = [each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
    groups = {"t": [name for name in dict.fromkeys(stored) if name not in held]}
    groups |= {"w": [name for name in fixed if name not in fed], "x": fed}
    names = {name: f"{prefix}{k}" for prefix, group in groups.items() for k, name in enumerate(group)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    values, statements = {}, []
    for name, tensor in ((names[name], held[name].detach()) for name in (*fed, *groups["w"])):
        if tensor.is_complex() or tensor.layout != torch.strided or tensor.is_quantized:
            return None
        order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
        values[name] = tensor if tensor.is_contiguous() else tensor.permute(order)
        if not tensor.is_contiguous():  # such as channels last
            statements.append(f"{name} = {name}.permute({[order.index(axis) for axis in range(tensor.dim())]})")
    results = tuple(names[name] for name in outputs or fed[:1])
    if not results:
        return None
    return Snippet((*statements, *ast.unparse(tree).splitlines()), loaded.write(values.items()), results)
