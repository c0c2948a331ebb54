"""Rules that users name in `--passes`."""

from passwright.onnx import rule


@rule("Mul(magnitude := Abs(x), magnitude) | Pow(Abs(x), 2)")
def fuse_square_of_abs(node, op, x):
    """|x|² = x * x."""
    return op.Mul(x, x)
