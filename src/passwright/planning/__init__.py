"""Support rules and the planner. They know no IR: they see a model through a `GraphView`."""
