import io
import json
import os
import subprocess
import sys
import zipfile

import pytest
import torch

import passwright as pw
from fx.programs import export, real_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("archives") / "a modèl.pt2"
    pw.save(export(torch.nn.Linear(2, 2), torch.ones(1, 2)), path)
    return path


def test_a_path_gives_an_exported_program(saved):
    assert isinstance(pw.load(saved), torch.export.ExportedProgram)
    assert pw.verify(saved, pw.optimize(saved).model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (lambda whole: b"", "empty"),
        (lambda whole: whole[: len(whole) // 2], "truncated"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_bad_file_is_named(saved, tmp_path, content, cause):
    path = tmp_path / "bad.pt2"
    if content:
        path.write_bytes(content(saved.read_bytes()))
    with pytest.raises(pw.InputError, match=cause):
        pw.load(path)


def test_another_kind_of_archive_is_refused_quietly(tmp_path, capfd):
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt2")
    with zipfile.ZipFile(tmp_path / "other.pt2", "w") as archive:
        archive.writestr("note.txt", "hello")
    for name in ("weights.pt2", "other.pt2"):
        with pytest.raises(pw.InputError, match="as an exported program"):
            pw.load(tmp_path / name)
    assert capfd.readouterr().err == ""


def test_the_library_that_defines_the_result_is_imported_only_on_trust(tmp_path):
    pw.save(real_model("resnet"), tmp_path / "model.pt2")
    code = """import sys, passwright as pw
pw.optimize("model.pt2", output="out.pt2")
print("transformers" in sys.modules, pw.load("out.pt2", trust=True).call_spec.out_spec.type.__module__)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout == "False transformers.modeling_outputs\n", done.stderr


def altered(source, target, part, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if part in name else old.read(name))
    return target


def test_a_pickle_runs_only_on_trust(saved, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    torch.save(((), {"marker": Marker()}), pickled := io.BytesIO())
    path = altered(saved, tmp_path / "m.pt2", "sample_inputs", lambda _: pickled.getvalue())
    with pytest.raises(pw.InputError, match=r"a pickle of .*mkdir.*--trust"):
        pw.load(path)
    assert not (tmp_path / "marker").exists()
    pw.load(path, trust=True)
    assert (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"torch.ops.aten.sin.default", b"torch.os.getcwd"),
        (b"torch.ops.aten.sin.default", b"torch.ops.aten.from_file.default"),
        (b"Symbol(", b"__import__('this') and Symbol("),
        (b'"guards_code": [', b'"guards_code": ["print(1)"'),
        (b'"name": "x"', b'"name": "x=print(1)"'),
        (
            b'\\"context\\": \\"[]\\"',
            json.dumps(json.dumps({"context": '{"__enum__": 1, "fqn": "this:s"}'})[1:-1])[1:-1].encode(),
        ),
    ],
)
def test_a_program_that_names_code_is_refused(old, new, tmp_path):
    module = type("Wave", (torch.nn.Module,), {"forward": lambda self, x: x.sin()})()
    program = torch.export.export(module, (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim("n")},))
    pw.save(program, plain := tmp_path / "plain.pt2")
    pw.load(plain)
    with pytest.raises(pw.InputError, match="could run code"):
        pw.load(altered(plain, tmp_path / "m.pt2", "models/", lambda data: data.replace(old, new)))


def test_extra_files_and_permissions_are_kept(saved, tmp_path):
    torch.export.save(pw.load(saved), path := tmp_path / "m.pt2", extra_files={"labels.json": "[1]"})
    path.chmod(0o600)
    pw.compile(path, pw.ops("linear"), output=tmp_path / "out.pt2")
    torch.export.load(tmp_path / "out.pt2", extra_files=(found := {"labels.json": ""}))
    assert (found, (tmp_path / "out.pt2").stat().st_mode & 0o777) == ({"labels.json": "[1]"}, 0o600)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.pt2"
    path.write_text("old")
    unsavable = export(lambda x: x.sin(), torch.ones(2))
    next(node for node in unsavable.graph.nodes if node.name == "sin").target = lambda x: x
    for model in (torch.fx.symbolic_trace(lambda x: x + 1), unsavable):
        with pytest.raises(pw.InputError, match="cannot write"):
            pw.save(model, path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
