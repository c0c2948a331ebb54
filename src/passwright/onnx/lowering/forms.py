"""Writing nodes in another form although a device takes them, since it errs on them or fails with them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph import weights
from passwright.onnx.graph.walk import is_standard, op_name
from passwright.onnx.lowering.conditions import lowering_rule, operands
from passwright.onnx.lowering.ranks import reshape_past_high_rank
from passwright.onnx.lowering.search import lowering_topics, simplify_again
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.driver import Driver, apply_rules
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.passes.catalog import rules_in
from passwright.passes.context import Context
from passwright.passes.rules import Rule
from passwright.planning.scheduling.schedule import FALLBACK

_LAY_OUT_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SATURATED = -200.0
"""Below this, none of these curves changes in float32."""


@lowering_rule("Gelu", "Sigmoid", "Tanh")
def curve_after_floor(node: ir.Node, op: Builder) -> Replacement:
    """f(x) = f(Max(x, -200)). That parts it from the layer before, into which a compiler may fuse a coarser kernel."""
    return op.copy(node, op.Max(*operands(node, op), _SATURATED))


def forms_offered(plugged_in: Sequence[Rule]) -> list[Rule]:
    """The rules that write a node in another way: all lowerings, and those that keep its op."""
    return [*plugged_in, curve_after_floor, *rules_in(lowering_topics(approximate=True))]


@dataclass(frozen=True)
class Reform(Pass):
    """Apply the lowering of this name once to each of these nodes."""

    is_atomic = False
    lowering: str
    nodes: Collection[str] = field(repr=False)
    avoid: Collection[str] = ()
    """The op types that tidying up must not bring back."""

    def run_with(self, model: ir.Model, context: Context) -> bool:
        offered = forms_offered(context.lowerings)
        if (rule := next((each for each in offered if each.name == self.lowering), None)) is None:
            raise InputError(f"there is no lowering '{self.lowering}'")
        if changed := _apply_once(rule, [node for node in model.graph if node.name in self.nodes], model, context):
            apply_rules(model, [reshape_past_high_rank], context)
            simplify_again(model, context, self.avoid)
        return changed


@dataclass(frozen=True)
class Correct(Pass):
    """Apply each of a backend's corrections once to each node that it takes. Any other would be wrong with them."""

    is_atomic = False
    rules: Sequence[Rule] = field(repr=False)

    def run_with(self, model: ir.Model, context: Context) -> bool:
        changed = False
        for rule in self.rules:
            view = OnnxView(model)
            target = context.target.bind(view)
            taken = [op.node for op in view.ops if op.type in rule.roots and target.lane_for([op]) != FALLBACK]
            changed |= _apply_once(rule, taken, model, context)
        return changed


def _apply_once(rule: Rule, nodes: Sequence[ir.Node], model: ir.Model, context: Context) -> bool:
    if not nodes:
        return False
    driver = Driver(model.graph, facts_about(model), context)
    return sum(driver.attempt(rule, node) for node in nodes if node.graph is not None) > 0


class UntieWeights(Pass):
    """Give each op type its own copy of a weight, since a compiler lays a weight out for the first op that reads it."""

    def run(self, model: ir.Model) -> bool:
        editor, changed = Editor(model), False
        copies: dict[ir.Value, dict[str, ir.Value]] = {}
        for node in editor.nodes:
            weight = node.inputs[1] if is_standard(node, *_LAY_OUT_WEIGHTS) else None
            if weight is None or (tensor := editor.facts.tensor(weight)) is None:
                continue
            own = copies.setdefault(weight, {op_name(node): weight})
            if op_name(node) not in own:
                own[op_name(node)] = editor.store(editor.op.constant(weights.private(tensor)), str(weight.name))
                changed = True
            editor.set_input(node, 1, own[op_name(node)])
        return changed
