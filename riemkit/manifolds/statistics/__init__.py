"""Statistics of points on any manifold: the Fréchet mean and median, and nearest neighbours."""
