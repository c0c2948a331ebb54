"""What differs between releases of onnxruntime. The installed one is asked, as a build's number may not tell."""

import functools

import numpy as np

import onnx
from passwright.onnx.io.reference_session import session_from

_WINDOW_OF_ONE = """<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>
    probe (float[1,2,8] x) => (float[1,2,8] y) <int32[1] last = {1}, int32 total = {2}> {
        zeros = Sub(x, x)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1, local_window_size=1>
            (zeros, zeros, x, , , last, total) }"""


@functools.cache
def loads_opset(opset: int) -> bool:
    """Whether onnxruntime loads a model of this opset, in the oldest IR version that may hold it."""
    text = f'<opset_import: ["" : {opset}]> probe (float x) => (float y) {{ y = Neg(x) }}'
    probe = onnx.parser.parse_model(text)
    try:
        probe.ir_version = onnx.helper.find_min_ir_version_for(list(probe.opset_import))
        session_from(probe.SerializeToString(), threads=1)
    except Exception:  # its errors have no common base
        return False
    return True


@functools.cache
def window_counts_own_token() -> bool:
    """Whether GroupQueryAttention's `local_window_size` includes the query's token. In 1.22 it does not."""
    session = session_from(onnx.parser.parse_model(_WINDOW_OF_ONE).SerializeToString(), threads=1)
    values = np.zeros((1, 2, 8), np.float32)
    values[0, 0] = 1
    (mixed,) = session.run(["y"], {"x": values})
    return not mixed[0, 1].any()
