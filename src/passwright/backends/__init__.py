"""Runtimes: what each takes, and how it compiles a piece of a model."""

from passwright.backends.accelerator import Accelerator
from passwright.backends.base import Backend
from passwright.backends.piece import Piece
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.backends.runtimes.openvino import OpenVino
from passwright.backends.runtimes.qnn.toolchain import Qnn
from passwright.backends.toolchains.interface import Artifact, Cost, Loader, Toolchain
from passwright.backends.toolchains.interpreter import call_in
from passwright.backends.torch_backend import Inductor, TorchBackend
from passwright.planning.chips import Chip, IntScheme

__all__ = [
    "Accelerator", "Artifact", "Backend", "Chip", "Cost", "Inductor", "IntScheme", "Loader", "OnnxRuntime", "OpenVino",
    "Piece", "Qnn", "Toolchain", "TorchBackend", "call_in",
]  # fmt: skip
