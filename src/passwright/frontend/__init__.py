"""The interface that each IR implements."""
