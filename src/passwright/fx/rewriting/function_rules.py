"""A rule from a pattern and a replacement that are written as two PyTorch functions."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from passwright.base.errors import InputError, first_line
from passwright.fx.graph.nodes import CALLS, attribute_of, candidates_for, names_of, op_of, unpacks, value_of
from passwright.fx.graph.torch_internals import schema_of
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.tracing import copied_in, traced
from passwright.passes.rules import Rule

_SAME_OP = {"aten.rsub": "aten.sub"}
_COMMUTATIVE = ("aten.add", "aten.mul")


def rule_from(pattern: Callable[..., Any], replacement: Callable[..., Any], *, name: str | None = None) -> Rule:
    """Make a rule of two functions, such as `torch.fx.subgraph_rewriter.replace_pattern` takes.

    They have the same parameters, and return one tensor or several. An op matches however it is called, so the same
    rule serves traced and exported programs. By default it has the name of the `replacement`.
    """
    return _FunctionPair(pattern, replacement, name)


class _FunctionPair(Rule):
    ir = "fx"

    def __init__(self, pattern: Callable[..., Any], replacement: Callable[..., Any], name: str | None) -> None:
        own = getattr(replacement, "__name__", type(replacement).__name__)
        self.function, self._name = replacement, name or (own if own.isidentifier() else "replacement")
        self.__doc__ = replacement.__doc__
        try:
            self._pattern, self._replacement = map(torch.fx.symbolic_trace, (pattern, replacement))
        except Exception as error:
            raise InputError(f"the rule '{self._name}' can't be traced: {first_line(error)}") from error
        self._parameters = list(self._pattern.graph.find_nodes(op="placeholder"))
        self._results = list(self._pattern.graph.output_node().all_input_nodes)
        if len(self._parameters) != len(self._replacement.graph.find_nodes(op="placeholder")):
            raise InputError(f"the pattern and the replacement of '{self._name}' must have the same parameters")
        if not all(each.users for each in self._parameters) or any(each.op not in CALLS for each in self._results):
            raise InputError(f"the pattern of '{self._name}' must use each parameter, and return computed values")

    @property
    def name(self) -> str:
        return self._name

    def apply(self, node: Node, op: Builder) -> Any:
        if (match := self._match(node, op)) is None:
            return None
        made = self._built([match[each] for each in self._parameters], op)
        return made if len(self._results) == 1 else dict(zip((match[each] for each in self._results), made))

    def _match(self, node: Node, op: Builder) -> dict[Node, Any] | None:
        """The node is the last of the results. As in torch, nothing else may read a value inside the match."""
        match: dict[Node, Any] = {}
        *others, last = sorted(self._results)
        if not _Matcher(match, op).same(last, node):
            return None
        for result in (each for each in others if each not in match):
            trials = ((dict(match), each) for each in node.graph.nodes if each < node)
            found = next((trial for trial, each in trials if _Matcher(trial, op).same(result, each)), None)
            if found is None:
                return None
            match = found
        calls = {found for part, found in match.items() if part.op in CALLS}
        inner = calls.difference(match[each] for each in self._results)
        return match if all(calls.issuperset(each.users) for each in inner) else None

    def _built(self, arguments: list[Any], op: Builder) -> Any:
        sources = list(dict.fromkeys(each for each in arguments if isinstance(each, Node)))
        if op.workspace.program.is_exported or (op_of(op.draft.node) and all(value_of(n) is not None for n in sources)):

            def call(*values: Any) -> Any:
                return self._replacement(*map_arg(arguments, dict(zip(sources, values)).__getitem__))

            return copied_in(traced(call, sources, op.workspace.inference), sources, op)
        graph = self._replacement.graph
        copies = dict(zip(graph.find_nodes(op="placeholder"), arguments))
        for step in (each for each in graph.nodes if each.op in (*CALLS, "get_attr")):
            args, kwargs = map_arg(step.args, copies.__getitem__), map_arg(step.kwargs, copies.__getitem__)
            target = attribute_of(step) if step.op in ("call_module", "get_attr") else step.target
            copies[step] = op.constant(target) if step.op == "get_attr" else op(target, *args, **kwargs)
        return map_arg(graph.output_node().args[0], copies.__getitem__)


class _Matcher:
    def __init__(self, match: dict[Node, Any], op: Builder) -> None:
        self._match, self._op = match, op

    def same(self, part: Any, found: Any) -> bool:
        """Whether a part of the pattern matches. What is bound on the way stays bound."""
        if isinstance(part, tuple | list):
            return isinstance(found, tuple | list) and len(part) == len(found) and all(map(self.same, part, found))
        if not isinstance(part, Node):
            return bool(found in ([part], (part,)) or (not isinstance(found, Node) and part == found))
        if part in self._match:
            return bool(self._match[part] == found)
        self._match[part] = found
        if part.op == "placeholder":
            return True
        if part.op == "get_attr":
            ours, theirs = attribute_of(part), self._op.tensor(found)
            return theirs is not None and theirs.dtype == ours.dtype and torch.equal(theirs, ours)
        if not isinstance(found, Node) or found.op not in CALLS or not _is_same_op(part, found):
            return False
        wanted, given = _arguments(part, op_of(found)), _arguments(found, op_of(found))
        return wanted.keys() == given.keys() and all(self.same(wanted[key], given[key]) for key in wanted)


def _aten_name(node: Node) -> str | None:
    name = next((name for name in names_of(node)[1] if name.startswith("aten.") and name.count(".") == 1), None)
    return _SAME_OP.get(name or "", name)


def _is_same_op(part: Node, found: Node) -> bool:
    if part.op == "call_module":
        return False  # its weights would have to match too
    return (part.op, part.target) == (found.op, found.target) or _aten_name(part) == _aten_name(found) is not None


def _arguments(node: Node, overload: Any) -> dict[Any, Any]:
    """By the names that the overload gives them, and without those at their defaults."""
    args, kwargs = list(node.args), dict(node.kwargs)
    if inspect.isfunction(node.target):  # tracing spells out the defaults of torch's Python functions
        declared = inspect.signature(node.target).parameters
        kwargs = {key: each for key, each in kwargs.items() if key not in declared or each != declared[key].default}
    if "aten.rsub" in names_of(node)[1] or (_aten_name(node) in _COMMUTATIVE and not isinstance(args[0], Node)):
        args[:2] = args[1::-1]
    overload = overload or next(iter(candidates_for(node)), None)
    if overload is None or unpacks(node):
        return dict(enumerate(args)) | kwargs
    parameters = schema_of(overload).arguments
    positional = [each for each in parameters if not each.kwarg_only]
    if len(positional) == 2 < len(args) and isinstance(positional[1].type, torch.ListType):
        args = [args[0], args[1:]]  # as in x.view(2, 3)
    names = [*(each.name for each in positional), *range(len(args))]
    defaults = {each.name: each.default_value for each in parameters if each.has_default_value()}
    named = dict(zip(names, args)) | {"self" if key == "input" else key: each for key, each in kwargs.items()}
    return {key: each for key, each in named.items() if key not in defaults or each != defaults[key]}
