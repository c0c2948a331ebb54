"""What people see of a run: a summary, and the page made from it."""
