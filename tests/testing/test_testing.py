import pytest

from passwright.onnx.rewriting.patterns import rule
from passwright.testing import assert_rewrites, assert_unchanged, fuzz


def producer(value, op_type):
    node = value.producer()
    return node if node and node.op_type == op_type else None


@rule("Relu")
def relu_of_relu(node, op):
    return node.inputs[0] if producer(node.inputs[0], "Relu") else None


@rule("Mul")
def forgets_broadcast(node, op):
    return node.inputs[0] if (op.array(node.inputs[1]) == 1).all() else None


@rule("Sub")
def forgets_nan(node, op):
    return op.ConstantOfShape(op.Shape(node.inputs[0])) if node.inputs[0] is node.inputs[1] else None


@rule("Softmax")
def forgets_attribute(node, op):
    return op.Exp(op.LogSoftmax(node.inputs[0]))


@rule("Div")
def forgets_dtype(node, op):
    return op.Mul(node.inputs[0], op.constant(1 / op.array(node.inputs[1]).astype(float), op.dtype(node.inputs[0])))


@rule("Mul")
def forgets_opset(node, op):
    gate = producer(node.inputs[1], "HardSigmoid")
    right = (
        gate
        and gate.inputs[0] is node.inputs[0]
        and len(gate.attributes) == 1
        and gate.attributes["alpha"].value < 0.17
    )
    return op.HardSwish(node.inputs[0]) if right and op.dtype(node.inputs[0]).name == "FLOAT" else None


@rule("Neg")
def forgets_second_user(node, op):
    if inner := producer(node.inputs[0], "Sub"):
        for position, value in enumerate(inner.inputs[::-1]):
            inner.replace_input_with(position, value)
        return node.inputs[0]
    return None


@pytest.mark.parametrize(
    ("wrong", "example"),
    [
        (forgets_broadcast, "(float[3] x) => (y) <float one = {1}> { y = Mul(x, one) }"),
        (forgets_broadcast, ()),
        (forgets_nan, "(float[3] x) => (y) { y = Sub(x, x) }"),
        (forgets_attribute, ()),
        (forgets_dtype, "(float[3] x) => (y) <float two = {2}> { y = Div(x, two) }"),
        (forgets_opset, "(float[3] x) => (y) { g = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, g) }"),
        (forgets_second_user, "(float[3] x, float[3] v) => (y) { s = Sub(x, v) y = Neg(s) }"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_fuzzer_finds_what_a_rule_forgets(wrong, example):
    with pytest.raises(AssertionError, match=f"'{wrong.name}' is wrong"):
        fuzz(wrong, example)


def test_the_fuzzer_passes_a_right_rule_and_is_seeded():
    assert fuzz(relu_of_relu, rounds=40, seed=1) == fuzz(relu_of_relu, rounds=40, seed=1) > 1


def test_a_rule_that_never_fires_is_not_passed():
    with pytest.raises(AssertionError, match="never fired"):
        fuzz(relu_of_relu, "(float[3] x) => (y) { y = Relu(x) }", rounds=5)


def test_before_and_after():
    before = "(float[3] x) => (y) { a = Relu(x) b = Relu(a) y = Neg(b) }"
    assert_rewrites(relu_of_relu, before, "(float[3] x) => (y) { other = Relu(x) y = Neg(other) }")
    with pytest.raises(AssertionError, match=r"\+%2 = Neg"):
        assert_rewrites(relu_of_relu, before, "(float[3] x) => (y) { a = Relu(x) y = Abs(a) }")
    with pytest.raises(AssertionError, match="relu_of_relu changed the model"):
        assert_unchanged(relu_of_relu, before)
