"""Running what `compile` writes in plain onnxruntime, on Qualcomm's emulator."""

import onnxruntime
import pytest

import passwright as pw
from fitting.fitting_models import distance
from support import run

qnn = pytest.importorskip("onnxruntime_qnn")
QNN = "qnn:SM8850"


def on_npu(path, feed, soc_model=87):
    """The outputs, the number of partitions, and the op types on the CPU."""
    if qnn.EP_NAME not in onnxruntime.get_available_providers():
        onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), "soc_model": str(soc_model)})
    session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
    parts = session.get_provider_graph_assignment_info()
    on_cpu = [node.op_type for part in parts if part.ep_name != qnn.EP_NAME for node in part.get_nodes()]
    return session.run(None, feed), sum(part.ep_name == qnn.EP_NAME for part in parts), on_cpu


def compiled(model, feed, tmp_path, **options):
    result = pw.compile(model, QNN, inputs=feed, output=tmp_path / "out.onnx", **options)
    outputs, partitions, on_cpu = on_npu(tmp_path / "out.onnx", feed)
    assert (len(result.plan.partitions), sorted(each.op for each in result.plan.fallback)) == (
        partitions,
        sorted(on_cpu),
    )
    return result, distance(run(model, feed), outputs), partitions, on_cpu


def error_alone(model, feed, tmp_path):
    pw.save(model, tmp_path / "alone.onnx")
    return distance(run(model, feed), on_npu(tmp_path / "alone.onnx", feed)[0])
