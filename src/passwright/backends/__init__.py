"""Runtimes: what each takes, and how it compiles a piece of a model."""

from passwright.backends.base import Backend
from passwright.backends.piece import Piece
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.backends.runtimes.openvino import OpenVino
from passwright.backends.runtimes.qnn import Qnn
from passwright.backends.torch_backend import Inductor, TorchBackend

__all__ = ["Backend", "Inductor", "OnnxRuntime", "OpenVino", "Piece", "Qnn", "TorchBackend"]
