"""What is known about an ONNX graph before it runs: shapes, constants, and the planner's view."""
