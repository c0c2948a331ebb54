"""Models that are split by memory: splitting, the manifest, and running the stages."""
