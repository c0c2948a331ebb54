"""Random ONNX graphs over matrices of one shape, for property tests."""

from hypothesis import strategies as st

from passwright.testing import parse_model

UNARY = ["Abs", "Neg", "Relu", "Sigmoid", "Tanh"]
BINARY = ["Add", "Max", "Mul", "Sub"]


@st.composite
def graphs(draw, most_nodes=8, unary=UNARY, binary=BINARY):
    """An entry of `unary` is an op type, or text with {0} for its input and {1} for its output."""
    values, lines, unread = ["x"], [], []
    for number in range(draw(st.integers(1, most_nodes))):
        op_type, made = draw(st.sampled_from(unary + binary)), f"v{number}"
        recent = st.sampled_from(values[-3:])
        read = [draw(recent), draw(recent | st.sampled_from([*values, "w", "k"]))][: 1 + (op_type in binary)]
        lines.append(
            op_type.format(*read, made) if "=" in op_type else f"[n{number}] {made} = {op_type}({', '.join(read)})"
        )
        unread = [value for value in unread if value not in read] + [made]
        values.append(made)
    outputs = ", ".join(f"float[N,4] {value}" for value in unread)
    return parse_model(
        f"(float[N,4] x) => ({outputs}) <float[4] w = {{1, -2, 0.5, 3}}, int64[1] last = {{-1}}, "
        "int64[4] order = {2, 3, 0, 0}, int64[2] twice = {1, 2}, int64[4] pads = {0, 1, 0, -1}, float two = {2}> "
        f"{{ k = Constant<value_float = 0.25>() {' '.join(lines)} }}"
    )
