"""What PyTorch rules are written with and applied by: patterns, the builder and the driver."""
