from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bisect_nn.commands.releases.timeline import MOST_LOOKS, BadRun, Timeline

# How many releases each series of ONNX Runtime has for Python 3.11, from 1.15 to 1.32.
SIZES = (2, 4, 3, 2, 2, 2, 2, 2, 3, 4, 2, 1, 1, 1, 1, 1, 2, 1)
SERIES = [series for series, size in enumerate(SIZES) for _ in range(size)]
MARKS = {"g": "good", "b": "bad", "s": "skipped", "o": "too old"}


def search(truth, own=None, series=None):
    marks = {}
    timeline = Timeline(series or range(len(truth)), marks, None if own is None else own + 0.5)
    while (position := timeline.next(len(marks))) is not None:
        assert position not in marks
        marks[position] = MARKS[truth[position]]
    return timeline


def bounds(run):
    return run.before, run.bad[0], run.bad[-1], run.after


def test_every_run_around_the_users_release_is_found_in_16_tries():
    for start, end in combinations(range(len(SERIES) + 1), 2):
        truth = "g" * start + "b" * (end - start) + "g" * (len(SERIES) - end)
        for own in {start, (start + end) // 2, end - 1}:
            timeline = search(truth, own, SERIES)
            assert bounds(timeline.run) == (start - 1, start, end - 1, end) and len(timeline.marks) <= 16


def test_a_fault_that_the_users_release_lacks_is_found_if_it_lasted_two_series():
    for first, last in combinations(range(len(SIZES)), 2):
        truth = "".join("b" if first <= series <= last else "g" for series in SERIES)
        timeline, start, end = search(truth, None, SERIES), truth.index("b"), truth.rindex("b")
        assert bounds(timeline.run) == (start - 1, start, end, end + 1) and len(timeline.marks) <= 16


@pytest.mark.parametrize(
    ("truth", "own", "expected"),
    [
        ("gbbggbbg", 2, (0, 1, 2, 3)),
        ("gbbggbbg", None, (4, 5, 6, 7)),
        ("gbbbggbb", 7, (5, 6, 7, 8)),
        ("ggssbbsg", 4, (1, 4, 5, 7)),
        ("ssssgssb", 7, (4, 7, 7, 8)),
        ("gbsg", 2, (0, 1, 1, 3)),
        ("gbgg", 3, (0, 1, 1, 2)),
    ],
)
def test_the_run_is_the_users_own_or_else_the_latest(truth, own, expected):
    assert bounds(search(truth, own).run) == expected


def test_a_build_can_be_bad_between_good_releases():
    timeline = search("ggg", own=2)
    assert timeline.run is None and timeline.own_run == BadRun(2, (), 3)


def test_releases_before_one_that_is_too_old_cost_nothing():
    timeline = search("o" * 30 + "b" * 6, own=35)
    assert bounds(timeline.run) == (-1, 30, 35, 36) and sum(k < 30 for k in timeline.marks) <= 4


@given(st.text("gbs", min_size=1, max_size=40), st.data())
def test_no_release_beside_the_answer_is_left_untried(truth, data):
    own = data.draw(st.none() | st.integers(-1, len(truth) - 1))
    timeline = search(truth, own)
    run, marks = timeline.run, timeline.marks
    if run is None:  # only when there was nothing to find, or the search gave up
        assert "bad" not in marks.values() and len(marks) >= min(len(truth), MOST_LOOKS)
        return
    assert {truth[k] for k in run.bad} == {"b"}
    assert all(truth[k] == "g" for k in (run.before, run.after) if 0 <= k < len(truth))
    beside = {run.before + 1, run.bad[0] - 1, run.bad[-1] + 1, run.after - 1} & set(range(len(truth)))
    assert beside <= set(marks)
