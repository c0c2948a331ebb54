"""The inputs that a model is run on: those that users bring, generated ones, and edge cases of both."""
