"""Comparing two models on a real runtime, and finding the step that parted them. A `Harness` hides the IR."""
