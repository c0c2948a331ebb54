"""Drop-in replacements for modules of torch.fx and onnx_ir: change the import, and the code stays as it is."""
