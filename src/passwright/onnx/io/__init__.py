"""Reading and writing ONNX files, and loading a model in the reference runtime."""
