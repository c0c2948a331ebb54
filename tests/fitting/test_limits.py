"""`compile` for tables that limit dtypes, ranks and shapes, or take only quantised ops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passwright as pw
from fitting.fitting_models import flat, rounded_error
from passwright.testing import parse_model
from support import assert_same_results, normal, op_types

LIMITS = 'ops = "*"\ndtypes = ["float16", "int32", "bool"]\nmax_rank = 4\nstatic_shapes = true\n'


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    def write(text):
        (path := tmp_path_factory.mktemp("table") / "npu.toml").write_text(text)
        return path

    return write


def left_out(result):
    return {each.op for each in result.plan.fallback}


WINDOWS = """(float[1,8,8,6] x) => (float[4,2,16,16] y) <int64[6] windows = {1,2,4,2,4,6},
    int64[5] packed = {4,16,3,2,1}, int64 first = {0}, int64 second = {1}> {
    r = Reshape(x, windows) w = Transpose<perm = [0,1,3,2,4,5]>(r) p = Reshape(w, packed)
    t = Transpose<perm = [2,0,3,1,4]>(p) q = Gather(t, first) k = Gather(t, second)
    kt = Transpose<perm = [0,1,3,2]>(k) s = MatMul(q, kt) y = Softmax(s) }"""


def test_window_attention_with_packed_queries_fits_rank_4_and_float16(table):
    result = pw.compile(model := parse_model(WINDOWS), table(LIMITS), ranges={"x": (-4, 4)})
    assert (len(result.plan.partitions), left_out(result)) == (1, {"Cast"})
    assert rounded_error(model, result.model, {"x": normal(1, 8, 8, 6)}) < 0.005


@settings(max_examples=15)
@given(st.permutations(range(6)))
def test_any_transpose_of_rank_6_fits_rank_4(table, perm):
    model = parse_model(f"""(float[144] x) => (y) <int64[6] high = {{2,3,2,2,3,2}}, int64[1] low = {{144}}> {{
        a = Relu(x) r = Reshape(a, high) t = Transpose<perm = {list(perm)}>(r) f = Reshape(t, low) y = Neg(f) }}""")
    result = pw.compile(model, table('ops = "*"\nmax_rank = 4'), require_all=True)
    assert_same_results(model, result.model, {"x": normal(144)})


LOOKUP = """(int64[4] ids) => (float[4] y) <float[6] w = {{1,2,3,4,5,6}}, int64 k = {{{k}}}, int64 six = {{6}}> {{
    a = Mul(ids, k) b = Mod(a, six) g = Gather(w, b) y = Relu(g) }}"""


def test_int32_says_which_range_of_the_inputs_it_rests_on(table):
    result = pw.compile(parse_model(LOOKUP.format(k=1000)), table(LIMITS), inputs={"ids": np.arange(4)})
    assert left_out(result) == {"Cast"}
    assert result.accuracy.ranges == {"ids": (0, 32767)}
    assert "Mul" in left_out(pw.compile(parse_model(LOOKUP.format(k=1000)), table(LIMITS), ranges={"ids": (0, 2**30)}))


def test_arithmetic_that_may_leave_int32_stays_in_int64(table):
    model, feed = parse_model(LOOKUP.format(k=2**40 + 1)), {"ids": np.arange(4)}
    result = pw.compile(model, table(LIMITS), inputs=feed)
    assert left_out(result) == {"Cast", "Mul", "Mod"}
    assert result.accuracy.error == 0


def test_a_partition_that_only_prepares_a_mask_goes_ahead_of_the_real_one(table):
    model = parse_model("""(int64[2] mask, float[64,64] x) => (y) {
        m = Cast<to = 1>(mask) n = Neg(m) e = Erf(n) s = ReduceSum(e) p = MatMul(x, x) y = Add(p, s) }""")
    result = pw.compile(model, table(LIMITS + 'except = ["Erf", "Tanh", "Sigmoid", "Exp"]'), ranges={"x": (-1, 1)})
    assert [[node.op_type for node in each.nodes] for each in result.plan.partitions] == [["ReduceSum", "Gemm"]]


def test_dimensions_keep_their_names_where_they_were_seen_to_differ(table):
    model = parse_model("(float[batch,?] x, float[batch,1] v) => (y) { y = Add(x, v) }")
    with pytest.raises(pw.CoverageError, match="set batch of x, axis 1 of x, batch of v with --dim"):
        pw.compile(model, table('ops = "*"\nstatic_shapes = true'))


def test_a_placeholder_is_no_name_for_a_dimension(table):
    model = parse_model("(float[dynamic,dynamic] x) => (y) { y = Relu(x) }")
    assert "set axis 0 of x, axis 1 of x with" in pw.partition(model, table(LIMITS)).explain()


def test_a_plan_names_the_dynamic_dimensions_and_the_flag_once(table):
    model = parse_model(
        "(float[batch,4] x, float[other] v) => (y, z) { r = Concat<axis = 0>(x, x) y = Relu(r) z = Neg(v) }"
    )
    text = pw.partition(model, table('ops = "*"\nstatic_shapes = true')).explain()
    assert (text.count("--dim"), "set batch of x, other of v with" in text) == (1, True)


def test_float32_can_be_demanded(table):
    with pytest.raises(pw.CoverageError, match=r"no node would run .* is float32"):
        pw.compile(parse_model(WINDOWS), table(LIMITS), precision="float32")


QUANTISED = """(float[2,4] x) => (y, z) <float s = {0.05}, uint8 zero = {128}> {
    q = QuantizeLinear(x, s, zero) d = DequantizeLinear(q, s, zero)
    a = Sigmoid(d) qa = QuantizeLinear(a, s, zero) y = DequantizeLinear(qa, s, zero)
    e = Erf(d) z = Sigmoid(e) }"""


def test_an_integer_backend_takes_an_op_only_with_its_own_q_and_dq(table):
    npu = table('ops = ["QuantizeLinear", "DequantizeLinear", "Sigmoid", "Erf"]\nquantised = true')
    result = pw.compile(model := parse_model(QUANTISED), npu)
    assert [node.op_type for each in result.plan.partitions for node in each.nodes].count("Sigmoid") == 1
    assert "not between DequantizeLinear and QuantizeLinear" in result.plan.fallback[-1].reason
    assert op_types(pw.optimize(flat(result.model)).model).count("DequantizeLinear") == 3
    assert_same_results(model, result.model, {"x": normal(2, 4)})


@pytest.mark.parametrize(("name", "left"), [("nnapi", "rank 5, above 4"), ("coreml", "int64")])
def test_the_built_in_tables_refuse_a_listed_op_beyond_their_limits(name, left):
    model = parse_model("(float[1,2,2,2,2] x, int64[2] n) => (y, z) { y = Relu(x) z = Add(n, n) }")
    assert left in pw.partition(model, name).fallback[0].reason


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("y = MatMul(m, w)", None),
        ("y = MatMul(b, b)", None),
        ("y = MatMul(m, m)", "input 1 is not a constant"),
        ("y = MatMul(b, w)", "differ in their batch dimensions"),
        ("y = Gemm<transB = 1>(m, m)", None),
        ("y = Gemm(m, m)", "transB is 0"),
        ("y, z = Split<axis = 0>(b, even)", None),
        ("y, z = Split<axis = 0>(b, odd)", "differ in shape"),
        ("y = Pad(m, more)", None),
        ("y = Pad(m, less)", "pads are negative"),
    ],
)
def test_nnapi_takes_what_its_provider_does(node, reason):
    model = parse_model(f"""(float[2,2] m, float[4,2,2] b) => (y) <float[2,2] w = {{1,2,3,4}}, int64[2] even = {{2,2}},
        int64[2] odd = {{1,3}}, int64[4] more = {{1,0,0,0}}, int64[4] less = {{-1,0,0,0}}> {{ {node} }}""")
    refused = [each.reason for each in pw.partition(model, "nnapi").fallback]
    assert reason in refused[0] if reason else not refused
