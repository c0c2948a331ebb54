"""Qualcomm's NPU, through the plug-in provider `onnxruntime-qnn`. On x86 Linux that brings an emulator."""

import dataclasses
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passwright.backends.piece import Piece, on_disk
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.backends.runtimes.qnn_chips import Chip, chip_called, chip_names
from passwright.base.errors import InputError, missing_extra
from passwright.base.wording import nearest
from passwright.passes.rules import Rule
from passwright.planning.support import Verdict
from passwright.planning.tables.table import Constraints
from passwright.planning.view import Op
from passwright.verification.tolerance import DEFAULT_RTOL, Tolerance

if TYPE_CHECKING:
    from passwright.onnx.precision.formats import Format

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
_STATIC = Constraints(static_shapes=True)
_HEADER = '<ir_version: 10, opset_import: ["" : 21]> probe (float[1,1] x) => (float[1,1] y)'
_IN_FLOATS = f"{_HEADER} {{ y = MatMul(x, x) }}"
_WITH_16_BIT_WEIGHTS = f"""{_HEADER} <float s = {{1}}, uint16 z = {{0}}, int16[1,1] q = {{1}}, int16 o = {{0}}> {{
    a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) w = DequantizeLinear(q, s, o) product = MatMul(b, w)
    c = QuantizeLinear(product, s, z) y = DequantizeLinear(c, s, z) }}"""
_idle_sessions: dict[str, Any] = {}


class Qnn(OnnxRuntime):
    """`chip` is a name such as "SM8850". On a Qualcomm device it may be left out. The `options` are the provider's."""

    compiles_to_answer = True
    needs_static_shapes = True
    coarse_ops = ("Gelu", "Sigmoid")
    tolerance = Tolerance(DEFAULT_RTOL["float16"])

    def __init__(self, chip: str | int | None = None, **options: Any) -> None:
        try:
            import onnxruntime_qnn as plugin
        except ImportError:
            raise missing_extra("the backend 'qnn'", "qnn") from None
        for name in options.keys() - set(_OPTIONS):
            raise InputError(f"qnn has no option '{name}'; the nearest are {', '.join(nearest(name, _OPTIONS))}")
        named = {chip_called(each) for each in (chip, options.pop("soc_model", None)) if each is not None}
        if len(named) > 1:
            raise InputError(f"qnn is given two chips: {' and '.join(sorted(each.name for each in named))}")
        known = named.pop() if named else None
        if known is not None:
            options["soc_model"] = known.soc_model
        if "backend_type" not in options:
            options = {"backend_path": plugin.get_qnn_htp_path()} | options
        super().__init__(plugin.EP_NAME, library=plugin.get_library_path(), **options)
        self.version = f"{self.version} {plugin.__version__}"
        self.is_emulated = platform.machine() == "x86_64"
        self.chip = known or self._own_chip()
        self.precision = "float16" if self.chip.has_float16 else None
        self.formats = ("int32", "float16" if self.chip.has_float16 else "int8")
        self.emulator_rounds = self.chip.emulator_rounds

    def check(self, op: Op) -> Verdict:
        problem = _STATIC.broken_by(op)
        return Verdict(False, f"{op.type}: {problem}") if problem else super().check(op)

    def why_refused(self, op: Op) -> str | None:
        has_floats = any(each and "float" in (each.dtype or "") for each in (*op.inputs, *op.outputs))
        converts = op.type in ("DequantizeLinear", "QuantizeLinear")
        if self.chip.has_float16 or not has_floats or converts or op.is_quantised():
            return None
        return f"{self.chip.name} has no floats, and the node is not quantised"

    @property
    def hardware(self) -> str:
        return f"{self.chip.name} (soc_model={self.chip.soc_model})" if self.chip.soc_model else self.chip.name

    def tuned(self, general: "Format") -> "Format":
        from passwright.onnx.precision.integers.formats import Integers

        if not isinstance(general, Integers):
            return general
        return dataclasses.replace(general, has_int16=self.chip.has_16_bit_weights, saturates=False, truncates=True)

    def native_formats(self) -> Sequence["Format"]:
        return ()

    def corrections(self, *, quantised: bool) -> Sequence[Rule]:
        from passwright.backends.runtimes.qnn_corrections import gather_from_the_front, top_k_from_the_end

        return [top_k_from_the_end, gather_from_the_front] if quantised else [top_k_from_the_end]

    def native_fusions(self) -> Mapping[str, Sequence[Rule]]:
        """Its compiler finds the patterns by itself, and the emulator's times say nothing about a device."""
        return {}

    def refusals(self, piece: Piece) -> Mapping[str, str]:
        """The compiler is unloaded with the last session, and loading it takes six times as long as a question."""
        if self.cache_identity() not in _idle_sessions:
            import onnx.parser

            model = onnx.parser.parse_model(_IN_FLOATS).SerializeToString()
            _idle_sessions[self.cache_identity()] = self.session(model, self.settings(optimize=False))
        return super().refusals(piece)

    def precompile_together(self, pieces: Sequence[Piece], paths: Sequence[Path]) -> None:
        """The provider gathers the graphs in one context, and writes that with the last session."""
        sessions = []
        for piece, path in zip(pieces, paths):
            settings = self.settings(optimize=self.optimize)
            entries = {"context_enable": 1, "context_embed_mode": 0, "context_file_path": path, "share_ep_contexts": 1}
            for key, value in (entries | {"stop_share_ep_contexts": int(piece is pieces[-1])}).items():
                settings.add_session_config_entry(f"ep.{key}", str(value))
            sessions.append(self.session(piece.path, settings))

    def _own_chip(self) -> Chip:
        """Ask the device that this program runs on which formats it has."""
        if self.is_emulated:
            raise InputError(
                "name the chip to compile for, as in qnn:SM8850 or qnn:soc_model=87; without one the emulator computes "
                f"in float32, as no device does. These have float16: {chip_names(has_float16=True)}. "
                f"These have only integers: {chip_names(has_float16=False)}"
            )
        return Chip("this device", 0, self._takes(_IN_FLOATS, "y"), self._takes(_WITH_16_BIT_WEIGHTS, "product"))

    def _takes(self, text: str, value: str) -> bool:
        """Whether the compiler takes the node that makes this value."""
        from passwright.onnx.graph.names import name_nodes
        from passwright.onnx.io.reader import from_proto, parse_text

        name_nodes((model := from_proto(parse_text(text))).graph)
        with on_disk(model) as piece:
            return value not in self.call_in_child(Qnn.refusals, piece)
