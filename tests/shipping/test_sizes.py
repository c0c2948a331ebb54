"""Several sizes on one file of weights, and padding."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx
import passwright as pw
from shipping.shipped import FLOATS, INTEGERS, save_samples, sentence, tagger, with_weights
from support import command, normal, run


def test_the_runner_pads_to_the_smallest_graph_that_fits(capsys):
    tagger()
    save_samples("samples", list(map(sentence, range(3, 14))))
    printed = command(capsys, "optimize", "in.onnx", "--inputs", "samples", "--dim", "L=4,12,8", "-o", "m.onnx")
    assert printed.status == 0 and "cut 1 sample to a length of 12" in printed.err
    assert sorted(each.name for each in Path().glob("m.*")) == ["m.L4.onnx", "m.L8.onnx", "m.onnx", "m.onnx.data"]
    assert pw.verify("in.onnx", "m.L4.onnx", inputs="samples").outcome == "equal"
    runner = pw.Runner("m.onnx")

    @settings(max_examples=12)
    @given(st.integers(1, 12))
    def any_length(length):
        for want, got in zip(run("in.onnx", sentence(length)), runner(sentence(length)).values(), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
        assert runner.plan.placement.view.model.graph.inputs[0].shape[1] == -(-length // 4) * 4

    any_length()
    with pytest.raises(pw.InputError, match="length of 13, and the model takes 12"):
        runner(sentence(13))
    Path("m.L8.onnx").unlink()
    with pytest.raises(pw.InputError, match=r"m\.L8\.onnx, which is not beside it"):
        pw.Runner("m.onnx")


def test_padding_that_changes_the_results_is_refused():
    with pytest.raises(pw.InputError, match="can't be padded to a length of 8, as then the output 'total'"):
        pw.optimize(tagger(is_masked=False), inputs=[sentence(3), sentence(8)], dims={"L": 8})


def test_a_chip_gets_the_longest_sample_by_itself():
    pytest.importorskip("onnxruntime_qnn")
    result = pw.compile(tagger(), INTEGERS, inputs=list(map(sentence, range(3, 11))), max_error=0.2)
    assert pw.Runner(result.model)(sentence(5))["each"].shape == (1, 5, 64)
    assert result.model.graph.input[0].type.tensor_type.shape.dim[1].dim_value == 10


def test_quantised_sizes_share_their_weights_and_each_needs_samples():
    with_weights("(float[1,L,128] x) => (float[1,L,128] y) { y = MatMul(x, w) }", w=normal(128, 128))
    feeds = [{"x": normal(1, (4, 8)[at % 2], 128, seed=at)} for at in range(16)]
    result = pw.optimize("in.onnx", precision="w8a16", inputs=feeds, dims={"L": [4, 8]}, max_error=0.1, output="m.onnx")
    assert list(result.others) == ["L4"] and Path("m.onnx.data").stat().st_size < 1.5 * 128 * 128
    assert onnx.load("m.L4.onnx").graph.input[0].type.tensor_type.shape.dim[1].dim_value == 4
    with pytest.raises(pw.InputError, match="no sample has L=6"):
        pw.optimize("in.onnx", inputs=feeds, dims={"L": [4, 6, 8]})


def test_a_length_that_the_samples_set_is_named_with_the_way_to_a_longer_one():
    pytest.importorskip("onnxruntime_qnn")
    tagger()
    result = pw.compile("in.onnx", FLOATS, inputs=[sentence(3), sentence(5)])
    assert any("length of 5 at most" in note and "--dim L=" in note for note in result.notes)
