"""How far an inexact model is from the original: the ranges of its inputs, the samples in them, and the budget."""
