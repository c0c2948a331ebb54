"""The pass manager. It knows no IR: whatever it needs from one, it asks of a `Dialect`."""
