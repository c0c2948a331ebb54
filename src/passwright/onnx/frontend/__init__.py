"""The interfaces of the core, implemented for ONNX."""
