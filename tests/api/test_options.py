"""Each option is declared once. The functions, their help and the commands follow from that."""

import dataclasses
import inspect
import pydoc
import re
from pathlib import Path

import numpy as np
import pytest

import passwright as pw
from passwright.api import jobs, options
from support import command, normal, saved

JOBS = [
    (pw.optimize, options.OptimizeOptions),
    (pw.compile, options.CompileOptions),
    (pw.diagnose, options.DiagnoseOptions),
    (pw.partition, options.PartitionOptions),
]


@pytest.mark.parametrize(("function", "declared"), JOBS, ids=lambda each: each.__name__)
def test_help_and_the_command_show_every_option(function, declared, capsys):
    shown, usage = pydoc.render_doc(function), command(capsys, function.__name__, "--help").out
    for field in dataclasses.fields(declared):
        assert field.name in inspect.signature(function).parameters
        assert f"`{field.name}`: {field.metadata['meaning']}" in shown
        assert set(re.findall(r"--[-\w]+", field.metadata["flag"] or "")) <= set(re.findall(r"--[-\w]+", usage))


@pytest.mark.parametrize(("function", "declared"), [(pw.Runner, options.Demands), (pw.verify, options.Options)])
def test_functions_with_signatures_of_their_own_have_the_declared_defaults(function, declared):
    parameters = inspect.signature(function).parameters
    shared = [field for field in dataclasses.fields(declared) if field.name in parameters]
    assert len(shared) >= 5
    assert [parameters[field.name].default for field in shared] == [field.default for field in shared]


def test_a_misspelt_keyword_is_named():
    with pytest.raises(TypeError, match="fix_shape"):
        pw.compile("model.onnx", "nnapi", fix_shape={})


def test_the_architecture_page_lists_every_phase():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert all(f"`{phase.__name__}`" in page for phase in (*jobs.OPTIMIZE, *jobs.COMPILE, *jobs.DIAGNOSE))


def test_diagnose_takes_the_edits(tmp_path, capsys):
    model = saved(tmp_path / "in.onnx", "(float[N,4] x) => (y) { e = Exp(x) y = Mul(e, e) }")
    np.savez(feed := tmp_path / "feed.npz", x=normal(3, 4))
    (table := tmp_path / "npu.toml").write_text('ops = "*"\ndtypes = ["float16"]\nstatic_shapes = true')
    errors = [
        command(capsys, "diagnose", model, "-b", table, "--inputs", feed, *edit, "--json").json["error"]
        for edit in (["--dynamic", "x=M,4"], ["--dim", "N=3"])
    ]
    assert errors[0] == 0 < errors[1]
