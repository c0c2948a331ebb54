from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx
import passwright as pw
from passwright.instruments import Audit, Checks
from passwright.onnx.rewriting.patterns import rule
from passwright.testing import assert_rewrites, assert_unchanged, parse_model
from support import NNAPI_OPS, as_proto, assert_same_results, normal, op_types, run

TRAPS = sorted(Path(__file__).parent.glob("traps/*/*.onnxtxt"))


@pytest.mark.parametrize("file", TRAPS, ids=lambda file: file.stem)
def test_trap(file):
    original = onnx.parser.parse_model(file.read_text())
    result = pw.optimize(original, instruments=[Checks(), Audit()])
    assert result.verification
    onnx.checker.check_model(result.model)
    assert (result.model.graph.input, result.model.graph.output) == (original.graph.input, original.graph.output)
    assert result.model.ByteSize() < original.ByteSize() + 2048
    again = pw.optimize(result.model, verify=False)
    assert (again.changed, again.model) == (False, result.model)


@pytest.mark.parametrize("file", TRAPS, ids=lambda file: file.stem)
def test_trap_fused_whole(file):
    original = onnx.parser.parse_model(file.read_text())
    fused = pw.fuse(original, pw.partition(original, pw.predicate(lambda node: True)))
    onnx.checker.check_model(fused)
    assert pw.verify(original, fused)


@st.composite
def layout_chains(draw):
    """Random moves of a tensor with two dynamic dimensions, with targets computed as exporters compute them."""
    axes, lines = [["B"], ["S"], [2, 3], [], [4]], ["s = Shape(v0) B = Shape<end=1>(v0) S = Gather(s, one)"]

    def size(number, at, factors):
        lines.append(
            f"d{number}_{at}_0 = Constant<value_ints=[{int(np.prod([f for f in factors if isinstance(f, int)]))}]>()"
        )
        symbols = [factor for factor in factors if isinstance(factor, str)]
        lines.extend(f"d{number}_{at}_{k + 1} = Mul(d{number}_{at}_{k}, {name})" for k, name in enumerate(symbols))
        return f"d{number}_{at}_{len(symbols)}"

    count = draw(st.integers(1, 6))
    for number in range(count):
        kind, step = draw(st.sampled_from(["Reshape", "Reshape", "Transpose", "Transpose", "Sin"])), ""
        if kind == "Transpose":
            perm = draw(st.permutations(range(len(axes))))
            axes, step = [axes[at] for at in perm], f"Transpose<perm={perm}>(v{number})"
        elif kind == "Reshape":
            flat = [factor for axis in axes for factor in axis]
            flat = draw(st.permutations(flat)) if draw(st.integers(0, 4)) == 0 else flat
            cuts = sorted(draw(st.lists(st.integers(0, len(flat)), max_size=4)))
            axes = [flat[start:end] for start, end in zip([0, *cuts], [*cuts, len(flat)])]
            sizes = [size(number, at, axis) for at, axis in enumerate(axes)]
            lines.append(f"t{number} = Concat<axis=0>({', '.join(sizes)})")
            step = f"Reshape<allowzero=1>(v{number}, t{number})"
        lines.append(f"v{number + 1} = {step or f'Sin(v{number})'}")
    return parse_model(f"(float[b,n,6,1,4] v0) => (v{count}) <int64[1] one = {{1}}> {{ {' '.join(lines)} }}")


@settings(max_examples=200)
@given(layout_chains())
def test_layout_chains_keep_every_element_in_place_at_every_size(model):
    optimised = pw.optimize(model, verify=False).model
    assert len(op_types(optimised)) <= len(op_types(model))
    for batch, length in ((1, 1), (2, 3), (5, 2), (0, 2), (3, 0)):
        assert_same_results(model, optimised, {"v0": normal(batch, length, 6, 1, 4)})


def test_rules_reach_into_bodies_and_functions():
    @rule("Neg")
    def neg_by_mul(node, op):
        return op.Mul(node.inputs[0], op.constant(np.float32(-1)))

    model = parse_model("""<ir_version: 9, opset_import: ["" : 18, "local" : 1]>
        g (float[2,3] x, bool c, int64 n) => (float[2,3] a, float[2,3] b, float[2,3] s, float[2,3] f) {
        a = If(c) <then_branch = t () => (float[2,3] p) { p = Neg(x) },
                   else_branch = e () => (float[2,3] q) { q = Abs(x) }>
        b = Loop(n, "", x) <body = l (int64 i, bool go, float[2,3] v) => (bool on, float[2,3] w) {
            on = Identity(go) w = Neg(v) }>
        s = Scan<num_scan_inputs=1, body = r (float[3] row) => (float[3] out) { out = Neg(row) }>(x)
        f = local.F(x) }
        <domain: "local", opset_import: ["" : 18]> F (v) => (w) { w = Neg(v) }""")
    result = pw.optimize(model, passes=[neg_by_mul], instruments=[Checks()])
    assert [step.node for step in result.trace if step.node] == ["p", "w", "out", "w"]
    assert result.verification


def test_a_rewrite_revisits_only_what_it_touched():
    calls = []

    @rule("Relu")
    def relu_of_relu(node, op):
        calls.append(node)
        inner = node.inputs[0].producer()
        return inner.outputs[0] if inner and inner.op_type == "Relu" else None

    body = " ".join(f"v{at + 1} = Relu(v{at})" for at in range(300))
    result = pw.Pipeline([relu_of_relu])(parse_model(f"(float[2] v0) => (v300) {{ {body} }}"))
    assert (op_types(result.model), len(calls)) == (["Relu"], 300)


def test_names_and_metadata_survive():
    model = parse_model("""(float[batch,2,4] x) => (float[batch,2,wide] y)
        <float[2,2,1] w = {1, 2, 3, 4}, float[2] g = {1, 2}, float[rows,2,4] n> {
        [conv] c = Conv(x, w) [norm] n = BatchNormalization(c, g, g, g, g) [relu] r = Relu(n) y = Identity(r) }""")
    model.metadata_props["licence"] = model.graph.doc_string = model.graph[0].metadata_props["namespace"] = "kept"
    optimised = pw.optimize(model).model
    conv, relu = optimised.graph
    assert (conv.name, conv.outputs[0].name, conv.outputs[0].shape) == ("conv", "n", ["rows", 2, 4])
    assert (relu.name, relu.outputs[0].name, relu.outputs[0].shape) == ("relu", "y", ["batch", 2, "wide"])
    assert (
        optimised.metadata_props["licence"] == optimised.graph.doc_string == conv.metadata_props["namespace"] == "kept"
    )


def test_a_stale_annotation_is_corrected():
    model = parse_model("(float[N,3] x) => (y) <float[2,3] r> { r = Relu(x) y = Neg(r) }")
    assert pw.optimize(model).model.graph[0].outputs[0].shape == ["N", 3]


def test_unknown_ops_pass_through_and_are_never_merged():
    model = parse_model("""<ir_version: 9, opset_import: ["" : 18, "vendor" : 1]> g (float[3] x) => (float[3] y) {
        i = Identity(x) a = vendor.Draw<k=1>(i) b = vendor.Draw<k=1>(i) y = Add(a, b) }""")
    result = pw.optimize(model)
    assert (op_types(result.model), result.verification.outcome) == (["Draw", "Draw", "Add"], "inconclusive")


def test_equal_weights_are_stored_once():
    model = parse_model(
        "(float[64,64] x) => (y) <float a = {0}, float b = {0}, float c = {0}>"
        "{ p = Mul(x, a) q = Sub(p, b) y = Div(q, c) }"
    )
    same, near = normal(64, 64), normal(64, 64)
    near[-1, -1] += 1
    for value, array in zip(model.graph.initializers.values(), (same, same.copy(), near)):
        value.const_value, value.shape = ir.tensor(array), ir.Shape(array.shape)
    assert list(pw.optimize(model).model.graph.initializers) == ["a", "c"]


def test_a_model_that_quantises_activations_gets_exact_rewrites_only():
    text = """(float[2,2,2] x) => (y) <float[2,2] w = {{1, 2, 3, 4}}, float k = {{{}}}, float s = {{0.1}}> {{
        m = MatMul(x, w) d = Div(m, k) n = MatMul(d, x) y = QuantizeLinear(n, s) }}"""
    assert_unchanged("default", text.format(3))
    assert_rewrites("default", text.format(4), ["MatMul", "MatMul", "QuantizeLinear"])


@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_every_opset(opset):
    model = parse_model(
        """(float[N,2,3] x) => (y) <float[3,3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}, float k = {2}, int64[2] s = {-1, 3}> {
        a = Reshape(x, s) t = Transpose(w) m = MatMul(a, t) d = Div(m, k) n = Neg(d) e = Add(a, n) y = Softmax(e) }""",
        opset=opset,
    )
    result = pw.optimize(model, backend=pw.ops("Reshape", "MatMul", "Mul", "Add", "Softmax"), instruments=[Checks()])
    assert op_types(result.model) == ["Reshape", "MatMul", "Add", "Softmax"]
    assert result.verification or "can't load the original" in result.verification.reason


def test_before_ir_version_4_weights_are_constants_although_listed_as_inputs():
    model = parse_model("""<ir_version: 3, opset_import: ["" : 8]>
        g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { n = Neg(w) y = Mul(x, n) }""")
    for result in (pw.optimize(model).model, pw.fuse(model, pw.partition(model, NNAPI_OPS))):
        onnx.checker.check_model(as_proto(result))
        assert [value.name for value in result.graph.inputs] == ["x"]
        assert run(result, {"x": np.ones(2, np.float32)})[0].tolist() == [-1, -2]


def test_upgrading_the_opset_opens_fusions():
    model = parse_model(
        """(float[N,512] x) => (y) <float two = {2}, float eps = {0.01}, float g = {0}> {
        [mean] m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, eps)
        s = Sqrt(e) n = Div(d, s) h = Mul(n, g) [last] y = Tanh(h) }""",
        opset=11,
    )
    gain = model.graph.initializers["g"]
    gain.const_value, gain.shape = ir.tensor(normal(512)), ir.Shape([512])
    model.graph[-1].metadata_props["note"] = "kept"
    result = pw.optimize(model, opset=18)
    assert (op_types(result.model), result.model.opset_imports[""]) == (["LayerNormalization", "Tanh"], 18)
    assert (result.model.graph[-1].name, result.model.graph[-1].metadata_props) == ("last", {"note": "kept"})
    assert [value.name for value in result.model.graph.inputs] == ["x"]
    assert result.verification
    with pytest.raises(pw.PassError, match="must be from 11"):
        pw.optimize(model, opset=9)


def test_defaulted_inputs_stay_unless_frozen():
    names = [f"w{at}" for at in range(8)]
    declared = ", ".join(f"float {name} = {{1}}" for name in names)
    model = parse_model(f"(float[2] x, {declared}) => (y) {{ s = Sum({', '.join(names)}) y = Mul(x, s) }}")
    kept, frozen = pw.optimize(model), pw.optimize(model, freeze_inputs=True)
    assert (len(kept.model.graph.inputs), op_types(kept.model), len(kept.notes)) == (9, ["Sum", "Mul"], 1)
    assert (len(frozen.model.graph.inputs), op_types(frozen.model), frozen.notes) == (1, ["Mul"], [])


def test_fixing_shapes_and_keeping_outputs():
    model = parse_model("""(float[N,3] x, float[N,3] v, float[2] other) => (float[N,3] y, float[2] z) {
        s = Shape(v) c = ConstantOfShape<value=float[1] {2}>(s) m = Mul(x, c) y = Add(m, v) z = Neg(other) }""")
    result = pw.optimize(model, fix_shapes={"x": [4, 3]}, outputs=["y", "m"])
    assert op_types(result.model) == ["Mul", "Add"]
    graph = result.model.graph
    assert [(value.name, value.shape) for value in (*graph.inputs, *graph.outputs)] == [
        (name, [4, 3]) for name in "xvym"
    ]
    for wrong, message in (({"fix_shapes": {"x": [4]}}, "does not fit"), ({"outputs": ["zz"]}, "did you mean 'z'")):
        with pytest.raises(pw.PassError, match=message):
            pw.optimize(model, **wrong)


@pytest.mark.parametrize(
    ("declared", "node"),
    [
        ("float[1,1,5]", 'AveragePool<kernel_shape=[2], dilations=[3], auto_pad="SAME_UPPER">(x)'),
        ("float[1,1,2]", "MaxPool<kernel_shape=[1], strides=[2], ceil_mode=1>(x)"),
        ("float[B,S,D]", "Attention<q_num_heads=1, kv_num_heads=1>(x, x, x)"),
        ("float[1,1,10]", 'Resize(x, "", scales)'),
        ("float[3,1]", 'Einsum<equation="ij,jk->ijk">(x, column)'),
        ("float[4]", "Slice(x, two, far, zero, back)"),
    ],
)
def test_no_shape_is_folded_on_which_onnx_and_onnxruntime_differ(declared, node):
    constants = """float[3] scales = {1, 1, 0.7}, float[2,1] column = {1, 2},
        int64[1] two = {2}, int64[1] far = {2147483647}, int64[1] zero = {0}, int64[1] back = {-1}"""
    text = f"({declared} x) => (y) <{constants}> {{ a = {node} y = Shape(a) }}"
    assert pw.optimize(parse_model(text, opset=23 if "Att" in node else 19)).verification


def test_a_redirected_read_is_not_caught_by_a_name_in_a_subgraph():
    model = parse_model("""(float[2] x, int64 n) => (y) { kept = Identity(x) first = Neg(x)
        y = Loop(n, "", first) <body = l (int64 i, bool go, float[2] x) => (bool on, float[2] w) {
            on = Identity(go) w = Add(x, kept) }> }""")
    result = pw.optimize(model, verify=False)
    assert op_types(result.model) == ["Neg", "Loop"]
    assert_same_results(model, result.model, {"x": normal(2), "n": np.array(3)})


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (8, "(float[2,3] x) => (y) { y = Shape(x) }"),
        (
            13,
            "(float[2] x) => (seq(float[2]) y, seq(float[2]) z) { y = SequenceConstruct(x) z = SequenceConstruct(x) }",
        ),
    ],
)
def test_no_output_is_made_in_a_way_that_the_opset_lacks(opset, text):
    result = pw.optimize(parse_model(text, opset=opset))
    onnx.checker.check_model(as_proto(result.model), full_check=True)
    assert result.verification


def test_an_upgrade_that_would_change_what_group_normalization_means_is_refused():
    model = parse_model(
        "(float[1,4,2] x, float[2] g) => (float[1,4,2] y) { y = GroupNormalization<num_groups=2>(x, g, g) }"
    )
    with pytest.raises(pw.PassError, match="GroupNormalization"):
        pw.optimize(model, opset=21)


def test_a_division_that_would_trap_is_not_folded():
    model = """(int64[1] x) => (y) <int64[1] low = {-9223372036854775808}, int64[1] k = {-1}> {
        d = Div(low, k) y = Add(x, d) }"""
    assert_unchanged("default", model)


@pytest.mark.parametrize(
    ("target", "later"),
    [("k, rest", {"z": (0,)}), ("k, m", {"z": (0,)}), ("m, rest", {"x": (4, 0)})],
)
def test_a_computed_reshape_target_of_zero_still_copies_a_size(target, later):
    model = parse_model(f"""(float[N,M] x, float[K] z) => (s) <int64[1] rest = {{-1}}> {{
        k = Shape(z) m = Shape<start=1>(x) t = Concat<axis=0>({target}) y = Reshape(x, t) s = Shape(y) }}""")
    seen = {"x": normal(4, 3), "z": normal(4)}
    made = pw.optimize(model, inputs=seen).model
    assert_same_results(model, made, seen, seen | {name: normal(*shape) for name, shape in later.items()})
