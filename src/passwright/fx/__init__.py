"""PyTorch programs: GraphModule and ExportedProgram."""
