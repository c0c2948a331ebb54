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


def test_the_library_that_defines_the_result_is_imported(tmp_path):
    pw.save(real_model("resnet"), tmp_path / "model.pt2")
    code = "import sys, passwright; print(passwright.load(sys.argv[1]).call_spec.out_spec.type.__module__)"
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt2"], capture_output=True, text=True)
    assert done.stdout == "transformers.modeling_outputs\n", done.stderr


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.pt2"
    path.write_text("old")
    unsavable = export(lambda x: x.sin(), torch.ones(2))
    next(node for node in unsavable.graph.nodes if node.name == "sin").target = lambda x: x
    for model in (torch.fx.symbolic_trace(lambda x: x + 1), unsavable):
        with pytest.raises(pw.InputError, match="cannot write"):
            pw.save(model, path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
