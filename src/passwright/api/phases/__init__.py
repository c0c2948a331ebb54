"""The phases of the jobs. Each is a function from a `Build` and the options to the next `Build`."""
