import contextlib
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passwright as pw
from passwright.testing import parse_model

MODEL = parse_model("""<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>
    g (float[N,2,4] x, float[2,1,1] free, int64[3] i) => (float[N,8] y, int64[3] j)
    <float[2,2,1] w = {1, 2, 3, 4}, int64[2] flat = {0, 8}> {
    [plain] a = Conv(x, w)  [grouped] b = Conv<group=2>(a, free)  [reshape] r = Reshape(b, flat)
    [gelu] y = com.microsoft.Gelu(r)  [whole] j = Neg(i) }""")


def refusals(backend):
    return {refusal.name: refusal.reason for refusal in pw.partition(MODEL, backend).fallback}


def table(tmp_path, content, name="npu.toml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return pw.table(tmp_path / name)


def test_rules_compose_and_give_reasons():
    rule = (
        (pw.ops("conv", "Neg") | pw.names("re*"))
        & ~pw.dtypes("int64")
        & pw.predicate(lambda n: len(n.attributes) == 0, "odd")
    )
    assert refusals(rule) == {
        "grouped": "odd",
        "reshape": "excluded because input 1 is int64",
        "gelu": "com.microsoft:Gelu is not listed and its name does not match re*",
        "whole": "excluded because input 0 is int64",
    }


@pytest.mark.parametrize("spelling", ["int64", "INT64", "long", np.int64, np.dtype("int64"), ir.DataType.INT64])
def test_a_dtype_in_any_spelling(spelling):
    assert refusals(~pw.dtypes(spelling)).keys() == {"reshape", "whole"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", {}),
        ('except = ["NEG"]', {"whole": "Neg is excepted"}),
        ('dtypes = ["float32"]', {"whole": "Neg: input 0 is int64, not float32"}),
        ("[op.Reshape]\nmax_rank = 2", {"reshape": "Reshape: input 0 has rank 3, above 2"}),
        ("[op.Neg]\nranks = [2, 4]", {"whole": "Neg: input 0 has rank 1, not 2 or 4"}),
        (
            "[op.Reshape]\nstatic_shapes = true",
            {"reshape": "Reshape: input 0 has a dynamic shape"},
        ),
        ("[op.Neg]\nopset = [7, 13]", {"whole": "Neg: opset 18 is outside 7 to 13"}),
        ("[op.conv]\nconstant_inputs = [1, 2]", {"grouped": "Conv: input 1 is not a constant"}),
        ("[op.Conv]\nattributes = {group = 1, strides = [[1]]}", {"grouped": "Conv: group is 2, not 1"}),
        ('dtypes = ["float"]\n[op.Neg]\ndtypes = ["int64"]', {}),
    ],
)
def test_constraints(tmp_path, keys, expected):
    assert refusals(table(tmp_path, f'ops = "*"\ndomains = ["com.microsoft"]\n{keys}')) == expected


def test_a_standard_name_does_not_stand_for_another_domain(tmp_path):
    assert "gelu" in refusals(table(tmp_path, 'ops = ["Gelu"]'))
    assert "gelu" in refusals(table(tmp_path, 'ops = "*"'))
    assert "gelu" not in refusals(table(tmp_path, 'ops = ["com.microsoft:Gelu"]'))


def test_quantise_nodes_stay_with_their_op(tmp_path):
    model = parse_model("""(uint8[4] x) => (y) <float s = {0.5}> { [in] d = DequantizeLinear(x, s) [erf] e = Erf(d)
        [out] q = QuantizeLinear(e, s) f = DequantizeLinear(q, s) r = Relu(f) y = QuantizeLinear(r, s) }""")
    plan = pw.partition(model, table(tmp_path, 'ops = "*"\nexcept = ["Erf"]\nkeep_qdq = true'))
    assert [refusal.name for refusal in plan.fallback] == ["in", "erf", "out"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("npu.toml", b'\xef\xbb\xbf\r\nName = "npu"\r\n\r\nOPS = ["CONV", " neg "]\r\n'),
        ("npu.TXT", b"\xef\xbb\xbf# ours\r\n\r\nconv\r\n  Neg  # too\r\n"),
        ("npu.csv", b'"Conv";Neg,\n'),
        (
            "npu.md",
            b"<!-- a | b -->\r\n\r\n|Operator|Note|\r\n|---|:-:|\r\n|ai.onnx:Conv|Only 2D.<br/>|\r\n| `Neg` ||\r\n",
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    backend = table(tmp_path, content, name)
    assert (backend.name, refusals(backend).keys()) == ("npu", {"reshape", "gelu"})


def test_the_tables_that_onnxruntime_ships():
    files = sorted(Path(onnxruntime.__file__).parent.glob("tools/mobile_helpers/*_ops.md"))
    assert files
    for file in files:
        assert {"plain", "reshape", "gelu"} & refusals(file).keys() == {"gelu"}


def test_built_in_tables():
    nnapi = refusals("nnapi")
    assert (nnapi["gelu"], nnapi["whole"]) == ("com.microsoft:Gelu is not listed", "Neg: input 0 is int64, not float32")
    assert (nnapi["plain"], nnapi["grouped"]) == ("Conv: input 0 has rank 3, not 4", "Conv: input 1 is not a constant")
    assert refusals("CoreML").keys() == {"gelu", "whole"}
    with pytest.raises(pw.InputError, match="did you mean 'nnapi'"):
        refusals("nnpai")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no 'ops'"),
        ("ops = [", "broken"),
        ('ops = "Conv"', "must be a list"),
        ("ops = [1]", "not an op name"),
        ('ops = ["Cnov"]', "'Cnov', which is no ONNX operator; did you mean 'Conv'"),
        ('ops = "*"\nexept = []', "unknown key 'exept'; did you mean 'except'"),
        ('ops = "*"\ndtypes = ["flaot32"]', "did you mean 'float32'"),
        ('ops = "*"\nopset = [13]', r"\[first, last\]"),
        ('ops = "*"\nversion = 2', "format version 2"),
        ('ops = "*"\nname = "a/b"', "a backend's name"),
        ('ops = ["Conv"]\n[op.Neg]\nmax_rank = 2', "does not list"),
        ('ops = "*"\n[op.Neg]\nmax_rank = "2"', "whole number"),
        ('ops = "*"\nx = ' + "[" * 5000, "broken"),
        (b"\xff\xfeo\0", "not UTF-8"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_broken_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(pw.InputError, match=message):
        refusals(table(tmp_path, content))


KEYS = [
    "name",
    "except",
    "domains",
    "together",
    "op",
    "op.Conv",
    "op.Conv.attributes.group",
    "dtypes",
    "ranks",
    "opset",
]
VALUES = [
    "1",
    "-1",
    "true",
    '""',
    '"Conv"',
    "[]",
    "[[]]",
    '["Conv"]',
    '[["Conv", "*"]]',
    "[1, 2]",
    "{}",
    "{a = 1}",
    "1979-05-27",
]


@settings(max_examples=300)
@given(
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=3),
    st.text("|-: \n`#Conv,\0"),
    st.sampled_from(["t.md", "t.txt"]),
)
def test_any_file_is_a_table_or_a_clear_error(tmp_path, keys, text, name):
    toml = "\n".join(['ops = "*"', *(f"{key} = {value}" for key, value in keys.items())])
    for content, file in ((toml, "t.toml"), (text, name)):
        with contextlib.suppress(pw.InputError):
            assert "gelu" in refusals(table(tmp_path, content, file))
