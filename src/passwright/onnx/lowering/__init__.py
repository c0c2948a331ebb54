"""Rewriting refused nodes into ops that a backend takes."""
