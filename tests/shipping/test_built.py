"""A built model describes itself, and each command takes it as it is."""

import hashlib
import json
import platform
from pathlib import Path

import numpy as np
import pytest
from onnxruntime import quantization

import onnx
import passwright as pw
from fitting.npu import on_npu
from shipping.shipped import FLOATS, INTEGERS, classifier, rows, save_samples
from support import command, run


@pytest.fixture
def built():
    classifier()
    rows("samples")
    return pw.compile("in.onnx", INTEGERS, inputs="samples", max_error=0.2, output="out.onnx")


def described(path="out.onnx"):
    return json.loads(next(each.value for each in onnx.load(path).metadata_props if each.key == "passwright.build"))


def redescribed(**changes):
    model = onnx.load("out.onnx")
    next(each for each in model.metadata_props if each.key == "passwright.build").value = json.dumps(
        described() | changes
    )
    return model


def test_it_names_its_chip_budget_and_original_and_no_path(built, tmp_path):
    said = described()
    assert (said["backends"], said["promise"]["max_error"]) == ([INTEGERS], 0.2)
    assert said["original"] == f"sha256:{hashlib.sha256(Path('in.onnx').read_bytes()).hexdigest()}"
    assert said["versions"].keys() == {"passwright", "qnn"}
    assert not any(word in json.dumps(said) for word in ("/", "in.onnx", tmp_path.name))


def test_verify_gives_the_verdict_of_compile(built):
    again = pw.verify("in.onnx", "out.onnx", inputs="samples")
    assert (bool(again), again.outcome, again.verdict.verdict) == (True, "within_budget", built.outcome.verdict)
    assert (again.verdict.accuracy.error, again.verdict.accuracy.next_error) == (
        built.accuracy.error,
        built.accuracy.next_error,
    )
    assert len(again.verdict.plan.partitions) == 1


def test_verify_fails_another_original_a_tighter_budget_and_inputs_that_are_clipped(built, capsys):
    classifier("other.onnx", gain=1.5)
    rows("loud", gain=20)
    for words in (
        "other.onnx out.onnx --inputs samples",
        "in.onnx out.onnx --inputs loud",
        "in.onnx out.onnx --inputs samples --max-error 1e-6",
    ):
        printed = command(capsys, "verify", *words.split(), "--json")
        assert (printed.status, printed.json["verdict"]["kind"]) == (1, "over_budget")
        assert ("another file" in str(printed.json["notes"])) == words.startswith("other")
    assert "--inputs" in command(capsys, "verify", "in.onnx", "out.onnx").err


def test_verify_takes_another_quantisers_file_and_two_builds(built):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter(rows("wide", 64, gain=2))

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static("in.onnx", "theirs.onnx", Reader())
    assert not pw.verify("in.onnx", "theirs.onnx", inputs="samples", max_error=0.001)
    assert pw.verify("in.onnx", "theirs.onnx", inputs="samples", max_error=0.9).verdict.accuracy.error > 0.001
    pw.compile("in.onnx", FLOATS, inputs="samples", output="top.onnx")
    assert pw.verify("top.onnx", "out.onnx", inputs="samples")


def test_verify_makes_the_edits_of_the_build():
    classifier()
    save_samples("named", [{"row": each["x"]} for each in rows("samples")])
    pw.optimize("in.onnx", precision="float16", rename={"x": "row"}, inputs="named", output="out.onnx")
    assert pw.verify("in.onnx", "out.onnx", inputs="named").outcome == "within_budget"


def test_labels_give_both_models_scores(built, capsys):
    feeds = rows("new", 40, start=100)
    labels = [int(run("in.onnx", feed)[0].argmax()) for feed in feeds]
    labels[:4] = [(each + 1) % 4 for each in labels[:4]]
    Path("labels.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(str, labels)).encode())
    task = command(capsys, "verify", "in.onnx", "out.onnx", "--inputs", "new", "--labels", "labels.txt", "--json").json[
        "accuracy"
    ]["task"]
    assert (task["samples"], task["original"]["mean"]) == (40, 0.9)
    assert (task["original"]["low"], task["original"]["high"]) == pytest.approx((0.7695, 0.9604), abs=1e-4)
    assert task["other"]["mean"] == pytest.approx(0.9 + (task["better"] - task["worse"]) / 40)
    for label in set(labels):
        save_samples(f"classes/{label}", [feed for feed, own in zip(feeds, labels) if own == label])
    assert pw.verify("in.onnx", "out.onnx", inputs="classes").verdict.accuracy.task.original.mean == 0.9
    own = pw.verify(
        "in.onnx", "out.onnx", inputs="new", labels=labels, score=lambda outputs, label: outputs["y"][0, label]
    )
    assert own.verdict.accuracy.task.original.mean == pytest.approx(
        np.mean([run("in.onnx", f)[0][0, k] for f, k in zip(feeds, labels)])
    )
    with pytest.raises(pw.InputError, match="39 labels for 40 samples"):
        pw.verify("in.onnx", "out.onnx", inputs="new", labels=labels[1:])


def test_a_miss_on_logits_whose_choices_agree_names_top1(built):
    assert "--metric top1" in pw.verify("in.onnx", "out.onnx", inputs="samples", max_error=1e-6).verdict.next_step


@pytest.mark.parametrize("precompiled", [False, True])
def test_each_command_keeps_the_placement(capsys, precompiled):
    classifier()
    feed = rows("samples")[0]
    pw.compile("in.onnx", INTEGERS, inputs="samples", max_error=0.2, output="out.onnx", precompiled=precompiled)
    runner = pw.Runner("out.onnx")
    np.testing.assert_array_equal(runner(feed)["y"], on_npu("out.onnx", feed, 68)[0][0])
    assert (len(runner.plan.partitions), runner.faults) == (1, [])
    assert pw.verify("in.onnx", "out.onnx", inputs="samples")
    assert command(capsys, "diagnose", "out.onnx", "--inputs", "samples", "--max-error", "0.2").status == 0
    timed = command(capsys, "bench", "out.onnx", "--inputs", "samples/0.npz", "--runs", "1")
    assert "1 partition on qnn" in timed.out and "on an emulator" in timed.out


def test_a_description_names_no_library_and_lapses_when_the_graph_changes(built):
    with pytest.raises(pw.InputError, match="more than a name and a chip"):
        pw.Runner(redescribed(backends=["onnxruntime:X,library=evil.so"]))
    with pytest.raises(pw.InputError, match="format version 2"):
        pw.Runner(redescribed(version=2))
    assert pw.verify("in.onnx", redescribed(structure="another"), inputs="samples").outcome == "different"


def test_two_chips_are_refused_with_the_remedy():
    with pytest.raises(pw.InputError, match="passwright build"):
        pw.compile(classifier(), [INTEGERS, FLOATS], inputs=rows("samples"))


@pytest.mark.parametrize(("machine", "runs_on"), [("AMD64", "emulator"), ("x86_64", "emulator"), ("ARM64", "device")])
def test_only_an_arm_machine_is_a_device(monkeypatch, machine, runs_on):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert pw.backends.Qnn("SM8850").toolchain.runs_on == runs_on


def test_a_miss_keeps_a_recipe_that_holds_the_chip_and_the_edits(capsys):
    classifier()
    rows("samples")
    start = ["compile", "in.onnx", "--inputs", "samples", "-o", "out.onnx", "-b"]
    missed = command(capsys, *start, INTEGERS, "--rename", "y=scores", "--max-error", "1e-7", "--save-recipe", "r.json")
    assert (missed.status, Path("out.onnx").exists()) == (1, False) and "--recipe r.json" in missed.out
    assert command(capsys, *start, INTEGERS, "--recipe", "r.json", "--max-error", "0.2").status == 0
    assert onnx.load("out.onnx").graph.output[0].name == "scores"
    assert "another chip" in command(capsys, *start, "qnn:SM7675", "--recipe", "r.json").err
    assert "'rename' is given as" in command(capsys, *start, INTEGERS, "--recipe", "r.json", "--rename", "y=z").err
