"""What a release offered still works, and the files beside this one, which it wrote, still open."""

import importlib
import inspect
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import passwright as pw
from decoders.tiny_decoders import TOKENS, logits_by_hand, multi_head
from support import assert_same_results, command, run

HERE = Path(__file__).parent
SURFACE = [line for file in sorted(HERE.glob("surface-*.txt")) for line in file.read_text().splitlines()]


@pytest.fixture
def feed(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE, tmp_path / "stored"))
    return dict(np.load("feed.npz"))


def test_every_name_and_argument_is_still_there_or_has_its_upgrade_step():
    gone = set()
    for line in (line.strip() for line in SURFACE if not line.startswith("$")):
        path, _, arguments = line.partition("(")
        module, _, name = path.rpartition(".")
        if module:
            owner = member = getattr(importlib.import_module(module), name)
        elif any(name in inspect.get_annotations(each) for each in owner.__mro__):
            continue
        elif not hasattr(owner, name):
            gone.add(name)
            continue
        else:
            member = getattr(owner, name)
        if arguments:
            now = list(inspect.signature(member).parameters)
            gone |= set(re.findall(r"(?:^|, )(\w+)", arguments)) - set(now)
            by_position = re.findall(r"(?:^|, )(\w+)", arguments.partition("*")[0])
            assert [each for each in now if each in by_position] == [each for each in by_position if each in now], line
    assert gone <= set(re.findall(r"\w+", (HERE.parents[1] / "CHANGELOG.md").read_text()))


@pytest.mark.parametrize("line", [line for line in SURFACE if line.startswith("$")], ids=lambda line: line.split()[2])
def test_every_flag_is_still_there(line, capsys):
    _, _, name, *flags = line.split()
    assert set(flags) <= set(re.findall(r"-[-\w]+", command(capsys, name, "--help").out))


def test_a_table_and_a_plan(feed, capsys):
    for source in (["-b", "npu.toml"], ["--plan", "plan.json"]):
        assert (
            len(command(capsys, "partition", "model.onnx", *source, "-o", "out.onnx", "--json").json["partitions"]) == 2
        )
        assert_same_results("model.onnx", "out.onnx", feed)


def test_a_pipeline(feed, capsys):
    printed = command(capsys, "optimize", "model.onnx", "-o", "out.onnx", "--passes", "@pipeline.txt", "--json")
    assert printed.json["nodes"]["after"] == 4


def test_reproducers(feed, capsys):
    assert command(capsys, "replay", "reproducer", "--plugin", "wrong.py").status == 1
    assert (
        command(capsys, "run", "fault/model.onnx", "--inputs", "fault/inputs.npz", "-o", "out.npz", "--recheck").status
        == 0
    )


@pytest.mark.parametrize("file", ["fused.onnx", "stages/manifest.json"])
def test_fused_and_split_models(file, feed, capsys):
    assert command(capsys, "run", file, "--inputs", "feed.npz", "-o", "out.npz").status == 0
    np.testing.assert_allclose(np.load("out.npz")["y"], run("model.onnx", feed)[0], atol=1e-6)


def test_a_recipe(feed, capsys):
    printed = command(
        capsys, "optimize", "layers.onnxtxt", "--recipe", "recipe.json", "--range", "x=-1,1", "-o", "out.onnx", "--json"
    )
    assert 1e-4 < printed.json["accuracy"]["error"] < printed.json["accuracy"]["max_error"] == 0.03


def test_a_decoder_with_a_static_cache(feed):
    sequence = pw.Runner("static.onnx").sequence()
    logits = np.concatenate([sequence({"ids": TOKENS[:1, at : at + 1]})["logits"] for at in range(4)], 1)
    np.testing.assert_allclose(logits, logits_by_hand(multi_head(), TOKENS[:1, :4]), atol=1e-4)
