"""Walking, copying and checking ONNX graphs, and cutting out a subgraph."""
