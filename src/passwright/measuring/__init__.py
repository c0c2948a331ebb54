"""Measuring a model whose results are not exact: the cases, the judge, and where they run."""
