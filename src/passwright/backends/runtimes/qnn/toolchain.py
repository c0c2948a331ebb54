"""Qualcomm's compiler, and the backend that is made of it and a chip."""

import copy
import csv
import functools
import platform
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from passwright.backends.accelerator import Accelerator
from passwright.backends.piece import Piece, on_disk
from passwright.backends.runtimes.onnxruntime import LOADER, OnnxRuntime, Provider
from passwright.backends.toolchains.interface import Artifact, Cost, Loader
from passwright.base.errors import InputError, missing_extra
from passwright.base.files import read_text
from passwright.base.wording import nearest
from passwright.passes.base import Pass
from passwright.passes.rules import Rule
from passwright.planning.chips import Chip, chip_named, read_chips
from passwright.planning.support import Verdict
from passwright.planning.view import Op

_OPTIONS = """backend_path backend_type device_id disable_file_mapped_weights dump_json_qnn_graph
    dump_qnn_ep_input_graph dump_qnn_ep_input_graph_dir dump_qnn_ir_dlc dump_qnn_ir_dlc_dir
    enable_block_quant_weight_optimization
    enable_dx12_shared_memory_allocator enable_framework_op_trace enable_htp_fp16_clamp_overflow
    enable_htp_fp16_precision enable_htp_graph_splitting enable_htp_monolithic_lstm enable_htp_prepare_and_load
    enable_htp_prepare_only enable_htp_shared_memory_allocator enable_htp_spill_fill_buffer
    enable_vtcm_backup_buffer_sharing extended_udma framework_op_trace_dir htp_arch htp_bf16_enable
    htp_graph_finalization_optimization_mode htp_graph_splitting_num_prepare_threads htp_performance_mode
    htp_reused_io_limit_mb htp_share_resource_optimization json_qnn_graph_dir num_graph_prepare_threads
    offload_graph_io_quantization op_affinity op_packages optimize profiling_file_path profiling_level
    qnn_context_priority qnn_ir_backend_path qnn_saver_path rpc_control_latency skip_backend_op_validation
    skip_qnn_version_check soc_model vtcm_mb""".split()  # noqa: SIM905
"""The provider ignores an option that it does not know, so a misspelt one would go unnoticed."""
_HEADER = '<ir_version: 10, opset_import: ["" : 21]> probe (float[1,1] x) => (float[1,1] y)'
_IN_FLOATS = f"{_HEADER} {{ y = MatMul(x, x) }}"
_IN_INTEGERS = """<float s = {{1}}, uint16 z = {{0}}, {0}[1,1] q = {{1}}, {0} o = {{0}}> {{
    a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) w = DequantizeLinear(q, s, o) product = MatMul(b, w)
    c = QuantizeLinear(product, s, z) y = DequantizeLinear(c, s, z) }}"""
_SIMULATED = "Simulated (Accelerator exec time us)"
_idle_sessions: dict[str, Any] = {}


class _Compiler(Provider):
    def __init__(self, runtime: OnnxRuntime, version: str) -> None:
        super().__init__(runtime)
        self.version = f"{runtime.version} {version}"
        self.runs_on = "emulator" if _is_emulated() else "device"

    def estimate(self, piece: Piece, chip: Chip) -> Artifact:
        """With profiling on, the compiler writes the simulated time of each partition, for the chips that it can."""
        timed, runtime = chip_named(chip.timed_as or chip.name, _chips(), "qnn"), copy.copy(self._runtime)
        with tempfile.TemporaryDirectory(prefix="passwright-") as folder:
            profiling = {"profiling_level": "basic", "profiling_file_path": (profile := Path(folder, "profile.csv"))}
            runtime.options = runtime.options | timed.options | profiling
            refusals = self.compile_with(piece, runtime, {}).refusals
            rows = list(csv.DictReader(read_text(profile).splitlines())) if profile.exists() else []
        times = [int(row["Time"]) / 1e6 for row in rows if row["Event Identifier"] == _SIMULATED]
        standing_in = "" if timed.name == chip.name else ", the nearest chip that it can time"
        cost = Cost(f"the compiler's estimate for the {timed.name}{standing_in}", sum(times))
        return Artifact(refusals, cost if times else None)

    def compile_together(self, pieces: Sequence[Piece], chip: Chip) -> None:
        """The provider gathers the graphs in one context while their sessions last, and writes that with the last."""
        shared = {"context_embed_mode": 0, "share_ep_contexts": 1}
        sessions = []
        for piece in pieces:
            context = shared | {"stop_share_ep_contexts": int(piece is pieces[-1])}
            sessions.append(self.compile_with(piece, self._runtime, context))

    def loader(self, chip: Chip) -> Loader:
        options = {
            key: value for key, value in self._runtime.options_as_text.items() if not key.endswith(("_path", "_dir"))
        }
        return Loader(LOADER, {"provider": self._runtime.provider, "options": options, "plugin": "onnxruntime_qnn"})

    def keeping_off(self, nodes: Collection[str]) -> Pass:
        from passwright.backends.runtimes.qnn.hiding import HideShapes

        return HideShapes(nodes)

    def corrections(self, *, quantised: bool) -> Sequence[Rule]:
        from passwright.backends.runtimes.qnn import corrections

        for_integers = [
            corrections.gather_from_the_front,
            corrections.unstrided_conv_transpose_as_conv,
            corrections.clip_beside_zero_as_max,
        ]
        for_floats = [
            corrections.log_softmax_as_exp,
            corrections.exponent_above_a_floor,
            corrections.power_above_a_floor,
            corrections.tangent_within_bounds,
            corrections.round_trip_as_floor,
        ]
        return [corrections.top_k_from_the_end, *(for_integers if quantised else for_floats)]


class Qnn(Accelerator):
    """Qualcomm's NPU. `chip` is a name such as "SM8850", and may be left out on the device itself.

    The `options` are the provider's.
    """

    reentrant = True

    def __init__(self, chip: str | int | None = None, **options: Any) -> None:
        try:
            import onnxruntime_qnn as plugin
        except ImportError:
            raise missing_extra("the backend 'qnn'", "qnn") from None
        if name := next((name for name in options if name not in _OPTIONS), None):
            raise InputError(f"qnn has no option '{name}'; the nearest are {', '.join(nearest(name, _OPTIONS))}")
        named = [_chip_called(each) for each in (chip, options.pop("soc_model", None)) if each is not None]
        if len(named) > 1 and named[0] != named[1]:
            raise InputError(f"qnn is given two chips: {named[0].name} and {named[1].name}")
        if "backend_type" not in options:
            options = {"backend_path": plugin.get_qnn_htp_path()} | options
        if named:
            options |= named[0].options
        self._runtime = OnnxRuntime(plugin.EP_NAME, library=plugin.get_library_path(), **options)
        found = named[0] if named and named[0] in _chips() else own_chip(self._runtime)
        super().__init__(_Compiler(self._runtime, plugin.__version__), found)

    def check(self, op: Op) -> Verdict:
        is_conversion = op.type in ("Cast", "DequantizeLinear", "QuantizeLinear")
        if self.chip.skips_roundings and not is_conversion and (reason := self.why_refused(op)):
            return Verdict(False, reason)
        return super().check(op)

    def why_refused(self, op: Op) -> str | None:
        has_floats = any(each and "float" in (each.dtype or "") for each in (*op.inputs, *op.outputs))
        if self.chip.floats or not has_floats or op.is_quantised():
            return None
        return f"{self.chip.name} has no floats, and the node is not quantised"

    def refusals(self, piece: Piece) -> Mapping[str, str]:
        """The compiler is unloaded with the last session, and loading it takes six times as long as a question."""
        if self.cache_identity() not in _idle_sessions:
            import onnx.parser

            model = onnx.parser.parse_model(_IN_FLOATS).SerializeToString()
            _idle_sessions[self.cache_identity()] = self._runtime.session(model, self._runtime.settings(optimize=False))
        return self._runtime.refusals(piece)


def own_chip(runtime: OnnxRuntime) -> Chip:
    """Ask the provider which formats its chip has, and describe that like a listed chip which has the same."""
    if _is_emulated() and "soc_model" not in runtime.options:
        with_floats, without = (sorted(c.name for c in _chips() if bool(c.floats) == has) for has in (True, False))
        raise InputError(
            "name the chip to compile for, as in qnn:SM8850 or qnn:soc_model=87; without one the emulator computes "
            f"in float32, as no device does. These have float16: {', '.join(with_floats)}. "
            f"These have only integers: {', '.join(without)}"
        )
    number = runtime.options.get("soc_model")
    weights = {each for each in ("int8", "int16") if _takes(runtime, _HEADER + _IN_INTEGERS.format(each), "product")}
    if number is not None and not weights:
        near = sorted(_chips(), key=lambda chip: abs(chip.options["soc_model"] - number))
        raise InputError(f"qnn knows no chip '{number}'; the nearest are {', '.join(map(str, near[:3]))}")
    found = _takes(runtime, _IN_FLOATS, "y"), "int16" in weights
    alike = next(c for c in _chips() if c.integers and (bool(c.floats), "int16" in c.integers.weights) == found)
    name, options = ("this device", {}) if number is None else (f"chip {number}", {"soc_model": number})
    return msgspec.structs.replace(alike, name=name, options=options, skips_roundings=False)


def _takes(runtime: OnnxRuntime, text: str, value: str) -> bool:
    """Whether the compiler takes the node that makes this value."""
    from passwright.onnx.graph.names import name_nodes
    from passwright.onnx.io.reader import from_proto, parse_text

    name_nodes((model := from_proto(parse_text(text))).graph)
    with on_disk(model) as piece:
        return value not in runtime.call_in_child(OnnxRuntime.refusals, piece)


def _is_emulated() -> bool:
    """Qualcomm's chips are all Arm's, which Linux calls "aarch64" and Windows "ARM64"."""
    return platform.machine().lower() not in ("aarch64", "arm64")


@functools.cache
def _chips() -> list[Chip]:
    return read_chips(Path(__file__).with_name("chips.toml"))


def _chip_called(given: object) -> Chip:
    """Find a chip by its name, or by Qualcomm's number for it. Of one that is not listed, only the number is known."""
    if not (text := str(given).strip()).isdecimal():
        return chip_named(text, _chips(), "qnn")
    options = {"soc_model": int(text)}
    return next((chip for chip in _chips() if chip.options == options), Chip(name=text, options=options))
