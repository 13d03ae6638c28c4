"""A model with its input values: the unit that backends run."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx

from bisect_nn.core.store import LazyValue, fetch, identity, tensors_in
from bisect_nn.graph import walk, weights


class ModelFacts(NamedTuple):
    """What takes a pass over the whole model to find."""

    digest: str
    weight_files: list[Path]
    bytes: int  # with the weights


@dataclass(frozen=True, eq=False)
class Case:
    model: onnx.ModelProto  # never changed once it is here
    feeds: Mapping[str, LazyValue]
    folder: Path  # holds the model's external weights

    @property
    def outputs(self) -> list[str]:
        return [entry.name for entry in self.model.graph.output]

    @property
    def operators(self) -> list[onnx.NodeProto]:
        nodes = list(self.model.graph.node)
        return [node for node in nodes if node.op_type != "Constant"] or nodes

    @property
    def elements(self) -> int:
        """The size of the inputs and constants together."""
        fed = sum(tensor.size for value in self.feeds.values() for tensor in tensors_in(value))
        return fed + sum(math.prod(tensor.dims) for tensor in walk.tensors(self.model))

    @cached_property
    def facts(self) -> ModelFacts:
        content, files = self.model.SerializeToString(), weights.weight_files(self.model, self.folder)
        size = len(content) + (weights.external_bytes(self.model, self.folder) if files else 0)
        return ModelFacts(hashlib.sha1(content + os.fsencode(self.folder)).hexdigest(), files, size)

    def fed(self, feeds: Mapping[str, LazyValue]) -> "Case":
        """The same model on other inputs."""
        case = replace(self, feeds=feeds)
        vars(case)["facts"] = self.facts
        return case

    @cached_property
    def compile_key(self) -> str:
        """A key that is equal for cases that one compile serves: the same model and input shapes."""
        shapes = [[tensor.shape for tensor in tensors_in(value)] for value in self.feeds.values()]
        return hashlib.sha1(f"{self.facts.digest}{shapes}".encode()).hexdigest()

    @cached_property
    def key(self) -> str:
        return hashlib.sha1((self.compile_key + identity(list(self.feeds.values()))).encode()).hexdigest()

    def in_memory(self) -> "Case":
        feeds: dict[str, LazyValue] = {name: fetch(value) for name, value in self.feeds.items()}
        return Case(weights.with_weights(self.model, self.folder), feeds, self.folder)


class AtAnyShape(Case):
    """A case whose one compile serves every case of its model, whatever it is fed."""

    @cached_property
    def compile_key(self) -> str:
        return self.facts.digest


def names_in(*cases: Case) -> set[str]:
    nodes = [node for case in cases for node in walk.nested_nodes(case.model.graph.node)]
    return {name for node in nodes for name in (node.name, *node.input, *node.output)}
