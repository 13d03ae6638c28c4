import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bisect_nn.core.bisection import gallop, halve, minimise, shortest_prefix


class Needs:
    """Fails when all the needed nodes are there, and counts the questions."""

    def __init__(self, needed):
        self.needed, self.asked = set(needed), set()

    def __call__(self, nodes, *_):
        self.asked.add(tuple(sorted(nodes)))
        return self.needed <= set(nodes)


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1000, 50_000])
def test_one_bad_node_takes_a_logarithmic_number_of_probes(size):
    for bad in {0, size // 3, size - 1}:
        fails = Needs([bad])
        assert list(halve(range(size), fails)) == [bad]
        assert len(fails.asked) <= 2 * math.ceil(math.log2(size))


@given(
    st.integers(1, 300).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1, max_size=6)))
)
def test_the_steps_together_find_exactly_the_needed_nodes(size_and_needed):
    size, fails = size_and_needed[0], Needs(size_and_needed[1])
    prefix = shortest_prefix(halve(range(size), fails), fails)
    assert prefix[-1] == max(fails.needed)
    assert minimise(gallop(prefix[::-1], fails), fails) == tuple(sorted(fails.needed))


@given(st.functions(like=lambda nodes: None, returns=st.booleans(), pure=True))
def test_the_result_is_one_minimal_even_when_the_test_is_not_monotonic(any_test):
    def fails(nodes, *_):
        return len(nodes) == 12 or any_test(tuple(sorted(nodes)))

    kept = minimise(range(12), fails)
    assert fails(kept)
    assert len(kept) == 1 or not any(fails([n for n in kept if n != dropped]) for dropped in kept)


def test_gallop_says_when_nothing_fails():
    assert gallop(range(20), Needs([99])) is None
