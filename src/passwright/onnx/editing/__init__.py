"""Passes that change a model's inputs, outputs or opset on request."""
