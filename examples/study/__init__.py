"""A geometric network against a Euclidean one, on the same data and by the same procedure."""
