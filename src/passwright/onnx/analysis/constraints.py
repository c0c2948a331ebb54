"""What a graph demands of the sizes of its inputs, and sizes that meet those demands."""

import ast
import contextlib
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.sizes import Dim, Size
from passwright.onnx.graph.operators import BROADCASTING, attribute
from passwright.passes.errors import Unknown
from passwright.planning.scheduling.groups import DisjointSets

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: sizes.floordiv,
    ast.Div: sizes.floordiv,
}


class Equality(NamedTuple):
    """Two sizes that a node needs to be equal, and that are not known to be."""

    node: ir.Node
    left: Dim
    right: Dim
    broadcasts: bool
    """Whether either may also be 1."""


def equalities(facts: Facts) -> Iterator[Equality]:
    for node in facts.model.graph:
        if node.domain:
            continue
        with contextlib.suppress(Unknown, IndexError):
            for left, right, broadcasts in list(_demands(node, facts)):
                if left != right and not (broadcasts and 1 in (left, right)):
                    yield Equality(node, left, right, broadcasts)


def _demands(node: ir.Node, facts: Facts) -> Iterator[tuple[Dim, Dim, bool]]:
    kind = node.op_type
    if kind in BROADCASTING or kind in ("Expand", "MatMul"):
        shapes = [facts.dims(node.inputs[0]), *map(facts.elements if kind == "Expand" else facts.dims, node.inputs[1:])]
        if kind == "MatMul":
            yield shapes[0][-1], shapes[1][-2:][0], False
            shapes = [shape[:-2] for shape in shapes]
        for first, second in itertools.pairwise(shapes):
            yield from ((a, b, True) for a, b in zip(reversed(first), reversed(second)))
    elif kind == "Concat":
        first, *others = [shape for shape in map(facts.dims, node.inputs) if 0 not in shape] or [()]
        axis = attribute(node, "axis") % max(len(first), 1)
        yield from ((first[at], other[at], False) for other in others for at in range(len(first)) if at != axis)
    elif kind == "Reshape":
        yield sizes.product(facts.dims(node.inputs[0])), sizes.product(facts.dims(node.outputs[0])), False
    elif kind == "Gemm":
        a, b = map(facts.dims, node.inputs[:2])
        yield a[-2:][0] if attribute(node, "transA", 0) else a[-1], b[attribute(node, "transB", 0)], False


class SizeSolver:
    """Says some dimensions of the inputs in terms of the others."""

    def __init__(self, facts: Facts, masks: Mapping[str, bool]) -> None:
        """`masks` tells for each dynamic dimension of the inputs, by its text, whether it is a mask's length."""
        by_graph: dict[str, Dim] = {}
        if len(masks) > 1:
            for left, right in dict.fromkeys(_without_shared_terms(a, b) for _, a, b, _ in equalities(facts)):
                if not self._define(by_graph, left, right, masks):
                    self._define(by_graph, right, left, masks)
        by_name = {text: found for text in masks if (found := _spelled(text)) is not None}
        # A decoder's mask covers its cache and its new tokens, but is often read in a way that demands no length.
        covering = dict(by_graph)
        if len(masks) > 1 and (total := _sum_of_two_sizes(facts)) is not None:
            for text in filter(masks.get, masks):
                self._define(covering, sizes.of_atom(sizes.Atom(text, "named")), total, masks)
        self._choices = [by_name | covering, by_graph | by_name, by_graph, {}]

    def solutions(self, wanted: Mapping[str, int], fixed: Collection[str]) -> Iterator[dict[str, int]]:
        """The wanted sizes, changed where they follow from others. The likeliest to fit comes first."""
        for definitions in self._choices:
            chosen = dict(wanted)
            for _ in definitions:  # one may rest on all the others
                before = chosen
                chosen = chosen | {t: sizes.estimate(d, 4, chosen) for t, d in definitions.items() if t not in fixed}
                if chosen == before:
                    break
            if min(chosen.values(), default=0) >= 0:
                yield chosen

    @staticmethod
    def _define(definitions: dict[str, Dim], left: Dim, right: Dim, known: Collection[str]) -> bool:
        def roots(dim: Dim) -> set[str]:
            texts = {atom.text for atom in sizes.symbols(dim)}
            return texts.union(*(roots(definitions[text]) for text in texts if text in definitions))

        while isinstance(left, Size) and left.text in definitions:
            left = definitions[left.text]
        if not isinstance(left, Size) or left.text not in known or not roots(right) <= set(known) - {left.text}:
            return False
        definitions[left.text] = right
        return True


class SizeCheck:
    """Tells, without a run, that a graph can't take inputs of some shapes."""

    def __init__(self, facts: Facts) -> None:
        self._inputs = {value.name: facts[value].dims or () for value in facts.model.graph.inputs}
        known = {atom for dims in self._inputs.values() for dim in dims for atom in sizes.symbols(dim)}
        self._equalities = {
            (left, right, broadcasts)
            for _, left, right, broadcasts in equalities(facts)
            if known >= sizes.symbols(left) | sizes.symbols(right)
        }

    def tied(self) -> list[list[tuple[str, int]]]:
        """The axes of the inputs, in groups of those whose sizes meet in some demand."""
        places = [(str(name), axis, dim) for name, dims in self._inputs.items() for axis, dim in enumerate(dims)]
        numbers = {atom: at for at, (_, _, dim) in enumerate(places) for atom in sizes.symbols(dim)}
        sets, groups = DisjointSets(), dict[int, list[tuple[str, int]]]()
        for left, right, _ in self._equalities:
            sets.join(numbers[atom] for atom in sizes.symbols(left) | sizes.symbols(right))
        for at, (name, axis, _) in enumerate(places):
            groups.setdefault(sets.find(at), []).append((name, axis))
        return list(groups.values())

    def refuses(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        given = {str(dim): size for name, shape in shapes.items() for dim, size in zip(self._inputs[name], shape)}
        for left, right, broadcasts in self._equalities:
            a, b = sizes.estimate(left, 1, given), sizes.estimate(right, 1, given)
            if a != b and not (broadcasts and 1 in (a, b)):
                return True
        return False


def _without_shared_terms(left: Dim, right: Dim) -> tuple[Dim, Dim]:
    """Cancel what both sides add: `past_key + new = past_value + new` says that the pasts are equal."""
    if not isinstance(left, Size) or not isinstance(right, Size):
        return left, right
    shared = {term: factor for term, factor in left.terms.items() if term and right.terms.get(term) == factor}
    return (left - Size(shared), right - Size(shared)) if shared else (left, right)


def _sum_of_two_sizes(facts: Facts) -> Size | None:
    """The first dimension of an output that is a sum of two dynamic sizes, such as `past + new`."""
    dims = (dim for value in facts.model.graph.outputs for dim in facts[value].dims or ())
    return next((dim for dim in dims if isinstance(dim, Size) and len(sizes.symbols(dim)) == len(dim.terms) == 2), None)


def _spelled(text: str) -> Dim | None:
    """The size that a name such as `past + new` or `2*batch` spells, if it is more than a word."""

    def read(tree: ast.expr) -> Dim:
        match tree:
            case ast.Name(name):
                return sizes.named(name)
            case ast.Constant(int(number)):
                return number
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                return _ARITHMETIC[type(sign)](read(left), read(right))  # type: ignore[no-any-return]
        raise ValueError

    try:
        return None if text.isidentifier() or len(text) > 200 else read(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
