"""Read a pose graph, find a start for it, solve it, and draw it."""
