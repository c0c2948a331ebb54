"""What is done with a model once it is built: judging it again, and packing it for its device."""
