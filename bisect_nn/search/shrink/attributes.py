"""Leaves out the attributes that do not matter."""

from functools import partial

from bisect_nn.graph import edit
from bisect_nn.graph.case import Case
from bisect_nn.search.shrink.problem import Problem


def drop_attributes(problem: Problem) -> None:
    optional = list(edit.optional_attributes(problem.case))
    if len(optional) > 2 and problem.attempt([edit.without_attributes(problem.case, optional)]):
        return
    problem.attempt_each(partial(_without, attribute) for attribute in optional)


def _without(attribute: tuple[int, str], case: Case) -> list[Case | None]:
    return [edit.without_attributes(case, [attribute])]
