"""The graph algorithms behind a plan: grouping nodes, ordering them into partitions, and choosing where to cut."""
