"""The built-in rules, a file a topic. Each docstring states an identity, and is its entry in the manual."""
