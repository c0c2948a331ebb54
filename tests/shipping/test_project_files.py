"""`build` makes each target of a project file."""

from pathlib import Path

import pytest

import passwright as pw
from shipping.shipped import classifier, rows
from support import command

PROJECT = """model = "in.onnx"
inputs = "samples"
max_error = 0.2

[targets.half]
precision = "float16"
output = "out/half.onnx"

[targets.small]
precision = "int8"
output = "out/small.onnx"
"""


@pytest.fixture
def project():
    Path("app").mkdir()
    classifier("app/in.onnx")
    rows("app/samples")
    (path := Path("app/passwright.toml")).write_bytes(b"\xef\xbb\xbf" + PROJECT.replace("\n", "\r\n").encode())
    return path


def test_only_what_is_out_of_date_is_built_again(project):
    def rebuilt(**options):
        return [each.name for each in pw.build(project, **options) if not each.was_up_to_date]

    assert (rebuilt(), rebuilt()) == (["half", "small"], [])
    Path("app/out/half.onnx").write_bytes(b"damaged")
    assert rebuilt() == ["half"]
    project.write_text(PROJECT + "max_error = 0.3\n")
    assert rebuilt() == ["small"]
    rows("app/samples", 17)
    assert (rebuilt(targets="half"), rebuilt(), rebuilt(targets="half", force=True)) == (["half"], ["small"], ["half"])


def test_a_miss_does_not_stop_the_others(project, capsys):
    project.write_text(PROJECT.replace('precision = "float16"', 'precision = "w8a8"\nmetric = "snr=90"'))
    printed = command(capsys, "build", project)
    assert [line.split()[:2] for line in printed.out.splitlines()[-2:]] == [["half", "FAIL"], ["small", "PASS"]]
    assert (printed.status, [each.name for each in Path("app/out").iterdir()]) == (1, ["small.onnx"])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("max_error", "max_eror", "unknown key 'max_eror'; did you mean 'max_error'"),
        ("0.2", '"2%"', "for 'max_error', expected a number"),
        ("small.onnx", "half.onnx", "given for two different files"),
        ('output = "out/half.onnx"', "", "'half' .* has no 'output'"),
        ("max_error = 0.2", "version = 2", "has version 2"),
        ("max_error = 0.2", "precompiled = true", "'precompiled' needs a 'backend'"),
    ],
)
def test_a_wrong_file_names_the_cause(project, old, new, cause):
    project.write_text(PROJECT.replace(old, new))
    with pytest.raises(pw.InputError, match=cause):
        pw.build(project)
