"""Finding out what a runtime takes, by asking it."""
