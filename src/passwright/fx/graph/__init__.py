"""Walking and copying FX graphs, and cutting out a subgraph."""
