"""Running a plan: each partition on its runtime, checked first, and the rest on a fallback."""
