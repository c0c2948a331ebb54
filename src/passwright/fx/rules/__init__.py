"""The built-in rules and clean-up passes for PyTorch programs."""
