"""Matrix Lie groups: rotations and rigid motions."""
