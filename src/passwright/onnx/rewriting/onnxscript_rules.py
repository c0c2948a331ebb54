"""onnxscript's rewrite rules as rules of ours, so that each of their rewrites is a step."""

from typing import Any

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.wording import snake_case
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.passes.base import Pass
from passwright.passes.pipeline import Pipeline
from passwright.passes.rules import Rule

_DEEPEST_MATCH = 12


def adopted(given: Any) -> Pass:
    """A `RewriteRule`, or a `RewriteRuleSet` as a pipeline of its rules."""
    if not hasattr(given, "rules"):
        return OnnxscriptRule(given, _name_of(given))
    names = list(map(_name_of, given.rules))
    # Rules that were commuted, or made from one function, would otherwise share a name.
    unique = (name if at == names.index(name) else f"{name}_{at}" for at, name in enumerate(names))
    return Pipeline(map(OnnxscriptRule, given.rules, unique))


def _name_of(rule: Any) -> str:
    function = getattr(getattr(rule, "_replacement_pattern", None), "_function", None)
    name = snake_case(rule.name or getattr(function, "__name__", ""))
    return name if name.isidentifier() else "onnxscript_rule"


class OnnxscriptRule(Rule):
    ir = "onnx"

    def __init__(self, function: Any, name: str) -> None:
        if function.as_function:
            raise InputError(f"'{name}' makes a function of what it matches, which no step can; apply it as a pass")
        self.function, self._name = function, name
        self.__doc__ = f"onnxscript's rule {function}"

    @property
    def name(self) -> str:
        return self._name

    def apply(self, node: Any, op: Builder) -> Replacement:
        rule, model = self.function, op.facts.model
        _declare_behind(node, op)
        if rule.graph_pre_visitor:
            rule.graph_pre_visitor()
        imports = [(graph, dict(graph.opset_imports)) for graph in (model.graph, node.graph)]
        try:
            found = rule.try_rewrite(model, node.graph, node)
            op.imports |= node.graph.opset_imports
        finally:
            for graph, before in imports:  # the rewrite may yet be left out
                graph.opset_imports.clear()
                graph.opset_imports.update(before)
            if rule.graph_post_visitor:
                rule.graph_post_visitor()
        if found is None:
            return None
        op.built += found.new_nodes
        return dict(zip(found.match.outputs, found.new_outputs))


def _declare_behind(node: Any, op: Builder) -> None:
    """Annotate the values before a node. onnxscript reads annotations, which other rules' results lack."""
    done, layer = op.memo(OnnxscriptRule), [node]
    for _ in range(_DEEPEST_MATCH):
        layer = [each for each in layer if each not in done]
        done.update(dict.fromkeys(layer))
        for value in (value for each in layer for value in each.outputs):
            dtype, dims, _ = op.facts[value]
            if value.type is None and dtype is not None:
                value.type = ir.TensorType(dtype)
            if value.shape is None and dims is not None:
                value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in dims])
            if value.const_value is None and is_standard(value.producer(), "Constant"):
                value.const_value = op.facts.tensor(value)
        layer = [maker for each in layer for value in each.inputs if value and (maker := value.producer())]
