"""passwright inside other tools."""
