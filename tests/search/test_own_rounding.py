import numpy as np
import pytest

from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Side
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.search.own_rounding import OwnRounding

EXACT = np.linspace(1, 2, 256).reshape(4, 64)


def off_by(*errors):
    return {"y": (EXACT + np.array(errors)[:, None]).astype("f")}


class Eager(Side):
    """Its first row is inexact inside one op, which no draw shows. Its second row moves from draw to draw."""

    def outputs(self, sample):
        return off_by(0.001, 0, 0, 0)

    def exact(self, sample):
        return {"y": EXACT}

    def shaken(self, sample, seed):
        return off_by(0.001, 0.1 * (-1) ** seed, 0, 0)


@pytest.mark.parametrize(("third_row", "unexplained"), [(0, []), (0.00024, []), (0.0005, ["y"])])
def test_each_element_may_have_an_excuse_of_its_own(third_row, unexplained):
    a, sample = Eager(), Sample({})
    got = off_by(0, 0.05, third_row, 0)
    assert OwnRounding(a, sample, Tolerance()).unexplained(a.outputs(sample), got) == unexplained
