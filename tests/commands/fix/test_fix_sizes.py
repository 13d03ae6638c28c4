"""What `fix` takes for known about sizes is true at every size, and so are the rewrites that rest on it."""

from collections import Counter

import numpy as np
import onnx
import pytest

from bisect_nn.commands.fix import simplifying
from bisect_nn.commands.fix.known import RANK, VALUE
from bisect_nn.commands.fix.patch import Plan
from bisect_nn.commands.fix.rewrites.sizes import SIZE_REWRITES
from bisect_nn.core.tolerance import EXACT, compare_all
from tests.commands.fix import nodes as fix_nodes
from tests.commands.fix.test_fix_rewrites import compiled, knowledge_of
from tests.models import text_model


class Writer(fix_nodes.Dice):
    """Writes shape arithmetic by the long ways round that exporters take. Every size is a vector of one."""

    def __init__(self, rng):
        super().__init__(rng)
        self.lines, self.matrices = [], ["x", "z"]

    def op(self, op_type, *inputs):
        self.lines.append(f"t{len(self.lines)} = {op_type}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def numbers(self, *values):
        return self.op(f"Constant<value_ints={list(values)}>")

    def dim(self, name, axis):
        shape = self.op("Shape", name)
        return self.pick(
            lambda: self.op(f"Shape<start={axis}, end={axis + 1}>", name),
            lambda: self.op("Gather", shape, self.numbers(axis - self.pick(0, 2))),
            lambda: self.op("Slice", shape, self.numbers(axis), self.numbers(axis + 1)),
        )()

    def size(self, depth=2):
        if not depth or self.pick(0, 0, 1):
            return self.dim(self.pick(*self.matrices), self.pick(0, 1))
        a, number = self.size(depth - 1), self.numbers(self.pick(1, 2, 3))
        return self.pick(
            lambda: self.op(self.pick("Add", "Mul", "Sub", "Min"), a, self.pick(number, self.size(depth - 1))),
            lambda: self.op("Div", a, number),
            lambda: self.op("Reshape", self.op("Squeeze", a, self.numbers(0)), self.numbers(-1)),
            lambda: self.op("Where", self.op(self.pick("Equal", "Less"), a, self.numbers(self.pick(-1, 3))), number, a),
        )()

    def vector(self, *sizes):
        return self.op("Concat<axis=0>", *sizes)

    def matrix(self):
        x, one, rest = self.pick(*self.matrices), self.numbers(1), self.numbers(-1)
        column = self.op("Reshape", x, self.numbers(-1, 1))

        def counted():
            ends = self.pick(one, self.size(0)), self.size(), self.numbers(self.pick(1, 1, 2, -1))
            numbers = self.op("Range", *(self.op("Squeeze", end, self.numbers(0)) for end in ends))
            return self.op("Unsqueeze", self.op("Cast<to=1>", numbers), one)

        def sliced():
            start = self.pick(self.numbers(self.pick(0, 1, -2)), self.op("Neg", self.size(0)), self.size(1))
            return self.op("Slice", x, start, self.pick(self.numbers(2**62), self.size(1)), one)

        return self.pick(
            counted,
            sliced,
            lambda: self.op("Concat<axis=1>", "x", "z"),
            lambda: self.op("Reshape<allowzero=1>", x, self.vector(self.dim(x, 1), self.dim(x, 0))),
            lambda: self.op("Reshape", x, self.vector(self.pick(self.numbers(0), self.dim(x, 0)), rest)),
            lambda: self.op("Reshape", x, self.vector(*self.pick((self.size(1), rest), (rest, self.size(1))))),
            lambda: self.op("Reshape", x, self.vector(self.dim(x, 1), self.dim(x, 0))),
            lambda: self.op("Expand", column, self.vector(one, self.size())),
            lambda: self.op("Tile", column, self.vector(one, self.size())),
            lambda: self.op("ConstantOfShape", self.vector(self.size(), self.size(0))),
            lambda: self.op("Add", x, self.op("Cast<to=1>", self.size())),
        )()

    def model(self):
        for _ in range(3):
            self.matrices.append(self.matrix())
        outputs = ", ".join(f"float[?, ?] {name}" for name in self.matrices[2:])
        return text_model(f"g (float[a, b] x, float[a, c] z) => ({outputs}) {{ {' '.join(self.lines)} }}")


def at_sizes(a, b, c, rng):
    return {"x": rng.normal(size=(a, b)).astype("f"), "z": rng.normal(size=(a, c)).astype("f")}


def test_worked_out_sizes_keep_the_meaning(monkeypatch):
    applied, apply = Counter(), type(SIZE_REWRITES[0]).apply

    def counting(rewrite, site):
        patch = apply(rewrite, site)
        applied[rewrite.name] += 1
        return patch

    monkeypatch.setattr(type(SIZE_REWRITES[0]), "apply", counting)
    for seed in range(200 * fix_nodes.EFFORT):
        rng = np.random.default_rng(seed)
        model = Writer(rng).model()
        if not (knowledge := knowledge_of(model, at_sizes(*rng.integers(1, 4, 3), rng))):
            continue
        new = simplifying.simplified(Plan(knowledge.graph), knowledge)[0].model
        onnx.checker.check_model(new)
        original, changed = compiled(model), compiled(new)
        for sizes in rng.integers(0, 6, (12, 3)):
            try:
                expected = original(feeds := at_sizes(*sizes, rng))
            except Exception:
                continue
            for name, actual in changed(feeds).items():
                np.testing.assert_array_equal(actual, expected[name], f"seed {seed} at {sizes}", strict=True)
    assert all(applied[rewrite.name] for rewrite in SIZE_REWRITES)


@pytest.mark.parametrize("c", [0, 3])
def test_a_computed_size_of_zero_copies_a_dim(c):
    model = text_model("""g (float[a, b] x, float[a, c] z) => (float[?, ?] y, float[?, ?] w) {
        n = Shape<start=1>(z)  rest = Constant<value_ints=[-1]>()  target = Concat<axis=0>(n, rest)
        y = Reshape(x, target)  s = Shape(y)  w = ConstantOfShape(s) }""")
    rng = np.random.default_rng(0)
    knowledge, feeds = knowledge_of(model, at_sizes(2, 4, 4, rng)), at_sizes(2, 6, c, rng)
    new = simplifying.simplified(Plan(knowledge.graph), knowledge)[0].model
    assert compare_all(compiled(model)(feeds), compiled(new)(feeds), EXACT) is None


@pytest.mark.parametrize(("last", "is_known"), [("one, one, rest, n", True), ("n, rest", False)])
def test_a_size_is_no_zero_where_a_later_reshape_would_refuse_one(last, is_known):
    """As in an export of attention. Left unknown, it cost a decoder one round and one part for each layer."""
    model = text_model(f"""g (float[a, b] x, float[a, c] z) => (float[?, ?] y, float[] w) {{
        n = Shape<start=1>(z)  rest = Constant<value_ints=[-1]>()  one = Constant<value_ints=[1]>()
        target = Concat<axis=0>(n, rest)  y = Reshape(x, target)
        back = Concat<axis=0>({last})  w = Reshape(y, back) }}""")
    known = knowledge_of(model, at_sizes(2, 4, 4, np.random.default_rng(0))).under(frozenset())
    assert (known.dims("y")[0] == known.dims("z")[1]) == is_known


NESTED_IF = """y = If<else_branch = e () => (int64[2] q) { q = Shape(x) }, then_branch = t () => (int64[2] p) {
    p = If<then_branch = u () => (int64[2] r) { r = Shape(x) }, else_branch = v () => (int64[2] s) { s = Shape(x) }>(c)
}>(c)"""


@pytest.mark.parametrize(
    ("nodes", "fact"),
    [
        ("s = Squeeze(x) y = Shape(s)", ("s", RANK)),
        ("s = Squeeze(x) t = Shape(s) y = Shape(t)", ("y", VALUE)),
        (f"c = Constant<value = bool {{1}}>() {NESTED_IF}", ("y", VALUE)),
        ("s = NonZero(x) y = Shape(s)", ("y", VALUE)),
    ],
    ids=["squeeze", "rank-of-a-squeeze", "nested-if", "nonzero"],
)
def test_what_one_sample_shows_is_not_known(nodes, fact):
    model = text_model(f"g (float[a, b] x) => (int64[?] y) {{ {nodes} }}")
    assert not knowledge_of(model, {"x": np.ones((1, 3), "f")}).under(frozenset()).holds(fact)
