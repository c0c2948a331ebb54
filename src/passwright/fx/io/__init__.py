"""Reading and writing `.pt2` files, and converting between tensors and arrays."""
