"""Quantising: integer formats, the rewrites that prepare a model for them, calibration, and Q/DQ form."""
