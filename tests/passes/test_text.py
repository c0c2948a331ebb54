import contextlib
from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passwright as pw
from support import command


@dataclass(frozen=True)
class Tunable(pw.Pass):
    count: int = 1
    ratio: float = 0.5
    label: str | None = None
    axes: tuple[int, ...] = ()
    mode: Literal["fast", "slow"] = "fast"

    def run(self, model):
        return False


def is_large(model):
    return False


def parse(text):
    return pw.Pipeline.parse(text, plugins=[Tunable, is_large])


LEAVES = st.builds(Tunable, st.integers(), st.floats(-9, 9), st.none() | st.text(), st.tuples(st.integers()))
PIPELINES = st.recursive(
    st.builds(pw.Pipeline, st.lists(LEAVES, max_size=2)),
    lambda inner: st.one_of(
        st.builds(pw.Pipeline, st.lists(inner | LEAVES, max_size=3), name=st.none() | st.text(min_size=1)),
        st.builds(pw.Repeat, st.lists(inner, max_size=2), times=st.integers(0, 9)),
        st.builds(pw.UntilStable, st.lists(inner, max_size=2), limit=st.integers(1, 200)),
        st.builds(pw.RepeatWhile, st.lists(inner, max_size=2), condition=st.just(is_large)),
    ),
    max_leaves=6,
)


@given(PIPELINES)
def test_text_parses_back(pipeline):
    again = parse(str(pipeline))
    assert str(again) == str(pipeline)
    assert list(again.leaf_passes()) == list(pipeline.leaf_passes())


def test_the_default_pipeline_parses_back():
    text = str(parse("default, fold_constants(max_growth=0)"))
    assert text.endswith("name='default'), fold_constants(max_growth=0)")
    assert str(parse(text)) == text


def test_text_as_people_type_it():
    assert (
        str(parse("  dead_code ,\r\n\r\n  tunable(ratio=2, axes=[1]),  # why\r\n"))
        == "dead_code, tunable(ratio=2.0, axes=(1,))"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dead_cod", "unknown pass 'dead_cod'; did you mean 'dead_code'"),
        ("dead-code", "did you mean 'dead_code'"),
        ("Dead_Code", "did you mean 'dead_code'"),
        ("dead_code inline", "commas"),
        ("tunable(cuont=2)", "no option 'cuont'; did you mean 'count'"),
        ("tunable(count='2')", "must be int"),
        ("tunable(count=True)", "must be int"),
        ("tunable(mode='quick')", "must be"),
        ("tunable(2)", "options by name"),
        ("tunable(count=print(1))", "is not a number"),
        ("repeat(dead_code)", "needs the option 'times'"),
        ("repeat(dead_code, times=-1)", "whole number"),
        ("upgrade_opset", "cannot make the pass"),
        ("pipeline(" * 70 + ")" * 70, "at most 64 deep"),
        ("pipeline(" * 5000 + ")" * 5000, "cannot read"),
        ("dead_code," * 20_000, "the limit is 100,000"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_text_names_the_cause(text, message):
    with pytest.raises(pw.InputError, match=message):
        parse(text)


WORDS = [
    *"(),=[]'\"#*-.:{}\n\0 1",
    "tunable",
    "repeat",
    "repeat_while",
    "until_stable",
    "times",
    "name",
    "condition",
    "é",
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS), max_size=14).map("".join))
def test_any_text_is_a_pipeline_or_a_clear_error(text):
    with contextlib.suppress(pw.InputError):
        assert isinstance(parse(text), pw.Pipeline)


def test_an_installed_package_adds_passes(tmp_path, monkeypatch, capsys):
    (tmp_path / "vendor_rules.py").write_text(
        "from passwright.onnx import rule\n@rule('Tanh')\ndef vendor_rule(node, op):\n    'Does the thing.'\n"
    )
    info = tmp_path / "vendor-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[passwright.passes]\nvendor = vendor_rules\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert str(pw.Pipeline.parse("vendor_rule")) == "vendor_rule"
    listed = {entry["name"]: entry for entry in command(capsys, "passes", "--json").json["passes"]}
    assert listed["vendor_rule"]["summary"] == "Does the thing."
    assert listed["fold_constants"]["options"]["max_growth"] == "8192"
