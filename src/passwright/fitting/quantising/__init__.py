"""Choosing an integer format for each layer: what each choice costs, what error it adds, and which to take."""
