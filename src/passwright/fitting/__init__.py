"""Fitting an ONNX model to a backend's number formats, within an error budget that is measured on that backend."""
