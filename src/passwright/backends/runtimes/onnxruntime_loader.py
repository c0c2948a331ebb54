"""Load the model of a packed folder in onnxruntime. It is an example to port to your app."""

import importlib
import os
import platform
from collections import Counter
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime


class Model:
    def __init__(self, folder: Path, provider: str, options: dict[str, str], plugin: str | None = None) -> None:
        """`plugin` names the package that holds Qualcomm's provider."""
        settings, providers = onnxruntime.SessionOptions(), None
        settings.log_severity_level = 3
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if plugin is None:
            providers = [(provider, options)]
        else:
            package = importlib.import_module(plugin)
            onnxruntime.register_execution_provider_library(provider, package.get_library_path())
            devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == provider]
            settings.add_provider_for_devices(devices, {"backend_path": package.get_qnn_htp_path(), **options})
        self._session = onnxruntime.InferenceSession(folder / "model.onnx", settings, providers=providers)

        self.is_device = plugin is None or platform.machine().lower() in ("aarch64", "arm64")
        self.ran_on = provider if self.is_device else f"the emulator of {provider}"
        parts: list[Any] = getattr(self._session, "get_provider_graph_assignment_info", list)()
        own = sum(part.ep_name == provider for part in parts)
        left = Counter(node.op_type for part in parts if part.ep_name != provider for node in part.get_nodes())
        self.is_placed = bool(own) if parts else provider in self._session.get_providers()
        self.placement = f"{own} partition{'' if own == 1 else 's'}" if parts else "this onnxruntime does not say"
        if provider == "CPUExecutionProvider":
            self.placement = "on the CPU"
        elif left:
            self.placement += f"; on the CPU, {', '.join(f'{count} {op}' for op, count in left.most_common())}"

    def __call__(self, feed: dict[str, Any]) -> list[Any]:
        return list(self._session.run(None, feed))
