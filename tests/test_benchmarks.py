"""No test runs a benchmark, so a name that it takes from the product could go unnoticed."""

import ast

import pytest

from tests.models import ROOT


@pytest.mark.parametrize("file", sorted(ROOT.glob("benchmarks/**/*.py")), ids=lambda file: file.stem)
def test_what_a_benchmark_imports_from_the_product_exists(file):
    imports = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
    for node in (node for node in imports if node.module.startswith("bisect_nn")):
        module = __import__(node.module, fromlist=[each.name for each in node.names])
        assert all(hasattr(module, each.name) for each in node.names), node.module
