"""Llama, T5 and ResNet from tiny configurations, with dynamic shapes."""

import random

import pytest
import torch

import passwright as pw
from fx.programs import INPUTS, calls, real_model
from passwright.fx import rule


@pytest.mark.parametrize("name", INPUTS)
def test_optimise_lower_fuse_save_and_load(name, tmp_path):
    model, support = (
        real_model(name),
        ~pw.ops("neg", "rsqrt", "add_", "matmul", "bmm", "max_pool2d", "max_pool2d_with_indices"),
    )
    result = pw.optimize(model, backend=support)
    assert result.verification
    assert calls(result.model).total() < 0.85 * calls(model).total()
    plan = pw.partition(result.model, support)
    assert 1 < len(plan.partitions) < len(pw.partition(model, support).partitions)
    pw.save(pw.fuse(result.model, plan), tmp_path / "fused.pt2")
    loaded = torch.export.load(tmp_path / "fused.pt2")
    assert calls(loaded)["wrap"] == len(plan.partitions)
    for batch, length in ((2, 7), (5, 3)):
        inputs = INPUTS[name](batch, length)
        torch.testing.assert_close(loaded.module()(**inputs)[0], model.module()(**inputs)[0])


@pytest.mark.parametrize(("name", "root"), [("llama", "rsqrt"), ("t5", "matmul"), ("resnet", "conv2d")])
def test_a_planted_fault_is_traced_among_the_correct_rewrites(name, root):
    model = real_model(name)
    victim = random.Random(0).choice([node.name for node in model.graph.nodes if node.name.startswith(root)])

    @rule(root)
    def planted(node, op):
        return op.mul(op(node.target, *node.args), torch.tensor(-1.0)) if node.name == victim else None

    with pytest.raises(pw.MismatchError) as caught:
        pw.optimize(model, passes="planted, default", plugins=[planted])
    assert [(each.step, each.node) for each in caught.value.culprits] == [("planted", victim)]
    assert caught.value.culprits[0].source
