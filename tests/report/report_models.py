"""Small models for the report's tests."""

import numpy as np

from onnx import TensorProto, helper, numpy_helper

WIDTH = 64
"""Every value is a row of this many floats."""

HOSTILE_NAMES = {
    "</script><script>window.ran = 1</script>": "</script><script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>": "<img src=x onerror='window.ran = 1'>",
    '"><b id="forged">&amp;{{ 7 * 7 }}<!--': '"><b id="forged">&amp;{{ 7 * 7 }}<!--',
    "red\x1b[31m\nline\u2028\x00": "red\\x1b[31m\\nline\\u2028\\x00",
    "safe\u202egnp.exe": "safe\\u202egnp.exe",
    "größe_层": "größe_层",
}
"""Each name, and how it should read."""


def chain(*ops, names=None):
    """Each op feeds the next. An op may be written "domain:Op". By default node 3 is "/layer3/Op"."""
    nodes = []
    for at, op in enumerate(ops):
        domain, _, op_type = op.rpartition(":")
        inputs = [f"v{at}", "weight"] if op == "MatMul" else [f"v{at}"]
        name = names[at] if names else f"/layer{at}/{op}"
        nodes.append(helper.make_node(op_type, inputs, [f"v{at + 1}"], name, domain=domain))
    first, last = (helper.make_tensor_value_info(f"v{at}", TensorProto.FLOAT, [1, WIDTH]) for at in (0, len(ops)))
    weights = [numpy_helper.from_array(np.tri(WIDTH, dtype=np.float32), "weight")] if "MatMul" in ops else []
    domains = {node.domain for node in nodes} - {""}
    opsets = [helper.make_opsetid("", 20), *(helper.make_opsetid(domain, 1) for domain in domains)]
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
