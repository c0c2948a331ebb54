"""Symbolic sizes: polynomials over the dynamic dimensions of a model.

Every size has one canonical text, so that equal sizes are found by hashing. That is all a rewrite needs,
and it costs microseconds where a computer algebra system costs milliseconds.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["named", "unknown", "floordiv", "min", "max", "broadcast"]


@dataclass(frozen=True, order=True, slots=True)
class Atom:
    """A dimension of an input, a number known only at run time, or a function of other sizes."""

    text: str
    kind: Kind = field(compare=False)
    arguments: tuple[Dim, ...] = field(default=(), compare=False)
    least: float = field(default=0, compare=False)
    """It is never below this."""


Monomial = tuple[Atom, ...]


class Size:
    """A sum of products of atoms, with at least one atom. Arithmetic gives an int where they cancel."""

    __slots__ = ("terms", "text")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], term[0])))
        self.text = " + ".join(_term_text(*term) for term in self.terms.items()).replace("+ -", "- ")

    @property
    def atom(self) -> Atom | None:
        """The atom that it is, if it is no more than that."""
        ((monomial, factor), *others) = self.terms.items()
        return monomial[0] if not others and factor == 1 and len(monomial) == 1 else None

    def atoms(self) -> Iterator[Atom]:
        return (atom for monomial in self.terms for atom in monomial)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _from_terms(terms)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Dim = int | Size


def named(name: str) -> Size:
    return of_atom(Atom(name if name.isidentifier() else f"({name})", "named"))


def unknown(serial: int, *, signed: bool = False) -> Size:
    return of_atom(Atom(f"?{serial}", "unknown", least=-math.inf if signed else 0))


def least(dim: Dim) -> float:
    """A lower bound. Dimensions may be 0."""
    if isinstance(dim, int):
        return dim
    bound = 0.0
    for monomial, factor in dim.terms.items():
        if monomial and (factor < 0 or any(atom.least < 0 for atom in monomial)):
            return -math.inf
        bound += factor * math.prod(atom.least for atom in monomial)
    return bound


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is certain."""
    if least(b - a) >= 0:
        return True
    return any(at_most(x, b) for x in _arguments(a, "min")) or any(at_most(a, x) for x in _arguments(b, "max"))


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else _function("min", {a, b}, min(least(a), least(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else _function("max", {a, b}, max(least(a), least(b)))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The dimension that two broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    for whole, clipped in ((a, b), (b, a)):
        # A table sliced to a length fits that length, or the model fails.
        bounds = _arguments(clipped, "min")
        if whole in bounds and all(x == whole or least(x) > 0 for x in bounds):
            return whole
    return _function("broadcast", {*(_arguments(a, "broadcast") or [a]), *(_arguments(b, "broadcast") or [b])}, 0)


def divided(a: Dim, b: Dim) -> Dim | None:
    """`a / b` where it is whole for all sizes, else None."""
    if b == 0:
        return None
    if a == b:
        return 1
    if len(divisor := _terms(b)) != 1:
        (monomial, factor), top = next(iter(divisor.items())), next(iter(_terms(a).items()))
        guess = divided(_from_terms({top[0]: top[1]}), _from_terms({monomial: factor}))
        return guess if guess is not None and guess * b == a else None
    ((atoms, factor),) = divisor.items()
    terms = {}
    for monomial, coefficient in _terms(a).items():
        rest = list(monomial)
        for atom in atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % factor:
            return None
        terms[tuple(rest)] = coefficient // factor
    return _from_terms(terms)


def floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (whole := divided(a, b)) is not None:
        return whole
    if isinstance(b, int) and b > 0:
        quotient = _from_terms({m: f // b for m, f in _terms(a).items() if f % b == 0 or not m})
        rest = a - quotient * b
        if isinstance(rest, int):
            return quotient
        return quotient + of_atom(Atom(f"floordiv({rest}, {b})", "floordiv", (rest, b), _sign_bound(rest)))
    return of_atom(Atom(f"floordiv({a}, {b})", "floordiv", (a, b), min(_sign_bound(a), _sign_bound(b))))


def product(dims: Sequence[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def estimate(dim: Dim, nominal: int, given: Mapping[str, int] | None = None) -> int:
    """The size if each number that is open were as `given`, by its text, or else `nominal`."""

    def value_of(atom: Atom) -> int:
        if given and atom.text in given:
            return given[atom.text]
        known = [estimate(argument, nominal, given) for argument in atom.arguments]
        if atom.kind == "floordiv":
            return known[0] // (known[1] or 1)
        return (min if atom.kind == "min" else max)(known, default=nominal)

    return sum(factor * math.prod(map(value_of, monomial)) for monomial, factor in _terms(dim).items())


def symbols(dim: Dim) -> set[Atom]:
    """The dimensions and unknown numbers that a size is made from."""
    if not isinstance(dim, Size):
        return set()
    leaves = {atom for atom in dim.atoms() if not atom.arguments}
    return leaves.union(*(symbols(argument) for atom in dim.atoms() for argument in atom.arguments))


def _sign_bound(dim: Dim) -> float:
    return 0 if least(dim) >= 0 else -math.inf


def _arguments(dim: Dim, kind: Kind) -> tuple[Dim, ...]:
    atom = dim.atom if isinstance(dim, Size) else None
    return atom.arguments if atom and atom.kind == kind else ()


def _function(kind: Kind, arguments: set[Dim], bound: float) -> Size:
    ordered = tuple(sorted(arguments, key=str))
    return of_atom(Atom(f"{kind}({', '.join(map(str, ordered))})", kind, ordered, bound))


def of_atom(atom: Atom) -> Size:
    return Size({(atom,): 1})


def _terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Size) else {(): int(dim)}


def _from_terms(terms: dict[Monomial, int]) -> Dim:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Size(kept) if any(kept) else kept.get((), 0)


def _term_text(monomial: Monomial, factor: int) -> str:
    shown = [] if factor == 1 and monomial else [str(factor)]
    return "*".join([*shown, *(atom.text for atom in monomial)])
