"""The shared search on programs in memory, where the planted fault is the known answer."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.search.in_memory import CALM, Planted, ThreeStages, refuse, searched

programs = st.lists(st.sampled_from(CALM), min_size=3, max_size=24)
seeds = st.integers(0, 1000)
changes = st.sampled_from(
    [lambda y: y * np.float32(1.05), lambda y: y[:, ::-1] + 1, np.abs, lambda y: y * np.nan, refuse]
)


def places(found):
    return sorted((each.line.line, each.finding.stage, each.finding.passes) for each in found.culprits)


@settings(max_examples=60)
@given(programs, seeds, st.booleans(), st.booleans(), st.data())
def test_each_planted_fault_gets_its_line_its_stage_and_its_pass(kinds, seed, rounds, knows_lines, data):
    lines = data.draw(st.sets(st.sampled_from(range(1, len(kinds) + 1, 3)), min_size=1, max_size=3))
    planted = []
    for line in sorted(lines):
        stage = data.draw(st.sampled_from(["capture", "translation", "optimiser"]))
        switch = data.draw(st.sampled_from(ThreeStages.SWITCHES)) if stage == "optimiser" else ""
        planted.append(Planted(stage, line, data.draw(changes), switch))
    found = searched(kinds, planted, seed=seed, rounds=rounds, knows_lines=knows_lines)
    assert places(found) == [(each.line, each.stage, (each.switch,) if each.switch else ()) for each in planted]
    assert (found.verdict, found.doubt) == ("diverges", None)


@settings(max_examples=20)
@given(programs, seeds)
def test_a_side_that_only_rounds_differently_agrees_at_other_sizes(kinds, seed):
    found = searched(kinds, seed=seed, rounds=True)
    assert found.verdict == "agree" and len(found.tried) >= 2


@settings(max_examples=20)
@given(programs, seeds, st.data())
def test_a_fault_that_mixes_up_rows_is_found_from_a_batch_of_one(kinds, seed, data):
    line = data.draw(st.integers(1, len(kinds)))
    found = searched(kinds, [Planted("capture", line, lambda y: y[::-1])], rows=1, seed=seed)
    assert places(found) == [(line, "capture", ())] and found.sample.dims["batch"] > 1


@settings(max_examples=10)
@given(seeds, st.booleans())
def test_amplified_rounding_is_noise_and_hides_no_fault(seed, locates):
    kinds = ["mix", *["chaos"] * 8]
    assert searched(kinds, seed=seed, rounds=True, locates=locates).verdict == "noise"
    faulty = searched(
        kinds, [Planted("translation", 1, lambda y: y * np.float32(1.01))], seed=seed, rounds=True, locates=locates
    )
    assert faulty.verdict == "diverges"
    assert not locates or places(faulty) == [(1, "translation", ())]
