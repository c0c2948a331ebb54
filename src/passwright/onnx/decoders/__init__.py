"""Finding the state of a model, and giving a decoder a cache of fixed size."""
