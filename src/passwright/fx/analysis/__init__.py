"""What is known about an FX graph before it runs: shapes, effects, and the planner's view."""
