"""The interfaces of the core, implemented for PyTorch programs."""
