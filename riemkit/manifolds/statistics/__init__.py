"""Statistics of points on any manifold: the Fréchet mean."""
