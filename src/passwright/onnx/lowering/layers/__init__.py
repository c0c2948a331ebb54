"""Lowerings of the layers of networks, a file for each family."""
