"""The small models on which a backend is tried, for each IR."""
