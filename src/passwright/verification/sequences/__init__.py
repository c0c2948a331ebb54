"""Models that run step by step, and are fed some of their own outputs."""
