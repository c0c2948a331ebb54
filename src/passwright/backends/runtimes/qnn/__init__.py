"""Qualcomm's NPUs, through the plug-in provider `onnxruntime-qnn`. On x86 Linux that brings an emulator."""
