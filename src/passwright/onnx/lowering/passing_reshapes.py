"""What the lowering search assumes of reshapes to and from a high rank."""

import onnx_ir as ir

from passwright.onnx.analysis.facts import Fact
from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.graph.operators import RESHAPES
from passwright.onnx.lowering.ranks import has_high_rank
from passwright.onnx.rewriting.builder import Builder
from passwright.planning.support import Combination, Verdict
from passwright.planning.view import Op


class PassingReshapes(Combination):
    """A backend as if it took such reshapes, since they cancel once the nodes between them are lowered."""

    def check(self, op: Op) -> Verdict:
        assert isinstance(op, OnnxOp)
        verdict, facts = self.parts[0].check(op), op.facts
        if verdict or op.type not in RESHAPES or not has_high_rank(op.node, facts):
            return verdict
        facts.assume(matrix := ir.Value(name="matrix"), Fact(facts[op.node.outputs[0]].dtype, (2, 2)))
        (builder := Builder(facts)).Reshape(matrix, builder.constant([4]))
        return self.parts[0].check(OnnxOp(builder.built[0], facts)) or verdict
