"""onnxruntime, with any of its execution providers. On the CPU it is also the fallback for ONNX models."""

from collections.abc import Mapping
from typing import Any

from passwright.backends.base import Backend
from passwright.backends.piece import Piece
from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.verification.harness import Compiled

PROVIDER_SUFFIX = "ExecutionProvider"
_CPU, _DIRECT_ML = "CPUExecutionProvider", "DmlExecutionProvider"
_TF32_BY_DEFAULT = ("CUDAExecutionProvider",)


class OnnxRuntime(Backend):
    """`provider` is a name such as "CUDA", and `options` are that provider's own."""

    reentrant = True

    def __init__(self, provider: str = "CPU", *, optimize: bool = True, **options: object) -> None:
        installed = {_short(name): name for name in _runtime().get_available_providers()}
        if _short(provider) not in installed:
            hint = suggestion(_short(provider), installed) or f"; it has {', '.join(installed.values())}"
            raise InputError(f"this onnxruntime has no provider '{provider}'{hint}")
        self.provider, self.optimize, self.options = installed[_short(provider)], optimize, options
        if options and self.provider == _CPU:
            raise InputError(f"onnxruntime's CPU provider has no option '{next(iter(options))}'")
        self.name = "onnxruntime" if self.provider == _CPU else _short(provider)
        self.version = _runtime().__version__
        if self.provider in _TF32_BY_DEFAULT:
            self.options = {"use_tf32": 0} | options  # or float32 products would keep only 10 bits
        self.reentrant = self.provider != _DIRECT_ML  # it allows one call at a time

    def compile(self, piece: Piece) -> Compiled:
        settings = self._settings(optimize=self.optimize)
        settings.intra_op_num_threads = piece.threads or 0
        # Each piece has its own threads, which would otherwise spin on while the next piece needs the cores.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if self.provider == _CPU:
            # Its fused CPU kernel takes several times as long as the Add and LayerNormalization that it replaces.
            settings.add_session_config_entry("optimization.disable_specified_optimizers", "SkipLayerNormFusion")
        # The public `run` first checks in Python what the runner has ensured, which costs more than a small piece.
        run, outputs = self._session(piece, settings)._sess.run, list(piece.outputs)  # noqa: SLF001
        return lambda feed: run(outputs, feed, None)

    def refusals(self, piece: Piece) -> Mapping[str, str]:
        """The kernel registry leaves out ops that do run, so this builds a session and sees where nodes went."""
        settings = self._settings(optimize=False)
        settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        parts = self._session(piece, settings).get_provider_graph_assignment_info()
        left = {node.name for part in parts if part.ep_name != self.provider for node in part.get_nodes()}
        if not left:
            return {}
        import onnx

        nodes = onnx.load(piece.path, load_external_data=False).graph.node
        # A node that no provider has a kernel for is expanded into its definition, whose nodes have other names.
        if not left.issubset(node.name for node in nodes):
            left |= {node.name for node in nodes} - {node.name for part in parts for node in part.get_nodes()}
        return {node.output[0]: f"{self.provider} leaves it to the CPU" for node in nodes if node.name in left}

    def _settings(self, *, optimize: bool) -> Any:
        settings = _runtime().SessionOptions()
        settings.log_severity_level = 4
        settings.enable_mem_pattern = self.provider != _DIRECT_ML  # which refuses it
        if not optimize:
            settings.graph_optimization_level = _runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
        return settings

    def _session(self, piece: Piece, settings: Any) -> Any:
        providers = [(self.provider, self.options), *([] if self.provider == _CPU else [_CPU])]
        session = _runtime().InferenceSession(piece.path, settings, providers=providers, enable_fallback=False)
        if self.provider not in session.get_providers():
            raise RuntimeError(f"{self.provider} is installed, but does not start")
        return session


def _short(provider: str) -> str:
    return provider.lower().removesuffix(PROVIDER_SUFFIX.lower())


def _runtime() -> Any:
    """Importing passwright has turned its telemetry off."""
    import onnxruntime

    return onnxruntime
