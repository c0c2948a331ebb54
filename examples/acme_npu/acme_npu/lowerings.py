"""Other ways to compute ops that the device lacks. passwright uses one only where it saves a partition."""

from passwright.onnx import lowering_rule


@lowering_rule("Softsign(x)", rounds=True)
def softsign_as_ratio(node, op, x):
    """Softsign(x) = x / (1 + |x|)."""
    return op.Div(x, op.Add(op.Abs(x), 1))
