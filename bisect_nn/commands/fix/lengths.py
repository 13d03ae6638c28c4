"""A length is a whole number, or a polynomial in sizes that are known only at run time, such as past + seq."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias


@dataclass(frozen=True)
class AxisSize:
    tensor: str
    axis: int
    seen: int  # in the run that was recorded


@dataclass(frozen=True)
class Element:
    """One element of a vector of sizes, such as the `sizes` of a Resize."""

    tensor: str
    position: int
    seen: int


@dataclass(frozen=True)
class Quotient:
    """A quotient that is rounded towards zero, as ONNX's Div is."""

    top: Length
    bottom: Length

    @property
    def seen(self) -> int:
        return _truncated(seen(self.top), seen(self.bottom))


Unknown: TypeAlias = AxisSize | Element | Quotient
Term: TypeAlias = tuple[tuple[Unknown, ...], int]  # its factors, and its coefficient


@dataclass(frozen=True)
class Formula:
    """A polynomial in unknown sizes. Equal ones have equal terms. Arithmetic gives an int where unknowns cancel."""

    terms: tuple[Term, ...]  # the highest degree first

    @staticmethod
    def of(unknown: Unknown) -> Formula:
        return Formula((((unknown,), 1),))

    @cached_property
    def unknowns(self) -> set[Unknown]:
        return {unknown for factors, _ in self.terms for unknown in factors}

    def __add__(self, other: Length) -> Length:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Length) -> Length:
        return _sum((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Length:
        return self * -1

    def __sub__(self, other: Length) -> Length:
        return self + -other

    def __rsub__(self, other: Length) -> Length:
        return -self + other


Length: TypeAlias = int | Formula


def _terms(length: Length) -> tuple[Term, ...]:
    if isinstance(length, Formula):
        return length.terms
    return (((), int(length)),) if length else ()


def _sum(terms: Iterable[Term]) -> Length:
    total: Counter[tuple[Unknown, ...]] = Counter()
    for factors, coefficient in terms:
        total[tuple(sorted(factors, key=repr))] += coefficient
    kept = sorted((t for t in total.items() if t[1]), key=lambda term: (-len(term[0]), [*map(repr, term[0])]))
    return Formula(tuple(kept)) if kept and kept[0][0] else total[()]


def product(lengths: Iterable[Length]) -> Length:
    return math.prod(lengths)


def seen(length: Length) -> int:
    """A length's value in the run that was recorded."""
    return sum(n * math.prod(unknown.seen for unknown in factors) for factors, n in _terms(length))


def least(length: Length) -> float:
    """A lower bound at all sizes, 0 among them."""

    def may_be_negative(unknown: Unknown) -> bool:
        return isinstance(unknown, Quotient) and min(least(unknown.top), least(unknown.bottom)) < 0

    if any(factors and (n < 0 or any(map(may_be_negative, factors))) for factors, n in _terms(length)):
        return -math.inf
    return dict(_terms(length)).get((), 0)


def exact_quotient(top: Length, bottom: Length) -> Length | None:
    """The quotient by long division. None when that leaves a rest."""
    if bottom == 0:
        return None
    result: Length = 0
    divisor, scale = _terms(bottom)[0]
    while top != 0:
        factors, coefficient = _terms(top)[0]
        if coefficient % scale or Counter(divisor) - Counter(factors):
            return None
        step = _sum([(tuple((Counter(factors) - Counter(divisor)).elements()), coefficient // scale)])
        result, top = result + step, top - step * bottom
    return result


def quotient(top: Length, bottom: Length) -> Length:
    """The quotient, rounded towards zero."""
    if not isinstance(top, Formula) and not isinstance(bottom, Formula):
        return _truncated(top, bottom)
    exact = exact_quotient(top, bottom)
    return Formula.of(Quotient(top, bottom)) if exact is None else exact


def _truncated(top: int, bottom: int) -> int:
    return int(abs(top) // abs(bottom)) * (-1 if (top < 0) != (bottom < 0) else 1)
