"""Rewrites that even out the sizes of the numbers which share a grid."""
