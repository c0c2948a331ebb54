"""onnxruntime, with any of its execution providers. On the CPU it is also the fallback for ONNX models."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from passwright.backends.base import Backend
from passwright.backends.piece import Piece
from passwright.backends.toolchains.interface import Artifact, Loader, Toolchain
from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.base.wording import suggestion
from passwright.passes.rules import Rule
from passwright.planning.chips import Chip
from passwright.verification.harness import Compiled

if TYPE_CHECKING:
    from passwright.onnx.precision.formats import Format

PROVIDER_SUFFIX = "ExecutionProvider"
LOADER = Path(__file__).with_name("onnxruntime_loader.py")
_CPU, _DIRECT_ML = "CPUExecutionProvider", "DmlExecutionProvider"
_TF32_BY_DEFAULT = ("CUDAExecutionProvider",)


class OnnxRuntime(Backend):
    """`provider` is a name such as "CUDA", and `options` are that provider's own.

    `library` is the file of a plug-in provider, which is not built into onnxruntime.
    """

    reentrant = True

    def __init__(
        self, provider: str = "CPU", *, optimize: bool = True, library: StrPath | None = None, **options: object
    ) -> None:
        if library is not None and not Path(library).is_file():
            raise InputError(f"there is no provider library {library}")
        self.provider = (
            _installed(provider) if library is None else provider.removesuffix(PROVIDER_SUFFIX) + PROVIDER_SUFFIX
        )
        self.optimize, self.options, self.library = optimize, options, library and str(Path(library).absolute())
        if options and self.provider == _CPU:
            raise InputError(f"onnxruntime's CPU provider has no option '{next(iter(options))}'")
        self.name = "onnxruntime" if self.provider == _CPU else _short(provider)
        self.version = _runtime().__version__
        if self.provider in _TF32_BY_DEFAULT:
            self.options = {"use_tf32": 0} | options  # or float32 products would keep only 10 bits
        self.on_host = self.provider == _CPU
        self.chip = Chip(name="", skips_roundings=self.on_host)
        self.toolchain = None if self.on_host else Provider(self)
        self.reentrant = self.provider != _DIRECT_ML  # it allows one call at a time

    def compile(self, piece: Piece) -> Compiled:
        return _callable(self.session(piece.path, _running_settings(self, piece)), piece)

    def refusals(self, piece: Piece) -> Mapping[str, str]:
        """The kernel registry leaves out ops that do run, so this builds a session and sees where nodes went."""
        settings = self.settings(optimize=False)
        settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return _left_to_cpu(self.provider, self.session(piece.path, settings), piece, is_optimized=False)

    def native_fusions(self) -> Mapping[str, Sequence[Rule]]:
        from passwright.backends.runtimes.onnxruntime_fusions import KINDS

        return KINDS

    def native_formats(self) -> Sequence["Format"]:
        from passwright.backends.runtimes.onnxruntime_kernels import CPU_FORMATS

        return CPU_FORMATS if self.provider == _CPU else ()

    def loader(self) -> Loader | None:
        return None if self.library else Loader(LOADER, {"provider": self.provider, "options": self.options_as_text})

    @property
    def options_as_text(self) -> dict[str, str]:
        return {key: str(int(value) if isinstance(value, bool) else value) for key, value in self.options.items()}

    def settings(self, *, optimize: bool) -> Any:
        """New session options."""
        settings = _runtime().SessionOptions()
        settings.log_severity_level = 4
        settings.enable_mem_pattern = self.provider != _DIRECT_ML  # which refuses it
        if not optimize:
            settings.graph_optimization_level = _runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
        return settings

    def session(self, model: Path | bytes, settings: Any) -> Any:
        """An onnxruntime session on the provider, with the CPU behind it."""
        providers = None
        if self.library is None:
            providers = [(self.provider, self.options), *([] if self.provider == _CPU else [_CPU])]
        else:
            settings.add_provider_for_devices(_devices(self.provider, str(self.library)), self.options_as_text)
        session = _runtime().InferenceSession(model, settings, providers=providers, enable_fallback=False)
        if _short(self.provider) not in map(_short, session.get_providers()):
            raise RuntimeError(f"{self.provider} is installed, but does not start")
        return session


class Provider(Toolchain):
    """An execution provider other than the CPU's. Its compiled file is an EPContext model, with the code inside it."""

    runs_on: Literal["device", "emulator"] = "device"
    takes_functions = True

    def __init__(self, runtime: OnnxRuntime) -> None:
        self._runtime, self.name, self.version = runtime, runtime.name, runtime.version
        self.settings = runtime.cache_identity()

    def compile(self, piece: Piece, chip: Chip) -> Artifact:
        return self.compile_with(piece, self._runtime, {"context_embed_mode": 1})

    def compile_with(self, piece: Piece, runtime: OnnxRuntime, context: Mapping[str, object]) -> Artifact:
        """Make a session. If a compiled file is wanted, the `context` holds onnxruntime's `ep.*` settings for it."""
        settings = _running_settings(runtime, piece)
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if piece.output is not None:
            for key, value in {"context_enable": 1, "context_file_path": piece.output, **context}.items():
                settings.add_session_config_entry(f"ep.{key}", str(value))
        session = runtime.session(piece.path, settings)
        refusals = _left_to_cpu(runtime.provider, session, piece, is_optimized=runtime.optimize)
        return Artifact(refusals, handle=_callable(session, piece))

    def load(self, artifact: Artifact) -> Compiled:
        return cast(Compiled, artifact.handle)


def _running_settings(runtime: OnnxRuntime, piece: Piece) -> Any:
    settings = runtime.settings(optimize=runtime.optimize)
    settings.intra_op_num_threads = piece.threads or 0
    # Each piece has its own threads, which would otherwise spin on while the next piece needs the cores.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    if runtime.provider == _CPU and not piece.untuned:
        # Its fused CPU kernel takes several times as long as the Add and LayerNormalization that it replaces.
        settings.add_session_config_entry("optimization.disable_specified_optimizers", "SkipLayerNormFusion")
    return settings


def _left_to_cpu(provider: str, session: Any, piece: Piece, *, is_optimized: bool) -> dict[str, str]:
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return {}  # an older version does not say, and itself runs on the CPU what its provider leaves
    parts = session.get_provider_graph_assignment_info()
    others = [part for part in parts if _short(part.ep_name) != _short(provider)]
    left = {node.name: node.op_type for part in others for node in part.get_nodes()}
    if not left:
        return {}
    import onnx

    model = onnx.load(piece.path, load_external_data=False)
    nodes, outputs = list(model.graph.node), {value.name for value in model.graph.output}
    refused, names = set(left), {node.name for node in nodes}
    # The optimiser moves a DequantizeLinear past reshapes, to an output. That converts, and cuts nothing.
    left = {name: op for name, op in left.items() if name not in {f"{each}_dq" for each in outputs}}
    gone = names - {node.name for part in parts for node in part.get_nodes()}
    renamed = Counter(op_type for name, op_type in left.items() if name not in names)
    if renamed and (model.functions or not is_optimized):  # a call, or a node with no kernel, was expanded
        refused |= gone
    if not is_optimized:
        renamed.clear()
    for op_type, count in renamed.items():
        # The optimiser made these from nodes of the same type, most often from those at the model's end.
        last = [node for node in nodes if node.output[0] in outputs]
        origins = [*last, *(node for node in nodes if node.name in gone)]
        refused.update(list({node.name: None for node in origins if node.op_type == op_type})[:count])
    return {node.output[0]: f"{provider} leaves it to the CPU" for node in nodes if node.name in refused}


def _callable(session: Any, piece: Piece) -> Compiled:
    # The public `run` first checks in Python what the runner has ensured, which costs more than a small piece.
    run, outputs = session._sess.run, list(piece.outputs)  # noqa: SLF001
    return lambda feed: run(outputs, feed, None)


def _installed(provider: str) -> str:
    installed: dict[str, str] = {_short(name): name for name in _runtime().get_available_providers()}
    if _short(provider) not in installed:
        hint = suggestion(_short(provider), installed) or f"; it has {', '.join(installed.values())}"
        raise InputError(f"this onnxruntime has no provider '{provider}'{hint}")
    return installed[_short(provider)]


@functools.cache
def _devices(provider: str, library: str) -> list[Any]:
    """The devices of a plug-in provider. The program may have registered its library already."""

    def found() -> list[Any]:
        return [device for device in _runtime().get_ep_devices() if _short(device.ep_name) == _short(provider)]

    if not found():
        _runtime().register_execution_provider_library(provider, library)
    if not found():
        raise RuntimeError(f"{library} offers no device for {provider}")
    return found()


def _short(provider: str) -> str:
    return provider.lower().removesuffix(PROVIDER_SUFFIX.lower())


def _runtime() -> Any:
    """Importing passwright has turned its telemetry off."""
    import onnxruntime

    return onnxruntime
