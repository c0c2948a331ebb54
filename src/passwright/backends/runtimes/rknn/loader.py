"""Load the model of a packed folder on a Rockchip board, with rknn-toolkit-lite2. It is an example to port."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

import onnx


class Model:
    """On a PC that has rknn-toolkit2 in its place, the simulator runs what the board's file was made from."""

    is_placed, placement = True, "not reported by Rockchip's runtime"

    def __init__(self, folder: Path, platform: str) -> None:
        self._graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
        self.is_device = importlib.util.find_spec("rknnlite") is not None
        if not self.is_device and importlib.util.find_spec("rknn") is None:
            raise SystemExit(
                "On the board, install rknn-toolkit-lite2. On a PC, run this with the Python that has rknn-toolkit2, "
                "as in `$PASSWRIGHT_RKNN_PYTHON check.py`."
            )
        self.ran_on = f"the NPU of the {platform.upper()}" if self.is_device else "Rockchip's simulator"
        if self.is_device:
            self._runtime = importlib.import_module("rknnlite.api").RKNNLite()
            failed = self._runtime.load_rknn(str(folder / "model.rknn"))
        else:
            self._runtime = importlib.import_module("rknn.api").RKNN()
            failed = self._runtime.config(target_platform=platform) or self._runtime.load_onnx(
                str(folder / "model.onnx")
            )
            failed = failed or self._runtime.build(do_quantization=False)
        if failed or self._runtime.init_runtime():
            raise RuntimeError(f"{self.ran_on} can't load the model")

    def __call__(self, feed: dict[str, np.ndarray]) -> list[Any]:
        arrays = [feed[each.name] for each in self._graph.input]
        # The runtime takes an input of rank 4 with its second axis last.
        results = self._runtime.inference(
            [np.ascontiguousarray(np.moveaxis(a, 1, 3)) if a.ndim == 4 else a for a in arrays]
        )
        return [as_declared(result, value.type.tensor_type) for result, value in zip(results, self._graph.output)]


def as_declared(result: np.ndarray, declared: Any) -> np.ndarray:
    shape = [dim.dim_value for dim in declared.shape.dim]
    is_known = declared.HasField("shape") and np.prod(shape) == result.size
    return result.reshape(shape if is_known else result.shape).astype(
        onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    )
