"""Rewriting refused calls into ops that a backend takes."""
