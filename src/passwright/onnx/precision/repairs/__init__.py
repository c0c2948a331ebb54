"""Small rewrites that let a narrow format hold what a model computes."""
