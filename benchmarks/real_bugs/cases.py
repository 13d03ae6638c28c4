"""Puts a reported bug inside a healthy CNN, so that there is something to search."""

import math
import tomllib
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from tests.models import Builder, dims, dtype

BLOCKS, TRUNK = 16, (1, 4, 8, 8)


@dataclass(frozen=True)
class Bug:
    report: str
    title: str
    side: str
    model: str
    error: str = ""
    opset: int = 18
    values: dict = field(default_factory=dict)

    @property
    def name(self):
        _, project, _, number = self.report.split("/")
        return f"{project}#{number}"


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feeds: dict
    culprit: str
    parts: set

    def is_exact(self, nodes):
        """The node that the report blames, and none that the bug does not need."""
        return self.culprit in nodes and set(nodes) <= {self.culprit, *self.parts}


def read_bugs():
    return [Bug(**entry) for entry in tomllib.loads(Path(__file__).with_name("bugs.toml").read_text())["bugs"]]


def build_case(bug):
    """The report's address seeds the weights and the depth of the bug."""
    b = Builder(zlib.crc32(bug.report.encode()), bug.opset)
    x, depth = b.conv(b.input((1, 3, *TRUNK[2:])), 3, TRUNK[1]), b.rng.integers(1, BLOCKS)
    for block in range(BLOCKS):
        if block == depth:
            x, roles = _through_the_bug(b, bug, x)
        x = b.block(x, TRUNK[1])
    culprit = next(name for name, role in roles.items() if role == "culprit")
    return Case(b.model(x), b.feeds, culprit, {name for name, role in roles.items() if role.startswith("part")})


def _through_the_bug(b, bug, x):
    """Dense layers lead from the trunk to the bug's inputs, and from its outputs back. Returns its nodes' roles too."""
    text = f'<ir_version: 9, opset_import: ["" : {bug.opset}]>\n{bug.model}'
    graph, roles = onnx.parser.parse_model(text).graph, {}
    for entry in graph.input:
        if entry.name in bug.values:
            b.input(np.array(bug.values[entry.name], dtype(entry)), entry.name)
        elif entry.name.isupper():
            b.const(b.rng.normal(size=dims(entry)))
            b.constants[-1].name = entry.name
        else:
            _cast(b, _dense(b, x, TRUNK, dims(entry)), np.float32, dtype(entry))
            b.nodes[-1].output[0] = entry.name
    b.constants += graph.initializer
    for node in graph.node:
        role, node.name = node.name, f"{node.op_type}_{len(b.nodes)}"
        roles[node.name] = role
        b.nodes.append(node)
    for entry in graph.output:
        x = b.op("Add", x, _dense(b, _cast(b, entry.name, dtype(entry), np.float32), dims(entry), TRUNK))
    return x, roles


def _dense(b, x, shape, new_shape):
    size = math.prod(shape)
    weight = b.const(b.rng.normal(size=(size, math.prod(new_shape))) / math.sqrt(size))
    row = b.op("MatMul", b.op("Reshape", x, b.const([1, -1], np.int64)), weight)
    return b.op("Reshape", row, b.const(new_shape, np.int64))


def _cast(b, x, old, new):
    return x if old == new else b.op("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(new)))
