"""Leaves out the attributes that do not matter."""

from bisect_nn.graph import edit
from bisect_nn.search.shrink.problem import Problem


def drop_attributes(problem: Problem) -> None:
    optional = list(edit.optional_attributes(problem.case))
    if len(optional) > 2 and problem.attempt([edit.without_attributes(problem.case, optional)]):
        return
    problem.attempt_each(lambda case, one=one: [edit.without_attributes(case, [one])] for one in optional)  # type: ignore[misc]
